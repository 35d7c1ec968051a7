"""Checks a bundle's rows against the benchmark's, and its answers and scores against its responses and evidence."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import yaml

from tad_eval import fingerprints
from tad_eval.answers.base import YES_NO
from tad_eval.benchmarks.questions import Benchmark, remove_implied_labels
from tad_eval.errors import TadError, format_first_items
from tad_eval.reports.answer_types import REPORT_SPECS
from tad_eval.storage.evidence import create_evidence_schema, create_questions_table
from tad_eval.storage.migrations import migrate_run, parse_responses
from tad_eval.storage.reader import Run, anonymize_clip_name, convert_to_dataframe, find_runs, get_stored_scores
from tad_eval.storage.schema import RESULTS_FORMAT, SUBMISSION_FORMAT, TaskMetadata, validate_format_version
from tad_eval.submissions.submit import MANIFEST_FILE_NAME, create_export_files, find_exclusion_reason

VERIFICATION_LIMITS = (
    "It cannot show that the named model gave these responses and logits, that it received the benchmark's audio under "
    "the stated prompt, or that it was not trained on these questions."
)
# The TaskMetadata fields that define the scoring. A bundle's must equal the local task's.
_SCORING_FIELDS = ("answer_type", "word_rule", "breakdowns", "sounds", "vocabulary", "grouped", "ranked_by")


class BenchmarkUnavailableError(TadError):
    """The benchmark cannot be loaded on this machine, which does not make the bundle invalid."""


class GroundTruth:
    """A task's questions and metadata, as loaded on this machine."""

    def __init__(self, benchmark: Benchmark, metadata: TaskMetadata) -> None:
        self.metadata = metadata
        self._schema = create_evidence_schema(metadata)
        self.table = create_questions_table(benchmark.questions, self._schema).sort_by("id")
        self._questions = benchmark.questions
        clip_names = self.table["audio"].dictionary_encode().combine_chunks()
        anonymized_names = pa.array(map(anonymize_clip_name, clip_names.dictionary.to_pylist()))
        self.anonymized_clip_names = pa.chunked_array([anonymized_names.take(clip_names.indices)])

    @cached_property
    def format_1_table(self) -> pa.Table:
        """Format 1 omitted implied sounds from `label_corrected`."""
        return create_questions_table(remove_implied_labels(self._questions), self._schema).sort_by("id")


# Takes a task's name, and whether its options are rotated.
GroundTruthLoader = Callable[[str, bool], GroundTruth]


class VerificationResult(NamedTuple):
    runs: list[Run]
    # The error message for each run whose benchmark is unavailable. Only its internal consistency was checked.
    unavailable: dict[Run, str]


def find_submissions(paths: Sequence[Path]) -> list[Path]:
    """Return the bundles' directories. Each of `paths` is a bundle, an ancestor of bundles, or a file in a bundle."""
    manifests = []
    for path in paths:
        manifests += sorted(path.rglob(MANIFEST_FILE_NAME) if path.is_dir() else path.parent.glob(MANIFEST_FILE_NAME))
    manifests = [file for file in manifests if not any(part.startswith(".writing-") for part in file.parts)]
    return list({file.resolve(): file.parent for file in manifests}.values())


def hash_bundle(bundle: Path) -> str:
    files = {file for run in find_runs([bundle]) for file in (run.file, *run.data_files[:1])}
    return fingerprints.hash_files_sha256(*sorted(files))


def verify_submission(bundle: Path, load_ground_truth: GroundTruthLoader) -> VerificationResult:
    """Raise a TadError that lists every inconsistency in `bundle`."""
    result = VerificationResult([], {})
    errors = []
    try:
        manifest = json.loads((bundle / MANIFEST_FILE_NAME).read_text(encoding="utf-8"))
        validate_format_version(manifest["format"], SUBMISSION_FORMAT, bundle)
        result.runs.extend(find_runs([bundle]))
        for run in result.runs:
            ground_truth = None
            try:
                ground_truth = load_ground_truth(run.task, bool(run.task_metadata.rotated))
            except BenchmarkUnavailableError as error:
                result.unavailable[run] = str(error)
            errors += [f"{run.task}, {run.metadata.setting}: {message}" for message in _check_run(run, ground_truth)]
        errors += _check_export_files(bundle, create_export_files(result.runs, manifest))
    except TadError as error:
        errors.append(str(error))
    except (LookupError, TypeError, ValueError, AttributeError, yaml.YAMLError) as error:
        errors.append(f"one of its files is damaged ({error!r}).")
    if errors:
        raise TadError("\n  ".join([f"The submission {bundle} fails:", *errors]))
    return result


def describe_rescoring(run: Run) -> str | None:
    """Return how the current parser changes the ranking metric of `run`, or None if it does not."""
    migrated = migrate_run(run)
    if migrated is run:
        return None
    stored_rows = run.read_rows()
    metric = run.scorer.get_ranking_metric(stored_rows)
    stored_value = run.scorer.compute_scores(stored_rows)[metric].value
    current_value = migrated.scorer.compute_scores(migrated.read_rows())[metric].value
    if np.isclose(stored_value, current_value, rtol=0, atol=1e-9, equal_nan=True):
        return None
    return (
        f"{run.task}, {run.metadata.setting}: {metric} is {stored_value:.4f} by the rules of results format "
        f"{run.task_metadata.format}, and {current_value:.4f} by today's, which leaderboards use."
    )


def _check_export_files(bundle: Path, expected: Mapping[str, Any]) -> list[str]:
    actual: dict[str, Any] = {}
    parsers: dict[str, Callable[[bytes], Any]] = {"data/**/*.json": json.loads, ".eval_results/*.yaml": yaml.safe_load}
    for pattern, parse in parsers.items():
        actual |= {file.relative_to(bundle).as_posix(): parse(file.read_bytes()) for file in bundle.glob(pattern)}
    paths = sorted({*expected, *actual})
    return [f"{path} does not match the results" for path in paths if expected.get(path) != actual.get(path)]


def _check_run(run: Run, ground_truth: GroundTruth | None) -> Iterator[str]:
    if reason := find_exclusion_reason(run) or (run.task_metadata.custom_metrics and "it has custom metrics"):
        yield f"it cannot be verified, since {reason}"
        return
    table = run.read_table()
    if ground_truth and (errors := list(_check_questions(run, table, ground_truth))):
        yield from errors
        return
    if run.is_partial:
        yield f"the run is partial: n-samples counts more questions than its {run.row_count:,} rows"
    rows = convert_to_dataframe(table)
    yield from _check_parsed_answers(run, table)
    if run.answer_type == YES_NO:
        from tad_eval.submissions.evidence_checks import find_evidence_errors  # imports torch, which takes seconds

        yield from find_evidence_errors(run, rows)
    stored = get_stored_scores(run)
    computed = run.task_scorer.compute_scores(rows)
    for name in sorted(stored.keys() | (computed.keys() & run.task_metadata.metrics)):
        if name not in stored:
            yield f"{name} is missing"
        elif name not in computed:
            yield f"{name} is not a metric of this task"
        elif not np.allclose(stored[name], computed[name], rtol=0, atol=1e-9, equal_nan=True):
            yield "{} is stored as {:.6f} ± {:.6f}, but is {:.6f} ± {:.6f}".format(name, *stored[name], *computed[name])


def _check_questions(run: Run, table: pa.Table, ground_truth: GroundTruth) -> Iterator[str]:
    metadata = run.task_metadata
    if metadata.questions_fingerprint != ground_truth.metadata.questions_fingerprint:
        yield "it was run on other questions than the benchmark now has (questions_fingerprint differs)"
        return
    # `vocabulary` includes the caption parser's version, so it always differs in an earlier format.
    fields = [name for name in _SCORING_FIELDS if name != "vocabulary" or metadata.format == RESULTS_FORMAT]
    fields = [name for name in fields if name in metadata.model_fields_set] + ["official_rule"]
    if altered := [name for name in fields if getattr(metadata, name) != getattr(ground_truth.metadata, name)]:
        yield f"its task metadata is altered: {', '.join(altered)}"
    actual_ids = table["id"].to_pandas()
    expected_ids = ground_truth.table["id"].to_pandas()
    invalid_ids = {
        "missing": expected_ids[~expected_ids.isin(actual_ids)].tolist(),
        "repeated": actual_ids[actual_ids.duplicated()].tolist(),
        "unknown": actual_ids[~actual_ids.isin(expected_ids)].tolist(),
    }
    if any(invalid_ids.values()):
        for problem, ids in invalid_ids.items():
            if ids:
                yield f"{len(ids):,} rows are {problem}: ids {format_first_items(ids)}"
        return

    expected_table = ground_truth.format_1_table if metadata.format == 1 else ground_truth.table
    for column in run.evidence_schema.question_fields:
        is_anonymized = column == "audio" and not metadata.source.get("hub")
        expected = ground_truth.anonymized_clip_names if is_anonymized else expected_table[column]
        if not table[column].equals(expected):
            yield from _compare_column(table, column, expected.to_pylist())


def _check_parsed_answers(run: Run, table: pa.Table) -> Iterator[str]:
    """Yield a message for each evidence column that does not follow from the responses.

    The standard parser of an earlier format no longer exists, so there only unambiguous responses are checked.
    Leaderboards parse all the responses of such a run again, and never use its stored answers.
    """
    is_reproducible = run.task_metadata.format == RESULTS_FORMAT or run.reading == "released"
    for column, expected in parse_responses(run, table).items():
        if not is_reproducible and column != "passes_word_rule":
            responses = [response or "" for response in table["response"].to_pylist()]
            mask = REPORT_SPECS[run.answer_type].find_unambiguous_rows(responses, table)
            values = zip(mask, expected, table[column].to_pylist(), strict=True)
            expected = [parsed if is_unambiguous else stored for is_unambiguous, parsed, stored in values]
        yield from _compare_column(table, column, expected)


def _compare_column(table: pa.Table, column: str, expected: list[Any]) -> Iterator[str]:
    actual = table[column].to_pylist()
    if actual != expected:
        values = zip(table["id"].to_pylist(), actual, expected, strict=True)
        row_ids = [row_id for row_id, actual_value, expected_value in values if actual_value != expected_value]
        yield f"the {column} of {len(row_ids):,} rows is altered: ids {format_first_items(row_ids)}"
