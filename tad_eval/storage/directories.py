"""The output directories of runs. Two models never share a directory, even if they share a name."""

import json
import re
from pathlib import Path

from tad_eval import fingerprints
from tad_eval.storage.reader import get_model_identity
from tad_eval.storage.schema import RunMetadata

_RESERVED_NAMES = ("cache", "report", "")


def get_model_directory(output_directory: Path, metadata: RunMetadata) -> Path:
    """Return `output_directory`/NAME for the first model with a name, and NAME-HASH for later ones."""
    name = _sanitize_directory_name(metadata.name)
    identity = get_model_identity(metadata)
    suffixed_directory = output_directory / f"{name or 'model'}-{fingerprints.hash_json(identity)[:8]}"
    if name.lower() in _RESERVED_NAMES or suffixed_directory.exists():
        return suffixed_directory
    for file in (output_directory / name).rglob("results_*.json"):
        try:
            existing = RunMetadata.model_validate(json.loads(file.read_bytes())["config"]["tad_eval"])
        except (ValueError, KeyError, OSError):  # another program's file, or one that is being written
            continue
        return output_directory / name if get_model_identity(existing) == identity else suffixed_directory
    return output_directory / name


def get_run_directory(output_directory: Path, metadata: RunMetadata) -> Path:
    setting_name = _sanitize_directory_name(metadata.setting.replace(":", "_"))
    return get_model_directory(output_directory, metadata) / setting_name


def _sanitize_directory_name(name: str) -> str:
    """Apply lm-eval's rule for a model's directory name."""
    return re.sub(r"""["<>:/|\\?*\[\]\x00-\x1f]+""", "__", name).lstrip("._")[-150:]
