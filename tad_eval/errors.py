"""The exception for invalid user input, and helpers that format its messages."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice

_MAX_LISTED_ITEMS = 5
_OOM_MESSAGES = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


class TadError(ValueError):
    """An error that the user can fix. `tad-eval` prints its message without a traceback."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has `OutOfMemoryError`, but the CUDA libraries and the CPU allocator raise a plain `RuntimeError`."""
    return type(error).__name__ == "OutOfMemoryError" or any(message in str(error) for message in _OOM_MESSAGES)


def format_first_items(items: Collection[object]) -> str:
    suffix = f" and {len(items) - _MAX_LISTED_ITEMS:,} more" if len(items) > _MAX_LISTED_ITEMS else ""
    return ", ".join(map(str, islice(items, _MAX_LISTED_ITEMS))) + suffix


def create_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> TadError:
    choices = sorted(valid_names)
    matches = get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(choices)}."
    return TadError(f"Unknown {category} {name!r}. {hint}")


def create_missing_extra_error(feature: str, extra: str) -> TadError:
    return TadError(f'{feature} requires the extra {extra!r}. In your tad-eval checkout, run: pip install ".[{extra}]"')
