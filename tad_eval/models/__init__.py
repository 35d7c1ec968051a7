"""Loads a transformers model, builds its prompts and hooks into its forward. `registry.py` has the overrides."""
