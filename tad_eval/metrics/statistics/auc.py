"""The ROC curve, and the area under it with a jackknife standard error over clips."""

from functools import partial

import numpy as np

from tad_eval.metrics.statistics.cluster_sums import Score, compute_jackknife_stderr, safe_divide


def compute_auc(scores: np.ndarray, is_positive: np.ndarray, clip_indices: np.ndarray) -> Score:
    """Return the fraction of (positive, negative) row pairs that `scores` orders correctly, with ties counted as half.

    Leaving a clip out removes the pairs of its positive rows and of its negative rows. Pairs within it are in both.
    """
    sum_by_clip = partial(np.bincount, clip_indices)
    _, ranks = np.unique(scores, return_inverse=True)
    positive_count = is_positive.sum()
    negative_count = len(scores) - positive_count
    positives_above = positive_count - _count_below(ranks, is_positive)
    # The number of concordant pairs that each row is in.
    concordant = np.where(is_positive, _count_below(ranks, ~is_positive), positives_above)
    total = concordant[is_positive].sum()

    # Sorted by clip and then by score, the negatives below a row are those of earlier clips and of the row's clip.
    _, clip_major_ranks = np.unique(clip_indices * len(scores) + ranks, return_inverse=True)
    clip_negatives = sum_by_clip(~is_positive)
    earlier_negatives = (np.cumsum(clip_negatives) - clip_negatives)[clip_indices]
    below_in_clip = _count_below(clip_major_ranks, ~is_positive) - earlier_negatives

    remaining = total - sum_by_clip(concordant) + sum_by_clip(below_in_clip * is_positive)
    pair_counts = (positive_count - sum_by_clip(is_positive)) * (negative_count - clip_negatives)
    auc = float(safe_divide(total, positive_count * negative_count))
    return Score(auc, compute_jackknife_stderr(safe_divide(remaining, pair_counts)))


def compute_roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return [thresholds, 2]: the false and the true positive rate at infinity, and then at each distinct score."""
    _, ranks = np.unique(-scores, return_inverse=True)
    counts = np.stack([np.bincount(ranks + 1, mask) for mask in (~is_positive, is_positive)], axis=1).cumsum(axis=0)
    return counts / counts[-1]


def _count_below(ranks: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return for each row the number of rows in `mask` with a lower rank, plus half of those with the same rank."""
    counts = np.bincount(ranks, weights=mask)
    return (np.cumsum(counts) - counts / 2)[ranks]
