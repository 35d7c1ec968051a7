"""Breaks down a yes/no run by template and by sound, and measures its consistency and the effect of TAD's gate."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tad_eval.answers.yes_no.parser import YesNoAnswerType, YesNoOptions
from tad_eval.metrics.confusion_matrix import YES, compute_balanced_accuracy, count_by_clip, encode_answers
from tad_eval.metrics.statistics.rates import QuestionGroups
from tad_eval.metrics.statistics.resampling import compute_percentile_interval
from tad_eval.reports.breakdowns.base import (
    MAX_TEMPLATE_COUNT,
    Breakdown,
    BreakdownBuilder,
    add_false_claim_counts,
    create_rate_rows,
    sort_by_lower_bound,
)
from tad_eval.reports.leaderboard.entries import Entry
from tad_eval.reports.rendering.tables import Column, Row, Table

_ABSENT = {"label": "no"}
_PRESENT = {"label": "yes"}
_RATE_COLUMNS = [
    Column("hallucination_rate", "Hallucination rate", "score", where=_ABSENT),
    Column("absent", "Questions when absent", "count", where=_ABSENT),
    Column("miss_rate", "Miss rate", "score", where=_PRESENT),
    Column("present", "Questions when present", "count", where=_PRESENT),
]
_FLIP_TITLES = {
    "phrasings": "Another phrasing of the question changes the answer",
    "gate": "TAD's gate changes the first token from Yes to No",
}


class YesNoBreakdownBuilder(BreakdownBuilder):
    def _create_question_columns(self) -> dict[str, Any]:
        rows = self._leaderboard.rows
        columns: dict[str, Any] = {"label": self._leaderboard.labels}
        if rows["object"].notna().any():
            columns["sound"] = rows["object"].astype(object)
            templates = pd.Series(map(_get_template, rows["question"], rows["object"]), rows.index, object)
            if templates.nunique() <= MAX_TEMPLATE_COUNT:
                columns["template"] = templates
        present_rows = rows[~self._is_absent].dropna(subset="object").astype({"audio": object, "object": object})
        sounds_by_clip = present_rows.groupby("audio")["object"].agg(lambda sounds: ", ".join(sorted(set(sounds))))
        columns["sounds"] = rows["audio"].astype(object).map(sounds_by_clip)
        if self._leaderboard.metric_suffix:
            columns["released"] = rows["label"]
        return columns

    def create_breakdown(self, entry: Entry) -> Breakdown:
        answer_codes = encode_answers(entry.rows["answer"])
        answers = pd.Categorical.from_codes(answer_codes, ["yes", "no", "neither"])
        flips = self._compute_flips(entry, answer_codes)
        tables = [self._create_confusion_table(answers), self._create_flip_table(flips)]
        if "template" in self.question_columns:
            tables.append(self._create_template_table(answer_codes))
        if "sound" in self.question_columns:
            tables.append(self._create_sound_table(answer_codes))
        columns = {"answer": answers, "wrong": answer_codes != self._label_codes}
        columns |= {name: entry.rows[name] for name in ("margin", "margin_audio", "margin_silent")}
        columns |= {key: values > 0 for key, values in flips.items()}
        columns["stopped"] = _find_stopped_responses(entry)
        return Breakdown(tables, columns)

    @cached_property
    def _label_codes(self) -> np.ndarray:
        return encode_answers(self._leaderboard.labels)

    @cached_property
    def _is_absent(self) -> np.ndarray:
        return (self._leaderboard.labels == "no").to_numpy()

    @cached_property
    def _template_indices(self) -> dict[Any, np.ndarray]:
        return self.question_columns["template"].groupby(self.question_columns["template"]).indices

    @cached_property
    def _phrasings(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the index of its (clip, sound) pair, and whether it is the pair's first with its wording."""
        rows = self._leaderboard.rows
        pair_indices = rows.groupby(["audio", "object"], observed=True, dropna=False).ngroup().to_numpy()
        return pair_indices, (rows["object"].notna() & ~rows.duplicated(["audio", "object", "question"])).to_numpy()

    @cached_property
    def _groups(self) -> dict[str, tuple[QuestionGroups, QuestionGroups]]:
        """For each grouping, its groups of absent sounds and of present sounds."""
        pair_indices, is_distinct = self._phrasings
        is_rephrased = is_distinct & (np.bincount(pair_indices, is_distinct)[pair_indices] > 1)
        single_group = pd.Series("all", index=self._leaderboard.rows.index)
        groupings = {"phrasings": single_group.where(is_rephrased), "gate": single_group}
        groupings |= {key: values for key, values in self.question_columns.items() if key in ("sound", "template")}
        clip_indices = self._leaderboard.clip_indices
        return {
            key: (
                QuestionGroups(values.where(self._is_absent), clip_indices),
                QuestionGroups(values.where(~self._is_absent), clip_indices),
            )
            for key, values in groupings.items()
        }

    def _compute_error_rates(self, group_key: str, answer_codes: np.ndarray) -> list[Row]:
        absent_groups, present_groups = self._groups[group_key]
        rates = {
            ("hallucination_rate", "absent"): absent_groups.compute_rates(answer_codes == YES),
            ("miss_rate", "present"): present_groups.compute_rates(answer_codes != YES),
        }
        return create_rate_rows(group_key, rates)

    def _create_confusion_table(self, answers: pd.Categorical) -> Table:
        columns = [Column(name, f"Answered {name}", "count", where={"answer": name}) for name in answers.categories]
        rows = [
            {"truth": label, "where": where, **answers[mask].value_counts().to_dict()}
            for label, where, mask in (("Absent", _ABSENT, self._is_absent), ("Present", _PRESENT, ~self._is_absent))
        ]
        return Table("outcomes", "Confusion matrix", "", [Column("truth", "Sound"), *columns], rows)

    def _create_sound_table(self, answer_codes: np.ndarray) -> Table:
        rows = add_false_claim_counts(self._compute_error_rates("sound", answer_codes), "hallucination_rate", "absent")
        count_column = Column("false_claims", "False claims", "count", where=_ABSENT | {"answer": "yes"})
        columns = [Column("sound", "Sound"), _RATE_COLUMNS[0], count_column, *_RATE_COLUMNS[1:]]
        note = "Sorted by the lower confidence bound of the hallucination rate."
        rows = sort_by_lower_bound(rows, "hallucination_rate")
        return Table("by-sound", "By sound", note, columns, rows, is_searchable=True)

    def _create_template_table(self, answer_codes: np.ndarray) -> Table:
        leaderboard = self._leaderboard
        rows = self._compute_error_rates("template", answer_codes)
        for row in rows:
            row["balanced_acc"] = None
            if "absent" in row and "present" in row:
                indices = self._template_indices[row["template"]]
                counts = count_by_clip(
                    leaderboard.clip_indices[indices], self._label_codes[indices], answer_codes[indices]
                )
                padded_counts = np.zeros((leaderboard.clip_count, 3, 3))
                padded_counts[: len(counts)] = counts
                totals = leaderboard.bootstrap.compute_totals(leaderboard.clip_keys, padded_counts)
                row["balanced_acc"] = compute_percentile_interval(compute_balanced_accuracy(totals), len(padded_counts))
        columns = [Column("template", "Question"), Column("balanced_acc", "Balanced accuracy", "score", where={})]
        note = "Templates differ in their fraction of Yes labels, so plain accuracy is not comparable between them."
        return Table("by-template", "By question template", note, columns + _RATE_COLUMNS, rows)

    def _compute_flips(self, entry: Entry, answer_codes: np.ndarray) -> dict[str, np.ndarray]:
        """Return, for each row, the probability that rephrasing changes its answer, and whether the gate did."""
        pair_indices, is_distinct = self._phrasings
        cell_indices = 3 * pair_indices + answer_codes
        agreeing_counts = np.bincount(cell_indices, is_distinct)[cell_indices]
        phrasing_counts = np.bincount(pair_indices, is_distinct)[pair_indices]
        # The probability that one other phrasing disagrees does not grow with the number of phrasings.
        flips = {"phrasings": (phrasing_counts - agreeing_counts) / np.maximum(phrasing_counts - 1, 1)}
        if entry.run and (gamma := entry.run.gamma) is not None and entry.rows["gated"].notna().all():
            margins = entry.rows["margin"].to_numpy()
            flips["gate"] = entry.rows["gated"].to_numpy(bool) & (margins <= 0) & (margins + gamma > 0)
        return flips

    def _create_flip_table(self, flips: dict[str, np.ndarray]) -> Table:
        rows = []
        for key, values in flips.items():
            absent_rates, present_rates = (groups.compute_rates(values) for groups in self._groups[key])
            rates = {("when_absent", "absent"): absent_rates, ("when_present", "present"): present_rates}
            rows += [row | {"event": _FLIP_TITLES[key], "where": {key: "true"}} for row in create_rate_rows(key, rates)]
        columns = [
            Column("event", "Event"),
            Column("when_absent", "Rate on absent sounds", "score", where=_ABSENT),
            Column("absent", "Questions when absent", "count"),
            Column("when_present", "Rate on present sounds", "score", where=_PRESENT),
            Column("present", "Questions when present", "count"),
        ]
        gate_note = "The gate corrects the answer if the sound is absent, and makes it wrong if it is present."
        return Table("consistency", "Consistency and the gate", gate_note if "gate" in flips else "", columns, rows)


def _find_stopped_responses(entry: Entry) -> np.ndarray:
    """Return, for each row, whether `stop_at_answer` ended the response. A server may have returned all of it."""
    run = entry.run
    assert run is not None
    has_generated = not run.is_imported and not run.is_forced_choice and run.metadata.engine != "function"
    if not has_generated or not run.generation_kwargs.get("stop_at_answer"):
        return np.zeros(len(entry.rows), bool)
    answer_type = YesNoAnswerType(YesNoOptions.from_arguments(run.metadata.to_dict() | {"reading": run.reading}))
    indices, responses = pd.factorize(entry.rows["response"])
    return np.array(list(map(answer_type.is_answer_final, responses)))[indices]


def _get_template(question: str, sound: str) -> str:
    # The context is part of the match, since a sound such as "audio" or "the" may also be a word of the template.
    return question.replace(f" {sound}?", " …?").replace(f" {sound} in the", " … in the")
