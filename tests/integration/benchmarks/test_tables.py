"""Table files at and beyond the limits."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tad_eval import TadError, limits
from tad_eval.benchmarks.loaders import hub
from tad_eval.benchmarks.loaders.tables import parse_list, read_table

COLUMNS = {"text": ("text",)}


def read_texts(file):
    return [row.values["text"] for row in read_table(file, COLUMNS)]


def test_csv_cell_may_exceed_the_default_field_size_limit(tmp_path):
    (tmp_path / "t.csv").write_text(f"id,text\n1,{'x' * 200_000}\n")
    assert read_texts(tmp_path / "t.csv") == ["x" * 200_000]


def test_row_limit_counts_csv_rows_and_not_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_COUNT", 2)
    (tmp_path / "t.csv").write_text('id,text\n1,"a\nb\nc\nd"\n2,e\n')
    assert read_texts(tmp_path / "t.csv") == ["a\nb\nc\nd", "e"]


def test_unpaired_surrogate_becomes_a_replacement_character(tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps({"text": "\U0001f514 Yes \ud83d"}))
    assert read_texts(tmp_path / "t.jsonl") == ["\U0001f514 Yes \ufffd"]


@pytest.mark.parametrize("depth", [limits.MAX_JSON_DEPTH + 1, 500_000])
def test_json_over_the_depth_limit_raises(depth, tmp_path):
    nested = "[" * depth + "]" * depth
    (tmp_path / "t.jsonl").write_text(f'{{"text": "a"}}\n{{"text": {nested}}}')
    with pytest.raises(TadError, match="line 2, nests JSON deeper than the limit of 100"):
        read_texts(tmp_path / "t.jsonl")


@pytest.mark.parametrize("depth", [1000, 500_000])
def test_deeply_nested_cell_is_a_malformed_list(depth):
    with pytest.raises(ValueError):
        parse_list("[" * depth + "]" * depth)


def test_python_list_keeps_quotes_inside_its_items():
    options = ['He says "yes" "no"', " ", "it's"]
    assert parse_list(repr(options)) == options


@pytest.mark.parametrize("name", ["t.csv", "t.json", "t.parquet"])
def test_table_over_the_value_limit_raises(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_VALUES", 50)
    (tmp_path / "t.csv").write_text("id,text\n" + "," * 60)
    (tmp_path / "t.json").write_text(json.dumps([{"text": [0] * 60}]))
    pq.write_table(pa.table({"text": [[0] * 60]}), tmp_path / "t.parquet")
    with pytest.raises(TadError, match="limit of 50 values"):
        read_texts(tmp_path / name)


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["x" * 2**21], {}),
        (["x" * 2**12] * 2**9, {}),
        ([["x" * 2**12] * 2**9], {}),
        (["x" * 2**12] * 2**9, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        ([{"bytes": b"x" * 2**12, "path": "a.wav"}] * 2**9, {}),
    ],
    ids=["one cell", "dictionary", "dictionary in a list", "delta encoding", "audio"],
)
def test_parquet_file_over_the_decoded_size_limit_raises(cells, options, tmp_path, monkeypatch):
    file = tmp_path / "test.parquet"
    pq.write_table(pa.table({"text": cells}), file, compression="zstd", **options)
    assert read_texts(file) == cells
    monkeypatch.setattr(limits, "MAX_TEXT_FILE_BYTES", 2**20)
    monkeypatch.setattr(limits, "MAX_AUDIO_EXPANSION_RATIO", 10)
    with pytest.raises(TadError, match=r"test.parquet: column 'text.*over the limit of 1 MiB"):
        read_texts(file)
    with pytest.raises(TadError, match="over the limit of 1 MiB"):
        hub.load_split(str(tmp_path), ())


def test_parquet_row_is_kept_when_only_unread_columns_have_values(tmp_path):
    pq.write_table(pa.table({"text": ["a", None], "note": ["b", "c"]}), tmp_path / "t.parquet")
    assert read_texts(tmp_path / "t.parquet") == ["a", None]
