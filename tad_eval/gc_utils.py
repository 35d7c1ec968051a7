"""Suspends the garbage collector's full collections during a run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Most of an engine step's objects are freed before this many more are allocated, and so are never traversed.
_YOUNG_THRESHOLD = 100_000
_UNREACHABLE_THRESHOLD = 2**30


@contextmanager
def suspend_full_collections() -> Iterator[None]:
    """A run allocates millions of small, long-lived objects, which every full collection would traverse."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_THRESHOLD, thresholds[1], _UNREACHABLE_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
