"""Decoding methods: one class each, independent of the model and the engine."""
