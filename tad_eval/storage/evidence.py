"""The evidence table, with one row for each question: built from responses or lm-eval's samples, stored as Parquet."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from tad_eval.answers.base import CAPTION, MULTIPLE_CHOICE, OPEN, YES_NO
from tad_eval.benchmarks.questions import Question
from tad_eval.metrics.task_scorer import get_metric_column, list_judge_metrics
from tad_eval.storage.schema import RESULTS_FORMAT, TaskMetadata, validate_format_version

_FORMAT_KEY = b"tad_eval_format"
_STRING_LIST = pa.list_(pa.string())
_ANSWER_LOGITS = tuple(f"{answer}_logits_{branch}" for branch in ("audio", "silent") for answer in ("yes", "no"))
LOGITS_COLUMNS = (*_ANSWER_LOGITS, "further_logits")
# True where the length limit ended the response, and otherwise null.
_TRUNCATED_FIELD = {"truncated": pa.bool_()}
# Null unless the task has an `official_rule`, and where that rule excludes the row.
_OFFICIAL_RULE_FIELD = {"passes_official_rule": pa.bool_()}
_FURTHER_LOGITS_FIELD = {"further_logits": pa.list_(pa.list_(pa.float64()))}


class EvidenceSchema(NamedTuple):
    """The stored columns of one answer type."""

    question_fields: dict[str, pa.DataType]
    evidence_fields: dict[str, pa.DataType]
    # The question fields that parsing a response needs.
    parser_columns: tuple[str, ...]
    # Two runs with equal values in this column gave the same output.
    output_column: str = "response"

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.question_fields, "response", *self.evidence_fields)


EVIDENCE_SCHEMAS = {
    YES_NO: EvidenceSchema(
        question_fields={"id": pa.int64(), "pair": pa.int64()}
        | dict.fromkeys(("audio", "question", "object", "label", "label_corrected"), pa.string()),
        evidence_fields={"answer": pa.string(), "gated": pa.bool_()}
        | dict.fromkeys(("p_no", "margin", "margin_audio", "margin_silent", "delta"), pa.float64())
        | dict.fromkeys(_ANSWER_LOGITS, pa.list_(pa.float64()))
        | _FURTHER_LOGITS_FIELD
        | _OFFICIAL_RULE_FIELD
        | _TRUNCATED_FIELD,
        parser_columns=("question", "label"),
        output_column="answer",
    ),
    MULTIPLE_CHOICE: EvidenceSchema(
        question_fields={"id": pa.int64(), "rotation": pa.int64(), "choices": _STRING_LIST, "groups": _STRING_LIST}
        | dict.fromkeys(("audio", "question", "label", "target"), pa.string()),
        evidence_fields={"answer": pa.string(), "right": pa.bool_(), "passes_word_rule": pa.bool_()}
        | _OFFICIAL_RULE_FIELD
        | _TRUNCATED_FIELD,
        parser_columns=("question", "choices", "label", "target"),
    ),
    CAPTION: EvidenceSchema(
        question_fields={"id": pa.int64(), "audio": pa.string(), "question": pa.string()}
        | dict.fromkeys(("sounds", "captions"), _STRING_LIST),
        evidence_fields=dict.fromkeys(("mentioned", "absent", "covered", "missed"), _STRING_LIST)
        | {"words": pa.int64()}
        | _TRUNCATED_FIELD,
        parser_columns=("sounds", "captions"),
    ),
    OPEN: EvidenceSchema(
        question_fields={"id": pa.int64()} | dict.fromkeys(("audio", "question", "target"), pa.string()),
        evidence_fields={"words": pa.int64()} | _TRUNCATED_FIELD,
        parser_columns=(),
    ),
}


def create_evidence_schema(metadata: TaskMetadata) -> EvidenceSchema:
    """Return the columns of the task's answer type, and those of its groups, its judge and its custom metrics."""
    schema = EVIDENCE_SCHEMAS[metadata.answer_type]
    question_fields = dict(schema.question_fields)
    evidence_fields = dict(schema.evidence_fields)
    if metadata.grouped:
        question_fields |= dict.fromkeys(("group_id", "group_size"), pa.int64())
    if metadata.judge:
        evidence_fields |= dict.fromkeys(("judge_reply", "verdict"), pa.string())
        evidence_fields |= dict.fromkeys(list_judge_metrics(metadata.answer_type), pa.float64())
    evidence_fields |= dict.fromkeys(map(get_metric_column, metadata.custom_metrics), pa.float64())
    return schema._replace(question_fields=question_fields, evidence_fields=evidence_fields)


def create_docs_table(docs: Sequence[Mapping[str, Any]], schema: EvidenceSchema) -> pa.Table:
    """Return the columns of the evidence table that do not depend on the responses."""
    return pa.Table.from_struct_array(pa.array(docs, pa.struct(schema.question_fields)))


def create_evidence_table(
    docs_table: pa.Table, responses: Sequence[str], evidence: Sequence[Mapping[str, Any]], schema: EvidenceSchema
) -> pa.Table:
    """`responses` and `evidence` have one item for each row of `docs_table`."""
    evidence_table = pa.Table.from_struct_array(pa.array(evidence, _create_evidence_type(schema)))
    return _join_columns(docs_table, pa.array(responses, pa.string()), evidence_table, schema)


def create_questions_table(questions: Sequence[Question], schema: EvidenceSchema) -> pa.Table:
    fields = schema.question_fields
    return pa.table({name: [getattr(question, name) for question in questions] for name in fields}, pa.schema(fields))


def read_samples(file: Path, schema: EvidenceSchema, filter_name: str) -> pa.Table:
    """Return the evidence table of the samples that lm-eval logged in `file` for `filter_name`."""
    fields = {
        "doc": pa.struct(schema.question_fields),
        "resps": pa.list_(_STRING_LIST),
        "evidence": _create_evidence_type(schema),
        "filter": pa.string(),
    }
    options = pyarrow.json.ParseOptions(pa.schema(fields), unexpected_field_behavior="ignore")
    samples = pyarrow.json.read_json(file, parse_options=options)
    # lm-eval logs each sample once for each filter.
    if len(samples["filter"].unique()) > 1:
        samples = samples.filter(pc.field("filter") == filter_name)
    docs_table, evidence_table = (_flatten_struct(samples[name]) for name in ("doc", "evidence"))
    return _join_columns(docs_table, pc.list_element(pc.list_element(samples["resps"], 0), 0), evidence_table, schema)


def serialize_evidence(table: pa.Table) -> bytes:
    """Return the content of the evidence file of `table`."""
    stream = pa.BufferOutputStream()
    table = table.replace_schema_metadata({_FORMAT_KEY: str(RESULTS_FORMAT)})
    pq.write_table(table, stream, compression="zstd", write_page_checksum=True)
    return stream.getvalue().to_pybytes()


def write_evidence(table: pa.Table, file: Path) -> None:
    file.write_bytes(serialize_evidence(table))


def read_evidence(file: Path, columns: Sequence[str]) -> pa.Table:
    """Return `columns` of `file`. Those that its format predates are null."""
    file_schema = pq.read_schema(file)
    validate_format_version(int((file_schema.metadata or {}).get(_FORMAT_KEY, 1)), RESULTS_FORMAT, file)
    later_fields = _FURTHER_LOGITS_FIELD | _OFFICIAL_RULE_FIELD | _TRUNCATED_FIELD
    missing_columns = [name for name in later_fields if name in columns and name not in file_schema.names]
    stored_columns = [name for name in columns if name not in missing_columns]
    table = pq.read_table(file, columns=stored_columns, page_checksum_verification=True)
    for name in missing_columns:
        table = table.append_column(name, pa.nulls(len(table), later_fields[name]))
    return table.select(list(columns))


def _create_evidence_type(schema: EvidenceSchema) -> pa.StructType:
    # `filtered` is the output of the task's filter, if it has one.
    return pa.struct(schema.evidence_fields | {"filtered": pa.string()})


def _flatten_struct(column: pa.ChunkedArray) -> pa.Table:
    return pa.table(column.flatten(), names=column.type.names)


def _join_columns(docs_table: pa.Table, responses: Any, evidence_table: pa.Table, schema: EvidenceSchema) -> pa.Table:
    columns = {name: docs_table[name] for name in schema.question_fields}
    columns["response"] = pc.coalesce(evidence_table["filtered"], responses)
    return pa.table(columns | {name: evidence_table[name] for name in schema.evidence_fields})
