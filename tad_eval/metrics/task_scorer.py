"""All of a task's metrics: those of its answer type, and those that `group_by`, a judge and custom code add."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from tad_eval.answers.base import MULTIPLE_CHOICE, OPEN, YES_NO
from tad_eval.metrics.base import Scorer, is_higher_better
from tad_eval.metrics.groups import sum_strict_scores
from tad_eval.metrics.statistics.cluster_sums import ClusterSums, Score, sum_means
from tad_eval.metrics.yes_no import drop_unanswered_rows, find_correct_rows, get_ranking_label_column

GROUP_METRICS = ("group_acc", "group_acc_corrected")
# The metrics of a judge that scores open answers, and of one that parses unanswered responses. Each is the mean of
# the evidence field of its name.
SCORING_JUDGE_METRICS = ("judge_score", "judge_unreadable")
PARSING_JUDGE_METRICS = ("judged", "judge_unreadable")


def get_metric_column(name: str) -> str:
    """Return the evidence field with the per-row values of the custom metric `name`."""
    return f"metric_{name}"


def list_judge_metrics(answer_type: str) -> tuple[str, ...]:
    return SCORING_JUDGE_METRICS if answer_type == OPEN else PARSING_JUDGE_METRICS


class TaskScorer:
    """A custom metric goes by its `label`. A metric is omitted if `rows` lacks its column, as a baseline's do."""

    def __init__(self, scorer: Scorer, metadata: Mapping[str, Any]) -> None:
        """`scorer` is that of the answer type, and `metadata` the task's stored metadata."""
        self._scorer = scorer
        self._metadata = metadata
        self._answer_type = metadata.get("kind", YES_NO)
        self._custom_metrics = metadata.get("custom_metrics", {})

    def get_label(self, name: str) -> str:
        """Return the name in reports of the metric that results store as `name`."""
        return self._custom_metrics[name]["label"] if name in self._custom_metrics else name

    def get_ranking_metric(self, rows: pd.DataFrame) -> str:
        name = self._metadata.get("ranked_by")
        return self.get_label(name) if name else self._scorer.get_ranking_metric(rows)

    def is_higher_better(self, label: str) -> bool | None:
        directions = {metric["label"]: metric["higher_is_better"] for metric in self._custom_metrics.values()}
        return directions[label] if label in directions else is_higher_better(label)

    def compute_scores(self, rows: pd.DataFrame) -> dict[str, Score]:
        scores = self._scorer.compute_scores(rows)
        for sums in self._list_added_sums(rows):
            scores |= sums.compute_scores()
        return scores

    def compute_cluster_sums(self, rows: pd.DataFrame) -> ClusterSums:
        return reduce(ClusterSums.merge, self._list_added_sums(rows), self._scorer.compute_cluster_sums(rows))

    def _list_added_sums(self, rows: pd.DataFrame) -> list[ClusterSums]:
        columns = {name: name for name in list_judge_metrics(self._answer_type)}
        for name, metric in self._custom_metrics.items():
            if metric["is_mean"]:
                columns[metric["label"]] = get_metric_column(name)
        values = {
            label: rows[column].to_numpy(float, na_value=np.nan) for label, column in columns.items() if column in rows
        }
        # With --predict_only, an open task is not judged.
        has_outcomes = self._answer_type != OPEN or "judge_score" in rows
        sums = [self._sum_group_scores(rows)] if self._metadata.get("grouped") and has_outcomes else []
        return [*sums, sum_means(rows, values)] if values else sums

    def _sum_group_scores(self, rows: pd.DataFrame) -> ClusterSums:
        """A row that is dropped here makes its group incomplete, which leaves the whole group out."""
        if self._answer_type == MULTIPLE_CHOICE:
            rows = rows[rows["rotation"].fillna(0) == 0]
            return sum_strict_scores(rows, {"group_acc": rows["right"]})
        if self._answer_type == OPEN:
            rows = rows.dropna(subset="judge_score")
            max_score = max(self._metadata["judge"]["verdicts"].values())
            return sum_strict_scores(rows, {"group_acc": rows["judge_score"] == max_score})
        label_columns = dict.fromkeys(["label", get_ranking_label_column(rows)])
        rows = drop_unanswered_rows(rows, self._metadata["unanswered"])
        criteria = (find_correct_rows(rows, column) for column in label_columns)
        return sum_strict_scores(rows, dict(zip(GROUP_METRICS, criteria, strict=False)))
