"""Converts scores to the formats of Every Eval Ever (EEE) and of the Hugging Face Hub."""

import json
from collections.abc import Sequence
from math import isnan
from typing import Any

from huggingface_hub import EvalResultEntry, eval_result_entries_to_yaml

from tad_eval import fingerprints
from tad_eval.metrics.statistics.cluster_sums import Score
from tad_eval.paths import sanitize_file_name
from tad_eval.reports.answer_types import REPORT_SPECS
from tad_eval.storage.reader import Run, get_stored_scores

_EEE_SCHEMA_VERSION = "0.3.0"
_MAX_MODEL_NAME_LENGTH = 72
# EEE's standard ids. F1, precision and recall take No as the positive class, so they stay in tad-eval's namespace.
_EEE_METRIC_IDS = {"acc": "accuracy", "auc": "auroc"}


def get_eee_model_id(run: Run, organization: str, bundle_format: int) -> str:
    """Return the model's id in EEE, DEVELOPER/MODEL, which is also its directory there.

    The datastore joins scores by this id, so it includes the decoding method.
    """
    if bundle_format < 4:  # earlier bundles must still verify
        return run.name
    developer, _, model = run.name.rpartition("/")
    if not developer and organization.lower() != "unknown":
        developer = organization
    if run.metadata.setting != "default":
        model += f"--{run.metadata.setting}"
    # The hash keeps a truncated name unique.
    suffix = f"-{fingerprints.hash_json(model)[:6]}" if len(model) > _MAX_MODEL_NAME_LENGTH else ""
    model = sanitize_file_name(model[:_MAX_MODEL_NAME_LENGTH]) + suffix
    return f"{sanitize_file_name(developer) or 'independent'}/{model}"


def create_eee_record(runs: Sequence[Run], organization: str, bundle_format: int) -> dict[str, Any]:
    """`runs` are from one results file."""
    metadata = runs[0].metadata
    timestamp = str(runs[0].results["date"])
    details = _stringify_values(metadata.to_dict()) | {
        "deployment_type": "unknown" if runs[0].is_imported or metadata.engine == "server" else "self_deployed",
        "model_availability": "unknown",
    }
    model_id = get_eee_model_id(runs[0], organization, bundle_format)
    has_method = bundle_format >= 4 and metadata.setting != "default"
    name = f"{runs[0].name} with {metadata.setting}" if has_method else runs[0].name
    return {
        "schema_version": _EEE_SCHEMA_VERSION,
        "evaluation_id": f"tad-eval/{model_id.replace('/', '_')}/{timestamp}",
        "retrieved_timestamp": timestamp,
        "source_metadata": {
            "source_name": "tad-eval",
            "source_type": "evaluation_run",
            "source_organization_name": organization,
            "evaluator_relationship": "other",
        },
        "eval_library": {"name": "tad-eval", "version": (metadata.versions or {}).get("tad-eval", "unknown")},
        "model_info": {"name": name, "id": model_id, "additional_details": details},
        "evaluation_results": [
            _create_eee_result(run, metric, score, bundle_format)
            for run in runs
            for metric, score in get_stored_scores(run).items()
            if not isnan(score.value)
        ],
    }


def create_hub_results(runs: Sequence[Run], benchmark_id: str) -> list[dict[str, Any]]:
    """Return each run's ranking metric, since a Hub entry has only one value."""
    entries = []
    for run in runs:
        rows = run.read_rows()
        metric = run.task_scorer.get_ranking_metric(rows)
        # The task's metric_list may omit it.
        score = get_stored_scores(run).get(metric) or run.task_scorer.compute_scores(rows)[metric]
        notes = f"{metric}, {run.metadata.setting}" + (", forced choice" if run.is_forced_choice else "")
        notes += f", {run.protocol.full_label}" if run.protocol.model_fields_set else ""
        entries.append(EvalResultEntry(dataset_id=benchmark_id, task_id=run.task, value=score.value, notes=notes))
    return eval_result_entries_to_yaml(entries)


def _stringify_values(record: dict[str, Any]) -> dict[str, str]:
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in record.items()}


def _create_eee_result(run: Run, metric: str, score: Score, bundle_format: int) -> dict[str, Any]:
    source = run.task_metadata.source
    origin = {"source_type": "hf_dataset", "hf_repo": source["name"]} if source.get("hub") else {"source_type": "other"}
    uncertainty: dict[str, Any] = {"num_samples": run.row_count}
    if not isnan(score.stderr):
        uncertainty["standard_error"] = {"value": score.stderr, "method": "jackknife over clips"}
    # Earlier bundles use the metric's name as its id, and must still verify.
    metric_id = _EEE_METRIC_IDS.get(metric, f"tad_eval.{metric}") if bundle_format >= 3 else metric
    details = _stringify_values(run.task_metadata.to_dict() | {"generation": run.generation_kwargs})
    # The datastore compares the scores that have one name.
    name = f"{run.task} ({run.protocol.label})" if run.protocol.model_fields_set else run.task
    return {
        "evaluation_result_id": f"{name}/{metric}",
        "evaluation_name": name,
        "source_data": {"dataset_name": source["name"], **origin},
        "metric_config": {
            "metric_id": metric_id,
            "metric_name": metric,
            "evaluation_description": REPORT_SPECS[run.answer_type].description,
            "lower_is_better": run.results["higher_is_better"][run.task].get(metric) is False,
            "score_type": "continuous",
            "min_score": 0,
            "max_score": "Infinity" if metric == "words" else 1,
        },
        "score_details": {"score": score.value, "uncertainty": uncertainty},
        "generation_config": {"additional_details": details},
    }
