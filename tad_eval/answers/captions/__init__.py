"""Finds the sounds that a caption mentions."""
