"""The metrics of a yes/no task, with standard errors clustered by clip."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from tad_eval.answers.official_rules import passes_substring_rule
from tad_eval.answers.yes_no.parser import YesNoAnswerType, YesNoOptions
from tad_eval.metrics import confusion_matrix
from tad_eval.metrics.confusion_matrix import NO, UnansweredPolicy, count_by_clip, encode_answers
from tad_eval.metrics.groups import sum_strict_scores
from tad_eval.metrics.statistics.auc import compute_auc
from tad_eval.metrics.statistics.cluster_sums import ClusterSums, Doc, Metric, Score, factorize_clips, sum_means

# The input columns of `score_rows`. `margin` is the method's first-step margin. The last three may be null.
COLUMNS = ("audio", "label", "answer", "margin", "label_corrected", "pair")
PAIR_METRICS = ("pair_both_right", "pair_both_wrong", "pair_only_yes_right", "pair_only_no_right")
_CORRECTED_METRICS = ("acc", "f1", "balanced_acc", "hallucination_rate", "miss_rate", "auc")
# Keyed by (label, answer), with No as the positive class.
_CONFUSION_CELLS = {("no", "no"): "TP", ("yes", "no"): "FP", ("no", "yes"): "FN", ("yes", "yes"): "TN"}


def list_metric_names(corrected: bool, paired: bool) -> list[str]:
    """Return the metric names of a task, given whether it has `corrected` labels and `paired` questions."""
    return [
        *confusion_matrix.create_label_metrics("wrong"),
        "auc",
        *(f"{name}_corrected" for name in _CORRECTED_METRICS if corrected),
        *(PAIR_METRICS if paired else ()),
    ]


def get_ranking_label_column(rows: pd.DataFrame) -> str:
    return "label_corrected" if rows["label_corrected"].notna().all() else "label"


def score_rows(rows: pd.DataFrame, unanswered: UnansweredPolicy = "wrong") -> dict[str, Score]:
    scores = _compute_cluster_sums(rows, unanswered).compute_scores() | compute_auc_scores(rows)
    return scores | sum_pair_scores(rows, unanswered).compute_scores() if rows["pair"].notna().any() else scores


def compute_auc_scores(rows: pd.DataFrame) -> dict[str, Score]:
    """Compute the metrics that are not functions of cluster sums."""
    scores = {"auc": _compute_auc_score(rows, "label")}
    if get_ranking_label_column(rows) == "label_corrected":
        scores["auc_corrected"] = _compute_auc_score(rows, "label_corrected")
    return scores


def _compute_cluster_sums(rows: pd.DataFrame, unanswered: UnansweredPolicy) -> ClusterSums:
    """Return sums of the shape [clips, label column, label, answer]. Corrected labels are the second label column."""
    clip_indices, clip_names = factorize_clips(rows)
    answers = encode_answers(rows["answer"])
    columns = dict.fromkeys(["label", get_ranking_label_column(rows)])
    sums = np.stack([count_by_clip(clip_indices, encode_answers(rows[column]), answers) for column in columns], axis=1)
    label_metrics = confusion_matrix.create_label_metrics(unanswered)

    def bind_metric(name: str, column_index: int) -> Metric:
        return lambda totals: label_metrics[name](totals[..., column_index, :, :])

    metrics = {name: bind_metric(name, 0) for name in label_metrics}
    if len(columns) > 1:
        metrics |= {f"{name}_corrected": bind_metric(name, 1) for name in _CORRECTED_METRICS if name in label_metrics}
    return ClusterSums(clip_names, sums, metrics)


def _compute_auc_score(rows: pd.DataFrame, label_column: str) -> Score:
    margins = rows["margin"].to_numpy(float, na_value=np.nan)
    if np.isnan(margins).any():  # the AUC of a subset of the rows would be misleading
        return Score(np.nan, np.nan)
    # The negated margin orders the rows as P(no) does, and does not saturate.
    return compute_auc(-margins, encode_answers(rows[label_column]) == NO, factorize_clips(rows)[0])


def sum_pair_scores(rows: pd.DataFrame, unanswered: UnansweredPolicy) -> ClusterSums:
    """A pair is a group of a Yes question and a No question. It is resampled with the clip of the Yes question."""
    rows = rows[rows["pair"].notna()].drop_duplicates(["pair", "label"])
    rows = rows.assign(group_id=rows["pair"], group_size=2)
    rows["audio"] = rows["audio"].astype(object).where(rows["label"] == "yes").groupby(rows["pair"]).transform("first")
    rows = drop_unanswered_rows(rows.dropna(subset="audio"), unanswered)
    is_correct = find_correct_rows(rows, "label")
    is_yes = rows["label"] == "yes"
    criteria = is_correct, ~is_correct, is_correct == is_yes, is_correct != is_yes
    return sum_strict_scores(rows, dict(zip(PAIR_METRICS, criteria, strict=True)))


def find_correct_rows(rows: pd.DataFrame, label_column: str) -> pd.Series:
    return rows["answer"].astype(object) == rows[label_column].astype(object)


def drop_unanswered_rows(rows: pd.DataFrame, unanswered: UnansweredPolicy) -> pd.DataFrame:
    return rows.dropna(subset="answer") if unanswered == "drop" else rows


@cache
def _compute_sample_values(
    names: tuple[str, ...], original_label: str, corrected_label: str | None, answer: str | None
) -> dict[str, Any]:
    """Return 1 or 0 for each of `names` that is a mean, and the confusion matrix cell for the others."""
    values: dict[str, Any] = {}
    for name in names:
        label = corrected_label if name.endswith("_corrected") else original_label
        if name in ("yes_rate", "unanswered"):
            values[name] = int(answer == ("yes" if name == "yes_rate" else None))
        elif name.startswith(("acc", "pair_")):
            values[name] = int(answer == label)
        else:
            values[name] = _CONFUSION_CELLS.get((str(label), str(answer)), "unanswered")
    return values


class YesNoScorer:
    doc_fields = ("audio", "label", "label_corrected", "pair")
    evidence_fields: Sequence[str] = ("answer", "margin")
    mean_metric_names = ("acc", "acc_chosen", "acc_corrected", "yes_rate", "unanswered")

    def __init__(self, unanswered: UnansweredPolicy, options: YesNoOptions | None) -> None:
        self._unanswered = unanswered
        self._answer_type = YesNoAnswerType(options)

    def parse_response(self, doc: Doc, response: str, is_truncated: bool = False) -> dict[str, Any]:
        return {"answer": self._answer_type.parse_answer(response, doc["question"], is_truncated)}

    def get_sample_values(self, names: Sequence[str], doc: Doc, evidence: Doc) -> dict[str, Any]:
        values = _compute_sample_values(tuple(names), doc["label"], doc.get("label_corrected"), evidence["answer"])
        return values | {name: evidence.get("p_no") for name in ("auc", "auc_corrected") if name in values}

    def get_ranking_metric(self, rows: pd.DataFrame) -> str:
        return "balanced_acc_corrected" if get_ranking_label_column(rows) == "label_corrected" else "balanced_acc"

    def compute_scores(self, rows: pd.DataFrame) -> dict[str, Score]:
        return score_rows(rows, self._unanswered)

    def compute_cluster_sums(self, rows: pd.DataFrame) -> ClusterSums:
        sums = _compute_cluster_sums(rows, self._unanswered)
        return sums.merge(sum_pair_scores(rows, self._unanswered)) if rows["pair"].notna().any() else sums


class SubstringRuleScorer(YesNoScorer):
    """`acc` follows the official substring rule, and `acc_chosen` and all other metrics follow the parser."""

    evidence_fields = (*YesNoScorer.evidence_fields, "passes_official_rule")

    def parse_response(self, doc: Doc, response: str, is_truncated: bool = False) -> dict[str, Any]:
        evidence = super().parse_response(doc, response, is_truncated)
        return evidence | {"passes_official_rule": passes_substring_rule(response, doc["label"])}

    def get_sample_values(self, names: Sequence[str], doc: Doc, evidence: Doc) -> dict[str, Any]:
        values = super().get_sample_values(names, doc, evidence)
        return values | ({"acc": int(evidence["passes_official_rule"])} if "acc" in values else {})

    def compute_scores(self, rows: pd.DataFrame) -> dict[str, Score]:
        return super().compute_scores(rows) | self._sum_accuracies(rows).compute_scores()

    def compute_cluster_sums(self, rows: pd.DataFrame) -> ClusterSums:
        return super().compute_cluster_sums(rows).merge(self._sum_accuracies(rows))

    def _sum_accuracies(self, rows: pd.DataFrame) -> ClusterSums:
        return sum_means(rows, {"acc": rows["passes_official_rule"], "acc_chosen": find_correct_rows(rows, "label")})
