"""Parses Yes or No from a response."""
