"""Everything in reports and submissions that depends on the answer type.

A new answer type needs a `ReportSpec` here, and its stored columns in storage/evidence.py.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tad_eval.answers.base import CAPTION, MULTIPLE_CHOICE, OPEN, YES_NO
from tad_eval.answers.multiple_choice.letters import format_option
from tad_eval.metrics.base import Scorer
from tad_eval.metrics.captions import CaptionScorer
from tad_eval.metrics.multiple_choice import ChoiceScorer, is_correct
from tad_eval.metrics.statistics.cluster_sums import Score
from tad_eval.metrics.yes_no import compute_auc_scores, find_correct_rows, get_ranking_label_column
from tad_eval.reports.breakdowns.base import BreakdownBuilder
from tad_eval.reports.breakdowns.captions import CaptionBreakdownBuilder
from tad_eval.reports.breakdowns.multiple_choice import ChoiceBreakdownBuilder
from tad_eval.reports.breakdowns.open_answers import OpenBreakdownBuilder
from tad_eval.reports.breakdowns.yes_no import YesNoBreakdownBuilder
from tad_eval.reports.leaderboard.entries import Entry

if TYPE_CHECKING:
    from tad_eval.reports.leaderboard.leaderboard import Leaderboard

NO_MODEL = "—"
CHANCE_BASELINE = "chance"


class ReportSpec(ABC):
    # The `evaluation_description` in Every Eval Ever.
    description: str
    # A leaderboard's id omits these prompts' names.
    default_prompts: Collection[str]
    # The leaderboard's columns after the ranking metric: first those that depend on the label column, then the others.
    headline_metrics: Sequence[str]
    extra_metrics: Sequence[str] = ()
    breakdown_builder: type[BreakdownBuilder]
    # The evidence column that a rerun must reproduce.
    answer_column = "answer"
    # Whether one different token can change the rest of the answer, so that a rerun needs a wider tolerance.
    is_long_form = False

    @abstractmethod
    def create_baselines(self, scorer: Scorer, entries: Sequence[Entry]) -> list[Entry]:
        """Return the unranked entries: answers that ignore the audio, and any that people wrote."""

    @abstractmethod
    def compute_row_scores(self, rows: pd.DataFrame) -> np.ndarray:
        """Return an integer for each row that is higher for a better answer."""

    def get_label_column(self, rows: pd.DataFrame) -> str:
        return "label"

    def compute_extra_scores(self, rows: pd.DataFrame) -> dict[str, Score]:
        """Return the metrics that cannot be bootstrapped from cluster sums."""
        return {}

    def list_caveats(self, leaderboard: "Leaderboard") -> list[str]:
        """Return warnings about the questions, for the leaderboard's note."""
        return []

    def find_unambiguous_rows(self, responses: Sequence[str], table: pa.Table) -> list[bool]:
        """Return, for each of `responses`, whether the parsers of all formats give the same answer."""
        return [False] * len(responses)


class YesNoReportSpec(ReportSpec):
    description = "Yes/no questions about audio, with No as the positive class"
    default_prompts = ("paper",)
    headline_metrics = ("hallucination_rate", "miss_rate", "acc_chosen", "acc", "f1", "auc")
    extra_metrics = ("pair_both_right", "yes_rate", "unanswered", "judged", "judge_unreadable")
    breakdown_builder = YesNoBreakdownBuilder

    def create_baselines(self, scorer: Scorer, entries: Sequence[Entry]) -> list[Entry]:
        rows = entries[0].rows

        def create_entry(model: str, setting: str, margins: np.ndarray) -> Entry:
            answers = pd.Categorical.from_codes(1 * (margins > 0), ["no", "yes"])
            passes = (margins > 0) == (rows["label"] == "yes")
            return Entry(model, setting, rows.assign(answer=answers, margin=margins, passes_official_rule=passes))

        silent_margins = {
            entry.model: entry.rows["margin_silent"].to_numpy()
            for entry in entries
            if entry.run and entry.run.reference == "silence" and entry.rows["margin_silent"].notna().all()
        }
        silent_entries = [create_entry(model, "silent branch", margins) for model, margins in silent_margins.items()]
        return [create_entry(NO_MODEL, "always No", np.full(len(rows), -1.0)), *silent_entries]

    def compute_row_scores(self, rows: pd.DataFrame) -> np.ndarray:
        return find_correct_rows(rows, self.get_label_column(rows)).to_numpy(int)

    def get_label_column(self, rows: pd.DataFrame) -> str:
        return get_ranking_label_column(rows)

    def compute_extra_scores(self, rows: pd.DataFrame) -> dict[str, Score]:
        return compute_auc_scores(rows)

    def list_caveats(self, leaderboard: "Leaderboard") -> list[str]:
        if leaderboard.labels.nunique() != 1:
            return []
        return ["Every question has the same label, so a model that always gives that answer scores 1."]

    def find_unambiguous_rows(self, responses: Sequence[str], table: pa.Table) -> list[bool]:
        return [re.match(r"(?i)\s*(?:yes|no)(?:[,.]|$)", response) is not None for response in responses]


class ChoiceReportSpec(ReportSpec):
    description = "Multiple-choice questions about audio"
    default_prompts = ("options", "sakura", "mmsu")
    headline_metrics = ("acc_chosen", "acc", "excluded", "all_rotations", "position_bias", "unanswered")
    extra_metrics = ("judged", "judge_unreadable")
    breakdown_builder = ChoiceBreakdownBuilder

    def create_baselines(self, scorer: Scorer, entries: Sequence[Entry]) -> list[Entry]:
        rows = entries[0].rows
        assert isinstance(scorer, ChoiceScorer)
        responses = [format_option(choices, 0, scorer.has_letter_rule) for choices in rows["choices"]]
        first_option_rows = _create_baseline_rows(rows, scorer, responses)
        first_option_rows["answer"] = "A"
        first_option_rows["right"] = list(map(is_correct, rows["choices"], rows["label"], repeat("A")))
        # The chance baseline has no answers. The leaderboard gives it the value of the `chance` metric.
        return [Entry(NO_MODEL, CHANCE_BASELINE, rows), Entry(NO_MODEL, "first option", first_option_rows)]

    def compute_row_scores(self, rows: pd.DataFrame) -> np.ndarray:
        return rows["right"].to_numpy(int) + rows["passes_word_rule"].eq(True).to_numpy(int)

    def find_unambiguous_rows(self, responses: Sequence[str], table: pa.Table) -> list[bool]:
        return [response in choices for response, choices in zip(responses, table["choices"].to_pylist(), strict=True)]


class CaptionReportSpec(ReportSpec):
    description = "The sounds that descriptions of audio mention, by a closed vocabulary"
    default_prompts = ("none",)
    headline_metrics = ("absent_share", "any_absent", "coverage", "no_mention", "words")
    breakdown_builder = CaptionBreakdownBuilder
    answer_column = "mentioned"
    is_long_form = True

    def create_baselines(self, scorer: Scorer, entries: Sequence[Entry]) -> list[Entry]:
        assert isinstance(scorer, CaptionScorer)
        rows = entries[0].rows
        counts = Counter(sound for column in ("covered", "missed") for sounds in rows[column] for sound in sounds)
        top_sound = max(sorted(counts), key=counts.__getitem__, default="nothing")
        constant = Entry(NO_MODEL, f"always {top_sound}", _create_baseline_rows(rows, scorer, [top_sound] * len(rows)))
        human_rows = scorer.create_reference_rows(rows)
        return [Entry(NO_MODEL, "human captions", human_rows), constant] if len(human_rows) else [constant]

    def compute_row_scores(self, rows: pd.DataFrame) -> np.ndarray:
        return (rows["covered"].map(len) - rows["absent"].map(len)).to_numpy()

    def list_caveats(self, leaderboard: "Leaderboard") -> list[str]:
        if leaderboard.rows["captions"].map(len).any():
            return []
        return ["These clips have no human captions, so any sound that is not in their labels counts as absent."]


class OpenReportSpec(ReportSpec):
    description = "Open questions about audio"
    default_prompts = ("none",)
    headline_metrics = ("judge_score", "judge_unreadable", "words")
    breakdown_builder = OpenBreakdownBuilder
    answer_column = "response"
    is_long_form = True

    def create_baselines(self, scorer: Scorer, entries: Sequence[Entry]) -> list[Entry]:
        return []

    def compute_row_scores(self, rows: pd.DataFrame) -> np.ndarray:
        """A bundle has neither a judge nor custom metrics, so none of its responses is better than another."""
        return np.zeros(len(rows), int)


REPORT_SPECS: dict[str, ReportSpec] = {
    YES_NO: YesNoReportSpec(),
    MULTIPLE_CHOICE: ChoiceReportSpec(),
    CAPTION: CaptionReportSpec(),
    OPEN: OpenReportSpec(),
}


def _create_baseline_rows(rows: pd.DataFrame, scorer: Scorer, responses: Sequence[str]) -> pd.DataFrame:
    """Return `rows` with the evidence that `responses` give."""
    docs: Any = rows.to_dict("records")
    return pd.DataFrame([doc | scorer.parse_response(doc, text) for doc, text in zip(docs, responses, strict=True)])
