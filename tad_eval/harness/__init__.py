"""The integration with lm-eval: its models, task classes and patches."""
