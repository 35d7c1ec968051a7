"""Finds audio files in a directory, by the names that tables and local copies of the benchmarks use."""

import operator
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path, PurePosixPath

from tad_eval.audio.clip import MISSING_FILE_ERROR, Clip
from tad_eval.audio.decoding import AUDIO_SUFFIXES
from tad_eval.errors import TadError, format_first_items

_AUDIOCAPS_ID = re.compile(r"Y[\w-]{11}")
# A YouTube id may itself start with Y and contain underscores, so a stem is matched with and without the prefix.
# Download tools append the start time, or the start and end times.
_AUDIOCAPS_STEMS = [re.compile(rf"{prefix}([\w-]{{11}})(?:_\d+(?:\.\d+)?){{0,2}}") for prefix in ("", "Y")]


def _normalize_name(name: str) -> str:
    """Table cells are stripped, but some Clotho file names start with a space. macOS stores file names as NFD."""
    return unicodedata.normalize("NFC", name).strip()


def _split_path(name: str) -> tuple[str, ...]:
    """Return the normalized directory names, followed by the stem."""
    path = PurePosixPath(name)
    stem = path.stem if path.suffix.lower() in AUDIO_SUFFIXES else path.name
    return tuple(map(_normalize_name, (*path.parent.parts, stem)))


def find_files(directory: Path, names: Iterable[str]) -> dict[str, list[Path]]:
    """Return the matching files for each of `names`, which are paths relative to `directory`."""

    @cache
    def index_directory(parent: Path) -> dict[str, list[Path]]:
        files = defaultdict(list)
        if os.path.isdir(parent):  # noqa: PTH112 (is_dir raises on long names)
            for entry in os.scandir(parent):
                files[_normalize_name(entry.name)].append(parent / entry.name)
        return files

    matches = {}
    for name in names:
        path = directory / name
        matches[name] = sorted(index_directory(path.parent).get(_normalize_name(path.name), []))
        if not matches[name] and os.path.isfile(path):  # noqa: PTH113 (on a case-insensitive file system)
            matches[name] = [path]
    return matches


def load_clips_by_path(directory: Path, names: Iterable[str]) -> dict[str, Clip]:
    """Load the clips at `names`, which are paths relative to `directory`."""
    return _load_clips(find_files(directory, names), MISSING_FILE_ERROR, is_published=False)


def search_clips(directory: Path, names: Iterable[str], is_published: bool = False) -> dict[str, Clip]:
    """Search `directory` recursively for `names`, with any audio suffix."""
    if not directory.is_dir():
        raise TadError(f"audio_dir={directory} is not a directory.")
    files_by_stem: dict[str, list[tuple[list[str], Path]]] = defaultdict(list)
    for parent, _, file_names in os.walk(directory, followlinks=True):
        for file in (Path(parent, name) for name in file_names if Path(name).suffix.lower() in AUDIO_SUFFIXES):
            *parents, stem = _split_path(file.relative_to(directory).as_posix())
            ids = {f"Y{match[1]}" for pattern in _AUDIOCAPS_STEMS if (match := pattern.fullmatch(stem))}
            for alias in {stem} | ids:
                files_by_stem[alias].append((parents, file))

    matches = find_files(directory, names)
    for name, exact_matches in matches.items():
        *expected_parents, stem = _split_path(name)
        is_id = bool(_AUDIOCAPS_ID.fullmatch(stem))
        if is_id or not exact_matches:
            # order/1.wav must not match attribute/1.wav, so one list of parents must be a suffix of the other.
            matches[name] = sorted(
                file
                for parents, file in files_by_stem.get(stem, [])
                if is_id or all(map(operator.eq, reversed(parents), reversed(expected_parents)))
            )
    return _load_clips(matches, f"missing from {directory.name or '.'}/", is_published)


def _load_clips(matches: Mapping[str, list[Path]], missing_error: str, is_published: bool) -> dict[str, Clip]:
    if ambiguous := [f"{name} ({files[0]} and {files[1]})" for name, files in matches.items() if len(files) > 1]:
        raise TadError(f"{len(ambiguous):,} clips match several files: {format_first_items(ambiguous)}. Keep one each.")
    return {
        name: Clip.from_file(files[0], name, is_published) if files else Clip.from_error(name, missing_error)
        for name, files in matches.items()
    }
