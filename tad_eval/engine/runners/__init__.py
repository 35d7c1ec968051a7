"""Model runners, which take a batch and return tensors: the packed one, and the eager one that checks it."""
