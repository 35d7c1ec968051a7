"""`tad-eval tasks`: lists the tasks, and checks task files as a run would, without a model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tad_eval.audio.validation import validate_clips
from tad_eval.engine.request import list_clips
from tad_eval.errors import TadError, create_unknown_name_error
from tad_eval.harness.instances import get_request
from tad_eval.harness.loading import build_instances, create_task_manager, validate_metadata
from tad_eval.harness.plain_tasks import build_plain_requests, is_plain_audio_task
from tad_eval.harness.scored_task import ScoredTask
from tad_eval.harness.task_files import find_invalid_files, find_member_names, get_task_class_name
from tad_eval.harness.task_secrets import redact_errors
from tad_eval.paths import TASKS_DIRECTORY


class TaskSummary(NamedTuple):
    name: str
    # The class of a task, or "group".
    kind: str
    # The data set of a task, or the members of a group.
    source: str


class CheckResult(NamedTuple):
    # A task's name, or a file's if it declares none.
    name: str
    is_valid: bool
    message: str


def list_builtin_tasks() -> list[TaskSummary]:
    summaries = []
    for name, entry in sorted(create_task_manager({}, None).task_index.items()):
        if class_name := get_task_class_name(entry):
            loader = Path(entry.cfg.get("custom_dataset") or "").name
            source = "--metadata questions=FILE" if ".own." in loader else "synthetic clips" if loader else ""
            summaries.append(TaskSummary(name, class_name, entry.cfg.get("dataset_path") or source))
        elif entry.cfg:
            summaries.append(TaskSummary(name, "group", ", ".join(map(str, entry.cfg["task"]))))
    return summaries


def check_tasks(names: Sequence[str], metadata: Mapping[str, Any], include_path: str | None) -> Iterator[CheckResult]:
    """Check the tasks and groups in `names`, or else every task file under `include_path`."""
    validate_metadata(metadata)
    manager = create_task_manager(metadata, include_path)
    index = manager.task_index
    selected_names = find_member_names(names, index)
    if not names:
        files = {name: entry.yaml_path for name, entry in index.items() if entry.yaml_path}
        selected_names = {name for name, file in files.items() if not file.is_relative_to(TASKS_DIRECTORY)}
    invalid_files = list(find_invalid_files(Path(include_path))) if include_path else []
    if not selected_names and not invalid_files:
        raise TadError(f"{include_path} has no task files.")
    for declared_names, error in invalid_files:
        if not names or declared_names & selected_names:
            selected_names -= declared_names
            yield CheckResult(", ".join(sorted(declared_names)) or "?", False, str(error))
    for name in sorted(selected_names):
        if name not in index:
            yield CheckResult(name, False, str(create_unknown_name_error("task", name, index)))
        elif index[name].cfg and (not names or "group" not in index[name].cfg):  # a named group's members are selected
            yield from _check_entry(manager, name)


def _check_entry(manager: Any, name: str) -> Iterator[CheckResult]:
    try:
        with redact_errors({"task": name, **manager.task_index[name].cfg}):
            tasks = manager.load([name])["tasks"]
            messages = {task_name: _check_task(task_name, task) for task_name, task in tasks.items()}
    except Exception as error:  # lm-eval and a task's own code raise any type
        yield CheckResult(name, False, str(error) if isinstance(error, TadError) else repr(error))
    else:
        yield CheckResult(name, True, messages.get(name) or f"a group of {len(tasks)} tasks")


def _check_task(name: str, task: Any) -> str:
    """Build the requests of `task`, validate their clips, and return a summary."""
    if isinstance(task, ScoredTask):
        build_instances({"tasks": {name: task}})
    elif is_plain_audio_task(task):
        build_plain_requests(task, seed=0)
    else:
        raise TadError(f"{name} needs doc_to_audio.")
    clips = list_clips(map(get_request, task.instances))
    validate_clips(clips, window_seconds=None, truncate=False)
    summary = f"{len({instance.doc_id for instance in task.instances}):,} questions on {len(clips):,} clips"
    if not isinstance(task, ScoredTask):
        return f"{summary}; runs only in lm_eval, since it has no class of tad-eval"
    return f"{summary}; protocol: {task.metadata.protocol.label}"
