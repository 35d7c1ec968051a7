"""Data sets that consist of CSV or JSON tables, including an audiofolder's metadata.

`datasets` only resolves and downloads their files. Its own parsers coerce cells ("None" to null, "1" to 1.0, a date
to a timestamp), so tables.py reads them.
"""

import dataclasses
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import datasets
from datasets.arrow_reader import ReadInstruction

from tad_eval.benchmarks.loaders import hub
from tad_eval.benchmarks.loaders.scalars import convert_to_arrow_value, parse_column
from tad_eval.benchmarks.loaders.tables import (
    Classes,
    TableOptions,
    TableRow,
    normalize_cell,
    normalize_column_name,
    read_all_columns,
    validate_row_count,
)
from tad_eval.downloads import HUB_ID_PATTERN
from tad_eval.errors import TadError
from tad_eval.paths import get_cache_directory, write_atomically

_METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".bz2", ".xz", ".zst", ".lz4")
_DIALECT_OPTIONS = ("quotechar", "quoting", "escapechar", "doublequote")
_PARSER_OPTIONS = ("sep", "encoding", "skiprows", "names", "field", *_DIALECT_OPTIONS)
# Aliases of the above, and options that cannot change what tables.py reads.
_IGNORED_OPTIONS = (
    *("delimiter", "column_names", "features", "metadata_filenames", "drop_labels", "drop_metadata"),
    *("keep_default_na", "na_filter", "skipinitialspace", "engine", "chunksize", "block_size", "memory_map"),
)
_ROW_INDEX_COLUMN = "__source_row_index__"


class TableDataset(NamedTuple):
    # Each split's files, as pairs of the local path and the original file name.
    splits: Mapping[str, Sequence[Sequence[str]]]
    # csv, json or audiofolder
    builder_name: str
    parser_options: Mapping[str, Any]
    classes: Classes


def open_dataset(path: str, options: Mapping[str, Any], parse_json: bool = True) -> Any:
    """Return a `TableDataset`, or the builder of any other data set. `options` are those of `load_dataset`."""
    manifest = get_cache_directory("tables") / f"1-{hub.hash_selection(path, options)}.json"
    is_remote = HUB_ID_PATTERN.fullmatch(path) and not Path(path).is_dir()
    try:
        builder = hub.create_builder(path, options)
    except TadError:
        if not (is_remote and manifest.exists()):
            raise
        builder = None
    # Offline, `datasets` raises, or returns a builder for its Arrow cache that lists no files.
    if builder is None or (not builder.config.data_files and manifest.exists()):
        return TableDataset(*json.loads(manifest.read_bytes()))
    builder_name = builder.info.builder_name
    if builder_name not in ("csv", "audiofolder", *["json"] * parse_json):
        return builder
    if builder_name == "csv" and not builder.config.data_files:
        raise TadError(
            f"Cannot load {path}: its CSV files are not on disk. Name them in data_files, or connect to the Hub once."
        )
    if not builder.config.data_files or getattr(builder.config, "drop_metadata", None):
        return builder
    splits = _download_tables(builder, path, options)
    if not any(splits.values()):  # an audiofolder without a text table
        return builder
    classes = hub.get_classes(builder.info.features or {})
    dataset = TableDataset(splits, builder_name, _get_parser_options(builder.config, path), classes)
    if is_remote:
        with write_atomically(manifest) as temporary_file:
            temporary_file.write_text(json.dumps(dataset))
    return dataset


def _download_tables(builder: Any, path: str, options: Mapping[str, Any]) -> dict[str, list[tuple[str, str]]]:
    splits = {}
    with hub.access_repository(path):
        manager = hub.create_download_manager(builder, path, options)
        for split, urls in builder.config.data_files.items():
            files = []
            for url, file in zip(urls, manager.download(list(urls)), strict=True):
                name = PurePosixPath(urlsplit(url).path).name if url.startswith("http") else Path(url).name
                if name.lower().endswith(_ARCHIVE_SUFFIXES):
                    files += [(member, Path(member).name) for member in manager.iter_files(manager.extract(file))]
                else:
                    files.append((str(file), name))
            if builder.info.builder_name == "audiofolder":
                names = builder.config.metadata_filenames or _METADATA_NAMES
                files = [(file, name) for file, name in files if name in names and not name.endswith(".parquet")]
            splits[str(split)] = files
    return splits


def _get_parser_options(config: Any, path: str) -> dict[str, Any]:
    """Return the options that `dataset_kwargs` or the data set's card set to other than their defaults."""
    inherited = {field.name for field in dataclasses.fields(datasets.BuilderConfig)}
    options = {
        field.name: getattr(config, field.name)
        for field in dataclasses.fields(config)
        if field.name not in (*inherited, *_IGNORED_OPTIONS) and getattr(config, field.name) != field.default
    }
    if options.get("header", "infer") == (None if options.get("names") else 0):  # what the default does
        del options["header"]
    for name, value in options.items():
        is_invalid = (name == "sep" and len(value or "") != 1) or (name == "skiprows" and not isinstance(value, int))
        if name not in _PARSER_OPTIONS or is_invalid:
            raise TadError(
                f"Data set {path!r}: the option {name}={value!r} is not supported, since cells are read verbatim. "
                f"The supported options are {', '.join(_PARSER_OPTIONS)}; use process_docs to change or select rows."
            )
    return options


def read_split(dataset: TableDataset, split: str, expected_columns: Collection[str], source: str) -> list[TableRow]:
    """Return the rows of a split expression such as `train[:10%]+test`. `source` is the data set's name in errors."""
    split = "+".join(dataset.splits) if split == "all" else split
    rows_by_split: dict[str, list[TableRow]] = {}
    for name in dict.fromkeys(part.partition("[")[0].strip() for part in split.split("+")):
        if name not in dataset.splits:
            raise TadError(f"Unknown split {name!r} of {source}. Its splits are: {', '.join(dataset.splits)}.")
        rows_by_split[name] = []
        for file, file_name in dataset.splits[name]:
            prefix = "" if file_name == source else f"{file_name} "
            rows = _read_file(dataset, Path(file), file_name, expected_columns)
            rows_by_split[name] += [TableRow(prefix + location, values) for location, values in rows]
            validate_row_count(sum(map(len, rows_by_split.values())), source)
    try:
        slices = ReadInstruction.from_spec(split).to_absolute({name: len(rows) for name, rows in rows_by_split.items()})
    except ValueError as error:
        raise TadError(f"Invalid split {split!r} of {source}: {error}") from error
    rows = [row for part in slices for row in rows_by_split[part.splitname][part.from_ : part.to]]
    # A JSON object may omit keys that others have.
    null_row = dict.fromkeys(column for row in rows for column in row.values)
    return [TableRow(location, null_row | values) for location, values in rows]


def _read_file(dataset: TableDataset, file: Path, name: str, expected_columns: Collection[str]) -> list[TableRow]:
    parser_options = dataset.parser_options
    is_audiofolder = dataset.builder_name == "audiofolder"
    is_csv = dataset.builder_name == "csv" or (is_audiofolder and name.endswith(".csv"))
    dialect = {key: value for key, value in parser_options.items() if key in _DIALECT_OPTIONS}
    encoding = parser_options.get("encoding", "utf-8")
    options = TableOptions(
        suffix=".csv" if is_csv else ".json",
        encoding="utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding,
        dialect={"delimiter": parser_options.get("sep"), **dialect},
        skipped_line_count=parser_options.get("skiprows", 0),
        column_names=parser_options.get("names"),
        json_field=parser_options.get("field"),
    )
    expected_columns = [*expected_columns, *["file_name"] * is_audiofolder]
    rows = list(read_all_columns(file, name, expected_columns, options))
    for column in rows[0].values if rows and is_csv else ():
        cells = parse_column([normalize_cell(row.values[column], is_path=True) for row in rows])
        for row, cell in zip(rows, cells, strict=True):
            row.values[column] = cell
    for location, values in rows:
        if is_audiofolder:
            values.update(dict(_pop_audio_cells(values, file.parent, f"{name}, {location}")))
        for column, class_names in dataset.classes.items():
            if str(values.get(column)) in class_names:
                values[column] = class_names.index(str(values[column]))
    return rows


def _pop_audio_cells(values: dict[str, Any], directory: Path, location: str) -> Iterator[tuple[str, Any]]:
    """As in `datasets`, `file_name` becomes `audio`, `X_file_name` becomes `X`, and `file_names` becomes `audios`."""

    def create_cell(file_name: Any) -> dict[str, Any] | None:
        if file_name is None:
            return None
        relative_path = Path(os.path.normpath(str(file_name).replace("\\", "/")))
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise TadError(f"{location}: file_name={file_name!r} is outside the directory of the metadata file.")
        return {"bytes": None, "path": str(directory / relative_path)}

    for column in list(values):
        prefix, _, suffix = f"_{normalize_column_name(column)}".rpartition("_file_")
        if suffix == "name":
            yield column[: len(prefix[1:])] or "audio", create_cell(values.pop(column))
        elif suffix == "names" and isinstance(values[column], list):
            yield column[: len(prefix[1:])] or "audios", list(map(create_cell, values.pop(column)))


def add_column_aliases(rows: Sequence[TableRow], expected_columns: Collection[str]) -> None:
    """Make a column such as "Clip Sounds" also available under its expected name, `clip_sounds`."""
    columns = dict.fromkeys(column for row in rows for column in row.values)
    by_normalized_name = {normalize_column_name(column): column for column in columns}
    for name in expected_columns:
        if name not in columns and (column := by_normalized_name.get(normalize_column_name(name))):
            for row in rows:
                row.values[name] = row.values.get(column)


def process_rows(
    rows: Sequence[TableRow], classes: Classes, process_docs: Callable[[Any], Any]
) -> tuple[list[TableRow], Classes]:
    """Apply `process_docs`. Rows keep their locations, and the cells that it leaves unchanged their source text."""
    records = [
        {column: convert_to_arrow_value(cell) for column, cell in row.values.items()} | {_ROW_INDEX_COLUMN: index}
        for index, row in enumerate(rows)
    ]
    dataset = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    for column, class_names in classes.items():
        dataset = dataset.cast_column(column, datasets.ClassLabel(names=list(class_names)))
    dataset = hub.apply_process_docs(dataset, process_docs)
    processed_rows = []
    for row_index, values in enumerate(hub.read_records(dataset, is_unmodified=False)):
        if (index := values.pop(_ROW_INDEX_COLUMN, None)) is None:
            processed_rows.append(TableRow(f"row {row_index}", values))
            continue
        for column in values.keys() & rows[index].values.keys():
            original = records[index][column]
            processed = values[column]
            if original == processed and isinstance(original, bool) == isinstance(processed, bool):
                values[column] = rows[index].values[column]
        processed_rows.append(TableRow(rows[index].location, values))
    return processed_rows, hub.get_classes(dataset.features)
