"""Writes a run's results, evidence and samples files, so that a run is complete and is stored once."""

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tad_eval import fingerprints
from tad_eval.audio.references import SILENCE
from tad_eval.methods.base import Method
from tad_eval.methods.registry import is_builtin
from tad_eval.storage.schema import RESULTS_FORMAT, ModelMetadata, RunMetadata

_RECORDED_PACKAGES = ("tad-eval", "lm-eval", "transformers", "torch", "datasets", "av", "soxr")
# For each task, the hashes of its evidence file and, if the run has samples, its samples file.
Checksums = dict[str, list[str]]


class TaskFiles(NamedTuple):
    """The content of one task's data files."""

    evidence: bytes
    # None if no samples file is written.
    sample_lines: Iterable[bytes] | None


class StoredRun(NamedTuple):
    results_file: Path
    # Whether no later run has the same inputs. Reports treat the latest run as the current one.
    is_latest: bool

    def has_samples(self, task_names: Iterable[str]) -> bool:
        return any(_list_data_files(self.results_file, name, True)[-1].exists() for name in task_names)


@cache
def _get_package_versions() -> dict[str, str]:
    return {package: version(package) for package in _RECORDED_PACKAGES}


def create_run_metadata(
    model_name: str, method: Method, model_metadata: ModelMetadata, display_name: str | None = None
) -> RunMetadata:
    """`display_name` is the user's `name=`, which replaces `model_name`."""
    metadata = RunMetadata(format=RESULTS_FORMAT, name=model_name, setting=method.label, **method.settings)
    metadata = metadata.merge(model_metadata)
    metadata.versions = _get_package_versions()
    if not is_builtin(type(method)):
        metadata.parameters = method.list_parameter_names()
    # A reader takes a built-in method's reference from its parameter, or else assumes silence.
    if not is_builtin(type(method)) or (
        "reference" not in method.settings and method.resolved_references != (SILENCE,)
    ):
        metadata.references = [reference.name for reference in method.resolved_references]
    if display_name:
        metadata.name = display_name
        metadata.published_as = display_name
    return metadata


def find_stored_run(directory: Path, inputs_id: str, run_id: str) -> StoredRun | None:
    """Return the run in `directory` with `run_id`, which starts with `inputs_id`."""
    results_file = None
    is_latest = False
    for file in sorted(directory.glob("results_*.json"), key=lambda file: file.stat().st_mtime_ns):
        content = file.read_bytes()
        if inputs_id.encode() in content:
            is_latest = run_id.encode() in content
            results_file = file if is_latest else results_file
    return StoredRun(results_file, is_latest) if results_file else None


def is_intact(results_file: Path, task_names: Iterable[str], with_samples: bool) -> bool:
    """Return whether the run's files are those whose checksums `results_file` records."""
    try:
        expected = json.loads(results_file.read_bytes())["config"]["file_checksums"]
        files_by_task = {name: _list_data_files(results_file, name, with_samples) for name in task_names}
        return _compute_checksums(files_by_task) == expected
    except (ValueError, KeyError, TypeError, FileNotFoundError):
        return False


def write_run_files(
    directory: Path,
    contents_by_task: Mapping[str, TaskFiles],
    write_results: Callable[[Path, Checksums], Path],
    replaced_file: Path | None,
) -> Path:
    """Write a run into `directory`, in place of the run of `replaced_file` if given. Return its results file.

    `write_results` writes the results into the temporary directory that it receives, and returns their file.
    """
    with tempfile.TemporaryDirectory(dir=directory, prefix=".writing-") as temporary_directory:
        # lm-eval chooses the timestamp only when it writes the results, which hold these files' checksums.
        placeholder = Path(temporary_directory, "results_pending.json")
        files_by_task = {}
        for task_name, (evidence, sample_lines) in contents_by_task.items():
            files = files_by_task[task_name] = _list_data_files(placeholder, task_name, sample_lines is not None)
            files[0].write_bytes(evidence)
            if sample_lines is not None:
                with files[1].open("wb", buffering=2**20) as stream:
                    stream.writelines(sample_lines)
        written_file = write_results(placeholder.parent, _compute_checksums(files_by_task))
        results_file = replaced_file or directory / written_file.name
        moves = [
            (source, target)
            for task_name, sources in files_by_task.items()
            for source, target in zip(sources, _list_data_files(results_file, task_name, True), strict=False)
        ]
        try:
            for source, target in moves:
                source.replace(target)
            # The results file moves last, so a run that has one is complete.
            return written_file.replace(results_file)
        finally:
            if not results_file.exists():  # after an error or Ctrl-C
                for _, target in moves:
                    target.unlink(missing_ok=True)


def _list_data_files(results_file: Path, task_name: str, with_samples: bool) -> list[Path]:
    """Return the evidence file of one task of a run, followed by its samples file if `with_samples`."""
    suffix = f"{task_name}_{results_file.stem.removeprefix('results_')}"
    names = [f"evidence_{suffix}.parquet", *([f"samples_{suffix}.jsonl"] if with_samples else [])]
    return list(map(results_file.with_name, names))


def _compute_checksums(files_by_task: Mapping[str, list[Path]]) -> Checksums:
    return {name: list(map(fingerprints.hash_file, files)) for name, files in files_by_task.items()}
