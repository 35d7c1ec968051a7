"""The engine: audio and prompts in, responses out. `engine.py` has the step; docs/architecture.md the overview."""
