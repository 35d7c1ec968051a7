"""States the results of a ranking's tests in sentences."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from tad_eval.metrics.statistics.resampling import Difference
from tad_eval.reports.leaderboard.entries import Entry, get_setting_sort_key, pair_with_default
from tad_eval.reports.leaderboard.overall import OverallRanking
from tad_eval.reports.leaderboard.ranking import Ranking
from tad_eval.reports.rendering.glossary import TEST_DESCRIPTION
from tad_eval.reports.rendering.tables import format_estimate, format_p_value

# A smaller rate, or change in a rate, is not mentioned.
_MIN_REPORTED_RATE = 0.005
_PHRASES_BY_OUTCOME = {
    1: "is significantly better than",
    0: "does not differ significantly from",
    -1: "is significantly worse than",
}


class Summary(NamedTuple):
    conclusion: str
    # The numbers that support `conclusion`.
    details: str
    # Empty unless the summary is about one method, or one model.
    method: str = ""
    model: str = ""


def summarize_ranking(overall: OverallRanking) -> Summary:
    ranking = overall.ranking
    if not ranking.ranked_entries:
        return Summary("No model and method has a ranked run on every task.", "Choose tasks with report --tasks.")
    best, *others = ranking.ranked_entries
    metric = ranking.metric
    name = f"{best.model} with {best.setting}"
    score = f"{format_estimate(ranking.estimate_score(best))}{metric.qualifiers}"
    if not others:
        return Summary(f"The {metric.title} of {name} {overall.scope} is {score}.", "")
    verb = "shares" if ranking.ranks[others[0]].value == 1 else "has"
    extreme = "highest" if metric.is_higher_better else "lowest"
    win_count = sum(ranking.get_outcome(best, other) > 0 for other in others)
    if len(others) == 1:
        details = f"It {_PHRASES_BY_OUTCOME[win_count]} {others[0].model} with {others[0].setting}"
    else:
        quantity = {0: "any", len(others): "all"}.get(win_count, win_count)
        phrase = _PHRASES_BY_OUTCOME[min(win_count, 1)]
        details = f"It {phrase} {quantity} of the {len(others)} other entries"
    conclusion = f"{name} {verb} the {extreme} {metric.title} {overall.scope}: {score}."
    return Summary(conclusion, " ".join([f"{details} ({TEST_DESCRIPTION}).", *ranking.list_caveats()]))


class MethodSummarizer:
    """Summarizes the ranked entries that have a default run or a rate-matched baseline to be compared with."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._defaults = dict(pair_with_default(ranking.ranked_entries))
        self._entries = [entry for entry in ranking.ranked_entries if entry in self._defaults or entry in ranking.gains]
        self._has_several_models = len({entry.model for entry in ranking.entries}) > 1

    def summarize_entries(self) -> list[Summary]:
        entries = sorted(self._entries, key=lambda entry: (entry.model, get_setting_sort_key(entry)))
        return list(map(self._summarize_entry, entries))

    def summarize_methods(self) -> list[Summary]:
        entries_by_setting = defaultdict(list)
        for entry in sorted(self._entries, key=get_setting_sort_key):
            entries_by_setting[entry.setting].append(entry)
        return [
            self._summarize_models(entries) if len(entries) > 1 else self._summarize_entry(entries[0])
            for entries in entries_by_setting.values()
        ]

    def _summarize_entry(self, entry: Entry) -> Summary:
        ranking = self._ranking
        clauses = []
        details = []
        if default := self._defaults.get(entry):
            phrase = _PHRASES_BY_OUTCOME[ranking.get_outcome(entry, default)]
            clauses.append(f"{phrase} default decoding in {ranking.metric.title}")
            change = _format_difference(ranking.get_difference(entry, default))
            details.append(f"Change in {ranking.metric.full_title}: {change}.")
        if gain := ranking.gains.get(entry):
            clauses.append(self._describe_gain(entry, gain))
            comparison = f", against {_get_yes_rate(default):.0%} with default decoding" if default else ""
            details.append(f"Yes rate: {_get_yes_rate(entry):.0%}{comparison}.")
            metric = "" if default else f" in {ranking.metric.full_title}"
            details.append(f"Gain{metric} over the rate-matched baseline: {_format_difference(gain)}.")
        subject = f"For {entry.model}, {entry.setting}" if self._has_several_models else entry.setting
        return Summary(f"{subject} {'. It '.join(clauses)}.", " ".join(details), entry.setting, entry.model)

    def _describe_gain(self, entry: Entry, gain: Difference) -> str:
        clause = f"{_PHRASES_BY_OUTCOME[gain.significant_sign]} default decoding at the same Yes rate"
        unanswered = 0 if entry.samples.unanswered is None else entry.samples.unanswered[0]
        # The rate-matched baseline answers every question.
        if gain.significant_sign < 0 and unanswered >= _MIN_REPORTED_RATE:
            return f"{clause}, and leaves {unanswered:.1%} of the questions unanswered"
        default = self._defaults.get(entry)
        if not default or abs(rate_change := _get_yes_rate(entry) - _get_yes_rate(default)) < _MIN_REPORTED_RATE:
            return clause
        bias = f"{'No' if rate_change < 0 else 'Yes'} more often"
        change = self._ranking.get_difference(entry, default).estimate.value
        if gain.significant_sign > 0 and gain.estimate.value < change / 2:
            return f"{clause}, but {1 - gain.estimate.value / change:.0%} of its improvement is from answering {bias}"
        return clause if gain.significant_sign else f"answers {bias}, and {clause}"

    def _summarize_models(self, entries: Sequence[Entry]) -> Summary:
        """Count the outcomes of the models' own tests, since a test of their mean could contradict those."""
        ranking = self._ranking
        clauses = []
        details = []
        if pairs := [(entry, self._defaults[entry]) for entry in entries if entry in self._defaults]:
            outcomes = [ranking.get_outcome(*pair) for pair in pairs]
            clauses.append(_count_outcomes(outcomes, f"default decoding in {ranking.metric.title}"))
            changes = [ranking.get_difference(*pair) for pair in pairs]
            details.append(f"Change in {ranking.metric.full_title}: {_format_range(changes)}.")
        if gains := [ranking.gains[entry] for entry in entries if entry in ranking.gains]:
            outcomes = [gain.significant_sign for gain in gains]
            clauses.append(_count_outcomes(outcomes, "default decoding at the same Yes rate"))
            metric = "" if pairs else f" in {ranking.metric.full_title}"
            details.append(f"Gain{metric} over the rate-matched baseline: {_format_range(gains)}.")
        setting = entries[0].setting
        return Summary(f"{setting} {'. It '.join(clauses)}.", " ".join(details), setting)


def _get_yes_rate(entry: Entry) -> float:
    assert entry.samples.yes_rate is not None
    return entry.samples.yes_rate[0]


def _count_outcomes(outcomes: Sequence[int], baseline: str) -> str:
    """`outcomes` has the result of one model's test against `baseline` for each item."""
    if len(outcomes) == 1:
        return f"{_PHRASES_BY_OUTCOME[outcomes[0]]} {baseline} for the one model that can be compared"
    if not any(outcomes):
        return f"{_PHRASES_BY_OUTCOME[0]} {baseline} for any of the {len(outcomes)} models"
    outcome = 1 if 1 in outcomes else -1
    clause = f"{_PHRASES_BY_OUTCOME[outcome]} {baseline} for {outcomes.count(outcome)} of {len(outcomes)} models"
    return f"{clause}, and significantly worse for {outcomes.count(-1)}" if {1, -1} <= set(outcomes) else clause


def _format_difference(difference: Difference) -> str:
    p_text = f"= {format_p_value(difference.p_holm)}".replace("= <", "< ")
    return f"{format_estimate(difference.estimate, '+')}, Holm-adjusted p {p_text}"


def _format_range(differences: Sequence[Difference]) -> str:
    values = [difference.estimate.value for difference in differences]
    return f"{fmean(values):+z.3f} on average, from {min(values):+z.3f} to {max(values):+z.3f}"
