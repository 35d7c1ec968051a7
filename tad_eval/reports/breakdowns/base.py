"""The interface of a breakdown builder, and helpers for its tables."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tad_eval.metrics.statistics.rates import Rate
from tad_eval.reports.leaderboard.entries import Entry
from tad_eval.reports.rendering.tables import Row, Table

if TYPE_CHECKING:
    from tad_eval.reports.leaderboard.leaderboard import Leaderboard

# With more distinct templates or prompts than this, the questions are treated as free text.
MAX_TEMPLATE_COUNT = 10


class Breakdown(NamedTuple):
    tables: list[Table]
    # The columns by which the tables' cells filter the answers, with one value for each row of the run.
    answer_columns: dict[str, Any]


class BreakdownBuilder(ABC):
    """Breaks down the entries of one leaderboard, and caches what depends only on its questions."""

    def __init__(self, leaderboard: "Leaderboard") -> None:
        self._leaderboard = leaderboard
        # Like `Breakdown.answer_columns`, but shared by all entries.
        self.question_columns = self._create_question_columns()

    @abstractmethod
    def _create_question_columns(self) -> dict[str, Any]: ...

    @abstractmethod
    def create_breakdown(self, entry: Entry) -> Breakdown: ...


def create_rate_rows(group_key: str, rates: Mapping[tuple[str, str], Mapping[str, Rate]]) -> list[Row]:
    """Return one row for each group. `rates` maps (the estimate's key, the count's key) to each group's rate."""
    rows: dict[str, Row] = {}
    for (estimate_key, count_key), rates_by_group in rates.items():
        for group, (estimate, count) in rates_by_group.items():
            row = rows.setdefault(group, {group_key: group, "where": {group_key: group}})
            row |= {estimate_key: estimate, count_key: count}
    return list(rows.values())


def add_false_claim_counts(rows: list[Row], rate_key: str, count_key: str) -> list[Row]:
    """Add `false_claims`, the numerator of the rate at `rate_key`, whose denominator is at `count_key`."""
    return [
        row | {"false_claims": round(row[rate_key].value * row[count_key])} if rate_key in row else row for row in rows
    ]


def sort_by_lower_bound(rows: list[Row], key: str) -> list[Row]:
    """Sort in descending order of the interval's lower bound, which favors neither common sounds nor tiny groups."""
    return sorted(rows, key=lambda row: -row[key].low if key in row else 1)
