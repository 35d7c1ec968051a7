"""The commands, as functions that the CLI and Python callers share."""
