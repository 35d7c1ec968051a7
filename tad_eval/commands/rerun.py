"""`tad-eval verify --rerun`: runs a bundle's model on a random sample of the bundle's questions."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tad_eval.answers.base import MULTIPLE_CHOICE, YES_NO
from tad_eval.backends.function import VERSION_PREFIX
from tad_eval.backends.generation import generate_responses
from tad_eval.backends.registry import AnyBackend, create_backend
from tad_eval.downloads import HUB_ID_PATTERN
from tad_eval.engine.request import Request
from tad_eval.errors import TadError
from tad_eval.harness.instances import list_requests
from tad_eval.harness.loading import TaskDict, build_instances, load_tasks
from tad_eval.harness.results import write_run
from tad_eval.methods.base import Method
from tad_eval.methods.registry import MethodRegistry
from tad_eval.storage.migrations import migrate_run
from tad_eval.storage.reader import Run, find_runs, validate_single_model
from tad_eval.storage.schema import RunMetadata
from tad_eval.submissions.agreement import find_disagreements

# The RunMetadata fields that affect the answers and are safe to take from an untrusted bundle.
_SAFE_FIELDS = ("dtype", "yes_words", "no_words", "long_audio")
_SAFE_BLACK_BOX_FIELDS = (*_SAFE_FIELDS, "top_logprobs", "unreported", "sampling_rate", "window_seconds")


class RerunMismatchError(TadError):
    """The model does not reproduce the bundle's answers."""


def rerun_submission(
    runs: list[Run],
    row_count: int,
    model_args: Mapping[str, Any],
    task_options: Mapping[str, Any],
    include_path: str | None = None,
    seed: int | None = None,
) -> None:
    """Raise unless the model reproduces `row_count` random rows of each run. With no `seed`, they are unpredictable."""
    validate_single_model(runs)
    if any(run.is_imported for run in runs):
        raise TadError("Its responses were imported from another program, so tad-eval cannot reproduce them.")
    if any(run.is_black_box and run.protocol.is_sampled for run in runs):
        raise TadError("Its responses were sampled on a server, which need not reproduce them from the seed.")
    backend_args = dict(model_args)
    registry = MethodRegistry(backend_args.pop("method_file", None))
    methods = {run: registry.create_methods([run.metadata.setting])[0] for run in runs}
    backend = _create_backend(runs, backend_args)
    rng = np.random.default_rng(seed)
    errors = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs_by_run: dict[Run, tuple[TaskDict, list[Request]]] = {}
        methods_by_request: dict[Request, list[Method]] = defaultdict(list)
        for group in _group_by_inputs(runs):
            task_dict = _load_task(group[0], task_options, include_path, Path(temporary_directory, "prompt.jinja"))
            question_count = len(task_dict["tasks"][group[0].task].benchmark.questions)
            indices = sorted(rng.choice(question_count, min(row_count, question_count), replace=False).tolist())
            requests = _build_requests(group[0], task_dict, indices)
            inputs_by_run |= dict.fromkeys(group, (task_dict, requests))
            for request in requests:
                methods_by_request[request] += [methods[run] for run in group]
        unique_methods = {request: list(dict.fromkeys(values)) for request, values in methods_by_request.items()}
        result = generate_responses(backend, unique_methods, {})

        for run, method in methods.items():
            task_dict, requests = inputs_by_run[run]
            results_file = write_run(
                task_dict,
                [result.responses[method][request] for request in requests],
                result.get_run_metadata(method),
                {"model": "tad", "model_args": {}},
                Path(temporary_directory, "runs"),
                backend.yes_no_options,
            )
            reproduced = find_runs([results_file])[0].read_rows()
            submitted = migrate_run(run).read_rows()
            submitted = submitted[submitted["id"].isin(reproduced["id"])].reset_index(drop=True)
            errors += [f"{run.task}, {method.label}: {text}" for text in find_disagreements(run, submitted, reproduced)]
    if errors:
        raise RerunMismatchError("\n  ".join(["The rerun does not reproduce its answers:", *errors]))


def _group_by_inputs(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs that differ only in their method, which get the same rows and thus share computation."""
    groups = defaultdict(list)
    for run in runs:
        inputs = [run.task, run.task_metadata.prompt, run.task_metadata.rotated, run.generation_kwargs]
        groups[json.dumps([*inputs, run.protocol.to_dict()])].append(run)
    return list(groups.values())


def _build_requests(run: Run, task_dict: TaskDict, indices: list[int]) -> list[Request]:
    """Return the requests for the rows at `indices`, under the protocol of `run`."""
    protocol = run.protocol
    task = task_dict["tasks"][run.task]
    task.random_seed = protocol.sampling_seed or 0
    task.set_fewshot_seed(protocol.fewshot_seed or 0)
    task.set_config("num_fewshot", protocol.num_fewshot or 0)
    instances = build_instances(task_dict, None, {run.task: indices}, protocol.system_instruction)
    expected = protocol.to_dict()
    actual = task.metadata.protocol.to_dict()
    # The examples' fingerprint depends on the selected rows.
    names = sorted((expected.keys() | actual.keys()) - {"examples_fingerprint"})
    if differing_names := [name for name in names if expected.get(name) != actual.get(name)]:
        raise TadError(
            f"The file of {run.task} gives another protocol than the run's: {', '.join(differing_names)} differs."
        )
    return [request for instance in instances for request in list_requests(instance)]


def _create_backend(runs: Sequence[Run], model_args: dict[str, Any]) -> AnyBackend:
    """Create the backend from `model_args` and the metadata of `runs`, and check that it is their model."""
    metadata = runs[0].metadata
    fields = _SAFE_BLACK_BOX_FIELDS if runs[0].is_black_box else _SAFE_FIELDS
    arguments = {name: value for name in fields if (value := getattr(metadata, name)) is not None}
    arguments["reading"] = next((run.reading for run in runs if run.answer_type == YES_NO), "standard")
    if not model_args.keys() & {"pretrained", "function", "base_url"}:
        arguments |= _get_hub_arguments(metadata)
    backend = create_backend(arguments | model_args)
    fingerprint = backend.get_fingerprint()
    # A server's fingerprint depends on its host, and earlier releases hashed a function differently. For those, only
    # the answers are compared.
    if not runs[0].is_black_box or str(metadata.weights).startswith(VERSION_PREFIX):
        for name in ("weights", "peft", "processor"):
            if (actual := getattr(fingerprint, name)) != (expected := getattr(metadata, name)):
                raise TadError(f"{backend.name} is not the bundle's model: it has {name}={actual}, not {expected}.")
    return backend


def _get_hub_arguments(metadata: RunMetadata) -> dict[str, Any]:
    """Return the arguments that load the model from the Hub. A bundle never selects a file, server or remote code."""
    base_model = metadata.base_model or metadata.name
    if base_model == "demo":
        return {"pretrained": base_model}
    has_hub_ids = HUB_ID_PATTERN.fullmatch(base_model) and HUB_ID_PATTERN.fullmatch(metadata.name)
    if not has_hub_ids or not re.fullmatch("[0-9a-f]{40}", str(metadata.weights)):
        raise TadError(f"{metadata.name} was not loaded from the Hub. Pass its local path with --model.")
    return {"pretrained": base_model, "revision": metadata.weights} | ({"peft": metadata.name} if metadata.peft else {})


def _load_task(run: Run, task_options: Mapping[str, Any], include_path: str | None, prompt_file: Path) -> TaskDict:
    """Load the task of `run` with its prompt and generation settings. A custom prompt is written to `prompt_file`."""
    options = dict(task_options) | ({"rotate": True} if run.task_metadata.rotated else {})
    if run.answer_type == MULTIPLE_CHOICE:
        options["output_type"] = run.protocol.output_type or "generate_until"
    if run.protocol.fewshot_sampler:
        options["fewshot_sampler"] = run.protocol.fewshot_sampler
    task_dict = load_tasks([run.task], options, include_path)
    if task_dict["tasks"][run.task].metadata.prompt != run.task_metadata.prompt:
        if run.task_metadata.prompt is None:
            raise TadError(f"{run.file} does not record the prompt of {run.task}.")
        # The untrusted template is rendered in Jinja's sandbox.
        prompt_file.write_text(run.task_metadata.prompt, encoding="utf-8")
        task_dict = load_tasks([run.task], options | {"prompt": prompt_file}, include_path)
    task_dict["tasks"][run.task].set_config("generation_kwargs", dict(run.generation_kwargs))
    return task_dict
