"""The KV cache: which slot holds which token (no torch), and the tensors behind the slots."""
