"""Resolves the audio cells of a data set to clip names and clips."""

import glob
import os
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import snapshot_download

from tad_eval.audio.clip import Clip
from tad_eval.audio.directories import find_files, load_clips_by_path
from tad_eval.benchmarks.loaders import hub
from tad_eval.benchmarks.questions import normalize_clip_name
from tad_eval.downloads import is_cached, log_download_size
from tad_eval.errors import TadError, format_first_items
from tad_eval.paths import get_cache_directory


class AudioCells:
    """A cell is a path, embedded audio, or an array with its sampling rate. A row has one cell or a list of them."""

    def __init__(
        self, rows: Sequence[Any], directories: list[Path], repository: str | None = None, is_published: bool = False
    ) -> None:
        """A relative path is resolved against `directories`, and then against the Hub's `repository`."""
        self._directories = directories
        self._repository = repository
        self._is_published = is_published
        self._array_clips: dict[str, Clip] = {}
        cells_by_row = [list(row) or [None] if isinstance(row, list | tuple) else [row] for row in rows]
        row_indices = [index for index, row_cells in enumerate(cells_by_row) for _ in row_cells]
        cells = [_normalize_cell(cell) for row_cells in cells_by_row for cell in row_cells]
        embedded = {index: cell for index, cell in enumerate(cells) if _has_key(cell, "file")}
        names = _name_embedded_cells(embedded)
        self._cached_files = {names[index]: cell["file"] for index, cell in embedded.items()}

        # `datasets` makes the paths of an audiofolder absolute, but clip names must not depend on the machine.
        others = {index: cell for index, cell in enumerate(cells) if index not in embedded}
        paths = {index: cell["path"] for index, cell in others.items() if _has_key(cell, "path")}
        if paths and all(map(os.path.isabs, paths.values())):
            self._directories = [Path(os.path.commonpath([Path(path).parent for path in set(paths.values())]))]
            paths = {index: os.path.relpath(path, self._directories[0]) for index, path in paths.items()}
        names |= {index: self._name_cell(cell, row_indices[index]) for index, cell in (others | paths).items()}
        ordered_names = (names[index] for index in range(len(cells)))
        # The names of each row's clips. That of a blank cell is empty.
        self.names = [tuple(islice(ordered_names, len(row_cells))) for row_cells in cells_by_row]

    def _name_cell(self, cell: Any, row_index: int) -> str:
        if isinstance(cell, str | Path):
            return normalize_clip_name(str(cell)) if cell else ""
        if _has_key(cell, "array") and _has_key(cell, "sampling_rate"):
            clip = Clip.from_array(cell["array"], cell["sampling_rate"], f"row {row_index}")
            return self._array_clips.setdefault(clip.id, clip).id
        if cell is None or isinstance(cell, Mapping):
            return ""  # `find_question_error` reports it
        raise TadError(f"doc_to_audio must return paths or clips, but returns {cell!r:.60} for row {row_index}.")

    def load_clips(self, names: Collection[str]) -> dict[str, Clip]:
        clips = {name: self._array_clips[name] for name in names if name in self._array_clips}
        for name in filter(self._cached_files.__contains__, names):
            clips[name] = hub.load_cached_clip(self._cached_files[name], name, self._is_published)
        return clips | self._load_paths([name for name in names if name not in clips])

    def _load_paths(self, paths: list[str]) -> dict[str, Clip]:
        if len(self._directories) == 1 and not self._repository:
            return load_clips_by_path(self._directories[0], paths)
        # For each path, the matching files and their base directories.
        matches: dict[str, dict[Path, Path]] = {path: {} for path in paths}
        for directory in self._directories:
            for path, files in find_files(directory, paths).items():
                if files:
                    matches[path][files[0].resolve()] = directory
        if ambiguous := [" and ".join(map(str, files)) for files in matches.values() if len(files) > 1]:
            raise TadError(f"Audio paths match several files: {format_first_items(ambiguous)}. Set audio_dir.")
        clips: dict[str, Clip] = {}
        for directory in self._directories:
            clips |= load_clips_by_path(directory, [path for path in paths if directory in matches[path].values()])
        missing = [path for path in paths if not matches[path]]
        if self._repository and missing:
            clips |= load_clips_by_path(_download_files(self._repository, missing), missing)
        return clips


def _normalize_cell(cell: Any) -> Any:
    """Return a decoded cell without its path, and encoded bytes in the form of `hub.read_records`."""
    if isinstance(cell, str):
        return cell
    # `datasets` decodes audio to torchcodec's AudioDecoder, which takes the same two keys.
    if (_has_key(cell, "array") and _has_key(cell, "sampling_rate")) or hasattr(cell, "get_all_samples"):
        return {"array": cell["array"], "sampling_rate": cell["sampling_rate"]}
    return hub.cache_audio(cell, get_cache_directory("clips"))._asdict() if _has_key(cell, "bytes") else cell


def _name_embedded_cells(cells: Mapping[int, Any]) -> dict[int, str]:
    """Name the clips by the file names in `path`, or by their content hashes if a file name has several contents."""
    names = {index: PurePosixPath(cell["path"] or cell["file"]).name for index, cell in cells.items()}
    if len({(names[index], cell["file"]) for index, cell in cells.items()}) > len(set(names.values())):
        return {index: cell["file"].name for index, cell in cells.items()}
    return names


def _download_files(repository: str, paths: list[str]) -> Path:
    # One pattern for each directory and suffix, since every pattern is matched against every file of the repository.
    patterns = sorted({glob.escape(path[: path.rfind("/") + 1]) + f"*{Path(path).suffix}" for path in paths})
    with hub.access_repository(repository):
        if not is_cached(repository, "dataset", paths[0]):
            log_download_size(repository, "dataset", patterns)
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))


def _has_key(cell: Any, key: str) -> bool:
    return isinstance(cell, Mapping) and cell.get(key) is not None
