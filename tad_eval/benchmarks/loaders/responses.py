"""Reads responses that were generated outside tad-eval, and matches them to a benchmark's questions."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tad_eval.benchmarks.answer_handlers import ANSWER_HANDLERS
from tad_eval.benchmarks.export import get_exported_path
from tad_eval.benchmarks.loaders.choices import add_choices, compute_content_hash, normalize_option
from tad_eval.benchmarks.loaders.option_columns import find_option_fields
from tad_eval.benchmarks.loaders.option_order import OptionOrder, find_listed_order, find_prompt_order
from tad_eval.benchmarks.loaders.tables import Columns, TableRow, normalize_cell, read_table
from tad_eval.benchmarks.questions import Benchmark, Question, normalize_clip_name, normalize_entry_id
from tad_eval.errors import TadError, format_first_items

log = logging.getLogger(__name__)

# The response columns of MMAU and MMAR. They are read if there is no column `response`.
_RESPONSE_ALIASES = ("model_prediction", "model_output", "answer_prediction")
_OPTIONAL_COLUMNS: Columns = {
    "audio": ("audio_index", "audio"),
    "question": ("prompt_text", "question"),
    "prompt": ("prompt",),
    "split": ("sampling_method", "sampling", "task"),
}


class ImportedResponse(NamedTuple):
    response: str
    # None if the file has no prompts.
    prompt: str | None
    location: str
    # Set if the model was shown the options in another order than the benchmark's.
    option_order: OptionOrder | None = None


def read_responses(
    file: Path, benchmarks: Mapping[str, Benchmark], response_column: str | None = None
) -> dict[str, dict[int, ImportedResponse]]:
    """Return the responses in `file`, keyed by task name and question id. Labels in `file` are never scored."""
    questions = {task: index_by_entry_id(benchmark) for task, benchmark in benchmarks.items()}
    rows = _read_rows(file, response_column, benchmarks.values())
    for benchmark in benchmarks.values():
        _validate_release(rows, benchmark, file.name)
    responses: dict[str, dict[int, ImportedResponse]] = {}
    errors = []
    relabeled_locations = []
    # MMAU's column `task` is a breakdown, not a split.
    groups = {group.lower() for by_id in questions.values() for row in by_id.values() for group in row.groups or ()}
    for location, cells in rows:
        values = {field: normalize_cell(cell, is_path=field == "audio") for field, cell in cells.items()}
        split = str(values.get("split") or "").lower()
        task = _find_task(benchmarks, "" if split in groups else split, f"{file.name}, {location}")
        if task is None:
            errors.append(f"{location} has the split {split!r}, which is not in {' or '.join(benchmarks)}")
            continue
        entry_id = normalize_entry_id(values["id"])
        question = questions[task].get(entry_id)
        task_responses = responses.setdefault(task, {})
        if question is None:
            errors.append(f"{location} has the unknown id {entry_id!r}")
            continue
        duplicate_message = f"repeats id {entry_id}" if question.id in task_responses else None
        if message := _find_row_error(question, entry_id, values) or duplicate_message:
            errors.append(f"{location} {message}")
            continue
        try:
            order = _find_option_order(question, values, file.name)
        except TadError:  # a ValueError that already names its cause
            raise
        except ValueError:
            errors.append(f"{location} has other options than id {entry_id} ({' | '.join(question.choices or ()):.80})")
            continue
        response = "" if values["response"] is None else str(values["response"])
        task_responses[question.id] = ImportedResponse(response, values.get("prompt"), location, order)
        if benchmarks[task].releases and _has_other_answer(question, values.get("answer")):
            relabeled_locations.append(location)
    sources = [benchmark.source for benchmark in benchmarks.values()]
    releases = ", ".join(dict.fromkeys(source["release"] for source in sources if "release" in source))
    if errors:
        hint = f" The loaded benchmark is release {releases}; the file may belong to another." if releases else ""
        raise TadError(f"{file.name} has {len(errors):,} invalid rows: {format_first_items(errors)}.{hint}")
    if not any(row.response for task_responses in responses.values() for row in task_responses.values()):
        raise TadError(f"{file.name} has no responses.")
    if relabeled_locations:
        log.warning(
            "%s has other answers than release %s in %d rows (%s). The scores use the release's answers.",
            *(file.name, releases, len(relabeled_locations), format_first_items(relabeled_locations)),
        )
    return responses


def _find_task(tasks: Collection[str], split: str, location: str) -> str | None:
    """Return the task that is named `split` or ends with it. An empty `split` matches every task."""
    matches = [task for task in tasks if task.lower() == split]
    matches = matches or [task for task in tasks if not split or task.endswith(f"_{split}")]
    if len(matches) > 1:
        raise TadError(f"{location}, names no split (sampling_method). Choose one of: {', '.join(matches)}.")
    return matches[0] if matches else None


def _read_rows(file: Path, response_column: str | None, benchmarks: Iterable[Benchmark]) -> list[TableRow]:
    names = (response_column,) if response_column else ("response", *_RESPONSE_ALIASES)
    response_field = "response or --response_column"
    required = {"id": ("entry_id", "id"), response_field: names}
    optional = dict(_OPTIONAL_COLUMNS)
    for benchmark in benchmarks:
        optional |= ANSWER_HANDLERS[benchmark.questions[0].answer_type].RESPONSE_COLUMNS
    # The response may be in a column such as `answer`, which then has no other meaning.
    optional = {field: [name for name in aliases if name not in names] for field, aliases in optional.items()}
    # A release's content hash depends on its exact whitespace.
    rows = list(read_table(file, required, optional | {name: (name,) for name in names}, normalize=False))
    for location, values in rows:
        candidates = {name: values.pop(name) for name in names if name in values}
        values["response"] = values.pop(response_field)
        if names[0] not in candidates and any(value != values["response"] for value in candidates.values()):
            raise TadError(
                f"{file.name}, {location}, has different responses in {' and '.join(candidates)}. "
                "Choose one with --response_column."
            )
    return rows


def _validate_release(rows: Sequence[TableRow], benchmark: Benchmark, file_name: str) -> None:
    """Raise if the file's questions, options and answers are those of another known release."""
    if not benchmark.releases or not all(row.values.keys() >= {"question", "choices", "answer"} for row in rows):
        return
    questions = [Question(0, "clip", row.values["question"], row.values["answer"]) for row in rows]
    cells = [row.values["choices"] for row in rows]
    try:
        questions = add_choices(questions, cells, file_name, get_location=lambda _: "", is_published=True)
    except TadError:  # no release has a malformed row, and the caller reports those that matter
        return
    release = benchmark.releases.get(compute_content_hash(questions))
    if release not in (None, benchmark.source["release"]):
        raise TadError(
            f"{file_name} belongs to the release {release}, but {benchmark.source['name']} here is the release "
            f"{benchmark.source['release']}. Score it with a task file that includes this task and selects the "
            f"release {release}, by dataset_path or by a revision in dataset_kwargs."
        )


def _has_other_answer(question: Question, answer: Any) -> bool:
    """Return whether `answer` is the text of an option other than the correct one."""
    wrong_options = set(map(normalize_option, question.choices or ())) - {normalize_option(question.target)}
    return isinstance(answer, str) and answer.upper() != question.label and normalize_option(answer) in wrong_options


def _find_option_order(question: Question, values: Mapping[str, Any], file_name: str) -> OptionOrder | None:
    """Return None for the benchmark's order. Raises ValueError if the file records other options."""
    if question.choices is None:
        return None
    cell = values.get("choices") or [values[field] for field in find_option_fields(values, file_name)]
    order = find_listed_order(cell, question.choices) if cell else None
    # The prompt is what the model saw, while a list of options may have been copied from the benchmark.
    for field in ("question", "prompt"):
        if values.get(field) and str(values[field]) != normalize_cell(question.question):
            order = find_prompt_order(str(values[field]), question.choices) or order
    return order if order and order != tuple(sorted(order)) else None


def index_by_entry_id(benchmark: Benchmark) -> dict[str, Question]:
    entry_ids = benchmark.list_entry_ids()
    if duplicates := [entry_id for entry_id, count in Counter(entry_ids).items() if count > 1]:
        raise TadError(f"{benchmark.source['name']} has duplicate entry ids: {format_first_items(duplicates)}.")
    return dict(zip(entry_ids, benchmark.questions, strict=True))


def _find_row_error(question: Question, entry_id: str, values: Mapping[str, Any]) -> str | None:
    if audio := values.get("audio"):
        clip_name = normalize_clip_name(str(audio))
        if clip_name != question.audio.strip() and not clip_name.endswith(get_exported_path(question.audio)):
            return f"names the clip {audio}, but id {entry_id} has the clip {question.audio}"
    if values.get("question") and normalize_cell(question.question) not in str(values["question"]):
        return f"has another question than id {entry_id}"
    return ANSWER_HANDLERS[question.answer_type].find_response_error(question, values["response"])
