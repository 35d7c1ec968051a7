"""Reads Parquet files, after measuring their decoded size: a few kilobytes can expand to any size."""

import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tad_eval import limits
from tad_eval.errors import TadError

BATCH_ROWS = 64
_BATCH_BYTES = 2**24
_READ_BUFFER_BYTES = 2**20


def validate_decoded_size(file: Path, name: str, columns: Collection[str] | None = None) -> None:
    """Raise if `columns` (by default all) exceed a limit once decoded. `name` is the file's name in errors."""
    metadata = pq.read_metadata(file)
    if metadata.num_rows > limits.MAX_ROW_COUNT:
        raise TadError(f"{name} has more than the limit of {limits.MAX_ROW_COUNT:,} rows. Split it.")
    audio_limit = limits.MAX_TEXT_FILE_BYTES + limits.MAX_AUDIO_EXPANSION_RATIO * file.stat().st_size
    byte_limits = {"text": limits.MAX_TEXT_FILE_BYTES, "audio": audio_limit}
    byte_counts = dict.fromkeys(byte_limits, 0)
    value_count = 0
    for index in range(metadata.num_columns):
        leaf = metadata.schema.column(index)
        if columns is not None and not any(f"{leaf.path}.".startswith(f"{column}.") for column in columns):
            continue
        chunks = [metadata.row_group(group).column(index) for group in range(metadata.num_row_groups)]
        category = "audio" if {"bytes", "array"} & set(leaf.path.split(".")[1:]) else "text"
        if category == "text":
            value_count += sum(chunk.num_values for chunk in chunks)
        if value_count > limits.MAX_TABLE_VALUES:
            raise TadError(f"{name} has more than the limit of {limits.MAX_TABLE_VALUES:,} values. Split it.")
        for byte_count in _measure_leaf(file, leaf, chunks, byte_limits[category], is_audio=category == "audio"):
            byte_counts[category] += byte_count
            if byte_counts[category] > byte_limits[category]:
                raise TadError(
                    f"{name}: column {leaf.path!r} takes the file's decoded {category} over the limit of "
                    f"{byte_limits[category] // 2**20:,} MiB. Split the file."
                )


def _measure_leaf(file: Path, leaf: Any, chunks: list[Any], byte_limit: int, is_audio: bool) -> Iterator[int]:
    """Yield the decoded size of one leaf column in parts, none of which takes more than `byte_limit` to measure."""
    if leaf.physical_type != "BYTE_ARRAY":
        # An audio sample becomes a Python float in a list.
        value_bytes = max(leaf.length or 0, 32 if is_audio else 8)
        yield value_bytes * sum(chunk.num_values for chunk in chunks)
        return
    # No value is larger than its column chunk.
    max_value_bytes = max((chunk.total_uncompressed_size for chunk in chunks), default=0)
    if max_value_bytes > byte_limit:
        yield max_value_bytes
        return
    # Arrow cannot read a delta encoding as a dictionary, and a dictionary of audio would hold a whole row group.
    is_delta = any(encoding.startswith("DELTA") for chunk in chunks for encoding in chunk.encodings)
    as_dictionary = not (is_delta or is_audio)
    batch_size = 2**16 if as_dictionary else max(1, _BATCH_BYTES // max(max_value_bytes, 1))
    with pq.ParquetFile(
        file, read_dictionary=[leaf.path] if as_dictionary else None, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False
    ) as reader:
        for batch in reader.iter_batches(batch_size, columns=[leaf.path], use_threads=False):
            yield sum(map(_measure_array, batch.columns))


def _measure_array(array: Any) -> int:
    """Return the size in bytes that `array` has once its dictionaries are expanded."""
    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_measure_array, array.flatten()))
    return _measure_array(array.values) if pa.types.is_nested(array.type) else array.nbytes


def convert_batches(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row with its location. A `ClassLabel` index becomes its name, since class 0 may be "yes"."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    classes = {name: dict(enumerate(feature["names"])) for name, feature in features.items() if "names" in feature}
    for row_number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
        class_names = {name: classes[name].get(record[name]) for name in classes.keys() & record.keys()}
        yield f"row {row_number}", record | class_names
