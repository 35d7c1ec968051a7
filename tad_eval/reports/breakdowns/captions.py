"""Breaks down a caption run by prompt and by sound."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tad_eval.metrics.captions import CaptionScorer
from tad_eval.metrics.statistics.rates import QuestionGroups, Rate
from tad_eval.reports.breakdowns.base import (
    MAX_TEMPLATE_COUNT,
    Breakdown,
    BreakdownBuilder,
    add_false_claim_counts,
    create_rate_rows,
    sort_by_lower_bound,
)
from tad_eval.reports.leaderboard.entries import Entry
from tad_eval.reports.rendering.glossary import get_metric_title
from tad_eval.reports.rendering.tables import Column, Row, Table


class CaptionBreakdownBuilder(BreakdownBuilder):
    def _create_question_columns(self) -> dict[str, Any]:
        rows = self._leaderboard.rows
        return {"sounds": rows["sounds"].map(", ".join), "captions": rows["captions"].map("\n".join)}

    def create_breakdown(self, entry: Entry) -> Breakdown:
        columns = {name: entry.rows[name].map(list) for name in ("absent", "missed", "covered")}
        tables = [self._create_sound_table(entry.rows)]
        if 1 < entry.rows["question"].nunique() <= MAX_TEMPLATE_COUNT:
            tables.insert(0, self._create_prompt_table(entry.rows))
        return Breakdown(tables, columns | {"wrong": columns["absent"].map(bool)})

    @cached_property
    def _absence_masks(self) -> dict[str, np.ndarray]:
        """For each sound, the clips for which a mention of it would be false."""
        scorer = self._leaderboard.scorer
        assert isinstance(scorer, CaptionScorer)
        clip_rows = self._leaderboard.rows.iloc[np.unique(self._leaderboard.clip_indices, return_index=True)[1]]
        masks: dict[str, np.ndarray] = defaultdict(lambda: np.ones(len(clip_rows), bool))
        for index, (sounds, captions) in enumerate(zip(clip_rows["sounds"], clip_rows["captions"], strict=True)):
            for sound in scorer.judge.get_present_sounds(sounds, captions):
                masks[sound][index] = False
        return masks

    def _create_prompt_table(self, rows: pd.DataFrame) -> Table:
        metrics = ("sound_f1", "absent_share", "coverage")
        columns = [
            Column("question", "Prompt"),
            Column("responses", "Responses", "count", where={}),
            *(Column(name, get_metric_title(name), "score", where={}) for name in metrics),
            Column("words", "Words", "length", where={}),
        ]
        table = Table("by-prompt", "By prompt", "", columns)
        for prompt, group in rows.groupby("question", observed=True):
            scores = self._leaderboard.estimate_metrics(group)
            table.rows.append({"question": prompt, "responses": len(group), "where": {"question": prompt}, **scores})
        return table

    def _create_sound_table(self, rows: pd.DataFrame) -> Table:
        absent, missed, covered = (_create_sound_masks(rows[name]) for name in ("absent", "missed", "covered"))
        clip_indices = self._leaderboard.clip_indices

        def compute_rate(sound: str, is_eligible: np.ndarray, is_hit: np.ndarray) -> dict[str, Rate]:
            groups = pd.Series(sound, rows.index).where(is_eligible)
            return QuestionGroups(groups, clip_indices).compute_rates(is_hit)

        hallucination_rates: dict[str, Rate] = {}
        miss_rates: dict[str, Rate] = {}
        for sound in sorted({*absent, *missed, *covered}):
            hallucination_rates |= compute_rate(sound, self._absence_masks[sound][clip_indices], absent[sound])
            miss_rates |= compute_rate(sound, missed[sound] | covered[sound], missed[sound])
        rates = {("hallucinated", "absent"): hallucination_rates, ("omitted", "present"): miss_rates}
        table_rows: list[Row] = [row | {"where": {}} for row in create_rate_rows("sound", rates)]
        columns = [
            Column("sound", "Sound"),
            Column("hallucinated", "Mention rate when absent", "score", where={"absent": "$sound"}),
            Column("false_claims", "False claims", "count", where={"absent": "$sound"}),
            Column("absent", "Responses when absent", "count"),
            Column("omitted", "Omission rate when present", "score", where={"missed": "$sound"}),
            Column("present", "Responses when present", "count"),
        ]
        note = "Sorted by the lower confidence bound of the mention rate when absent."
        table_rows = sort_by_lower_bound(add_false_claim_counts(table_rows, "hallucinated", "absent"), "hallucinated")
        return Table("by-sound", "By sound", note, columns, table_rows, is_searchable=True)


def _create_sound_masks(sound_lists: pd.Series) -> dict[str, np.ndarray]:
    """Return, for each sound, the rows whose list contains it."""
    masks: dict[str, Any] = defaultdict(lambda: np.zeros(len(sound_lists), bool))
    for row_index, sound in sound_lists.explode().dropna().items():
        masks[sound][row_index] = True
    return masks
