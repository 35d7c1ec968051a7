"""Loads a checkpoint, its processor and its PEFT adapters."""
