"""Breaks down a run on open questions by the judge's verdict."""

from typing import Any

from tad_eval.reports.breakdowns.base import Breakdown, BreakdownBuilder
from tad_eval.reports.leaderboard.entries import Entry
from tad_eval.reports.rendering.tables import Column, Table

_UNREADABLE = "(unreadable)"


class OpenBreakdownBuilder(BreakdownBuilder):
    def _create_question_columns(self) -> dict[str, Any]:
        return {"target": self._leaderboard.rows["target"]}

    def create_breakdown(self, entry: Entry) -> Breakdown:
        """Without a judge, a response is neither right nor wrong."""
        judge = self._leaderboard.run.task_metadata.judge
        if not judge or not judge.verdicts:
            return Breakdown([], {})
        verdicts = entry.rows["verdict"].astype(object).fillna(_UNREADABLE)
        counts = verdicts.value_counts()
        rows = [
            {"verdict": verdict, "verdict_score": score, "where": {"verdict": verdict}}
            | {"responses": int(counts.get(verdict, 0)), "fraction": counts.get(verdict, 0) / len(verdicts)}
            for verdict, score in {**judge.verdicts, _UNREADABLE: None}.items()
        ]
        columns = [
            Column("verdict", "Verdict"),
            Column("verdict_score", "Score of the verdict", "score"),
            Column("responses", "Responses", "count", where={}),
            Column("fraction", "Fraction", "score"),
        ]
        scores = entry.rows["judge_score"]
        is_wrong = (scores < max(judge.verdicts.values())).astype(object).where(scores.notna())
        return Breakdown(
            [Table("by-verdict", "By verdict", "", columns, rows)], {"verdict": verdicts, "wrong": is_wrong}
        )
