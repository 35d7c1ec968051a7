"""Builds leaderboards, tables, figures and an HTML page from stored runs."""
