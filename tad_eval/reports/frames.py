"""Loads stored runs as two DataFrames in long format. Imports no torch."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from tad_eval.reports.leaderboard import selection
from tad_eval.storage.reader import Run, find_runs, get_stored_scores


class Results(NamedTuple):
    # One row for each run and metric.
    scores: pd.DataFrame
    # One row for each run and question.
    answers: pd.DataFrame


def load_results(*paths: str | PathLike[str]) -> Results:
    """Return every run under `paths`, named as in a report. A run made without --log_samples has only scores."""
    runs = find_runs(list(map(Path, paths)))
    model_names = {loaded.run: loaded.model_name for loaded in selection.load_distinct_runs(runs)[0]}
    model_names |= {run: selection.get_model_name(run, runs) for run in runs if not run.data_files}
    scores = []
    answers = []
    for run, model_name in model_names.items():
        run_columns = _get_run_columns(run, model_name, runs)
        for metric, score in get_stored_scores(run).items():
            scores.append(run_columns | {"metric": metric, "value": score.value, "stderr": score.stderr})
        if run.data_files:
            rows = run.read_table().to_pandas(types_mapper=_get_list_dtype).rename(columns={"object": "sound"})
            answers.append(pd.concat([pd.DataFrame(run_columns, index=rows.index), rows], axis=1))
    return Results(pd.DataFrame(scores), pd.concat(answers, ignore_index=True) if answers else pd.DataFrame())


def _get_run_columns(run: Run, model_name: str, all_runs: Sequence[Run]) -> dict[str, Any]:
    return {
        "model": model_name,
        "method": selection.get_setting_name(run, all_runs),
        "prompt": selection.get_prompt_name(run),
        "protocol": selection.get_protocol_name(run, all_runs),
        "perturbation": selection.get_perturbation_name(run, all_runs),
        "judge": selection.get_judge_name(run),
        "seed": run.protocol.seed_label,
        "task": run.task,
        "source": selection.get_source_name(run, all_runs),
        "partial": run.is_partial,
        "run": run.file.name,
    }


def _get_list_dtype(arrow_type: pa.DataType) -> pd.ArrowDtype | None:
    # With one NumPy array for each row, the logits would take ten times the memory.
    return pd.ArrowDtype(arrow_type) if pa.types.is_list(arrow_type) else None
