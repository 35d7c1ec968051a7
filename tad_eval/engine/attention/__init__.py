"""Attention over the KV cache pool, for packed batches."""
