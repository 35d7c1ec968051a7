"""Audio decoding and validation, reference inputs, and synthetic audio."""
