"""Writes a submission bundle: results and evidence without local details, and the external leaderboards' files."""

import dataclasses
import json
import logging
import uuid
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml

from tad_eval import fingerprints
from tad_eval.errors import TadError, format_first_items
from tad_eval.paths import sanitize_file_name, write_atomically
from tad_eval.storage.evidence import write_evidence
from tad_eval.storage.migrations import migrate_run, replace_column
from tad_eval.storage.reader import Run, find_runs, get_public_name, get_stored_scores, validate_single_model
from tad_eval.storage.schema import SUBMISSION_FORMAT, TaskMetadata
from tad_eval.submissions.exports import create_eee_record, create_hub_results, get_eee_model_id

log = logging.getLogger(__name__)

MANIFEST_FILE_NAME = "submission.json"
_PRIVATE_FIELDS = ("base_url", "served_model")


def write_submission(
    path: Path,
    output_directory: Path,
    name: str | None = None,
    organization: str = "unknown",
    benchmark_id: str | None = None,
) -> list[Run]:
    """Bundle the runs under `path`, and return them. `name` replaces the model's name."""
    runs = _select_submittable_runs(validate_single_model(find_runs([path])))
    if partial_runs := [f"{run.task} in {run.file}" for run in runs if run.is_partial]:
        raise TadError(f"A partial run cannot be submitted: {format_first_items(partial_runs)}.")
    for run in runs:
        if not get_stored_scores(run).keys() & set(run.task_metadata.metrics):
            raise TadError(
                f"{run.task} in {run.file} has no scores to submit: it was run with --predict_only, "
                "or with no built-in metric."
            )
    runs = [_remove_custom_metrics(migrate_run(run)) for run in runs]
    if output_directory.exists() and any(output_directory.iterdir()):
        raise TadError(f"{output_directory} is not empty. Choose a new directory for --output.")
    with write_atomically(output_directory.resolve()) as bundle:
        bundle.mkdir()
        for group in _group_by_file(runs):
            timestamp = group[0].timestamp
            _write_document(_create_public_results(group, name or runs[0].name), bundle / f"results_{timestamp}.json")
            for run in group:
                write_evidence(_create_public_table(run), bundle / f"evidence_{run.task}_{timestamp}.parquet")
        manifest = {"format": SUBMISSION_FORMAT, "organization": organization, "benchmark_id": benchmark_id}
        _write_document(manifest, bundle / MANIFEST_FILE_NAME)
        for relative_path, content in create_export_files(find_runs([bundle]), manifest).items():
            _write_document(content, bundle / relative_path)
    return runs


def find_exclusion_reason(run: Run) -> str | None:
    """Return why a bundle cannot contain `run`, or None."""
    if perturbation := run.task_metadata.perturbation:
        return f"its audio has the perturbation {perturbation.label}, and leaderboards compare the original audio"
    return "a verifier cannot reproduce its judge" if run.task_metadata.judge else None


def _select_submittable_runs(runs: Sequence[Run]) -> list[Run]:
    reasons = {run: reason for run in runs if (reason := find_exclusion_reason(run))}
    if len(reasons) == len(runs):
        raise TadError(f"{runs[0].task} in {runs[0].file} cannot be submitted, since {reasons[runs[0]]}.")
    for run, reason in reasons.items():
        log.warning("%s in %s is left out, since %s.", run.task, run.file, reason)
    return [run for run in runs if run not in reasons]


def _remove_custom_metrics(run: Run) -> Run:
    """A verifier cannot compute them, so a bundle is not ranked by one either."""
    metadata = run.task_metadata
    names = ["custom_metrics", *(["ranked_by", "main_metric"] if metadata.ranked_by in metadata.custom_metrics else [])]
    fields = {name: value for name, value in metadata.to_dict().items() if name not in names}
    return dataclasses.replace(run, task_metadata=TaskMetadata.model_validate(fields))


def create_export_files(runs: Sequence[Run], manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the content of each file that is derived from the results, by its path in the bundle."""
    files: dict[str, Any] = {}
    for group in _group_by_file(runs):
        model_id = get_eee_model_id(group[0], manifest["organization"], manifest["format"])
        developer, _, model = model_id.rpartition("/")
        directory = f"data/tad-eval/{sanitize_file_name(developer) or 'unknown'}/{sanitize_file_name(model)}"
        record_id = uuid.UUID(fingerprints.hash_json(group[0].file.name), version=4)
        files[f"{directory}/{record_id}.json"] = create_eee_record(group, manifest["organization"], manifest["format"])
    if manifest["benchmark_id"]:
        files[".eval_results/tad-eval.yaml"] = create_hub_results(runs, manifest["benchmark_id"])
    return files


def _group_by_file(runs: Sequence[Run]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.file].append(run)
    return list(groups.values())


def _get_builtin_scores(run: Run) -> dict[str, Any]:
    """Return the stored results without custom metrics, which a verifier cannot compute."""
    keys = {f"{name}{suffix},{run.filter_name}" for name in run.task_metadata.metrics for suffix in ("", "_stderr")}
    return {key: value for key, value in run.results["results"][run.task].items() if key in keys or "," not in key}


def _create_public_results(runs: Sequence[Run], name: str) -> dict[str, Any]:
    """Copy only an allowlist of keys from the results file of `runs`, so that no local detail can leak."""
    results = runs[0].results
    metadata = runs[0].metadata
    public_metadata = {key: value for key, value in metadata.to_dict().items() if key not in _PRIVATE_FIELDS}
    if metadata.base_model is not None:
        public_metadata["base_model"] = get_public_name(metadata.base_model, metadata.weights)
    per_task_keys = ("versions", "n-shot", "higher_is_better", "n-samples")
    return {key: {run.task: results[key][run.task] for run in runs} for key in per_task_keys} | {
        "results": {run.task: _get_builtin_scores(run) for run in runs},
        "configs": {
            run.task: {
                "task": run.task,
                "generation_kwargs": run.generation_kwargs,
                "metadata": {"tad_eval": run.task_metadata.to_dict()},
            }
            for run in runs
        },
        "config": {
            "model": results["config"]["model"],
            "model_args": {"pretrained": name},
            "tad_eval": public_metadata | {"name": name, "published_as": name},
        },
        "model_name": name,
        "date": results["date"],
    }


def _create_public_table(run: Run) -> pa.Table:
    table = run.read_table()
    clip_names = table["audio"].unique().to_pylist()
    public_names = dict(zip(clip_names, run.get_public_clip_names(clip_names), strict=True))
    return replace_column(table, "audio", [public_names[name] for name in table["audio"].to_pylist()])


def _write_document(content: Any, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    text = yaml.safe_dump(content, sort_keys=False) if file.suffix == ".yaml" else json.dumps(content, indent=2)
    file.write_text(text, encoding="utf-8")
