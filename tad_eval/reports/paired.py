"""Paired tests between runs on the same questions. Imports no torch."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tad_eval.audio.conditions import NO_PERTURBATION
from tad_eval.errors import TadError, create_unknown_name_error, format_first_items
from tad_eval.metrics.statistics.cluster_sums import factorize_clips
from tad_eval.metrics.statistics.resampling import (
    ClusterBootstrap,
    Difference,
    Estimate,
    apply_holm_correction,
    run_paired_tests,
)
from tad_eval.metrics.yes_no import get_ranking_label_column
from tad_eval.reports.leaderboard.selection import (
    LoadedRun,
    get_group_setting,
    get_judge_name,
    group_by_seed,
    list_seed_names,
    load_distinct_runs,
)
from tad_eval.reports.rendering.glossary import DIFFERENCES_NOTE, describe_metric
from tad_eval.reports.rendering.tables import TEST_COLUMNS, Column, Table, get_test_cells
from tad_eval.storage.reader import Run, find_runs, get_stored_scores

_NAME_KEYS = ("model", "method", "prompt", "protocol")
# Runs that differ only in their seeds, and are tested as their mean.
SeedGroup = list[LoadedRun]


def paired_test(first: str | PathLike[str], second: str | PathLike[str], metric: str | None = None) -> pd.DataFrame:
    """Return one row for each pair of runs: the score of `first` minus that of `second`, its 95% interval and p-values.

    `first` and `second` are paths, optionally followed by conditions, as in "results,method=tad:1".
    """
    first_runs = _select_runs(first)
    second_runs = _select_runs(second)
    if not (pairs := _match_runs(first_runs, second_runs)):
        first_tasks, second_tasks = (
            format_first_items(sorted({_describe_inputs(group[0]) for group in groups}))
            for groups in (first_runs, second_runs)
        )
        raise TadError(
            "No two different runs answer the same questions on the same audio, with the same judge if any. "
            f"{first} has {first_tasks}; {second} has {second_tasks}."
        )
    results = pd.DataFrame([_test_pair(*pair, metric) for pair in pairs])
    results["p_holm"] = apply_holm_correction(results["p"].tolist())
    return results.sort_values(["task", "perturbation", *_NAME_KEYS], ignore_index=True)


def create_paired_table(results: pd.DataFrame) -> Table:
    """Return the output of `paired_test` as a table, in which each run is named by the keys that vary."""
    keys = (*_NAME_KEYS, "seed")
    varied_keys = [key for key in keys if pd.concat([results[key], results[f"minus_{key}"]]).nunique() > 1]
    # A key that is equal within every pair has its own column.
    shared_keys = [key for key in varied_keys if results[key].equals(results[f"minus_{key}"])]
    differing_keys = [key for key in varied_keys if key not in shared_keys] or ["model"]
    rows: Any = results.to_dict("records")
    for row in rows:
        for column, prefix in {"first": "", "second": "minus_"}.items():
            names = {key: row[prefix + key] for key in differing_keys if row[prefix + key]}
            row[column] = ", ".join(
                name if key in ("model", "method") else f"{key} {name}" for key, name in names.items()
            )
        row |= get_test_cells(Difference(Estimate(row["difference"], row["low"], row["high"]), row["p"], row["p_holm"]))
        conditions = [
            f"{key}: {row[key]}" for key in ("perturbation", "judge") if row[key] not in ("", NO_PERTURBATION)
        ]
        conditions += ["partial"] if row["partial"] else []
        task = f"{row['task']} ({'; '.join(conditions)})" if conditions else row["task"]
        row["section"] = f"{task}: {row['metric_description']}"
    columns = [Column(key, key.capitalize()) for key in shared_keys]
    columns += [Column("first", "A"), Column("second", "B")]
    columns += [Column("score", "Score of A", "score"), Column("minus_score", "Score of B", "score"), *TEST_COLUMNS]
    note = f"Differences are A minus B. {DIFFERENCES_NOTE} Holm's correction covers the rows of this table."
    return Table("test", "Paired tests, clustered by clip", note, columns, rows)


def _get_names(group: SeedGroup) -> dict[str, str]:
    loaded = group[0]
    names = (loaded.model_name, get_group_setting(group), loaded.prompt_name, loaded.protocol_name)
    return {
        "task": loaded.run.task,
        "perturbation": loaded.perturbation_name,
        "judge": get_judge_name(loaded.run),
        **dict(zip(_NAME_KEYS, names, strict=True)),
        "seed": " ".join(list_seed_names(group)),
    }


def _describe_inputs(loaded: LoadedRun) -> str:
    details = [f"{len(loaded.rows):,} rows"]
    if loaded.perturbation_name != NO_PERTURBATION:
        details.append(f"perturbation {loaded.perturbation_name}")
    if judge_name := get_judge_name(loaded.run):
        details.append(f"judge {judge_name}")
    return f"{loaded.run.task} ({', '.join(details)})"


def _get_inputs_key(group: SeedGroup) -> tuple[str, str, str]:
    return group[0].questions_hash, group[0].perturbation_name, get_judge_name(group[0].run)


def _select_runs(selector: str | PathLike[str]) -> list[SeedGroup]:
    path, *conditions = [str(selector)] if Path(selector).exists() else str(selector).split(",")
    runs = load_distinct_runs(find_runs([Path(path)]))[0]
    if not runs:
        raise TadError(f"The runs in {path} have no evidence or samples file. Run lm_eval with --log_samples.")
    for key, _, value in (condition.partition("=") for condition in conditions):
        if key not in _get_names(runs[:1]):
            raise create_unknown_name_error("condition", key, _get_names(runs[:1]))
        # A condition may name a whole group or one of its runs.
        groups = group_by_seed(runs)
        groups += [[run] for run in runs]
        if value not in (known_values := {_get_names(group)[key] for group in groups}):
            raise create_unknown_name_error(f"{key} in {path}:", value, known_values)
        runs = list(dict.fromkeys(run for group in groups if _get_names(group)[key] == value for run in group))
    return group_by_seed(runs)


def _is_comparable(first: SeedGroup, second: SeedGroup) -> bool:
    # An imported run records no audio fingerprint, so it matches any.
    audio_fingerprints = {group[0].run.task_metadata.audio_fingerprint for group in (first, second)} - {None}
    has_same_inputs = _get_inputs_key(first) == _get_inputs_key(second) and len(audio_fingerprints) < 2
    first_files, second_files = ({loaded.run.file.resolve() for loaded in group} for group in (first, second))
    return has_same_inputs and first_files != second_files


def _match_runs(first_runs: Sequence[SeedGroup], second_runs: Sequence[SeedGroup]) -> list[tuple[SeedGroup, SeedGroup]]:
    """Pair comparable runs. Where both sides have several values of one of `_NAME_KEYS`, only equal ones are paired."""
    pairs = []
    for first in first_runs:
        peers = [run for run in first_runs if _get_inputs_key(run) == _get_inputs_key(first)]
        candidates = [run for run in second_runs if _is_comparable(first, run)]
        for key in _NAME_KEYS:
            matches = [run for run in candidates if _get_names(run)[key] == _get_names(first)[key]]
            if matches or all(len({_get_names(run)[key] for run in runs}) > 1 for runs in (peers, candidates)):
                candidates = matches
        pairs += [(first, second) for second in candidates]
    return pairs


def _validate_custom_metric(label: str, runs: Sequence[Run]) -> None:
    """If `label` is a custom metric's, all of `runs` must have its rows' values, from the same code."""
    versions = set()
    for run in runs:
        metadata = run.task_metadata
        metric = next((metric for metric in metadata.custom_metrics.values() if metric.label == label), None)
        if metric and not metric.is_mean:
            raise TadError(f"{label} on {run.task} has no paired test, since it is not the mean of its rows' values.")
        if not metric and label in get_stored_scores(run) and label not in metadata.metrics:
            raise TadError(f"{run.file} does not store the rows' values of {label}. Run {run.task} again.")
        versions.add(metric and metric.version)
    if len(versions) > 1:
        raise TadError(f"These runs of {runs[0].task} do not have the same version of {label}. Run them again.")


def _test_pair(first: SeedGroup, second: SeedGroup, metric: str | None) -> dict[str, Any]:
    run = first[0].run
    rows = first[0].rows
    metric = run.task_scorer.get_label(metric) if metric else run.task_scorer.get_ranking_metric(rows)
    _validate_custom_metric(metric, [loaded.run for loaded in (*first, *second)])
    clip_keys = run.get_public_clip_names(factorize_clips(rows)[1])
    bootstrap = ClusterBootstrap([clip_keys])

    def resample_run(loaded: LoadedRun) -> np.ndarray:
        # A bundle anonymizes local clip names.
        sums = loaded.run.task_scorer.compute_cluster_sums(loaded.rows.assign(audio=rows["audio"]))
        if metric not in sums.metrics:
            raise create_unknown_name_error(f"metric to test on {run.task}:", metric, sums.metrics)
        return sums.metrics[metric](bootstrap.compute_totals(clip_keys, sums.sums))

    first_scores, second_scores = (np.mean(list(map(resample_run, group)), axis=0) for group in (first, second))
    (difference,) = run_paired_tests([first_scores - second_scores], len(clip_keys))
    value, low, high = difference.estimate
    has_corrected_labels = "label_corrected" in rows and get_ranking_label_column(rows) == "label_corrected"
    description = describe_metric(metric, has_corrected_labels, run.task_scorer.is_higher_better(metric))
    return (
        _get_names(first)
        | {f"minus_{key}": _get_names(second)[key] for key in (*_NAME_KEYS, "seed")}
        | {"partial": run.is_partial, "metric": metric, "metric_description": description.full_title}
        | {"score": first_scores[0], "minus_score": second_scores[0]}
        | {"difference": value, "low": low, "high": high, "p": difference.p}
    )
