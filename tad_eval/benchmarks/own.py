"""Loads custom questions from a file or a Hub data set, finding the columns by their conventional names."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tad_eval.benchmarks.clotho_aqa import aggregate_votes
from tad_eval.benchmarks.loaders import hub, table_datasets, tables
from tad_eval.benchmarks.loaders.audio_cells import AudioCells
from tad_eval.benchmarks.loaders.choices import add_choices, normalize_groups, split_question
from tad_eval.benchmarks.loaders.option_columns import OPTION_COLUMNS, find_option_fields
from tad_eval.benchmarks.loaders.parquet_files import BATCH_ROWS, convert_batches
from tad_eval.benchmarks.loaders.scalars import get_source_text
from tad_eval.benchmarks.loaders.tables import Columns, TableRow
from tad_eval.benchmarks.questions import (
    Benchmark,
    Question,
    TaskOptions,
    apply_clip_sounds,
    create_audio_fields,
    normalize_clip_name,
    normalize_entry_id,
    parse_label,
    validate_questions,
)
from tad_eval.downloads import HUB_ID_PATTERN
from tad_eval.errors import TadError
from tad_eval.paths import get_cache_directory

# The names of tad-eval, AudioCaps-Hallucination, the AAD and TAD scripts, Zenodo's Clotho-AQA and Audio-Hallucination.
_YES_NO_COLUMNS = {
    "audio": ("audio", "audio_index", "path", "file_name"),
    "question": ("question", "prompt_text", "Q", "QuestionText", "query"),
    "answer": ("answer", "label", "text", "ground_truth"),
}
_OPTIONAL_YES_NO_COLUMNS = {
    "id": ("entry_id", "id"),
    "object": ("object",),
    "votes": ("QuestionText",),
    "confidence": ("confidence",),
    "sounds": ("clip_sounds",),
    "choices": ("choices",),
}
# The additional names are MMAU's and MMAR's.
_CHOICE_COLUMNS = {
    "audio": (*_YES_NO_COLUMNS["audio"], "audio_id", "audio_path", "context", "file"),
    "question": (*_YES_NO_COLUMNS["question"], "instruction"),
    "answer": _YES_NO_COLUMNS["answer"],
}
_BREAKDOWNS = ("task", "modality", "category", "sub-category", "difficulty")
_OPTIONAL_CHOICE_COLUMNS: Columns = {
    "id": _OPTIONAL_YES_NO_COLUMNS["id"],
    "choices": ("choices", "options"),
    **OPTION_COLUMNS,
    **{name: (name,) for name in _BREAKDOWNS},
}


class _QuestionTable(NamedTuple):
    rows: list[TableRow]
    name: str
    # The base of relative audio paths.
    directory: Path

    def get_location(self, question: Question) -> str:
        return self.rows[question.id].location

    def create_questions(self) -> tuple[list[Question], AudioCells]:
        """Return the questions, with the raw answer cells as their labels, and their audio."""
        cells = [row.values["audio"] for row in self.rows]
        cells = [cell._asdict() if isinstance(cell, hub.EmbeddedAudio) else cell for cell in cells]
        audio = AudioCells(cells, [self.directory])
        questions = []
        for index, (row, clip_names) in enumerate(zip(self.rows, audio.names, strict=True)):
            sound = str(row.values["object"]) if row.values.get("object") else None
            fields = {"question": row.values["question"], "label": row.values["answer"], "object": sound}
            questions.append(Question(index, **fields, **create_audio_fields(clip_names)))
        return questions, audio

    def list_entry_ids(self) -> list[str] | None:
        cells = [row.values.get("id") for row in self.rows]
        return None if all(cell in (None, "") for cell in cells) else list(map(normalize_entry_id, cells))


def load(options: TaskOptions, with_audio: bool) -> Benchmark:
    table = _read_question_table(options, "audio_yesno", _YES_NO_COLUMNS, _OPTIONAL_YES_NO_COLUMNS)
    if table.rows and {"votes", "confidence"} <= table.rows[0].values.keys():
        table = table._replace(rows=aggregate_votes(table.rows, table.name))
    if any(row.values.get("choices") and parse_label(row.values["answer"]) is None for row in table.rows):
        raise TadError(f"{table.name} has choices, and answers other than yes and no. Use the task audio_choice.")
    questions, audio = table.create_questions()
    questions = validate_questions(questions, table.name, table.get_location)
    if any("sounds" in row.values for row in table.rows):
        cells = [row.values.get("sounds") for row in table.rows]
        questions = apply_clip_sounds(questions, cells, table.name, table.get_location)
    return Benchmark(questions, audio.load_clips, {"name": table.name}, table.list_entry_ids())


def load_choices(options: TaskOptions, with_audio: bool) -> Benchmark:
    optional = dict(_OPTIONAL_CHOICE_COLUMNS)
    if options.choices_column:
        optional["choices"] = (options.choices_column,)
    table = _read_question_table(options, "audio_choice", _CHOICE_COLUMNS, optional)
    rows, name, _ = table
    fields = set[str]().union(*(row.values for row in rows))
    if options.choices_column and "choices" not in fields:
        raise TadError(f"choices_column={options.choices_column!r} is not a column of {name}.")
    has_lists = all(row.values.get("choices") for row in rows)
    option_fields = [] if has_lists else find_option_fields(fields, name)
    cells = [row.values.get("choices") or [row.values.get(field) for field in option_fields] for row in rows]
    if "choices" not in fields and not option_fields:
        for index, row in enumerate(rows):
            row.values["question"], cells[index] = split_question(str(row.values["question"] or ""))
        if rows and not any(cells):
            raise TadError(
                f"{name} has no column choices or options, nor one for each option (A, B, …), "
                "and its questions do not end with options such as (a) dog (b) cat."
            )
    questions, audio = table.create_questions()
    questions = add_choices(questions, cells, name, table.get_location, answer_format=options.answer_format)
    breakdowns = [field for field in _BREAKDOWNS if any(row.values.get(field) for row in rows)]
    groups = normalize_groups([[row.values.get(field) for field in breakdowns] for row in rows])
    questions = [question._replace(groups=row_groups) for question, row_groups in zip(questions, groups, strict=True)]
    return Benchmark(questions, audio.load_clips, {"name": name}, table.list_entry_ids(), breakdowns=breakdowns)


def _read_question_table(options: TaskOptions, task_name: str, defaults: Columns, optional: Columns) -> _QuestionTable:
    if not options.questions:
        raise TadError(f"The task {task_name} requires --metadata questions=FILE.")
    overrides = {"audio": options.audio_column, "question": options.question_column, "answer": options.answer_column}
    required = {field: (column,) if (column := overrides[field]) else names for field, names in defaults.items()}
    path = Path(options.questions).expanduser()
    is_dataset = path.is_dir() or (
        not path.exists() and HUB_ID_PATTERN.fullmatch(options.questions) and not re.search(r"\.[a-z]+$", path.name)
    )
    name = options.questions if is_dataset and not path.is_absolute() else path.name
    file = _find_audiofolder_metadata(path, options) if is_dataset else path
    raw_rows = tables.read_table(file, required, optional) if file else _read_dataset(options, required, optional)
    rows = [TableRow(location, values | {"audio": _parse_audio_cell(values["audio"])}) for location, values in raw_rows]
    return _QuestionTable(rows, name, file.parent if file else path)


def _select_split(options: TaskOptions, splits: list[str]) -> str:
    split = options.questions_split or (splits[0] if len(splits) == 1 else "test")
    if split not in splits:
        hint = f"Set --metadata questions_split to one of: {', '.join(splits)}."
        raise TadError(f"{options.questions} has no split {split!r}. {hint}")
    return split


def _find_audiofolder_metadata(directory: Path, options: TaskOptions) -> Path | None:
    prefixes = ("", "*/", "data/*/")
    patterns = [f"{prefix}metadata.{suffix}" for prefix in prefixes for suffix in ("csv", "jsonl", "parquet")]
    files = [file for pattern in patterns for file in directory.glob(pattern)]
    files_by_split = {"train" if file.parent == directory else file.parent.name: file for file in files}
    return files_by_split[_select_split(options, sorted(files_by_split))] if files else None


def _parse_audio_cell(cell: Any) -> str | hub.EmbeddedAudio | None:
    """Return a normalized path or cached audio. Both are hashable, as `aggregate_votes` requires."""
    if isinstance(cell, dict):
        if cell.get("bytes") is None:
            return _parse_audio_cell(cell.get("path"))
        return hub.cache_audio(cell, get_cache_directory("clips"))
    return normalize_clip_name(cell) if isinstance(cell, str) and cell else None


def _read_dataset(options: TaskOptions, required: Columns, optional: Columns) -> Iterator[TableRow]:
    repository = str(options.questions)
    load_options = {"name": options.questions_config}
    builder = table_datasets.open_dataset(repository, load_options)
    if isinstance(builder, table_datasets.TableDataset):
        return _read_table_dataset(builder, options, required, optional)
    # Offline, only the cached `info` lists the splits.
    split = _select_split(options, list(map(str, builder.config.data_files or builder.info.splits or ["test"])))
    tables.validate_row_count(getattr((builder.info.splits or {}).get(split), "num_examples", 0), repository)
    dataset = hub.prepare_split(builder, repository, split, load_options)
    tables.validate_row_count(len(dataset), repository)
    columns = tables.match_columns(dataset.column_names, required, optional, repository)
    batches = dataset.data.table.select(list(set(columns.values()))).to_batches(max_chunksize=BATCH_ROWS)
    return (
        TableRow(location, {field: record[column] for field, column in columns.items()})
        for location, record in convert_batches(batches, dataset.features.arrow_schema)
    )


def _read_table_dataset(
    dataset: table_datasets.TableDataset, options: TaskOptions, required: Columns, optional: Columns
) -> Iterator[TableRow]:
    repository = str(options.questions)
    expected_columns = [name for names in required.values() for name in names]
    split = _select_split(options, list(dataset.splits))
    rows = table_datasets.read_split(dataset, split, expected_columns, repository)
    for _, values in rows:
        labels = {name: dict(enumerate(names)).get(values.get(name, -1)) for name, names in dataset.classes.items()}
        values.update({name: get_source_text(cell) for name, cell in values.items()} | labels)
    return tables.select_fields(rows, required, optional, repository)
