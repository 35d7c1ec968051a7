"""Benchmarks as lists of `Question` records: built-in data sets, custom data, and their loaders."""
