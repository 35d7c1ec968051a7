"""Ranks entries and tests every pair once. All of a report's ranks, sentences and tables read these tests."""

from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tad_eval.metrics.statistics.resampling import (
    SCORE_TOLERANCE,
    SIGNIFICANCE_LEVEL,
    Difference,
    Estimate,
    compute_min_p_value,
    compute_percentile_interval,
    run_paired_tests,
)
from tad_eval.reports.leaderboard.entries import Entry, get_setting_sort_key
from tad_eval.reports.rendering.glossary import MetricDescription


class Comparison(NamedTuple):
    first: Entry
    second: Entry
    # The score of `first` minus that of `second`.
    difference: Difference


class Ranking:
    def __init__(self, entries: Iterable[Entry], clip_count: int, metric: MetricDescription) -> None:
        """The `samples` of `entries` are replicates of `metric`, on the same resamples of `clip_count` clips."""
        self.clip_count = clip_count
        self.metric = metric
        self._direction = 1 if metric.is_higher_better else -1
        # From best to worst, with the unranked ones last.
        self.entries = sorted(entries, key=self._get_sort_key)
        self.ranked_entries = [entry for entry in self.entries if entry.is_ranked]

        pairs = list(combinations(self.entries, 2))
        differences = (first.samples.score - second.samples.score for first, second in pairs)
        self._differences = dict(zip(pairs, run_paired_tests(differences, clip_count), strict=True))
        gains = {
            entry: entry.samples.score - entry.samples.rate_matched_score
            for entry in self.entries
            if entry.samples.rate_matched_score is not None
        }
        # The gain of each entry that has a rate-matched baseline.
        self.gains = dict(zip(gains, run_paired_tests(gains.values(), clip_count), strict=True))
        # The rank by score, and the best and the worst rank that the tests allow.
        self.ranks = {entry: self._compute_rank(entry) for entry in self.ranked_entries}

    def list_caveats(self) -> list[str]:
        if len(self._differences) * compute_min_p_value(self.clip_count) < SIGNIFICANCE_LEVEL:
            return []
        return [f"There are too few clips ({self.clip_count}) for any difference between entries to be significant."]

    def estimate_score(self, entry: Entry) -> Estimate:
        return compute_percentile_interval(entry.samples.score, self.clip_count)

    def get_difference(self, first: Entry, second: Entry) -> Difference:
        return self._differences.get((first, second)) or -self._differences[second, first]

    def get_outcome(self, first: Entry, second: Entry) -> int:
        """Return 1 if `first` is significantly better than `second`, -1 if it is significantly worse, and else 0."""
        return self._direction * self.get_difference(first, second).significant_sign

    def list_comparisons(self, pairs: Iterable[tuple[Entry, Entry]]) -> list[Comparison]:
        return [Comparison(first, second, self.get_difference(first, second)) for first, second in pairs]

    def _get_sort_key(self, entry: Entry) -> tuple[bool, float, str, tuple[int, str]]:
        score = np.nan_to_num(self._direction * entry.samples.score[0], nan=-np.inf)
        return not entry.is_ranked, -score, entry.model, get_setting_sort_key(entry)

    def _compute_rank(self, entry: Entry) -> Estimate:
        others = [other for other in self.ranked_entries if other is not entry]
        leads = [self._direction * (other.samples.score[0] - entry.samples.score[0]) for other in others]
        outcomes = [self.get_outcome(entry, other) for other in others]
        rank = 1 + int(sum(lead > SCORE_TOLERANCE for lead in leads))
        return Estimate(rank, 1 + outcomes.count(-1), len(self.ranked_entries) - outcomes.count(1))
