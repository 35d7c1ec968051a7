"""Per-group rates, with confidence intervals that are valid for small groups and clustered by clip."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from tad_eval.metrics.statistics.resampling import Estimate

_Z = special.ndtri(0.975)


class Rate(NamedTuple):
    estimate: Estimate
    question_count: int


class QuestionGroups:
    def __init__(self, group_names: pd.Series, clip_indices: np.ndarray) -> None:
        """Take each row's group name, which is null to exclude the row, and its clip index."""
        group_indices, self._names = pd.factorize(group_names)
        self._mask = group_indices >= 0
        # A cell is the rows of one group on one clip.
        keys = (group_indices * len(clip_indices) + clip_indices)[self._mask]
        cell_keys, self._cell_indices, self._cell_sizes = np.unique(keys, return_inverse=True, return_counts=True)
        self._cell_groups = cell_keys // len(clip_indices)

    def compute_rates(self, outcomes: ArrayLike) -> dict[str, Rate]:
        """Return the mean of `outcomes` by group, with Wilson's interval on the effective sample size.

        That size follows Korn and Graubard (1998). A bootstrap interval would have zero width if all outcomes agree.
        """
        if not len(self._names):
            return {}
        sum_by_group = partial(np.bincount, self._cell_groups)
        cell_sums = np.bincount(self._cell_indices, np.asarray(outcomes, float)[self._mask])
        clip_counts = np.bincount(self._cell_groups)
        sizes = sum_by_group(self._cell_sizes)
        rates = sum_by_group(cell_sums) / sizes
        squared_residuals = sum_by_group((cell_sums - rates[self._cell_groups] * self._cell_sizes) ** 2)
        df = np.maximum(clip_counts - 1, 1)
        variances = squared_residuals * clip_counts / df / sizes**2

        n_eff = rates * (1 - rates) / np.maximum(variances, 1e-12) * (_Z / special.stdtrit(df, 0.975)) ** 2
        # If the variance between clips is zero, each clip counts as one observation.
        n_eff = np.where(variances > 1e-12, n_eff, clip_counts).clip(1, sizes)
        centers = (rates + _Z**2 / (2 * n_eff)) / (1 + _Z**2 / n_eff)
        half_widths = _Z * np.sqrt(rates * (1 - rates) / n_eff + _Z**2 / (4 * n_eff**2)) / (1 + _Z**2 / n_eff)
        rows = np.stack([rates, centers - half_widths, centers + half_widths], axis=1).clip(0, 1).tolist()
        return {name: Rate(Estimate(*row), int(size)) for name, row, size in zip(self._names, rows, sizes, strict=True)}
