"""Loads questions, audio and responses from files and data sets."""
