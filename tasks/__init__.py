"""The task files. This module exists so that the `lm_eval.tasks` entry point can reference their directory."""
