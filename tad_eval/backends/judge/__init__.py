"""A text-only model behind an OpenAI-compatible server, which gives a verdict on each response."""
