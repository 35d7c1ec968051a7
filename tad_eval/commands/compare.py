"""Runs many models, methods, prompts and question files in one pass, and writes ordinary lm-eval output."""

import gc
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.utils import simple_parse_args_string

from tad_eval import fingerprints
from tad_eval.audio.conditions import ConditionSpec
from tad_eval.backends.generation import GenerationResult, open_run
from tad_eval.backends.registry import AnyBackend, create_backend, get_model_argument
from tad_eval.console import configure_logging
from tad_eval.engine.request import list_methods
from tad_eval.errors import TadError
from tad_eval.gc_utils import suspend_full_collections
from tad_eval.harness.instances import (
    list_requests,
    locate_prompts,
    validate_gen_kwargs_are_used,
    validate_options_are_used,
)
from tad_eval.harness.loading import TaskDict, build_instances, load_variants, select_tasks
from tad_eval.harness.model import RUN_OPTIONS
from tad_eval.harness.random_state import preserve_random_state
from tad_eval.harness.results import write_run
from tad_eval.methods.base import Method
from tad_eval.methods.registry import SILENCE_METHOD, MethodRegistry, MethodSpec
from tad_eval.redaction import redact_model_args

log = logging.getLogger(__name__)

ModelArgument = str | Path | Mapping[str, Any] | Callable[..., Any]


class ModelOutcome(NamedTuple):
    model: str
    # The results file of each method. With several prompts, files or seeds, a key is like "tad:1, prompt=aad".
    results: dict[str, Path]
    error: str | None = None


class _TaskSettings(NamedTuple):
    """The arguments of `compare` that are also lm-eval's."""

    limit: float | None
    gen_kwargs: Mapping[str, Any] | None
    system_instruction: str | None
    num_fewshot: int | None


def parse_model_arguments(model: ModelArgument, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the arguments for `ID`, `ID,dtype=float32`, `base_url=...,model=...` or a function, over `defaults`."""
    # `simple_parse_args_string` would split the JSON object at its commas.
    if isinstance(model, str) and (match := re.search(r",extra_body=(\{.*\})", model, re.DOTALL)):
        return parse_model_arguments(model.replace(match[0], ""), defaults) | {"extra_body": match[1]}
    if isinstance(model, str):
        first, _, rest = model.partition(",")
        is_named = "=" in first
        model = (
            simple_parse_args_string(model) if is_named else get_model_argument(first) | simple_parse_args_string(rest)
        )
    return {**(defaults or {}), **(model if isinstance(model, Mapping) else get_model_argument(model))}


@suspend_full_collections()
def compare(
    models: Sequence[ModelArgument],
    tasks: Sequence[str],
    output: str | Path,
    methods: Sequence[MethodSpec] | None = None,
    model_args: Mapping[str, Any] | None = None,
    metadata: Mapping[str, Any] | None = None,
    gen_kwargs: Mapping[str, Any] | None = None,
    limit: float | None = None,
    include_path: str | None = None,
    prompts: Sequence[str] = (),
    questions: Sequence[str | Path] = (),
    log_samples: bool = False,
    system_instruction: str | None = None,
    num_fewshot: int | None = None,
    seeds: Sequence[int] = (),
    perturbations: Sequence[ConditionSpec] = (),
) -> list[ModelOutcome]:
    """Write output/MODEL/METHOD/. A model that fails is reported in its outcome, and the others still run.

    `log_samples` adds lm-eval's samples files, which repeat the evidence files at many times their size.
    Each task runs under each of `perturbations`, and once for each of `seeds` if anything in it is random.
    """
    configure_logging()
    if isinstance(models, str) or isinstance(tasks, str):
        raise TadError("compare takes lists for models and tasks, not a string. Put brackets around it.")
    task_options = dict(metadata or {})
    defaults = {name: task_options.pop(name) for name in task_options.keys() & RUN_OPTIONS} | dict(model_args or {})
    arguments_by_model = [parse_model_arguments(model, defaults) for model in models]
    method_registry = MethodRegistry(_pop_method_file(arguments_by_model))
    resolved_methods = method_registry.create_methods(methods)
    if not (resolved_methods and models and tasks):
        raise TadError("compare needs at least one model, one task and one method.")
    # Validate every model's arguments now, so that a typo does not wait for the models before it.
    backends = [create_backend(arguments, method_registry) for arguments in arguments_by_model]
    names = [backend.display_name or backend.name for backend in backends]
    failures = [
        _catch_model_error(name, backend.validate_source) for name, backend in zip(names, backends, strict=True)
    ]
    if all(failures):  # no data set is downloaded for nothing
        return [failure for failure in failures if failure]
    Path(output).mkdir(parents=True, exist_ok=True)
    load = partial(load_variants, tasks, task_options, include_path, prompts, questions, perturbations)
    settings = _TaskSettings(limit, gen_kwargs, system_instruction, num_fewshot)
    experiment = _Experiment(
        _build_variants(load, settings, seeds), resolved_methods, Path(output), settings, log_samples
    )

    def run_model(name: str, backend: AnyBackend, arguments: Mapping[str, Any]) -> ModelOutcome:
        log.info("%s: %d methods on %s questions", name, len(resolved_methods), f"{experiment.question_count:,}")
        with preserve_random_state(backend):
            return ModelOutcome(name, experiment.run_model(backend, arguments, methods is None))

    outcomes = []
    for name, arguments, failure in zip(names, arguments_by_model, failures, strict=True):
        backend = backends.pop(0)
        outcomes.append(failure or _catch_model_error(name, partial(run_model, name, backend, arguments)))
        del backend
        gc.collect()  # frees this model's weights before the next model loads
    return outcomes


def _catch_model_error[T](name: str, function: Callable[[], T]) -> T | ModelOutcome:
    """Return the result of `function`, or the failed outcome of the model `name` if it raises."""
    try:
        return function()
    except Exception as error:
        log.debug("%s failed", name, exc_info=True)
        message = str(error) if isinstance(error, TadError) else repr(error)
        log.error("%s failed: %s", name, message)
        return ModelOutcome(name, {}, message)


def _pop_method_file(arguments_by_model: Sequence[dict[str, Any]]) -> str | None:
    """Remove `method_file` from the models' arguments and return it, since every model runs the same methods."""
    files = {str(arguments.pop("method_file")) for arguments in arguments_by_model if "method_file" in arguments}
    if len(files) > 1:
        raise TadError(f"compare takes one method_file, not {', '.join(sorted(files))}. It may define several methods.")
    return next(iter(files), None)


def _build_variants(
    load: Callable[[], dict[str, TaskDict]], settings: _TaskSettings, seeds: Sequence[int]
) -> dict[str, TaskDict]:
    """Load the variants for each of `seeds`, and build their instances. A task that no seed affects is kept once."""
    if not all(type(seed) is int and seed >= 0 for seed in seeds):
        raise TadError(f"seeds={list(seeds)} must be integers of at least 0.")
    distinct_seeds: list[int | None] = list(dict.fromkeys(seeds))
    variants = {}
    built_hashes: set[str] = set()
    for seed in distinct_seeds or [None]:
        for label, task_dict in load().items():
            for task in task_dict["tasks"].values():
                if not task.ranks_options:
                    task.set_config("generation_kwargs", dict(settings.gen_kwargs or {}), update=True)
                if seed is not None:
                    task.random_seed = seed
                    task.set_fewshot_seed(seed)
            build_instances(task_dict, settings.limit, None, settings.system_instruction, settings.num_fewshot)
            hashes = {name: fingerprints.hash_json(task.definition) for name, task in task_dict["tasks"].items()}
            if new_names := [name for name, definition_hash in hashes.items() if definition_hash not in built_hashes]:
                seed_label = f"seed={seed}" if len(distinct_seeds) > 1 else ""
                variants[", ".join(filter(None, (label, seed_label)))] = select_tasks(task_dict, new_names)
            built_hashes.update(hashes.values())
    tasks = [task for task_dict in variants.values() for task in task_dict["tasks"].values()]
    validate_gen_kwargs_are_used(settings.gen_kwargs, tasks)
    validate_options_are_used(task.unused_options for task in tasks)
    if seeds and not any(task.metadata.protocol.seed_label for task in tasks):
        raise TadError(
            "None of these tasks takes --seeds, which need do_sample=true, drawn examples or a random perturbation. "
            "A method's seed is its parameter, as in aad:reference=noise:seed=1."
        )
    for task in tasks:
        task.connect_judge()
    return variants


class _Experiment:
    """The requests and methods that each model runs."""

    def __init__(
        self,
        variants: Mapping[str, TaskDict],
        methods: list[Method],
        output_directory: Path,
        settings: _TaskSettings,
        log_samples: bool,
    ) -> None:
        self._log_samples = log_samples
        self._variants = variants
        self._output_directory = output_directory
        self._harness_config: dict[str, Any] = {"limit": settings.limit, "gen_kwargs": settings.gen_kwargs}
        if settings.system_instruction:
            self._harness_config["system_instruction"] = settings.system_instruction
        tasks = [task for task_dict in variants.values() for task in task_dict["tasks"].values()]
        instances = [instance for task in tasks for instance in task.instances]
        request_lists = list(map(list_requests, instances))
        self.question_count = len(instances)
        self._locations = locate_prompts(instances, request_lists)
        remaining_lists = iter(request_lists)
        self._requests_by_task = {
            task: list(chain.from_iterable(islice(remaining_lists, len(task.instances)))) for task in tasks
        }
        # Multiple choice also runs on silence, which shows what the options alone reveal.
        choice_methods = list(dict.fromkeys([*methods, SILENCE_METHOD]))
        self._requests = {
            request: choice_methods if request.choices else methods for request in chain.from_iterable(request_lists)
        }

    def run_model(self, backend: AnyBackend, arguments: Mapping[str, Any], skip_unsupported: bool) -> dict[str, Path]:
        """Return the results files. For `skip_unsupported`, see `open_run`."""
        context = backend.distributed_context
        cache_directory = self._output_directory / "cache"
        # The run stays resumable until its results are written.
        with open_run(backend, self._requests, self._locations, cache_directory, context, skip_unsupported) as result:
            with context.propagate_errors():
                files = self._write_runs(result, arguments) if context.rank == 0 else {}
            return context.all_gather(files)[0]

    def _write_runs(self, result: GenerationResult, arguments: Mapping[str, Any]) -> dict[str, Path]:
        backend = result.backend
        # An object that the caller loaded is recorded by the model's name.
        model_args = redact_model_args(
            {key: backend.name if callable(value) else value for key, value in arguments.items()}
        )
        if not isinstance(arguments.get("processor", ""), str | Path):
            del model_args["processor"]
        model = "tad-server" if "base_url" in arguments else "tad"
        files = {}
        for method in list_methods(result.requests):
            metadata = result.get_run_metadata(method)
            config = {"model": model, "model_args": model_args | method.settings} | self._harness_config
            for variant, task_dict in self._variants.items():
                tasks = task_dict["tasks"].items()
                task_names = [
                    name for name, task in tasks if method in result.requests[self._requests_by_task[task][0]]
                ]
                if not task_names:
                    continue
                selected = select_tasks(task_dict, task_names)
                requests = chain.from_iterable(map(self._requests_by_task.__getitem__, selected["tasks"].values()))
                responses = list(map(result.responses[method].__getitem__, requests))
                key = f"{method.label}, {variant}" if variant else method.label
                files[key] = write_run(
                    selected,
                    responses,
                    metadata,
                    config,
                    self._output_directory,
                    backend.yes_no_options,
                    self._log_samples,
                )
        return files
