"""Replaces an earlier report's files in the output directory, and preserves all other files."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tad_eval import fingerprints
from tad_eval.errors import TadError, format_first_items
from tad_eval.paths import sanitize_file_name

_MANIFEST_FILE_NAME = ".report-files"


def create_slug(name: str) -> str:
    """Return an ASCII file name that depends only on `name`, and is unique even on a case-insensitive file system."""
    prefix = sanitize_file_name(name).encode("ascii", "ignore").decode()[:60]
    return f"{prefix}-{fingerprints.hash_json(name)[:6]}".lstrip("-.")


class StagingDirectory:
    def __init__(self, path: Path) -> None:
        self._path = path
        # The hash of each file, by its relative path.
        self.file_hashes: dict[str, str] = {}

    def write_file(self, name: str, content: str | bytes) -> str:
        """Return `name`, which is also the file's URL relative to the page."""
        encoded = content.encode(errors="replace") if isinstance(content, str) else content
        file = self._path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(encoded)
        self.file_hashes[name] = fingerprints.hash_bytes(encoded)
        return name


@contextmanager
def stage_report_files(output_directory: Path) -> Iterator[StagingDirectory]:
    """Yield a directory whose files replace the earlier report in `output_directory` when the block ends.

    Raises TadError, with nothing changed, if that would overwrite a file that no report wrote or that was edited since.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise TadError(f"{output_directory} is a file, but --output must be a directory.")
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory, prefix=".writing-") as temporary_directory:
        staging_directory = StagingDirectory(Path(temporary_directory))
        yield staging_directory
        _publish_files(Path(temporary_directory), output_directory, staging_directory.file_hashes)


def _publish_files(staging_directory: Path, output_directory: Path, file_hashes: dict[str, str]) -> None:
    earlier_names = _find_unmodified_files(output_directory)
    conflicts = [name for name in file_hashes if name not in earlier_names and os.path.lexists(output_directory / name)]
    if conflicts:
        raise TadError(
            f"The report would overwrite {len(conflicts):,} files in {output_directory} that it did not write, or that "
            f"were edited: {format_first_items(conflicts)}. Move them, or choose another --output."
        )
    # An earlier report may contain models that are withdrawn, or audio that must not be published.
    for name in earlier_names:
        (output_directory / name).unlink()
    # The manifest is written first, so that the next report also clears an interrupted one.
    lines = (json.dumps([name, file_hash]) + "\n" for name, file_hash in file_hashes.items())
    (output_directory / _MANIFEST_FILE_NAME).write_text("".join(lines))
    for name in file_hashes:
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / name).replace(output_directory / name)


def _find_unmodified_files(output_directory: Path) -> set[str]:
    """Return the names of the earlier report's files that are still as it wrote them."""
    manifest = output_directory / _MANIFEST_FILE_NAME
    resolved_directory = output_directory.resolve()
    names = set()
    for line in manifest.read_text().splitlines() if manifest.exists() else []:
        entry = json.loads(line)
        # Release 0.2.0 listed names without hashes.
        name, file_hash = (entry, None) if isinstance(entry, str) else entry
        file = output_directory / name
        is_inside = file.is_file() and file.parent.resolve().is_relative_to(resolved_directory)
        if is_inside and file_hash in (None, fingerprints.hash_file(file)):
            names.add(name)
    return names
