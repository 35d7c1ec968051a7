"""Parses the option that a response chooses."""
