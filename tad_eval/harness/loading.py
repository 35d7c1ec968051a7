"""Loads tasks for the `tad-eval` commands."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from tad_eval import fingerprints
from tad_eval.answers.yes_no.parser import YesNoOptions
from tad_eval.audio.conditions import ConditionSpec
from tad_eval.benchmarks import own
from tad_eval.benchmarks.questions import Benchmark, TaskOptions
from tad_eval.errors import TadError, create_unknown_name_error
from tad_eval.gc_utils import suspend_full_collections
from tad_eval.harness import patches
from tad_eval.harness.instances import AudioInstance, validate_options_are_used
from tad_eval.harness.scored_task import ScoredTask
from tad_eval.harness.task_files import find_invalid_files, find_member_names
from tad_eval.options import validate_option_names
from tad_eval.paths import TASKS_DIRECTORY

# lm-eval's mapping with the keys `tasks` and `groups`.
TaskDict = dict[str, Any]
_QUESTION_FILE_LOADERS = (own.load, own.load_choices)
# The fields of `ProtocolMetadata` that are named after a key of a task file.
_PROTOCOL_KEYS = ("description", "num_fewshot", "temperature", "repeats", "output_type")


def load_tasks(
    names: Sequence[str], metadata: Mapping[str, Any], include_path: str | None = None, with_audio: bool = True
) -> TaskDict:
    """Load the tasks, groups and tags in `names`. Raise TadError if none of them uses an option in `metadata`."""
    task_dict = _load_task_dict(names, metadata, include_path, with_audio)
    validate_options_are_used(task.unused_options for task in task_dict["tasks"].values())
    return task_dict


def validate_metadata(metadata: Mapping[str, Any], with_audio: bool = True) -> None:
    validate_option_names("metadata option", metadata, TaskOptions, *([] if with_audio else [YesNoOptions]))
    if "seed" in metadata and "clips" not in metadata:
        raise TadError(f"seed={metadata['seed']!r} in the metadata needs clips=N. A method has its own seed.")


def create_task_manager(metadata: Mapping[str, Any], include_path: str | None) -> Any:
    if include_path and not Path(include_path).is_dir():
        raise TadError(f"include_path={include_path!r} is not a directory.")
    return TaskManager(
        include_path=[TASKS_DIRECTORY, *([include_path] if include_path else [])],
        include_defaults=False,  # indexing lm-eval's own tasks takes seconds
        metadata=dict(metadata),
    )


def select_tasks(task_dict: TaskDict, names: Collection[str]) -> TaskDict:
    """Return the tasks in `names`, with the groups that contain no other task."""
    tasks = {name: task for name, task in task_dict["tasks"].items() if name in names}
    groups = {
        name: group
        for name, group in task_dict["groups"].items()
        if all(task.task_name in tasks for task in group.get_all_tasks())
    }
    return {"tasks": tasks, "groups": groups}


@suspend_full_collections()
def _load_task_dict(
    names: Sequence[str], metadata: Mapping[str, Any], include_path: str | None, with_audio: bool = True
) -> TaskDict:
    validate_metadata(metadata, with_audio)
    manager = create_task_manager({**metadata} if with_audio else {**metadata, "with_audio": False}, include_path)
    # lm-eval skips a file that it cannot parse, and would then run a built-in task of the same name.
    invalid_files = list(find_invalid_files(Path(include_path))) if include_path else []
    required_names = find_member_names(names, manager.task_index)
    for declared_names, error in invalid_files:
        if declared_names & required_names:
            raise error
    for name in names:
        if name not in manager.all_tasks:
            hint = f" A task file was skipped: {invalid_files[0][1]}" if invalid_files else ""
            raise TadError(f"{create_unknown_name_error('task', name, manager.all_tasks)}{hint}")
    try:
        task_dict = manager.load(list(dict.fromkeys(names)))
    except ValueError as cause:  # a task named both by itself and through its group
        raise TadError(str(cause)) from cause
    if unsupported_names := [name for name, task in task_dict["tasks"].items() if not isinstance(task, ScoredTask)]:
        raise TadError(f"{', '.join(unsupported_names)} does not use a task class of tad-eval. Run it with lm_eval.")
    return task_dict


def load_variants(
    names: Sequence[str],
    metadata: Mapping[str, Any],
    include_path: str | None,
    prompts: Sequence[str] = (),
    question_files: Sequence[str | Path] = (),
    perturbations: Sequence[ConditionSpec] = (),
) -> dict[str, TaskDict]:
    """Load the tasks for each combination of the three lists, under a label such as `prompt=aad`."""
    grid: dict[str, list[Any]] = {}
    for option, values in {"perturbation": perturbations, "prompt": prompts, "questions": question_files}.items():
        if values and option in metadata:
            raise TadError(f"{option} is given twice: in the metadata, and as a list.")
        values = values or metadata.get(option, [])
        if distinct_values := list(dict.fromkeys(values if isinstance(values, list | tuple) else [values])):
            grid[option] = distinct_values

    variants: dict[str, TaskDict] = {}
    loaded_keys: set[tuple[Any, Any]] = set()
    loaded_hashes: set[str] = set()
    for combination in product(*grid.values()):
        options = dict(zip(grid, combination, strict=True))
        if (key := (options.get("perturbation"), options.get("prompt"))) not in loaded_keys:
            loaded_keys.add(key)
            task_dict = load_tasks(names, {**metadata, **options}, include_path)
            tasks = task_dict["tasks"].items()
            file_task_names = [name for name, task in tasks if task.config.custom_dataset in _QUESTION_FILE_LOADERS]
            if not file_task_names and (question_files or len(grid.get("questions", ())) > 1):
                raise TadError(f"None of {', '.join(names)} reads a question file. Add audio_yesno or audio_choice.")
        else:  # only the tasks that read a question file are loaded again for each file
            task_dict = _load_task_dict(file_task_names, {**metadata, **options}, include_path)
        # A task has one definition under all the prompts that are for another answer type, so it runs once for them.
        hashes = {name: fingerprints.hash_json(task.definition) for name, task in task_dict["tasks"].items()}
        if new_names := [name for name, definition_hash in hashes.items() if definition_hash not in loaded_hashes]:
            if perturbation := task_dict["tasks"][new_names[0]].metadata.perturbation:
                options["perturbation"] = perturbation.label
            label = ", ".join(f"{option}={value}" for option, value in options.items() if len(grid[option]) > 1)
            if label in variants:
                raise TadError(f"Two different perturbations give the label {label!r}. Rename one of the functions.")
            variants[label] = select_tasks(task_dict, new_names)
        loaded_hashes.update(hashes.values())
    return variants


def load_benchmarks(name: str, metadata: Mapping[str, Any], include_path: str | None = None) -> dict[str, Benchmark]:
    """Return the benchmark of the task `name`, or of each task in the group `name`, without fetching audio."""
    tasks = load_tasks([name], metadata, include_path, with_audio=False)["tasks"]
    return {task_name: task.benchmark for task_name, task in tasks.items()}


def build_instances(
    task_dict: TaskDict,
    limit: float | None = None,
    sample_indices: Mapping[str, list[int]] | None = None,
    system_instruction: str | None = None,
    num_fewshot: int | None = None,
) -> list[AudioInstance]:
    """Build every task's instances, once, and return them in the order in which `write_run` takes responses."""
    for name, task in task_dict["tasks"].items():
        # As in lm-eval, a task's own `num_fewshot: 0` is never overridden.
        own_count = task.config.num_fewshot
        task.set_config("num_fewshot", own_count or 0 if num_fewshot is None or own_count == 0 else num_fewshot)
        task.build_all_requests(
            limit=patches.get_sample_size(task, limit),
            samples=(sample_indices or {}).get(name),
            system_instruction=system_instruction,
        )
    return [instance for task in task_dict["tasks"].values() for instance in task.instances]


def validate_standard_protocol(task_dict: TaskDict, command: str) -> None:
    """Raise if one of the built tasks has a protocol, which `command` can neither convey nor confirm."""
    validate_options_are_used(task.unused_options for task in task_dict["tasks"].values())
    for name, task in task_dict["tasks"].items():
        if fields := [key for key in task.metadata.protocol.to_dict() if key in _PROTOCOL_KEYS]:
            raise TadError(f"{command} supports only the standard protocol, but {name} sets {', '.join(fields)}.")
