"""Tests whether a bundle's rows agree with a rerun of the same questions, within floating-point tolerances."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from tad_eval.answers.base import YES_NO
from tad_eval.errors import format_first_items
from tad_eval.metrics.yes_no import get_ranking_label_column
from tad_eval.reports.answer_types import REPORT_SPECS
from tad_eval.storage.reader import Run


class _RerunTolerance(NamedTuple):
    # The mean absolute difference in a margin. A single row's may be five times as large.
    margin: float
    # The fraction of answers that may differ.
    mismatch_rate: float
    long_form_mismatch_rate: float


_TOLERANCES = {
    "float32": _RerunTolerance(0.005, 0.002, 0.02),
    "float16": _RerunTolerance(0.06, 0.02, 0.2),
    "bfloat16": _RerunTolerance(0.4, 0.05, 0.5),
}
# The probability that each test rejects a valid bundle.
_SIGNIFICANCE_LEVEL = 0.001


def find_disagreements(run: Run, submitted: pd.DataFrame, reproduced: pd.DataFrame) -> Iterator[str]:
    """Yield a message for each failed test. `submitted` and `reproduced` have the same questions in the same order."""
    # A server, a function or a quantized model may have the lowest precision.
    dtype = "bfloat16" if run.metadata.quantised else str(run.metadata.dtype)
    tolerance = _TOLERANCES.get(dtype, _TOLERANCES["bfloat16"])
    if run.answer_type == YES_NO:
        yield from _compare_margins(run, submitted, reproduced, tolerance.margin)

    spec = REPORT_SPECS[run.answer_type]
    answer_pairs = zip(submitted[spec.answer_column], reproduced[spec.answer_column], strict=True)
    is_mismatch = np.array([str(first) != str(second) for first, second in answer_pairs])
    max_rate = tolerance.long_form_mismatch_rate if spec.is_long_form else tolerance.mismatch_rate
    if stats.binom.sf(is_mismatch.sum() - 1, len(is_mismatch), max_rate) < _SIGNIFICANCE_LEVEL:
        row_ids = format_first_items(submitted["id"][is_mismatch].tolist())
        yield f"{is_mismatch.sum()} of {len(is_mismatch)} answers differ: ids {row_ids}"
    # A sign test: rounding improves an answer as often as it degrades one.
    gains = spec.compute_row_scores(submitted) - spec.compute_row_scores(reproduced)
    better_count = int((gains > 0).sum())
    changed_count = int((gains != 0).sum())
    if stats.binom.sf(better_count - 1, changed_count, 0.5) < _SIGNIFICANCE_LEVEL:
        yield f"the submitted answer scores higher in {better_count} of the {changed_count} rows whose scores differ"


def _compare_margins(run: Run, submitted: pd.DataFrame, reproduced: pd.DataFrame, tolerance: float) -> Iterator[str]:
    tolerances = {"margin_audio": tolerance, "margin_silent": tolerance}
    # evidence_checks.py derives most methods' `margin` from those two. Here it may sum several branches' errors.
    if run.metadata.method in ("avs", "acd") or run.metadata.method_source is not None:
        tolerances["margin"] = 5 * tolerance
    label_signs = np.where(submitted[get_ranking_label_column(submitted)] == "yes", 1, -1)
    for column, max_mean_error in tolerances.items():
        differences = (submitted[column] - reproduced[column]).to_numpy(float)
        # The plausibility constraint and the gate make a margin discontinuous.
        is_comparable = ~np.isnan(differences) & (np.abs(differences) < 1000)
        if column == "margin":
            is_comparable &= (submitted["gated"].eq(True) == reproduced["gated"].eq(True)).to_numpy()
        if not is_comparable.any():
            continue
        errors = np.abs(differences[is_comparable])
        biases = (differences * label_signs)[is_comparable]
        critical_bias = stats.norm.isf(_SIGNIFICANCE_LEVEL) * biases.std() / np.sqrt(len(biases))
        if errors.mean() > max_mean_error or errors.max() > 5 * max_mean_error:
            yield f"{column} differs by {errors.mean():.3f} on average and by up to {errors.max():.3f}"
        elif biases.mean() > max(max_mean_error / 4, critical_bias):
            yield f"{column} is biased toward the labels, by {biases.mean():.3f} on average"
