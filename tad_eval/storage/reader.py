"""Finds and reads stored runs: the output of `lm_eval --log_samples`, `compare` and `score`, and submissions."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import pandas as pd
import pyarrow as pa
from pydantic import ValidationError

from tad_eval import fingerprints
from tad_eval.answers.base import YES_NO
from tad_eval.answers.yes_no.parser import YesNoOptions
from tad_eval.errors import TadError, format_first_items
from tad_eval.metrics.base import Scorer, create_scorer
from tad_eval.metrics.statistics.cluster_sums import Score
from tad_eval.metrics.task_scorer import TaskScorer
from tad_eval.storage.evidence import (
    EVIDENCE_SCHEMAS,
    LOGITS_COLUMNS,
    EvidenceSchema,
    create_evidence_schema,
    read_evidence,
    read_samples,
)
from tad_eval.storage.schema import (
    RESULTS_FORMAT,
    Metadata,
    ProtocolMetadata,
    RunMetadata,
    TaskMetadata,
    validate_format_version,
)

log = logging.getLogger(__name__)

_RESULTS_FILE_PATTERN = "*_[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]T*.json"


class DamagedFileError(TadError):
    """A stored file of a run is truncated, corrupt or invalid."""


@dataclass(eq=False)
class Run:
    """One model's responses to one task under one setting."""

    file: Path
    results: dict[str, Any]
    task: str
    metadata: RunMetadata
    task_metadata: TaskMetadata
    # Replaces the stored evidence table after a migration.
    migrated_table: pa.Table | None = None

    @property
    def answer_type(self) -> str:
        return self.task_metadata.answer_type

    @property
    def evidence_schema(self) -> EvidenceSchema:
        return create_evidence_schema(self.task_metadata)

    @cached_property
    def scorer(self) -> Scorer:
        # A forced choice is written in English, whatever the model's `yes_words` and `no_words`.
        arguments = {} if self.is_forced_choice else self.metadata.to_dict()
        options = YesNoOptions.from_arguments(arguments | {"reading": self.reading})
        return create_scorer(self.task_metadata.to_dict(), options)

    @cached_property
    def task_scorer(self) -> TaskScorer:
        return TaskScorer(self.scorer, self.task_metadata.to_dict())

    @property
    def reading(self) -> str:
        """The yes/no parser that produced the answers."""
        return (self.task_metadata.reading or self.metadata.reading) if self.answer_type == YES_NO else "standard"

    @property
    def generation_kwargs(self) -> dict[str, Any]:
        """Empty if the options were ranked by log-likelihood."""
        return {} if self.protocol.output_type else self.results["configs"][self.task]["generation_kwargs"]

    @property
    def protocol(self) -> ProtocolMetadata:
        return self.task_metadata.protocol

    @cached_property
    def name(self) -> str:
        """The model's name, without any local path."""
        metadata = self.metadata
        if metadata.published_as is not None:
            return metadata.name
        if metadata.peft and metadata.base_model is None:  # format 1 named an adapter's run after its base model
            return f"{get_public_name(metadata.name, metadata.weights)}+{metadata.peft.rpartition(':')[2][:8]}"
        return get_public_name(metadata.name, metadata.peft or metadata.weights)

    @property
    def is_in_bundle(self) -> bool:
        """lm-eval records `model_source`, and `submit` removes it."""
        return "model_source" not in self.results

    @property
    def row_count(self) -> int:
        return self.results["n-samples"][self.task]["effective"]

    @property
    def is_partial(self) -> bool:
        return self.row_count < self.results["n-samples"][self.task]["original"]

    @property
    def is_imported(self) -> bool:
        """Whether another program generated the responses. lm-eval's own models record no `engine`."""
        return self.metadata.engine in ("imported", None)

    @property
    def is_black_box(self) -> bool:
        return self.metadata.engine in ("server", "function")

    @property
    def is_forced_choice(self) -> bool:
        """On a server or a function, a method with several branches can only choose among the answers."""
        return self.is_black_box and self.metadata.setting not in ("default", "silence")

    @property
    def reference(self) -> str:
        """The name of the reference in the evidence's `*_silent` columns."""
        references = self.metadata.references
        return references[0] if references else self.metadata.get_parameter("reference", "silence")

    @property
    def gamma(self) -> float | None:
        """The gate's penalty on the Yes logits, if the method is TAD."""
        return self.metadata.get_parameter("gamma") if self.metadata.method == "tad" else None

    @property
    def filter_name(self) -> str:
        """The name of the task's first filter, whose output the evidence table holds."""
        return (self.task_metadata.filter or {}).get("name", "none")

    @property
    def date(self) -> float:
        """The Unix time of the run, or 0 if it is unknown."""
        return self.results.get("date", 0)

    @property
    def timestamp(self) -> str:
        """The suffix of this run's file names."""
        return self.file.stem.rpartition("_")[2]

    @property
    def data_files(self) -> list[Path]:
        """The evidence file and the samples file, if they exist. Each holds all the rows."""
        names = (f"evidence_{self.task}_{self.timestamp}.parquet", f"samples_{self.task}_{self.timestamp}.jsonl")
        return [file for file in map(self.file.with_name, names) if file.exists()]

    def read_table(self, columns: Sequence[str] = ()) -> pa.Table:
        """Return `columns` (by default all), sorted by id. Falls back to the samples if the evidence is damaged."""
        columns = columns or self.evidence_schema.columns
        if self.migrated_table is not None:
            return self.migrated_table.select(list(columns))
        if not (files := self.data_files):
            raise TadError(f"{self.file} has no samples of {self.task} beside it. Run lm_eval with --log_samples.")
        # A bundle's hash covers only the first file.
        if len(files) == 1 or self.is_in_bundle:
            return self._read_data_file(files[0], columns)
        try:
            return self._read_data_file(files[0], columns)
        except DamagedFileError as error:
            log.warning("%s Reading %s instead.", error, files[1].name)
            return self._read_data_file(files[1], columns)

    def _read_data_file(self, file: Path, columns: Sequence[str]) -> pa.Table:
        try:
            if file.suffix == ".parquet":
                table = read_evidence(file, columns)
            else:
                table = read_samples(file, self.evidence_schema, self.filter_name).select(list(columns))
        except (pa.ArrowException, OSError) as error:
            raise DamagedFileError(f"{file} is damaged: {str(error)[:200]}") from error
        if len(table) != self.row_count:
            raise DamagedFileError(f"{file} has {len(table):,} rows, but n-samples is {self.row_count:,}.")
        return table.sort_by("id")

    def read_rows(self, with_logits: bool = False) -> pd.DataFrame:
        columns = [name for name in self.evidence_schema.columns if with_logits or name not in LOGITS_COLUMNS]
        return convert_to_dataframe(self.read_table(columns))

    def get_public_clip_names(self, clip_names: Iterable[str]) -> list[str]:
        """Return `clip_names` as a bundle stores them."""
        is_public = self.is_in_bundle or self.task_metadata.source.get("hub")
        return list(clip_names if is_public else map(anonymize_clip_name, clip_names))


def convert_to_dataframe(table: pa.Table) -> pd.DataFrame:
    # With one NumPy array for each row, the logits would take ten times the memory.
    logits_dtypes = {pa.list_(pa.float64()): pd.ArrowDtype(pa.list_(pa.float64()))}
    return table.to_pandas(strings_to_categorical=True, types_mapper=logits_dtypes.get)


def anonymize_clip_name(clip_name: str) -> str:
    """Return a hash of `clip_name`. Local clips are named by their paths, which must not be published."""
    return fingerprints.hash_json(clip_name)[:16]


def get_public_name(model_name: str, version: str | None) -> str:
    """Return `model_name` without its directory, if it is a local path."""
    is_local = str(version).startswith("xxh128:") or model_name.startswith(("/", ".", "~"))
    return (PurePath(model_name).name or model_name) if is_local else model_name


def find_runs(paths: Sequence[Path], damage_notes: list[str] | None = None) -> list[Run]:
    """Return the runs under `paths`. A damaged results file raises, or is skipped and noted in `damage_notes`."""
    runs = []
    for file in {file.resolve(): file for path in paths for file in _find_results_files(path)}.values():
        try:
            runs += _load_runs(file)
        except DamagedFileError as error:
            if damage_notes is None:
                raise DamagedFileError(f"{file} is not a valid results file: {error}") from error
            damage_notes.append(f"{file.name} is left out: it is damaged ({error}).")
    if not runs:
        causes = "".join(f" {note}" for note in damage_notes or ())
        raise TadError(f"No results of tad-eval's tasks were found in {format_first_items(paths)}.{causes}")
    return runs


def _find_results_files(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise TadError(f"No such file or directory: {path}.")
    for file in sorted(path.rglob(_RESULTS_FILE_PATTERN)) if path.is_dir() else [path]:
        if not any(part.startswith(".writing-") for part in file.relative_to(path).parts):
            yield file


def _load_runs(file: Path) -> list[Run]:
    """Return one run for each tad-eval task in the results file `file`."""
    try:
        results = json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        raise DamagedFileError(str(error)) from error
    task_configs = results.get("configs", {}) if isinstance(results, dict) else {}
    metadata_by_task = {}
    for task, config in task_configs.items():
        if "tad_eval" in config.get("metadata", {}):
            location = f"configs.{task}.metadata.tad_eval"
            metadata_by_task[task] = _parse_metadata(TaskMetadata, config["metadata"]["tad_eval"], file, location)
            if (answer_type := metadata_by_task[task].answer_type) not in EVIDENCE_SCHEMAS:
                raise DamagedFileError(f"{location}.kind: unknown answer type {answer_type!r}")
    if not metadata_by_task:
        return []
    config = results.get("config", {})
    # lm-eval's own models record only a name.
    stored = config.get("tad_eval") or {"name": results.get("model_name") or config.get("model"), "setting": "default"}
    metadata = _parse_metadata(RunMetadata, stored, file, "config.tad_eval")
    return [Run(file, results, task, metadata, task_metadata) for task, task_metadata in metadata_by_task.items()]


def _parse_metadata[M: Metadata](metadata_class: type[M], stored: object, file: Path, location: str) -> M:
    """Validate the value `stored` at the key path `location` of `file`."""
    if isinstance(stored, dict) and isinstance(stored.get("format"), int):
        validate_format_version(stored["format"], RESULTS_FORMAT, file)
    try:
        # Type coercion would make `to_dict()` differ from the stored value, which a bundle's exports repeat.
        return metadata_class.model_validate(stored, strict=True)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, [location, *first_error["loc"]]))
        raise DamagedFileError(f"{field_path}: {first_error['msg']}") from error


def get_stored_scores(run: Run) -> dict[str, Score]:
    """Return the scores in the results file of `run`. lm-eval's "N/A" becomes NaN."""
    suffix = f",{run.filter_name}"
    values = {
        key.removesuffix(suffix): float("nan" if value == "N/A" else value)
        for key, value in run.results["results"][run.task].items()
        if key.endswith(suffix) and (value == "N/A" or isinstance(value, int | float))  # an aggregation may be any JSON
    }
    metrics = [name for name in values if not name.endswith("_stderr")]
    return {name: Score(values[name], values.get(f"{name}_stderr", float("nan"))) for name in metrics}


def get_model_identity(metadata: RunMetadata) -> tuple[str, ...]:
    """Return the fields that distinguish one model from another."""
    fields = (metadata.name, metadata.weights, metadata.peft, metadata.processor, metadata.revision, metadata.dtype)
    return *map(str, fields), *filter(None, [metadata.extra_body_hash])


def validate_single_model(runs: list[Run]) -> list[Run]:
    files_by_model = {get_model_identity(run.metadata): run.file for run in runs}
    if len(files_by_model) > 1:
        raise TadError(
            f"These runs are of {len(files_by_model)} models. Pass one model's directory or results file: "
            f"{format_first_items(files_by_model.values())}."
        )
    return runs
