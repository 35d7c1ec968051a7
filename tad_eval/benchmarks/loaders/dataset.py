"""Loads the rows of the data set that a task's YAML file describes, from the Hub, table files or `custom_dataset`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import datasets

from tad_eval.benchmarks.answer_handlers import ANSWER_HANDLERS
from tad_eval.benchmarks.loaders import hub, table_datasets
from tad_eval.benchmarks.loaders.conversion import create_audio_cells, create_benchmark, prepare_table
from tad_eval.benchmarks.loaders.dataset_config import DatasetConfig
from tad_eval.benchmarks.loaders.fields import find_column_names
from tad_eval.benchmarks.loaders.table_datasets import TableDataset
from tad_eval.benchmarks.loaders.tables import TableRow, normalize_cell, validate_row_count
from tad_eval.benchmarks.questions import Benchmark, Question
from tad_eval.downloads import HUB_ID_PATTERN
from tad_eval.errors import TadError

# Columns that are used without a task key that names them.
_IMPLICIT_COLUMNS = ("question", "id", "entry_id", "object", "clip_sounds", "captions")


def describe_source(config: DatasetConfig) -> dict[str, Any]:
    """Return the `Benchmark.source` of the data set."""
    path = str(config.dataset_path)
    return {"name": path, "hub": True} if HUB_ID_PATTERN.fullmatch(path) else {"name": config.get_local_name()}


def load_benchmark(config: DatasetConfig, needs_audio: bool) -> Benchmark:
    path = str(config.dataset_path)
    options = {"name": config.dataset_name, **(config.dataset_kwargs or {})}
    source = describe_source(config)
    if config.audio_is_named and not (needs_audio or config.process_docs or options.keys() - {"name", "revision"}):
        records = hub.read_records_without_audio(path, config.dataset_name, config.split, options.get("revision"))
        if records:
            table = prepare_table(config, _number_rows(records), {}, source)
            if all(map(all, create_audio_cells(config, table).names)):
                return create_benchmark(config, table)
    # A published repository's JSON stays in the Arrow cache, and its content hash detects any coercion.
    builder = table_datasets.open_dataset(path, options, parse_json=not (config.releases and source.get("hub")))
    if isinstance(builder, TableDataset):
        return _convert_table_dataset(config, builder, source)
    dataset = hub.prepare_split(builder, path, config.split, options)
    return convert_dataset(config, dataset, source, is_unmodified="[" not in config.split)


def _convert_table_dataset(config: DatasetConfig, dataset: TableDataset, source: Mapping[str, Any]) -> Benchmark:
    audio_definitions = config.doc_to_audio if isinstance(config.doc_to_audio, list) else [config.doc_to_audio]
    definitions = *audio_definitions, config.doc_to_text, config.doc_to_target, config.doc_to_choice
    aliases = config.columns or {}
    used_names = {*_IMPLICIT_COLUMNS, *(config.breakdowns or ())}.union(*map(find_column_names, definitions))
    expected_columns = sorted(used_names - aliases.keys() | set(aliases.values()))
    rows = table_datasets.read_split(dataset, config.split, expected_columns, source["name"])
    table_datasets.add_column_aliases(rows, expected_columns)
    if dataset.builder_name != "json" and not source.get("hub"):
        audio_columns = {aliases.get(name, name) for item in audio_definitions for name in find_column_names(item)}
        for _, values in rows:
            for column, cell in values.items():
                # A function may take the path from any column.
                values[column] = normalize_cell(cell, is_path=column in audio_columns or not audio_columns)
    classes = dataset.classes
    if rows and config.process_docs:
        rows, classes = table_datasets.process_rows(rows, classes, config.process_docs)
    return create_benchmark(config, prepare_table(config, rows, classes, source))


def convert_dataset(
    config: DatasetConfig, dataset: Any, source: Mapping[str, Any], is_unmodified: bool = False
) -> Benchmark:
    """Convert a `datasets.Dataset`. See `hub.read_records` for `is_unmodified`."""
    validate_row_count(len(dataset), source["name"])
    if config.process_docs:
        dataset = hub.apply_process_docs(dataset, config.process_docs)
    rows = _number_rows(hub.read_records(dataset, is_unmodified and not config.process_docs))
    return create_benchmark(config, prepare_table(config, rows, hub.get_classes(dataset.features), source))


def _number_rows(records: Iterable[dict[str, Any]]) -> list[TableRow]:
    return [TableRow(f"row {index}", record) for index, record in enumerate(records)]


def apply_dataset_config(config: DatasetConfig, benchmark: Benchmark) -> Benchmark:
    """Apply `process_docs`, `doc_to_target` and `doc_to_audio` to a `benchmark` from `custom_dataset`."""
    has_default_fields = config.doc_to_target in (None, "label") and config.doc_to_audio in (None, "audio", "clip")
    if has_default_fields and not config.process_docs:
        return benchmark
    if not ANSWER_HANDLERS[config.answer_type].SUPPORTS_BENCHMARK_OVERRIDES:
        raise TadError("process_docs and doc_to_target apply to a Benchmark from custom_dataset only in a YesNoTask.")
    has_several_clips = any(row.clip_names for row in benchmark.questions)
    records = [
        row._asdict()
        | dict.fromkeys(("audio", "clip"), list(row.list_clip_names()) if has_several_clips else row.audio)
        | {"entry_id": entry_id}
        for row, entry_id in zip(benchmark.questions, benchmark.list_entry_ids(), strict=True)
    ]
    config = dataclasses.replace(
        config,
        doc_to_audio=config.doc_to_audio or "audio",
        doc_to_target=config.doc_to_target or "label",
        columns={name: name for name in Question._fields},
        audio_source=benchmark.fetch,
    )
    return convert_dataset(config, datasets.Dataset.from_list(records), benchmark.source)
