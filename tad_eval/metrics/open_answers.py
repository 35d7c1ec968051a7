"""The metrics of an open question that need no judge."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from tad_eval.answers import preamble
from tad_eval.metrics.statistics.cluster_sums import ClusterSums, Doc, Score, sum_means


class OpenScorer:
    doc_fields = ("audio",)
    evidence_fields = ("words",)
    mean_metric_names = ("words",)

    def parse_response(self, doc: Doc, response: str, is_truncated: bool = False) -> dict[str, Any]:
        return {"words": preamble.count_words(response)}

    def get_sample_values(self, names: Sequence[str], doc: Doc, evidence: Doc) -> dict[str, Any]:
        return {name: evidence[name] for name in names}

    def get_ranking_metric(self, rows: pd.DataFrame) -> str:
        return "judge_score" if "judge_score" in rows else "words"

    def compute_scores(self, rows: pd.DataFrame) -> dict[str, Score]:
        return self.compute_cluster_sums(rows).compute_scores()

    def compute_cluster_sums(self, rows: pd.DataFrame) -> ClusterSums:
        return sum_means(rows, {"words": rows["words"]})
