"""Keeps an evaluation from changing the caller's global random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tad_eval.backends.local import LocalBackend
from tad_eval.backends.registry import AnyBackend


@contextmanager
def preserve_random_state(backend: AnyBackend) -> Iterator[None]:
    """Restore the states of `random`, numpy and torch on exit, including those of CUDA if it is initialized.

    Some feature extractors dither with numpy, and some encoders draw for LayerDrop even in evaluation mode.
    A function's own draws are not undone, or repeated runs of a random function would all be identical.
    """
    if not isinstance(backend, LocalBackend):
        yield
        return
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        if cuda_states is not None:
            torch.cuda.set_rng_state_all(cuda_states)
