"""Stores the durations of valid clips by content hash, so that later runs need not decode a clip to validate it."""

from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tad_eval.paths import get_cache_directory, write_atomically


def read_duration(clip_id: str) -> float | None:
    """Return the seconds that `write_duration` stored, or None."""
    try:
        return float(_get_duration_file(clip_id).read_text())
    except (OSError, ValueError):
        return None


def write_duration(clip_id: str, seconds: float) -> None:
    # The cache may be read-only.
    with suppress(OSError), write_atomically(_get_duration_file(clip_id)) as temporary_file:
        temporary_file.write_text(repr(seconds))


def _get_duration_file(clip_id: str) -> Path:
    return get_cache_directory(_get_directory_name()) / clip_id


@cache
def _get_directory_name() -> str:
    """Another release may reject other files."""
    return f"durations/{version('tad-eval')}-av{version('av')}"
