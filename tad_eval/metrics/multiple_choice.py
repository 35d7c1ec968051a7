"""The metrics of a multiple-choice task."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.answers.multiple_choice.parser import parse_choice
from tad_eval.answers.multiple_choice.word_rule import passes_word_rule
from tad_eval.answers.official_rules import LETTER_RULE, passes_letter_rule
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.metrics.statistics.cluster_sums import ClusterSums, Doc, Formula, Score, create_ratio, safe_divide

# The groups of a task's first breakdown get their own metrics if there are at most this many.
_MAX_GROUP_COUNT = 8
_RESERVED_SUFFIXES = ("chosen", "rotated", "stderr")


def is_correct(choices: Sequence[str], label: str, answer: str | None) -> bool:
    """Compare the option texts of the letters `label` and `answer`, since some data sets have duplicate `choices`."""
    letters = get_option_letters(len(choices))
    return bool(label) and answer in letters and choices[letters.index(answer)] == choices[letters.index(label)]


class ChoiceScorer:
    doc_fields = ("audio", "id", "label", "choices", "rotation", "groups")
    evidence_fields = ("answer", "right", "passes_word_rule", "passes_official_rule")
    mean_metric_names = ("acc", "acc_chosen", "excluded", "unanswered", "chance", "first_option")

    def __init__(
        self,
        word_rule: bool,
        breakdowns: Mapping[str, Sequence[str]],
        is_rotated: bool,
        prompt: str | None,
        official_rule: str | None = None,
    ) -> None:
        """`breakdowns` lists the groups of each. With either rule, `acc` uses it and `acc_chosen` the parser."""
        self._is_rotated = is_rotated
        self._prompt_omits_letters = prompt == PromptTemplate("options").source
        self.has_letter_rule = official_rule == LETTER_RULE
        # Maps each accuracy metric to the evidence column that it averages, without its null rows.
        self.accuracy_columns = {"acc": "right"}
        if word_rule or self.has_letter_rule:
            rule_column = "passes_official_rule" if self.has_letter_rule else "passes_word_rule"
            self.accuracy_columns = {"acc": rule_column, "acc_chosen": "right"}
        groups = next(iter(breakdowns.values()), [])
        suffixes = {re.sub(r"\W+", "_", group.lower()): group for group in groups}
        has_collision = len(suffixes) < len(groups) or suffixes.keys() & _RESERVED_SUFFIXES
        self._group_by_suffix = {} if has_collision or len(groups) > _MAX_GROUP_COUNT else suffixes
        self.metric_names = list(self._create_formulas(position_count=0))

    def parse_response(self, doc: Doc, response: str, is_truncated: bool = False) -> dict[str, Any]:
        choices = tuple(doc["choices"])
        # If the options are notes, "D" may be one's text and another's letter. Without letters, it is the text.
        text = response.strip().removesuffix(".")
        is_option = self._prompt_omits_letters and text != "" and text in choices
        index = choices.index(text) if is_option else parse_choice(response, choices, doc["question"], is_truncated)
        answer = None if index is None else get_option_letters(len(choices))[index]
        evidence = {"answer": answer, "right": is_correct(choices, doc["label"], answer)}
        if self.has_letter_rule:
            return evidence | {"passes_official_rule": passes_letter_rule(response, doc["target"], choices)}
        if "acc_chosen" in self.accuracy_columns:
            return evidence | {"passes_word_rule": passes_word_rule(response, doc["target"], choices)}
        return evidence

    def get_sample_values(self, names: Sequence[str], doc: Doc, evidence: Doc) -> dict[str, Any]:
        values = {
            "excluded": int(evidence[self.accuracy_columns["acc"]] is None),
            "unanswered": int(evidence["answer"] is None),
            "chance": 1 / len(doc["choices"]),
            "first_option": int(is_correct(doc["choices"], doc["label"], "A")),
            "position_bias": evidence["answer"],
        }
        for name, column in self.accuracy_columns.items():
            group_metrics = [f"{name}_{suffix}" for suffix in self._group_by_suffix]
            values |= dict.fromkeys([name, *group_metrics], None if evidence[column] is None else int(evidence[column]))
        return {name: values.get(name, int(evidence["right"])) for name in names}

    def get_ranking_metric(self, rows: pd.DataFrame) -> str:
        return "acc_rotated" if self._is_rotated else list(self.accuracy_columns)[-1]

    def compute_scores(self, rows: pd.DataFrame) -> dict[str, Score]:
        return self.compute_cluster_sums(rows).compute_scores()

    def compute_cluster_sums(self, rows: pd.DataFrame) -> ClusterSums:
        option_counts = rows["choices"].map(len).to_numpy()
        # The standard metrics use only the original option order, so that they are comparable with unrotated runs.
        is_original = rows["rotation"].fillna(0).to_numpy() == 0
        is_first_correct = [is_correct(*row, "A") for row in zip(rows["choices"], rows["label"], strict=True)]
        terms = {
            "count": is_original,
            "unanswered": is_original & rows["answer"].isna(),
            "chance": is_original / option_counts,
            "first_option": is_original & is_first_correct,
        }
        accuracy_terms = {}
        for name, column in self.accuracy_columns.items():
            accuracy_terms[name] = is_original & rows[column].eq(True).to_numpy()
            accuracy_terms[f"count_{name}"] = is_original & rows[column].notna().to_numpy()
        terms |= accuracy_terms | {"excluded": is_original & ~accuracy_terms["count_acc"]}
        for suffix, group in self._group_by_suffix.items():
            is_in_group = np.array([groups[0] == group for groups in rows["groups"]])
            terms |= {f"{name}_{suffix}": term & is_in_group for name, term in accuracy_terms.items()}
        if self._is_rotated:
            terms |= _compute_rotation_terms(rows, option_counts)
        return ClusterSums.from_terms(rows, terms, self._create_formulas(option_counts.max()))

    def _create_formulas(self, position_count: int) -> dict[str, Formula]:
        formulas = {name: create_ratio(name, f"count_{name}") for name in self.accuracy_columns}
        names = (*["excluded"] * self.has_letter_rule, "unanswered", "chance", "first_option")
        formulas |= {name: create_ratio(name, "count") for name in names}
        for name, suffix in product(self.accuracy_columns, self._group_by_suffix):
            formulas[f"{name}_{suffix}"] = create_ratio(f"{name}_{suffix}", f"count_{name}_{suffix}")

        def compute_position_bias(totals: Mapping[str, np.ndarray]) -> np.ndarray:
            """Return the total variation distance between the chosen positions and a uniform choice."""
            excess = np.sum([np.abs(totals[f"excess_{position}"]) for position in range(position_count)], axis=0)
            return safe_divide(excess / 2, totals["answered"])

        if self._is_rotated:
            formulas["acc_rotated"] = create_ratio("correct", "weight")
            formulas["all_rotations"] = create_ratio("all_correct", "complete")
            formulas["position_bias"] = compute_position_bias
        return formulas


def _compute_rotation_terms(rows: pd.DataFrame, option_counts: np.ndarray) -> dict[str, Any]:
    """Return the terms of the rotation metrics, weighted so that the rotations of each question sum to 1."""
    weights = 1 / option_counts
    correct = rows["right"].astype(bool)
    correct_by_question = correct.groupby((rows["id"] - rows["rotation"]).to_numpy())
    has_all_rotations = correct_by_question.transform("size").to_numpy() == option_counts

    # A response that chooses a duplicated option is split equally between its positions.
    excess = np.zeros((len(rows), option_counts.max()))
    for index, (choices, answer) in enumerate(zip(rows["choices"], rows["answer"], strict=True)):
        if answer in (letters := get_option_letters(len(choices))):
            is_chosen = np.array([option == choices[letters.index(answer)] for option in choices])
            excess[index, : len(choices)] = is_chosen / is_chosen.sum() - 1 / len(choices)
    return {
        "weight": weights,
        "correct": weights * correct,
        "complete": weights * has_all_rotations,
        "all_correct": weights * has_all_rotations * correct_by_question.transform("all"),
        "answered": weights * rows["answer"].notna(),
        **{f"excess_{position}": weights * column for position, column in enumerate(excess.T)},
    }
