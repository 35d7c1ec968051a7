"""Grid search of a method's parameters over a run's logged token logits, scored as a first-step forced choice."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from tad_eval.benchmarks.questions import shuffle_clips
from tad_eval.errors import TadError, create_unknown_name_error
from tad_eval.methods.base import Method
from tad_eval.methods.evidence import compute_finite_margin
from tad_eval.methods.registry import DEFAULT_METHOD
from tad_eval.methods.step import Step, compact_token_sets, create_step
from tad_eval.methods.validation import needs_only_answer_logits
from tad_eval.metrics.confusion_matrix import NO, YES, compute_balanced_accuracy, count_by_clip, encode_answers
from tad_eval.metrics.statistics.cluster_sums import factorize_clips
from tad_eval.metrics.statistics.resampling import ClusterBootstrap, Estimate, compute_percentile_interval
from tad_eval.metrics.yes_no import get_ranking_label_column

Grid = Mapping[str, Sequence[Any]]

TAD_GRID: Grid = {
    "alpha": (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0),
    "tau": (-2.0, -1.0, -0.5, 0.0, 0.2, 0.5, 1.0, 2.0, 4.0),
    "gamma": (0.0, 1.0, 2.0, 2.5, 3.0, 4.0, 6.0, 10.0),
}
# The default candidates for a numeric parameter: these multiples of its value, or the second tuple if it is 0.
_MULTIPLIERS = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)
_CANDIDATES_FOR_ZERO = (-2, -1, -0.5, 0, 0.5, 1, 2)
_MAX_GRID_SIZE = 10_000
_MIN_CLIP_COUNT = 4
# These parameters change the logits, or need more logits than are logged.
_FIXED_PARAMETERS = ("reference", "seed", "plausibility")
# Pads a surface form that a server did not report for a question. It does not change a pooled logit.
_PADDING_LOGIT = -1e4


class Sweep(NamedTuple):
    # Balanced accuracy on the tuning split, with one axis for each parameter.
    scores: np.ndarray
    best_method: Method
    # Balanced accuracy on the held-out split, for the "best", "start" and "default" methods.
    held_out_scores: dict[str, Estimate]
    gain_over_start: Estimate
    # The clip counts of the tuning split and the held-out split.
    clip_counts: tuple[int, int]


def create_grid(start: Method, custom_grid: Grid) -> Grid:
    """Return the validated `custom_grid`, or if it is empty, candidates for each numeric or boolean parameter."""
    names = [name for name in start.list_parameter_names() if name not in _FIXED_PARAMETERS]
    grid = {}
    for name, values in custom_grid.items():
        if name not in names:
            raise create_unknown_name_error(f"parameter of {start.name} to sweep:", name, names)
        grid[name] = [getattr(_replace_parameters(start, {name: value}), name) for value in values]
    grid = grid or {name: _list_candidate_values(start, name) for name in names}
    grid = {name: values for name, values in grid.items() if values}
    if not grid:
        raise TadError(f"{start.name} has no numeric parameter to sweep.")
    if (size := math.prod(map(len, grid.values()))) > _MAX_GRID_SIZE:
        raise TadError(f"The grid has {size:,} settings; the maximum is {_MAX_GRID_SIZE:,}. Reduce it with --grid.")
    return grid


def _list_candidate_values(method: Method, name: str) -> list[Any]:
    value = getattr(method, name)
    if not isinstance(value, int | float):
        return []
    numbers = [multiplier * value for multiplier in _MULTIPLIERS] if value else _CANDIDATES_FOR_ZERO
    values = []
    # For a bool, the conversion gives False and True.
    for candidate in sorted({type(value)(round(number, 10)) for number in numbers}):
        with contextlib.suppress(TadError):  # outside the parameter's range
            values.append(getattr(_replace_parameters(method, {name: candidate}), name))
    return values


def _replace_parameters(method: Method, values: Mapping[str, Any]) -> Method:
    return method.from_arguments(method.model_dump() | dict(values))


def _pad_logits(logit_lists: pd.Series) -> np.ndarray:
    array = pa.array(logit_lists, pa.list_(pa.float64()))
    lengths = pc.list_value_length(array).to_numpy()
    padded = np.full((len(logit_lists), lengths.max()), _PADDING_LOGIT)
    padded[np.arange(lengths.max()) < lengths[:, None]] = pc.list_flatten(array).to_numpy()
    return padded


def load_logged_step(rows: pd.DataFrame, reference_names: Sequence[str]) -> Step:
    """Rebuild the first decoding step of a run from the logits logged in `rows`."""
    if rows["yes_logits_audio"].isna().any():
        raise TadError("Tuning needs token logits in every row. Text-only, imported and thinking runs have none.")
    branches = [[rows[f"{answer}_logits_{branch}"] for answer in ("yes", "no")] for branch in ("audio", "silent")]
    # The logits of each further reference are one list: the Yes tokens, then the No tokens.
    for index in range(len(reference_names) - 1):
        pairs = [(logits[index], len(yes)) for logits, yes in zip(rows["further_logits"], branches[0][0], strict=True)]
        yes_logits = pd.Series([logits[:yes_count] for logits, yes_count in pairs])
        branches.append([yes_logits, pd.Series([logits[yes_count:] for logits, yes_count in pairs])])
    arrays = [list(map(_pad_logits, branch)) for branch in branches]
    token_sets = compact_token_sets({"yes": arrays[0][0].T, "no": arrays[0][1].T})
    return create_step((torch.from_numpy(np.hstack(pair)).float() for pair in arrays), reference_names, 0, token_sets)


def predict_yes(method: Method, step: Step) -> np.ndarray:
    return (compute_finite_margin(method.compute_final_scores(step), step.tokens) > 0).numpy()


class _DataSplit:
    def __init__(self, rows: pd.DataFrame, label_column: str, start: Method) -> None:
        self._clip_indices = factorize_clips(rows)[0]
        self._labels = encode_answers(rows[label_column])
        self._step = load_logged_step(rows, [reference.name for reference in start.resolved_references])

    def count_answers(self, method: Method) -> np.ndarray:
        """Return the confusion matrix of `method` on each clip."""
        return count_by_clip(self._clip_indices, self._labels, np.where(predict_yes(method, self._step), YES, NO))


def sweep_parameters(rows: pd.DataFrame, start: Method, grid: Grid, seed: int = 0) -> Sweep:
    """Select the best setting of `grid` on a random half of the clips in `rows`, and score it on the other half."""
    clip_names = shuffle_clips(rows["audio"].unique(), seed)
    if len(clip_names) < _MIN_CLIP_COUNT:
        raise TadError(f"Tuning needs at least {_MIN_CLIP_COUNT} clips, but the run has {len(clip_names)}.")
    held_out_clips = clip_names[1::2]
    is_held_out = rows["audio"].isin(held_out_clips).to_numpy()
    tuning = _DataSplit(rows[~is_held_out], get_ranking_label_column(rows), start)
    held_out = _DataSplit(rows[is_held_out], get_ranking_label_column(rows), start)
    methods = [_replace_parameters(start, dict(zip(grid, values, strict=True))) for values in product(*grid.values())]
    for method in (method for method in methods if not method.is_pure):
        if method.resolved_references != start.resolved_references or not needs_only_answer_logits(method):
            raise TadError(f"{method.label} needs more than the logged Yes and No logits. Use compare --methods.")

    def compute_distance(method: Method) -> float:
        pairs = ((getattr(method, name), getattr(start, name)) for name in grid)
        return sum(abs(new - old) if isinstance(new, int | float) else new != old for new, old in pairs)

    scores = {method: float(compute_balanced_accuracy(tuning.count_answers(method).sum(axis=0))) for method in methods}
    # Break ties by the distance from `start`.
    best = max(scores, key=lambda method: (scores[method], -compute_distance(method)))

    compared = {"best": best, "start": start, "default": DEFAULT_METHOD}
    counts = np.stack(list(map(held_out.count_answers, compared.values())), axis=1)
    totals = ClusterBootstrap([held_out_clips], seed).compute_totals(held_out_clips, counts)
    replicates = compute_balanced_accuracy(totals)
    clip_count = len(held_out_clips)
    return Sweep(
        np.reshape([scores[method] for method in methods], list(map(len, grid.values()))),
        best,
        {name: compute_percentile_interval(replicates[:, index], clip_count) for index, name in enumerate(compared)},
        compute_percentile_interval(replicates[:, 0] - replicates[:, 1], clip_count),
        (len(clip_names) - clip_count, clip_count),
    )
