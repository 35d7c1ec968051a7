"""Validates all of a run's clips in one pass, before the model's weights are loaded."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tad_eval.audio.clip import Clip
from tad_eval.errors import TadError, format_first_items

# Clips that were cut to a nominal duration often exceed it by a few samples.
_WINDOW_TOLERANCE_SECONDS = 0.1


def validate_clips(clips: Iterable[Clip], window_seconds: float | None, truncate: bool) -> int:
    """Return the number of clips that will be truncated to `window_seconds`."""
    names_by_error: dict[str, list[str]] = defaultdict(list)
    too_long = []
    for clip in dict.fromkeys(clips):
        if clip.error:
            names_by_error[clip.error].append(clip.name)
        elif window_seconds is not None and clip.seconds > window_seconds + _WINDOW_TOLERANCE_SECONDS:
            too_long.append(clip.name)
    lines = [f"  {len(names):,} {error}: {format_first_items(names)}" for error, names in names_by_error.items()]
    if lines:
        lines.append(
            "Fix the files, set their directory with --metadata audio_dir=DIR, "
            "or skip their questions with --metadata missing=skip (the result is then partial)."
        )
    if too_long and not truncate:
        lines += [
            f"  {len(too_long):,} longer than the model's {window_seconds:g} s window: {format_first_items(too_long)}",
            "Truncation may remove the labelled sound. To allow it, set --model_args long_audio=truncate.",
        ]
    if lines:
        raise TadError("\n".join(["Invalid clips:", *lines]))
    return len(too_long)


def validate_clip_durations(clips: Iterable[Clip], window_seconds: float | None, long_audio: str) -> dict[str, Any]:
    """Validate `clips` under the model's `long_audio` option, and return the fields for the run's metadata."""
    truncated_count = validate_clips(clips, window_seconds, truncate=long_audio == "truncate")
    return {"long_audio": long_audio, "clips_truncated": truncated_count}
