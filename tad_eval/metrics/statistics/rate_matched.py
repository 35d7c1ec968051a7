"""The rate-matched baseline of a method: default decoding, with its threshold set to give the method's Yes rate.

A method that does not exceed this baseline has only shifted the decision threshold, without improving discrimination.
"""

import numpy as np

from tad_eval.metrics.statistics.resampling import ClusterBootstrap

# Each resample shifts the threshold slightly. Counts are computed at these rank offsets from the observed threshold and
# interpolated in between. The observed threshold is included, so the point estimate is exact.
_RANK_OFFSETS = np.unique(np.round(1.25 ** np.arange(70)).astype(int))


class RateMatchedBaseline:
    def __init__(
        self, margins: np.ndarray, is_present: np.ndarray, clip_indices: np.ndarray, clip_names: np.ndarray
    ) -> None:
        """Take each question's margin under default decoding, its label, and its clip's index in `clip_names`."""
        self._is_present = is_present
        self._clip_indices = clip_indices
        self._clip_names = clip_names
        # Dense ranks: the largest margin has rank 0, and equal margins have the same rank.
        _, self._ranks, rank_sizes = np.unique(-margins, return_inverse=True, return_counts=True)
        self._yes_counts = np.cumsum(rank_sizes)

    def compute_balanced_accuracy(self, predicts_yes: np.ndarray, bootstrap: ClusterBootstrap) -> np.ndarray:
        """Return the replicates at the rate of `predicts_yes`. Ties at a resample's threshold are split pro rata."""
        rank = np.searchsorted(self._yes_counts, predicts_yes.sum())
        thresholds = np.concatenate([rank - _RANK_OFFSETS, [rank], rank + _RANK_OFFSETS])
        thresholds = np.unique(thresholds.clip(0, len(self._yes_counts)))
        bins = np.searchsorted(thresholds, self._ranks, side="right")
        shape = len(self._clip_names), len(thresholds), 2
        flat_indices = np.ravel_multi_index((self._clip_indices, bins, self._is_present), shape)
        sums = np.bincount(flat_indices, minlength=np.prod(shape)).reshape(shape)

        # [replicates, thresholds]: the number of Yes answers about absent sounds and about present sounds.
        absent, present = np.moveaxis(bootstrap.compute_totals(self._clip_names, sums).cumsum(axis=1), -1, 0)
        yes_counts = bootstrap.compute_totals(self._clip_names, np.bincount(self._clip_indices, predicts_yes))
        hits = np.array([np.interp(*curve) for curve in zip(yes_counts, absent + present, present, strict=True)])
        with np.errstate(invalid="ignore", divide="ignore"):  # a resample may contain only one class
            return (hits / present[:, -1] + 1 - (yes_counts - hits) / absent[:, -1]) / 2
