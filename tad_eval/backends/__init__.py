"""Backends (a local model, a server, a function), the cache policy, and distributed runs."""
