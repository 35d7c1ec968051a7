"""Rescores a run of an earlier format from its responses, so that it is comparable with current runs."""

import copy
import logging
from collections import defaultdict
from functools import cache
from typing import Any

import pyarrow as pa

from tad_eval.benchmarks.questions import Question, add_corrected_labels
from tad_eval.benchmarks.sound_labels import normalize_sound_name
from tad_eval.errors import TadError
from tad_eval.metrics.captions import CaptionScorer
from tad_eval.metrics.statistics.cluster_sums import format_score
from tad_eval.storage.reader import Run
from tad_eval.storage.schema import CORRECTED_LABELS, GIVEN_LABELS, RESULTS_FORMAT, TaskMetadata

log = logging.getLogger(__name__)


def migrate_run(run: Run) -> Run:
    """Return `run` with its responses parsed and scored by the current rules. Its files are not changed."""
    if run.task_metadata.format == RESULTS_FORMAT or not run.data_files:
        return run
    table = run.read_table()
    task_metadata = _migrate_task_metadata(run)
    if run.task_metadata.format == 1 and not table["label_corrected"].null_count:
        try:
            table = _add_implied_labels(run, table)
        except TadError as error:
            log.warning("%s keeps its format 1 labels, on a separate leaderboard. %s", run.file.name, error)
            return run
        task_metadata.labels = CORRECTED_LABELS
    migrated = Run(run.file, copy.deepcopy(run.results), run.task, run.metadata, task_metadata)
    for name, values in parse_responses(migrated, table).items():
        table = replace_column(table, name, values)
    migrated.migrated_table = table
    _update_scores(migrated)
    return migrated


def parse_responses(run: Run, table: pa.Table) -> dict[str, list[Any]]:
    """Return the evidence columns that follow from the responses in `table`, by name."""
    rows = table.select([*run.evidence_schema.parser_columns, "response", "truncated"]).to_pylist()
    parsed_rows = [run.scorer.parse_response(row, row["response"] or "", bool(row["truncated"])) for row in rows]
    return {name: [parsed[name] for parsed in parsed_rows] for name in parsed_rows[0]}


def replace_column(table: pa.Table, name: str, values: list[Any]) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, pa.array(values, table[name].type))


def _migrate_task_metadata(run: Run) -> TaskMetadata:
    # `by_part` and `human` were computed from the earlier answers.
    fields = {name: value for name, value in run.task_metadata.to_dict().items() if name not in ("by_part", "human")}
    metadata = TaskMetadata.model_validate(fields)
    metadata.format = RESULTS_FORMAT
    metadata.rescored_from_format = run.task_metadata.format
    if run.task_metadata.format == 1:
        # Format 1 had only the released parser, so its users did not choose it.
        metadata.reading = "standard"
        metadata.labels = GIVEN_LABELS
    if isinstance(run.scorer, CaptionScorer):
        metadata.vocabulary = run.scorer.judge.version
    return metadata


def _update_scores(run: Run) -> None:
    stored_scores = run.results["results"][run.task]
    for name, score in run.scorer.compute_scores(run.read_rows()).items():
        if name in run.task_metadata.metrics and f"{name},{run.filter_name}" in stored_scores:
            stored_scores[f"{name},{run.filter_name}"] = format_score(score.value)
            stored_scores[f"{name}_stderr,{run.filter_name}"] = format_score(score.stderr)


def _add_implied_labels(run: Run, table: pa.Table) -> pa.Table:
    """Return `table` with the implied sounds that format 1 omitted from `label_corrected`."""
    questions = [Question(**row) for row in table.select(list(run.evidence_schema.question_fields)).to_pylist()]
    corrected = add_corrected_labels(questions, _get_sounds_by_clip(run, questions))
    return replace_column(table, "label_corrected", [question.label_corrected for question in corrected])


def _get_sounds_by_clip(run: Run, questions: list[Question]) -> dict[str, set[str]]:
    # A complete run asks about every sound of its clips, so only a partial AudioCaps run needs the data set.
    if run.is_partial and run.task.startswith("audiocaps_hall"):
        audiocaps_sounds = _load_audiocaps_sounds()
        if missing := {question.audio for question in questions} - audiocaps_sounds.keys():
            raise TadError(f"{len(missing):,} of its clips are missing from AudioCaps-Hallucination's Random set.")
        return audiocaps_sounds
    sounds_by_clip: dict[str, set[str]] = defaultdict(set)
    for question in questions:
        is_present = question.label_corrected == "yes"
        sounds_by_clip[question.audio] |= {normalize_sound_name(question.object)} if is_present else set()
    return sounds_by_clip


@cache
def _load_audiocaps_sounds() -> dict[str, set[str]]:
    from tad_eval.benchmarks import audiocaps  # imports `datasets`, which takes seconds

    return audiocaps.clip_sounds()
