"""Per-clip sufficient statistics. Every metric except AUC is a function of their totals.

One formula therefore serves the whole run, each leave-one-clip-out subset and each bootstrap resample.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

# A question's fields, or a response's evidence.
Doc = Mapping[str, Any]
# Maps totals to a metric's value, vectorized over any leading axes.
Metric = Callable[[np.ndarray], np.ndarray]
# A `Metric` whose totals are keyed by name.
Formula = Callable[[Mapping[str, np.ndarray]], np.ndarray]


class Score(NamedTuple):
    value: float
    stderr: float


class ClusterSums(NamedTuple):
    # The sorted clip names, and one row of `sums` for each.
    clip_names: np.ndarray
    sums: np.ndarray
    metrics: Mapping[str, Metric]

    @classmethod
    def from_terms(cls, rows: pd.DataFrame, terms: Mapping[str, ArrayLike], formulas: Mapping[str, Formula]) -> Self:
        """Sum `terms` by clip. Each term has one value for each of `rows`, under the name that `formulas` use."""
        clip_indices, clip_names = factorize_clips(rows)
        sums = np.stack([np.bincount(clip_indices, np.asarray(term, float)) for term in terms.values()], axis=1)
        term_names = list(terms)

        def create_metric(formula: Formula) -> Metric:
            return lambda totals: formula(dict(zip(term_names, np.moveaxis(totals, -1, 0), strict=True)))

        return cls(clip_names, sums, {name: create_metric(formula) for name, formula in formulas.items()})

    def merge(self, other: "ClusterSums") -> "ClusterSums":
        """Return the metrics of both. The clips of `other` are among these."""
        shape = self.sums.shape[1:]
        width = self.sums[0].size
        other_sums = np.zeros((len(self.clip_names), other.sums.shape[1]))
        other_sums[np.searchsorted(self.clip_names, other.clip_names)] = other.sums

        def bind_first(metric: Metric) -> Metric:
            return lambda totals: metric(totals[..., :width].reshape(*totals.shape[:-1], *shape))

        def bind_other(metric: Metric) -> Metric:
            return lambda totals: metric(totals[..., width:])

        metrics = {name: bind_first(metric) for name, metric in self.metrics.items()}
        metrics |= {name: bind_other(metric) for name, metric in other.metrics.items()}
        return ClusterSums(self.clip_names, np.hstack([self.sums.reshape(-1, width), other_sums]), metrics)

    def compute_scores(self) -> dict[str, Score]:
        totals = self.sums.sum(axis=0)
        return {
            name: Score(float(metric(totals)), compute_jackknife_stderr(metric(totals - self.sums)))
            for name, metric in self.metrics.items()
        }


def compute_jackknife_stderr(replicates: np.ndarray) -> float:
    """Return the delete-one-cluster jackknife standard error. `replicates` is the statistic without each clip."""
    return float(np.sqrt((len(replicates) - 1) * replicates.var())) if len(replicates) > 1 else np.nan


def factorize_clips(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's clip index, and the sorted clip names."""
    codes, names = pd.factorize(rows["audio"])
    names = np.asarray(names, dtype=object)
    order = np.argsort(names)
    return np.argsort(order)[codes], names[order]


def safe_divide(numerator: np.ndarray, denominator: np.ndarray, default: float = np.nan) -> np.ndarray:
    # Treat `denominator <= 1e-9` as zero: leave-one-out subtraction leaves floating-point residue.
    is_defined = denominator > 1e-9
    return np.where(is_defined, numerator / np.where(is_defined, denominator, 1), default)


def create_ratio(numerator_name: str, denominator_name: str) -> Formula:
    return lambda totals: safe_divide(totals[numerator_name], totals[denominator_name])


def sum_means(rows: pd.DataFrame, values_by_metric: Mapping[str, ArrayLike]) -> ClusterSums:
    """Return the sums for the mean of each metric's values, which has one for each of `rows`. NaN is left out."""
    terms: dict[str, ArrayLike] = {}
    for name, values in values_by_metric.items():
        array = np.asarray(values, float)
        terms |= {f"sum {name}": np.nan_to_num(array), f"count {name}": ~np.isnan(array)}
    formulas = {name: create_ratio(f"sum {name}", f"count {name}") for name in values_by_metric}
    return ClusterSums.from_terms(rows, terms, formulas)


def format_score(value: float) -> float | str:
    """Return `value`, or "N/A" for NaN, as lm-eval does."""
    return "N/A" if np.isnan(value) else value
