"""The answer types, each with its parser, its early-stopping rule and its answer tokens."""
