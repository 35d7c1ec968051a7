"""Locates the package data and the user's cache, and writes files atomically."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent
# tasks/ and templates/ are inside the package in a wheel, and next to it in a checkout.
_DATA_DIRECTORY = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "tasks").is_dir() else _PACKAGE_DIRECTORY.parent
TASKS_DIRECTORY = _DATA_DIRECTORY / "tasks"
TEMPLATES_DIRECTORY = _DATA_DIRECTORY / "templates"


def sanitize_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip("._")[:80]


def get_cache_directory(name: str) -> Path:
    root = os.environ.get("TAD_EVAL_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tad-eval")
    directory = Path(root, name).expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `target` unless the block raises."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".writing-") as temporary_directory:
        temporary_path = Path(temporary_directory, target.name)
        yield temporary_path
        temporary_path.replace(target)
