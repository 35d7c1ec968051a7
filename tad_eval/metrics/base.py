"""The `Scorer` interface, through which tasks, reports and submission verification compute metrics."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import pandas as pd

from tad_eval.answers.base import CAPTION, MULTIPLE_CHOICE, OPEN, YES_NO
from tad_eval.answers.yes_no.parser import YesNoOptions
from tad_eval.metrics.captions import CaptionScorer
from tad_eval.metrics.multiple_choice import ChoiceScorer
from tad_eval.metrics.open_answers import OpenScorer
from tad_eval.metrics.statistics.cluster_sums import ClusterSums, Doc, Score
from tad_eval.metrics.yes_no import SubstringRuleScorer, YesNoScorer

_LOWER_IS_BETTER = (
    *("unanswered", "pair_both_wrong", "hallucination_rate", "miss_rate", "position_bias"),
    *("absent_share", "any_absent", "no_mention", "excluded", "judge_unreadable"),
)
_NO_DIRECTION = ("yes_rate", "pair_only_yes_right", "pair_only_no_right", "chance", "first_option", "words", "judged")


class Scorer(Protocol):
    @property
    def doc_fields(self) -> Sequence[str]:
        """The document fields that the metrics need."""

    @property
    def evidence_fields(self) -> Sequence[str]: ...

    @property
    def mean_metric_names(self) -> Collection[str]:
        """The names of the metrics that equal the mean of their per-sample values."""

    def parse_response(self, doc: Doc, response: str, is_truncated: bool = False) -> dict[str, Any]:
        """Return the evidence fields that derive from the text of `response`."""

    def get_sample_values(self, names: Sequence[str], doc: Doc, evidence: Doc) -> dict[str, Any]:
        """Return the per-sample value that is logged for each metric in `names`."""

    def compute_cluster_sums(self, rows: pd.DataFrame) -> ClusterSums: ...

    def compute_scores(self, rows: pd.DataFrame) -> dict[str, Score]: ...

    def get_ranking_metric(self, rows: pd.DataFrame) -> str: ...


def create_scorer(metadata: Mapping[str, Any], yes_no_options: YesNoOptions | None = None) -> Scorer:
    """Create the scorer for a task's stored `metadata`."""
    answer_type = metadata.get("kind", YES_NO)
    rule = metadata.get("official_rule")
    if answer_type == MULTIPLE_CHOICE:
        return ChoiceScorer(
            metadata["word_rule"], metadata["breakdowns"], metadata["rotated"], metadata["prompt"], rule
        )
    if answer_type == CAPTION:
        return CaptionScorer(metadata["sounds"])
    if answer_type == OPEN:
        return OpenScorer()
    return (SubstringRuleScorer if rule else YesNoScorer)(metadata["unanswered"], yes_no_options)


def is_higher_better(metric: str) -> bool | None:
    name = metric.removesuffix("_corrected")
    return None if name in _NO_DIRECTION else name not in _LOWER_IS_BETTER
