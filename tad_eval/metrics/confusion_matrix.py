"""The yes/no metrics as functions of confusion matrices, with No as the positive class.

`counts` has the shape [..., label, answer], so one formula serves a run, its clips and its bootstrap resamples.
"""

from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from tad_eval.metrics.statistics.cluster_sums import Metric, safe_divide

UnansweredPolicy = Literal["wrong", "drop"]
YES, NO, UNANSWERED = range(3)

_divide_or_zero = partial(safe_divide, default=0.0)


def encode_answers(answers: pd.Series) -> np.ndarray:
    return np.where(answers == "yes", YES, np.where(answers == "no", NO, UNANSWERED))


def count_by_clip(clip_indices: np.ndarray, row_codes: np.ndarray, column_codes: np.ndarray) -> np.ndarray:
    """Return each clip's confusion matrix of `row_codes` against `column_codes`, with the shape [clips, 3, 3]."""
    flat_indices = clip_indices * 9 + row_codes * 3 + column_codes
    return np.bincount(flat_indices, minlength=9 * (clip_indices.max() + 1)).reshape(-1, 3, 3)


def _sum_cells(counts: np.ndarray) -> np.ndarray:
    return counts.sum(axis=(-2, -1))


def compute_balanced_accuracy(counts: np.ndarray) -> np.ndarray:
    """Return the mean recall of the labels that occur. An unanswered question is incorrect under either policy."""
    supports = counts[..., :UNANSWERED, :].sum(axis=-1)
    recalls = _divide_or_zero(counts[..., [YES, NO], [YES, NO]], supports)
    return _divide_or_zero(recalls.sum(axis=-1), (supports > 0).sum(axis=-1))


def create_label_metrics(unanswered: UnansweredPolicy) -> dict[str, Metric]:
    """Return the metrics by name. Precision, recall and F1 are 0 where they are undefined, as in scikit-learn."""
    code_count = UNANSWERED if unanswered == "drop" else UNANSWERED + 1

    def count_no_answers(counts: np.ndarray) -> np.ndarray:
        return counts[..., NO].sum(axis=-1)

    def count_no_labels(counts: np.ndarray) -> np.ndarray:
        return counts[..., NO, :code_count].sum(axis=-1)

    def compute_f1(counts: np.ndarray) -> np.ndarray:
        return _divide_or_zero(2 * counts[..., NO, NO], count_no_answers(counts) + count_no_labels(counts))

    return {
        "acc": lambda counts: _divide_or_zero(counts[..., YES, YES] + counts[..., NO, NO], _sum_cells(counts)),
        "precision": lambda counts: _divide_or_zero(counts[..., NO, NO], count_no_answers(counts)),
        "recall": lambda counts: _divide_or_zero(counts[..., NO, NO], count_no_labels(counts)),
        "f1": compute_f1,
        "balanced_acc": compute_balanced_accuracy,
        "hallucination_rate": lambda counts: safe_divide(counts[..., NO, YES], counts[..., NO, :].sum(axis=-1)),
        # An unanswered question about a present sound is a miss, so that not answering cannot lower both rates.
        "miss_rate": lambda counts: 1 - safe_divide(counts[..., YES, YES], counts[..., YES, :].sum(axis=-1)),
        "yes_rate": lambda counts: _divide_or_zero(counts[..., YES].sum(axis=-1), _sum_cells(counts)),
        "unanswered": lambda counts: _divide_or_zero(counts[..., UNANSWERED].sum(axis=-1), _sum_cells(counts)),
    }
