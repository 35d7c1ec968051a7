"""Converts a data set's rows to a `Benchmark`, by the keys of its task."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tad_eval.benchmarks.answer_handlers import ANSWER_HANDLERS
from tad_eval.benchmarks.loaders.audio_cells import AudioCells
from tad_eval.benchmarks.loaders.choices import compute_content_hash
from tad_eval.benchmarks.loaders.dataset_config import DatasetConfig
from tad_eval.benchmarks.loaders.fields import BlankCellError, RowAccessor, TaskTable, find_column_names
from tad_eval.benchmarks.loaders.tables import Classes, TableRow, parse_list, validate_columns, validate_row_count
from tad_eval.benchmarks.questions import (
    Benchmark,
    Question,
    add_corrected_labels,
    create_audio_fields,
    normalize_entry_id,
    parse_label,
    validate_object_names,
)
from tad_eval.errors import TadError

log = logging.getLogger(__name__)


def prepare_table(
    config: DatasetConfig, rows: list[TableRow], classes: Classes, source: Mapping[str, Any]
) -> TaskTable:
    """Apply the keys `columns`, `read_row` and `questions`, which gives one row for each question."""
    name = source["name"]
    if not rows:
        raise TadError(f"{name} has no questions.")
    if aliases := config.columns:
        validate_columns(aliases.values(), rows[0].values, name)
        for _, values in rows:
            values.update({alias: values[column] for alias, column in aliases.items()})
        classes = {**classes, **{alias: classes[column] for alias, column in aliases.items() if column in classes}}
    if config.read_row:
        updates = TaskTable(rows, classes, source).evaluate_field("read_row", config.read_row)
        rows = [TableRow(row.location, {**row.values, **update}) for row, update in zip(rows, updates, strict=True)]
    if config.questions:
        validate_row_count(len(rows) * len(config.questions), name)
        rows = [TableRow(row.location, row.values | {"question": text}) for row in rows for text in config.questions]
    table = TaskTable(rows, classes, source)
    for key in ("doc_to_audio", *ANSWER_HANDLERS[config.answer_type].list_required_keys(table.columns)):
        if getattr(config, key) is None:
            raise TadError(f"The task needs {key}. {name} has the columns {', '.join(table.columns)}.")
    return table


def create_audio_cells(config: DatasetConfig, table: TaskTable) -> AudioCells:
    repository = table.name if table.source.get("hub") and not Path(table.name).is_dir() else None
    if isinstance(config.doc_to_audio, list):  # as in lm-eval, a null item is left out
        columns = [table.evaluate_field("doc_to_audio", definition) for definition in config.doc_to_audio]
        cells = [[cell for cell in row if cell is not None and cell != ""] for row in zip(*columns, strict=True)]
    else:
        cells = list(map(_parse_path_list, table.evaluate_field("doc_to_audio", config.doc_to_audio)))
    return AudioCells(cells, config.list_audio_directories(), repository, is_published=config.audio_is_named)


def _parse_path_list(cell: Any) -> Any:
    """Parse a list of paths that a template renders or a CSV cell holds. A path may itself start with a bracket."""
    if isinstance(cell, str) and cell.endswith("]"):
        with suppress(ValueError):
            return parse_list(cell)
    return cell


def create_benchmark(config: DatasetConfig, table: TaskTable) -> Benchmark:
    audio = create_audio_cells(config, table)
    questions = _create_unlabeled_questions(config, table, audio.names)
    locations = {question.id: row.location for question, row in zip(questions, table.rows, strict=True)}

    def get_location(question: Question) -> str:
        return locations[question.id]

    if config.clip_sounds:
        # This precedes the targets, since `doc_to_target` may be `label_corrected`.
        sounds = config.clip_sounds()
        questions = add_corrected_labels(questions, sounds)
        for question, row in zip(questions, table.rows, strict=True):
            row.values["label_corrected"] = question.label_corrected
    targets = _evaluate_targets(config, table)
    questions = [question._replace(label=target) for question, target in zip(questions, targets, strict=True)]
    questions = ANSWER_HANDLERS[config.answer_type].parse_labels(questions, config, table, get_location)
    if config.clip_sounds:
        validate_object_names(questions, sounds, table.name, get_location, trust_audioset_names=True)

    release = {"release": _identify_release(config.releases, questions, table.name)} if config.releases else {}
    id_column = next((name for name in ("entry_id", "id") if name in table.columns and not config.questions), None)
    return Benchmark(
        questions,
        config.audio_source or audio.load_clips,
        {**table.source, **release},
        entry_ids=list(map(normalize_entry_id, table.get_column(id_column))) if id_column else None,
        rows=[row.values for row in table.rows],
        targets=None if config.columns else targets,
        breakdowns=config.breakdowns or (),
        releases=config.releases,
        classes=table.classes,
    )


def _identify_release(releases: Mapping[str, str], questions: list[Question], source: str) -> str:
    content_hash = compute_content_hash(questions)
    if content_hash not in releases:
        log.warning("%s matches none of the known releases (%s).", source, ", ".join(releases.values()))
    return releases.get(content_hash, f"unknown ({content_hash})")


def _create_unlabeled_questions(
    config: DatasetConfig, table: TaskTable, clip_names: list[tuple[str, ...]]
) -> list[Question]:
    if config.doc_to_text is None and "question" not in table.columns:
        raise TadError(f"The task needs doc_to_text. {table.name} has the columns {', '.join(table.columns)}.")
    prompt = RowAccessor("doc_to_text", config.doc_to_text or "question", table.columns)
    if column := _find_question_column(config, table, prompt):
        texts = table.get_column(column)
        _validate_rendered_cells(table, prompt, prompt.variables - {column})
    else:
        texts = table.evaluate_field("doc_to_text", config.doc_to_text or "question")
    # These fields are read only if the key `columns` maps a column to them.
    fields = [field for field in config.columns or () if field in ("id", "label_corrected", "pair", "implied")]
    questions = []
    for index, (row, names, text) in enumerate(zip(table.rows, clip_names, texts, strict=True)):
        sound = table.decode_cell(row, "object")
        values: dict[str, Any] = {"id": index} | {field: _parse_field(table, row, field) for field in fields}
        sound = sound if isinstance(sound, str) and sound else None
        questions.append(Question(question=text, object=sound, **values, **create_audio_fields(names)))
    return questions


def _find_question_column(config: DatasetConfig, table: TaskTable, prompt: RowAccessor) -> str | None:
    """Return the column `question`, or the only one that `prompt` uses. None means that it is the whole prompt."""

    def is_text_column(column: str | None) -> bool:
        if column is None or column not in table.columns:
            return False
        cells = table.get_column(column)
        return any(isinstance(cell, str) for cell in cells) or all(cell is None for cell in cells)

    column = next(filter(is_text_column, ("question", prompt.column)), None)
    if column is None and ANSWER_HANDLERS[config.answer_type].HAS_OPTIONS_IN_PROMPT:
        candidates = prompt.variables - {"choices", "letters"} - find_column_names(config.doc_to_choice)
        if len(candidates) != 1 or not is_text_column(column := min(candidates)):
            raise TadError("Specify the column with the question without its options, as in columns: {question: ask}.")
    return column


def _validate_rendered_cells(table: TaskTable, prompt: RowAccessor, columns: Collection[str]) -> None:
    """Raise if `prompt` renders a null cell of `columns`."""
    for location, values in table.rows:
        if any(values.get(column, "") is None for column in columns):
            try:
                prompt({"choices": [], "letters": (), **values})
            except BlankCellError as error:
                raise TadError(f"{table.name}, {location}: {error}.") from error
            except TadError:  # reported later, once the row has all the variables that the task adds
                continue


def _parse_field(table: TaskTable, row: TableRow, field: str) -> Any:
    cell = table.decode_cell(row, field)
    is_integer = field in ("id", "pair")
    if cell is None and field != "id":
        return None
    if is_integer and (digits := normalize_entry_id(cell)).removeprefix("-").isdecimal():
        return int(digits)
    if not is_integer and (label := parse_label(cell)):
        return label == "yes" if field == "implied" else label
    expected = "an integer" if is_integer else "yes or no"
    raise TadError(f"{table.name}, {row.location}: {field}={cell!r} must be {expected}.")


def _evaluate_targets(config: DatasetConfig, table: TaskTable) -> list[Any]:
    """Evaluate `doc_to_target`. A `ClassLabel` index becomes its name, since class 0 may be "yes"."""
    if config.doc_to_target is None:
        return [""] * len(table.rows)
    targets = table.evaluate_field("doc_to_target", config.doc_to_target)
    target_column = RowAccessor("doc_to_target", config.doc_to_target, table.columns).column
    for column in table.classes:
        if target_column in (column, None) and all(
            str(target) == str(row.values[column]) for target, row in zip(targets, table.rows, strict=True)
        ):
            return [table.decode_cell(row, column) for row in table.rows]
    return targets
