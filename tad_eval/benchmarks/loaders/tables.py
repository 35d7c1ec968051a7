"""Reads a table file as rows with their locations. Every CSV and JSON table is parsed here, with no type coercion."""

import ast
import csv
import gzip
import re
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tad_eval import limits
from tad_eval.benchmarks.loaders import parquet_files
from tad_eval.benchmarks.loaders.json_text import parse_json_values, replace_surrogates
from tad_eval.errors import TadError

# For each field, the column names that it may have, in order of precedence.
Columns = Mapping[str, Sequence[str]]
# The class names of each `ClassLabel` column.
Classes = Mapping[str, Sequence[str]]

_MAX_TITLE_LINES = 20
_MAX_HEADER_CHARACTERS = 2**17
_MAX_PYTHON_LIST_CHARACTERS = 2**18
# Terminal colour codes and NULs.
_CONTROL_SEQUENCES = re.compile(r"\x1b\[[\d;]*m|\x00")
# A Python string literal, and the whitespace with which numpy separates it from the next.
_STRING_LITERAL = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")(\s+(?=['"]))?""")


class TableRow(NamedTuple):
    location: str
    values: dict[str, Any]


@dataclass(frozen=True)
class TableOptions:
    """How to parse a file. The defaults take the format from the suffix, and the delimiter from the header."""

    suffix: str | None = None
    encoding: str = "utf-8-sig"
    # Keyword arguments of `csv.reader`.
    dialect: Mapping[str, Any] = field(default_factory=dict)
    skipped_line_count: int = 0
    # For a CSV file without a header.
    column_names: Sequence[str] | None = None
    # The key under which a JSON object holds the list of rows.
    json_field: str | None = None


class _ReadRequest(NamedTuple):
    """The arguments of a format's reader. `name` is the file's name in errors."""

    file: Path
    name: str
    required: Columns
    optional: Columns
    options: TableOptions


def normalize_column_name(name: object) -> str:
    return "_".join(str(name).lower().split())


def normalize_cell(value: Any, is_path: bool = False) -> Any:
    """Remove the invisible characters that copying and exporting add, which would change a prompt's tokens."""
    if not isinstance(value, str):
        return value
    text = _CONTROL_SEQUENCES.sub("", value).strip()
    return text if is_path else text.replace("\xa0", " ")


def parse_list(cell: Any) -> Any:
    """Parse a list in JSON, Python or numpy syntax, and return any other cell unchanged. Raises ValueError."""
    if not (isinstance(cell, str) and cell.lstrip().startswith("[")):
        return cell
    with suppress(ValueError):
        ((_, value),) = parse_json_values(cell, "The cell")
        return value
    if len(cell) > _MAX_PYTHON_LIST_CHARACTERS:
        raise ValueError(cell)
    try:
        with_commas = _STRING_LITERAL.sub(lambda match: match[1] + (", " if match[2] else ""), cell.strip())
        return replace_surrogates(ast.literal_eval(with_commas))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:  # the last two are the parser's depth limits
        raise ValueError(cell) from error


def match_columns(header: Iterable[str], required: Columns, optional: Columns, source: str) -> dict[str, str]:
    """Return each field's column. Letter case and stray spaces in the header do not matter."""
    header = list(header)
    columns_by_name = defaultdict(list)
    for column in header:
        columns_by_name[normalize_column_name(column)].append(column)
    matched = {}
    for field_name, names in {**required, **optional}.items():
        for name in names:
            if columns := columns_by_name.get(normalize_column_name(name)):
                if len(columns) > 1:
                    raise TadError(f"{source} has more than one column named {name}. Keep one.")
                matched[field_name] = columns[0]
                break
    if missing := [f"{name} ({' or '.join(names)})" for name, names in required.items() if name not in matched]:
        actual = ", ".join(repr(str(column)[:40]) for column in header[:12])
        raise TadError(f"{source} has no column for {', '.join(missing)}. Its columns are: {actual}.")
    return matched


def validate_columns(expected: Iterable[str], actual: Collection[str], source: str) -> None:
    if missing := [column for column in expected if column not in actual]:
        raise TadError(f"{source} has no column {', '.join(missing)}. Its columns are: {', '.join(actual)}.")


def validate_row_count(count: int, source: object) -> None:
    if count > limits.MAX_ROW_COUNT:
        raise TadError(f"{source} has more than the limit of {limits.MAX_ROW_COUNT:,} rows. Split it.")


def read_table(
    file: Path, required: Columns, optional: Columns | None = None, normalize: bool = True
) -> Iterator[TableRow]:
    """Yield rows keyed by field. With `normalize`, each cell goes through `normalize_cell`."""
    rows = _read_rows(_ReadRequest(file, file.name, required, optional or {}, TableOptions()))
    return select_fields(rows, required, optional or {}, file.name, normalize)


def read_all_columns(
    file: Path, name: str, expected_columns: Collection[str], options: TableOptions
) -> Iterator[TableRow]:
    """Yield rows keyed by column. `expected_columns` help to find the header, and `name` is the file's in errors."""
    return _read_rows(_ReadRequest(file, name, {}, {column: (column,) for column in expected_columns}, options))


def select_fields(
    rows: Iterable[TableRow], required: Columns, optional: Columns, source: str, normalize: bool = True
) -> Iterator[TableRow]:
    matched: dict[tuple[str, ...], dict[str, str]] = {}
    for location, record in rows:
        if (header := tuple(record)) not in matched:
            matched[header] = match_columns(header, required, optional, f"{source}, {location},")
        values = {name: record[column] for name, column in matched[header].items()}
        if normalize:
            values = {name: normalize_cell(value, is_path=name == "audio") for name, value in values.items()}
        yield TableRow(location, values)


def _read_rows(request: _ReadRequest) -> Iterator[TableRow]:
    file, name, *_ = request
    if not file.is_file():
        raise TadError(f"There is no file {file}.")
    if name.lower().endswith(".gz"):
        with _decompress(file, name) as decompressed:
            yield from _read_rows(request._replace(file=decompressed, name=PurePath(name).stem))
        return
    reader = _READERS.get(request.options.suffix or PurePath(name).suffix.lower())
    if reader is None:
        raise TadError(f"Cannot read {name}. Save it as one of: {', '.join(_READERS)}.")
    if reader is not _read_parquet and file.stat().st_size > limits.MAX_TEXT_FILE_BYTES:
        raise TadError(f"{name} is over the limit of {limits.MAX_TEXT_FILE_BYTES // 2**20} MiB. Split it.")
    try:
        for count, (location, record) in enumerate(reader(request), 1):
            validate_row_count(count, name)
            yield TableRow(location, record)
    except UnicodeError as error:
        encoding = request.options.encoding.removesuffix("-sig").upper()
        raise TadError(f"{name} is not {encoding} text. Save it again as {encoding}.") from error
    except pa.ArrowException as error:
        raise TadError(f"{name} is not a readable Parquet file: {error}") from error


@contextmanager
def _decompress(file: Path, name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory, gzip.open(file) as stream:
        try:
            byte_count = Path(directory, "table").write_bytes(stream.read(limits.MAX_TEXT_FILE_BYTES + 1))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise TadError(f"{name} is not a valid gzip file: {error}") from error
        if byte_count > limits.MAX_TEXT_FILE_BYTES:
            raise TadError(
                f"{name} decompresses to over the limit of {limits.MAX_TEXT_FILE_BYTES // 2**20} MiB. Split it."
            )
        yield Path(directory, "table")


_Records = Iterator[tuple[str, dict[str, Any]]]


def _is_empty(record: Mapping[str, Any]) -> bool:
    return all(value in (None, "") for value in record.values())


def _find_header(request: _ReadRequest) -> tuple[int, str]:
    """Return the header's line index and the delimiter: the pair that shows the most expected column names."""
    options = request.options
    expected = {
        normalize_column_name(name) for names in (request.required or request.optional).values() for name in names
    }
    delimiters = options.dialect.get("delimiter") or ("\t,;|" if request.name.lower().endswith(".tsv") else ",\t;|")
    start = options.skipped_line_count
    if options.column_names:
        return start, delimiters[0]
    with request.file.open(encoding=options.encoding, newline="") as text:
        lines = [line[:_MAX_HEADER_CHARACTERS] for line in islice(text, start, start + _MAX_TITLE_LINES)]

    def rank_candidate(candidate: tuple[int, str]) -> tuple[int, int, int]:
        cells = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1], skipinitialspace=True), [])
        match_count = len(expected.intersection(map(normalize_column_name, cells))) if len(cells) > 1 else 0
        return match_count, -candidate[0], len(cells)

    candidates = [(index, delimiter) for index, line in enumerate(lines) if line.strip() for delimiter in delimiters]
    index, delimiter = max(candidates, key=rank_candidate, default=(0, ","))
    return start + index, delimiter


def _limit_cell_count(lines: Iterable[str], delimiter: str, name: str) -> Iterator[str]:
    cell_count = 0
    for line in lines:
        if (cell_count := cell_count + line.count(delimiter)) > limits.MAX_TABLE_VALUES:
            raise TadError(f"{name} has more than the limit of {limits.MAX_TABLE_VALUES:,} values. Split it.")
        yield line


def _read_delimited(request: _ReadRequest) -> _Records:
    file, name, required, optional, options = request
    # The module's default of 131,072 characters is less than a long reasoning response.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_TEXT_FILE_BYTES))
    header_index, delimiter = _find_header(request)
    with file.open(encoding=options.encoding, newline="") as text:
        lines = _limit_cell_count(islice(text, header_index, None), delimiter, name)
        rows = csv.reader(lines, **{**options.dialect, "delimiter": delimiter}, skipinitialspace=True, strict=True)
        try:
            header = [column.strip() for column in options.column_names or next(rows, [])]
            while header and not header[-1]:
                header.pop()
            match_columns(header, required, optional, name)
            # Without required columns, the caller gets all of them.
            duplicates = [column for column, count in Counter(header).items() if column and count > 1]
            if duplicates and not required:
                raise TadError(f"{name} has more than one column named {duplicates[0]}. Keep one.")
            for cells in rows:
                if any(cell.strip() for cell in cells):
                    location = f"line {header_index + rows.line_num}"
                    yield location, _create_record(header, cells, f"{name}, {location},", delimiter)
        except csv.Error as error:
            raise TadError(f"{name}, line {header_index + rows.line_num}: {error}. Check its quotes.") from error


def _create_record(header: list[str], cells: list[str], location: str, delimiter: str) -> dict[str, str]:
    """Spreadsheets add empty cells on the right. Any other mismatch would put a value under the wrong name."""
    if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
        raise TadError(
            f"{location} has {len(cells)} cells but the header has {len(header)}. "
            f"Put quotes around text that contains {delimiter!r}, and remove notes below the table."
        )
    return dict(zip(header, cells, strict=False))


def _read_json(request: _ReadRequest) -> _Records:
    """The file holds one list of objects, or a sequence of objects such as JSON lines."""
    name = request.name
    json_field = request.options.json_field
    text = request.file.read_text(encoding=request.options.encoding)
    if json_field is None and not text[:4096].lstrip().startswith("["):
        validate_row_count(text.count("\n") - 1, name)
    item_count = 0
    for line_number, value in parse_json_values(text, name):
        if json_field is not None:
            if not isinstance(value, dict) or not isinstance(value.get(json_field), list):
                raise TadError(f"{name}, line {line_number}, has no list under field={json_field!r}.")
            value = value[json_field]
        records = [(f"line {line_number}", value)]
        if isinstance(value, list):
            validate_row_count(len(value), name)
            records = [(f"item {number}", item) for number, item in enumerate(value, item_count + 1)]
            item_count += len(value)
        for location, record in records:
            if not isinstance(record, dict):
                raise TadError(f"{name}, {location}, is not an object with named fields.")
            if not _is_empty(record):
                yield location, record


def _read_parquet(request: _ReadRequest) -> _Records:
    with pq.ParquetFile(request.file) as reader:
        schema = reader.schema_arrow
        columns = list(set(match_columns(schema.names, request.required, request.optional, request.name).values()))
        parquet_files.validate_decoded_size(request.file, request.name, columns)
        batches = reader.iter_batches(parquet_files.BATCH_ROWS, columns=columns)
        for location, record in parquet_files.convert_batches(batches, schema):
            # A row may have values in the columns that are not read.
            if len(columns) < len(schema) or not _is_empty(record):
                yield location, record


_READERS: dict[str, Callable[[_ReadRequest], _Records]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".txt": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
}
