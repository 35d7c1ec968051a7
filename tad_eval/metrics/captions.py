"""The metrics of a caption task."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from tad_eval.answers import preamble
from tad_eval.metrics.caption_judge import CaptionJudge
from tad_eval.metrics.statistics.cluster_sums import ClusterSums, Doc, Formula, Score, create_ratio, safe_divide


def _compute_sound_f1(totals: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the harmonic mean of the mentions' precision and the labels' coverage; 0 if nothing is mentioned."""
    precision = safe_divide(totals["mentioned"] - totals["absent"], totals["mentioned"], 0)
    coverage = safe_divide(totals["covered"], totals["sounds"], 0)
    return safe_divide(2 * precision * coverage, precision + coverage, 0)


_FORMULAS: dict[str, Formula] = {
    "sound_f1": _compute_sound_f1,
    "absent_share": create_ratio("absent", "mentioned"),
    "any_absent": create_ratio("any_absent", "responses"),
    "coverage": create_ratio("covered", "sounds"),
    "no_mention": create_ratio("no_mention", "responses"),
    "words": create_ratio("words", "responses"),
}


def _compute_terms(evidence: Mapping[str, Any]) -> dict[str, int]:
    """Return one response's contribution to each total."""
    counts = {name: len(evidence[name]) for name in ("mentioned", "absent", "covered")}
    return counts | {
        "sounds": counts["covered"] + len(evidence["missed"]),
        "any_absent": int(counts["absent"] > 0),
        "no_mention": int(counts["mentioned"] == 0),
        "words": evidence["words"],
        "responses": 1,
    }


# The runs of one task share a judge, since its vocabulary is slow to build.
_get_judge = lru_cache(maxsize=4)(CaptionJudge)


class CaptionScorer:
    doc_fields = ("audio", "sounds", "captions")
    evidence_fields = ("mentioned", "absent", "covered", "missed", "words")
    mean_metric_names = ("any_absent", "no_mention", "words")
    metric_names = tuple(_FORMULAS)

    def __init__(self, task_sounds: Sequence[str]) -> None:
        self.judge = _get_judge(tuple(task_sounds))

    def parse_response(self, doc: Doc, response: str, is_truncated: bool = False) -> dict[str, Any]:
        judgment = self.judge.judge_caption(response, doc["sounds"], doc["captions"])
        word_count = preamble.count_words(response)
        return {name: list(sounds) for name, sounds in judgment._asdict().items()} | {"words": word_count}

    def get_sample_values(self, names: Sequence[str], doc: Doc, evidence: Doc) -> dict[str, Any]:
        terms = {name: np.array(value) for name, value in _compute_terms(evidence).items()}
        values = {name: float(_FORMULAS[name](terms)) for name in names}
        return {name: None if np.isnan(value) else value for name, value in values.items()}

    def get_ranking_metric(self, rows: pd.DataFrame) -> str:
        return "sound_f1"

    def compute_scores(self, rows: pd.DataFrame) -> dict[str, Score]:
        return self.compute_cluster_sums(rows).compute_scores()

    def compute_cluster_sums(self, rows: pd.DataFrame) -> ClusterSums:
        terms = pd.DataFrame(map(_compute_terms, rows[list(self.evidence_fields)].to_dict("records")))
        return ClusterSums.from_terms(rows, dict(terms.items()), _FORMULAS)

    def create_reference_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return one row per reference caption in `rows`, judged against its clip's labels and other captions."""
        reference_rows = []
        for row in rows.drop_duplicates("audio").to_dict("records"):
            captions = list(row["captions"])
            for index, caption in enumerate(captions):
                doc = {"sounds": row["sounds"], "captions": captions[:index] + captions[index + 1 :]}
                reference_rows.append(row | {"response": caption} | self.parse_response(doc, caption))
        return pd.DataFrame(reference_rows)
