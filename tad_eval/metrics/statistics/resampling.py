"""Confidence intervals and paired tests by a cluster bootstrap, since the questions on one clip are correlated.

The `replicates` of a statistic are its observed value, at index 0, and then its value on each resample. Replicates from
the same resamples can be subtracted between runs or averaged over tasks, and the result is again replicates.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import special

from tad_eval import fingerprints
from tad_eval.metrics.statistics.cluster_sums import Score

SIGNIFICANCE_LEVEL = 0.05
# A smaller difference between two scores is floating-point error.
SCORE_TOLERANCE = 1e-12
_RESAMPLE_COUNT = 2000
# The number of weights that are upcast to float64 at a time.
_MAX_CHUNK_SIZE = 2**22

ClipNames = Sequence[str] | np.ndarray


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Difference(NamedTuple):
    """The result of a paired test. If `p` is below SIGNIFICANCE_LEVEL, the interval of `estimate` excludes zero."""

    estimate: Estimate
    p: float
    p_holm: float

    @property
    def significant_sign(self) -> int:
        """The sign of the difference, or 0 if it is not significant after Holm's correction."""
        return int(np.sign(self.estimate.value)) if self.p_holm < SIGNIFICANCE_LEVEL else 0

    def __neg__(self) -> "Difference":
        value, low, high = self.estimate
        return self._replace(estimate=Estimate(0 - value, 0 - high, 0 - low))


class ClusterBootstrap:
    """The multiplicity of each clip in each resample. Tasks that share clips form one stratum."""

    def __init__(self, clips_by_task: Iterable[ClipNames], seed: int = 0) -> None:
        strata: list[set[str]] = []
        for clips in map(set, clips_by_task):
            overlapping = [stratum for stratum in strata if not stratum.isdisjoint(clips)]
            strata = [stratum for stratum in strata if stratum.isdisjoint(clips)] + [clips.union(*overlapping)]
        self._weights = np.concatenate([_sample_weights(sorted(stratum), seed) for stratum in strata], axis=1)
        if self._weights.size <= _MAX_CHUNK_SIZE:  # otherwise `compute_totals` upcasts one chunk at a time
            self._weights = self._weights.astype(float)
        self._columns = {name: index for index, name in enumerate(chain.from_iterable(map(sorted, strata)))}
        # The clip count for the small-sample correction of intervals, which is that of the smallest stratum.
        self.clip_count = min(map(len, strata))

    def compute_totals(self, clip_names: ClipNames, sums: np.ndarray) -> np.ndarray:
        """Reduce `sums` from [clips, ...] to the weighted totals [replicates, ...]."""
        matrix = np.zeros((len(self._columns), sums[0].size))
        matrix[[self._columns[name] for name in clip_names]] = sums.reshape(len(clip_names), -1)
        step = max(1, _MAX_CHUNK_SIZE // len(matrix))
        totals = [self._weights[start : start + step] @ matrix for start in range(0, len(self._weights), step)]
        return np.concatenate(totals).reshape(-1, *sums.shape[1:])


def _sample_weights(clip_names: list[str], seed: int) -> np.ndarray:
    # Seeded with `clip_names`, so that the weights do not depend on the other tasks in a report.
    rng = np.random.default_rng([seed, int(fingerprints.hash_json(clip_names), 16)])
    clip_count = len(clip_names)
    weights = np.ones((1 + _RESAMPLE_COUNT, clip_count), np.uint8)
    for row in weights[1:]:
        row[:] = np.bincount(rng.integers(clip_count, size=clip_count), minlength=clip_count)
    return weights


def compute_percentile_interval(replicates: np.ndarray, clip_count: int) -> Estimate:
    """Return the 95% percentile interval, expanded by Student's t, since it undercovers at a small `clip_count`."""
    values = replicates[1:][~np.isnan(replicates[1:])]
    if clip_count < 2 or not values.size:
        return Estimate(float(replicates[0]), np.nan, np.nan)
    tail = special.ndtr(np.sqrt(clip_count / (clip_count - 1)) * special.stdtrit(clip_count - 1, 0.025))
    low, high = np.quantile(values, [tail, 1 - tail])
    return Estimate(float(replicates[0]), float(low), float(high))


def compute_t_interval(score: Score, clip_count: int) -> Estimate:
    """Return the 95% Student's t interval of the proportion `score`, for metrics that are not bootstrapped."""
    half_width = special.stdtrit(clip_count - 1, 0.975) * score.stderr
    return Estimate(score.value, *np.clip([score.value - half_width, score.value + half_width], 0, 1).tolist())


def run_paired_tests(differences: Iterable[np.ndarray], clip_count: int) -> list[Difference]:
    """Run a two-sided t-test on each of `differences`, which are replicates, with Holm's correction over all."""
    moments = [(replicates[0], _compute_stderr(replicates, clip_count)) for replicates in differences]
    values, stderrs = np.reshape(moments, (-1, 2)).T
    half_widths = special.stdtrit(clip_count - 1, 1 - SIGNIFICANCE_LEVEL / 2) * stderrs
    p_values = 2 * special.stdtr(clip_count - 1, -abs(values) / np.maximum(stderrs, SCORE_TOLERANCE))
    p_values = np.maximum(p_values, compute_min_p_value(clip_count))
    p_values[np.isnan(p_values) | (abs(values) <= SCORE_TOLERANCE)] = 1
    columns = [values, values - half_widths, values + half_widths, p_values, apply_holm_correction(p_values.tolist())]
    return [Difference(Estimate(*bounds), p, p_holm) for *bounds, p, p_holm in np.transpose(columns).tolist()]


def compute_min_p_value(clip_count: int) -> float:
    """Return the lower bound on a paired test's p-value: that of the sign test when all clips agree."""
    return 2.0 ** (1 - min(clip_count, 1000))


def _compute_stderr(replicates: np.ndarray, clip_count: int) -> float:
    values = replicates[1:][~np.isnan(replicates[1:])]
    return values.std() * np.sqrt(clip_count / (clip_count - 1)) if clip_count > 1 and values.size else np.nan


def apply_holm_correction(p_values: Sequence[float]) -> np.ndarray:
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)
