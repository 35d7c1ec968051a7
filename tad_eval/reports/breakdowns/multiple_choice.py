"""Breaks down a multiple-choice run by the benchmark's published categories, and by the correct option's position."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.metrics.multiple_choice import ChoiceScorer
from tad_eval.metrics.statistics.rates import QuestionGroups
from tad_eval.metrics.statistics.resampling import Estimate
from tad_eval.reports.breakdowns.base import Breakdown, BreakdownBuilder, create_rate_rows
from tad_eval.reports.leaderboard.entries import Entry
from tad_eval.reports.rendering.glossary import get_metric_title
from tad_eval.reports.rendering.tables import Column, Table


class _Grouping(NamedTuple):
    key: str
    title: str
    # The group of each row.
    values: pd.Series
    groups: QuestionGroups
    chance_by_group: pd.Series


class ChoiceBreakdownBuilder(BreakdownBuilder):
    def _create_question_columns(self) -> dict[str, Any]:
        choices = list(map(_format_choices, self._leaderboard.rows["choices"]))
        return {grouping.key: grouping.values for grouping in self._groupings} | {"choices": choices}

    def create_breakdown(self, entry: Entry) -> Breakdown:
        tables = [self._create_table(grouping, entry.rows) for grouping in self._groupings]
        return Breakdown(tables, {"answer": entry.rows["answer"], "wrong": ~entry.rows["right"].to_numpy(bool)})

    @cached_property
    def _groupings(self) -> list[_Grouping]:
        rows = self._leaderboard.rows
        chance = 1 / rows["choices"].map(len)
        titles = self._leaderboard.run.task_metadata.breakdowns or {}
        definitions = [(f"part{index}", title, rows["groups"].str[index]) for index, title in enumerate(titles)]
        definitions.append(("label", "position of the correct option", rows["label"].astype(object).replace("", None)))
        clip_indices = self._leaderboard.clip_indices
        return [
            _Grouping(key, title, values, QuestionGroups(values, clip_indices), chance.groupby(values).mean())
            for key, title, values in definitions
        ]

    def _create_table(self, grouping: _Grouping, rows: pd.DataFrame) -> Table:
        scorer = self._leaderboard.scorer
        assert isinstance(scorer, ChoiceScorer)
        # The letter rule excludes rows, so its accuracy is not a rate over the group's questions.
        accuracies = {"acc_chosen": "right"} if scorer.has_letter_rule else scorer.accuracy_columns
        rates = {(name, "questions"): grouping.groups.compute_rates(rows[key]) for name, key in accuracies.items()}
        table_rows = sorted(create_rate_rows(grouping.key, rates), key=lambda row: row[grouping.key])
        main_accuracy = list(accuracies)[-1]
        for row in table_rows:
            row["chance"] = chance = grouping.chance_by_group[row[grouping.key]]
            row["above_chance"] = Estimate(*((value - chance) / (1 - chance) for value in row[main_accuracy]))
        columns = [
            Column(grouping.key, grouping.title.capitalize()),
            Column("questions", "Questions", "count", where={}),
            *(Column(name, get_metric_title(name, accuracies), "score", where={}) for name in reversed(accuracies)),
            Column("chance", "Chance", "score"),
            Column("above_chance", "Above chance", "score", where={}),
        ]
        return Table(f"by-{grouping.key}", f"By {grouping.title}", "", columns, table_rows)


def _format_choices(choices: Sequence[str]) -> str:
    letters = get_option_letters(len(choices))
    return "\n".join(f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True))
