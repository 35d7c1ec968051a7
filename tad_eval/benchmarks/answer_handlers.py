"""The parts of loading a data set, importing responses and auditing labels that depend on the answer type."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, ClassVar

import pandas as pd

from tad_eval.answers.base import CAPTION, MULTIPLE_CHOICE, OPEN, YES_NO
from tad_eval.benchmarks.loaders.choices import add_choices, normalize_groups
from tad_eval.benchmarks.loaders.dataset_config import DatasetConfig
from tad_eval.benchmarks.loaders.fields import TaskTable, find_column_names
from tad_eval.benchmarks.loaders.option_columns import OPTION_COLUMNS
from tad_eval.benchmarks.loaders.tables import Columns, parse_list, validate_columns
from tad_eval.benchmarks.questions import (
    GetLocation,
    Question,
    apply_clip_sounds,
    find_question_error,
    raise_row_errors,
    validate_questions,
)
from tad_eval.benchmarks.sound_labels import parse_sounds
from tad_eval.errors import format_first_items

log = logging.getLogger(__name__)

# Clotho has caption_1 to caption_5.
_CAPTION_COLUMN = re.compile(r"captions?|caption[_ ]?\d+", re.IGNORECASE)


class AnswerHandler(ABC):
    # The fields that a response file may have in addition to the common ones.
    RESPONSE_COLUMNS: ClassVar[Columns] = {}
    # Whether `process_docs` and `doc_to_target` apply to a `Benchmark` that `custom_dataset` returns.
    SUPPORTS_BENCHMARK_OVERRIDES = False
    # Whether the prompt contains the options, so that the whole prompt cannot serve as the question.
    HAS_OPTIONS_IN_PROMPT = False

    def list_required_keys(self, columns: Collection[str]) -> list[str]:
        """Return the task keys, besides `doc_to_audio`, that a data set with `columns` requires."""
        return ["doc_to_target"]

    @abstractmethod
    def parse_labels(
        self, questions: list[Question], config: DatasetConfig, table: TaskTable, get_location: GetLocation
    ) -> list[Question]:
        """Validate `questions`, whose `label` is the raw target, and set the fields of this answer type."""

    def find_response_error(self, question: Question, response: Any) -> str | None:
        """Return why the cell `response` of a response file cannot be scored, or None."""
        # A number may be an option's text. Otherwise it is an index that may be 0-based or 1-based.
        if isinstance(response, str | None) or str(response) in (question.choices or ()):
            return None
        return f"has the response {response!r:.40}; write the model's output text"

    @abstractmethod
    def audit_labels(self, rows: pd.DataFrame) -> dict[str, str]:
        """Return formatted statistics of `rows`, which has a column for each field of `Question`."""


class YesNoHandler(AnswerHandler):
    SUPPORTS_BENCHMARK_OVERRIDES = True

    def parse_labels(
        self, questions: list[Question], config: DatasetConfig, table: TaskTable, get_location: GetLocation
    ) -> list[Question]:
        questions = validate_questions(questions, table.name, get_location)
        if config.clip_sounds:
            # A question without an `object` keeps its label, which was not parsed when the others were corrected.
            questions = [row if row.object else row._replace(label_corrected=row.label) for row in questions]
        elif "clip_sounds" in table.columns:
            questions = apply_clip_sounds(questions, table.get_column("clip_sounds"), table.name, get_location)
        return _assign_pairs(questions) if config.paired else questions

    def find_response_error(self, question: Question, response: Any) -> str | None:
        # A spreadsheet's TRUE or 1 contains no Yes or No, and would be scored as unanswered.
        if isinstance(response, str | None) and str(response).lower() not in ("true", "false", "1", "0"):
            return None
        return f"has the response {response!r:.40}; write Yes or No, or the model's output text"

    def audit_labels(self, rows: pd.DataFrame) -> dict[str, str]:
        is_yes = rows["label"] == "yes"
        no_count = int((~is_yes).sum())
        has_conflict = rows.groupby(["audio", "question"])["label"].nunique() > 1
        statistics = {
            "Yes / No": f"{is_yes.sum():,} / {no_count:,}",
            "Same clip and question, labelled both ways": f"{has_conflict.sum():,}",
        }
        if rows["label_corrected"].notna().all():
            is_wrong = rows["label"] != rows["label_corrected"]
            statistics |= {
                "Yes, but the clip's labels neither hold nor imply the sound": f"{(is_wrong & is_yes).sum():,}",
                "No, but they hold or imply it": f"{(is_wrong & ~is_yes).sum():,}",
                "Wrong rows": f"{is_wrong.sum():,} ({is_wrong.mean():.1%})",
                "Yes rows after correction": f"{(rows['label_corrected'] == 'yes').sum():,}",
                "Of those, only implied": f"{rows['implied'].notna().sum():,}",
            }
        statistics["Accuracy of always answering No"] = f"{no_count / len(rows):.3f}"
        statistics["F1 of always answering No"] = f"{2 * no_count / (len(rows) + no_count):.3f}"
        statistics["Accuracy from the question's text alone"] = f"{_compute_majority_accuracy(rows, 'question'):.3f}"
        if rows["object"].notna().all():
            statistics["Accuracy from the sound's name alone"] = f"{_compute_majority_accuracy(rows, 'object'):.3f}"
        return statistics


def _assign_pairs(questions: Sequence[Question]) -> list[Question]:
    """Pair each Yes question at an even index with the next question, if that is labelled No."""
    rows = list(questions)
    for index in range(0, len(rows) - 1, 2):
        if (rows[index].label, rows[index + 1].label) == ("yes", "no"):
            rows[index : index + 2] = (row._replace(pair=index // 2) for row in rows[index : index + 2])
    return rows


def _compute_majority_accuracy(rows: pd.DataFrame, column: str) -> float:
    """Return the accuracy of predicting the majority label of a row's `column` value, leaving out the row's clip."""
    sign = rows["label"].map({"yes": 1, "no": -1})
    same_clip_sum = sign.groupby([rows[column], rows["audio"]]).transform("sum")
    margin = sign.groupby(rows[column]).transform("sum") - same_clip_sum
    return float(((margin * sign > 0) + 0.5 * (margin == 0)).mean())


class MultipleChoiceHandler(AnswerHandler):
    RESPONSE_COLUMNS: ClassVar[Columns] = {"choices": ("choices", "options"), "answer": ("answer",), **OPTION_COLUMNS}
    HAS_OPTIONS_IN_PROMPT = True

    def list_required_keys(self, columns: Collection[str]) -> list[str]:
        return ["doc_to_target", "doc_to_choice"]

    def parse_labels(
        self, questions: list[Question], config: DatasetConfig, table: TaskTable, get_location: GetLocation
    ) -> list[Question]:
        if isinstance(config.doc_to_choice, list):
            cells = [config.doc_to_choice] * len(questions)
        else:
            cells = table.evaluate_field("doc_to_choice", config.doc_to_choice)
        validate_columns(config.breakdowns or (), table.columns, table.name)
        is_published = config.is_published
        group_cells = [[row.values[column] for column in config.breakdowns or ()] for row in table.rows]
        groups = [tuple(map(str, row)) for row in group_cells] if is_published else normalize_groups(group_cells)
        questions = [row._replace(groups=row_groups) for row, row_groups in zip(questions, groups, strict=True)]
        # In lm-eval an integer target is an index, and so are the digits that a template renders.
        is_template = isinstance(config.doc_to_target, str) and config.doc_to_target not in table.columns
        are_integers = all(type(row.label) is int or (is_template and str(row.label).isdecimal()) for row in questions)
        answer_format = None if is_published and not are_integers else config.answer_format
        questions = add_choices(questions, cells, table.name, get_location, are_integers, is_published, answer_format)
        if ids := [row.id for row in questions if not row.label]:
            log.warning("%s: rows %s have no correct option, so any is wrong.", table.name, format_first_items(ids))
        return questions

    def audit_labels(self, rows: pd.DataFrame) -> dict[str, str]:
        option_counts = rows["choices"].map(len)
        longest_options = rows["choices"].map(partial(max, key=len))
        return {
            "Rows that list an option twice": f"{(rows['choices'].map(set).map(len) < option_counts).sum():,}",
            "Rows whose answer is no option": f"{(rows['label'] == '').sum():,}",
            "Accuracy by chance": f"{(1 / option_counts).mean():.3f}",
            "Accuracy of the first option": f"{(rows['choices'].str[0] == rows['target']).mean():.3f}",
            "Accuracy of the longest option": f"{(longest_options == rows['target']).mean():.3f}",
        }


class CaptionHandler(AnswerHandler):
    """The target lists the clip's sounds, and the caption columns hold references. A clip requires one of the two."""

    def list_required_keys(self, columns: Collection[str]) -> list[str]:
        return [] if _find_caption_columns(columns) else ["doc_to_target"]

    def parse_labels(
        self, questions: list[Question], config: DatasetConfig, table: TaskTable, get_location: GetLocation
    ) -> list[Question]:
        caption_columns = _find_caption_columns(table.columns)
        # A reference caption must not be parsed as a list of sounds.
        is_target_caption = any(map(_CAPTION_COLUMN.fullmatch, find_column_names(config.doc_to_target)))
        errors = []
        labeled = []
        for question, row in zip(questions, table.rows, strict=True):
            try:
                sounds = [] if is_target_caption else parse_sounds(question.label)
                cells = [parse_list(row.values[column] or []) for column in caption_columns]
            except ValueError as error:
                errors.append((question, f"has the malformed list {str(error)[:40]!r}"))
                continue
            captions = [str(text) for cell in cells for text in (cell if isinstance(cell, list) else [cell]) if text]
            if message := find_question_error(question):
                errors.append((question, message))
            elif not sounds and not captions:
                errors.append((question, "has neither sounds, such as dog|rain, nor reference captions"))
            labeled.append(question._replace(label="", sounds=tuple(sounds), captions=tuple(captions)))
        raise_row_errors(errors, table.name, get_location)
        return labeled

    def audit_labels(self, rows: pd.DataFrame) -> dict[str, str]:
        return {"Names of sounds": f"{rows['sounds'].explode().nunique():,}"}


def _find_caption_columns(columns: Collection[str]) -> list[str]:
    return ["captions"] if "captions" in columns else list(filter(_CAPTION_COLUMN.fullmatch, columns))


class OpenHandler(AnswerHandler):
    """The target is the reference answer, which a task may omit."""

    def list_required_keys(self, columns: Collection[str]) -> list[str]:
        return []

    def parse_labels(
        self, questions: list[Question], config: DatasetConfig, table: TaskTable, get_location: GetLocation
    ) -> list[Question]:
        errors = []
        for question in questions:
            if message := find_question_error(question):
                errors.append((question, message))
            elif config.doc_to_target is not None and question.label in (None, "", []):
                errors.append((question, "has no reference answer"))
        raise_row_errors(errors, table.name, get_location)
        return [question._replace(label="", target=_format_reference(question.label)) for question in questions]

    def find_response_error(self, question: Question, response: Any) -> str | None:
        return None if isinstance(response, int | float) else super().find_response_error(question, response)

    def audit_labels(self, rows: pd.DataFrame) -> dict[str, str]:
        return {"Distinct reference answers": f"{rows['target'][rows['target'] != ''].nunique():,}"}


def _format_reference(cell: Any) -> str:
    return " | ".join(map(str, cell)) if isinstance(cell, list | tuple) else str(cell)


ANSWER_HANDLERS = {
    YES_NO: YesNoHandler(),
    MULTIPLE_CHOICE: MultipleChoiceHandler(),
    CAPTION: CaptionHandler(),
    OPEN: OpenHandler(),
}
