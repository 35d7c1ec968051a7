"""Every patch of lm-eval, and every use of its private interface. tests/integration/harness/test_patches.py tests each.

Importing this module patches nothing. The start-up hook imports it while lm-eval is being imported, so it imports
lm-eval's modules only within functions. An older lm-eval, or a fork of one, is left unmodified.
"""

import inspect
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, wraps
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

from tad_eval.errors import TadError
from tad_eval.paths import TASKS_DIRECTORY

_MODELS = {"tad": "tad_eval.harness.model:TADLM", "tad-server": "tad_eval.harness.model:ServerLM"}
# lm-eval's own local models, by the first part of their names.
_UPSTREAM_MODEL_PREFIXES = ("hf", "huggingface", "vllm", "sglang")


@dataclass
class EvaluationContext:
    """One call of `simple_evaluate`, which tells a model neither its seed nor where the results go."""

    # Its arguments by name, with their defaults.
    arguments: Mapping[str, Any]
    # The rest is set by the model. lm-eval returns no results unless LOCAL_RANK is 0, even if no other process exists.
    ignores_local_rank: bool = False
    finalize_results: Callable[[dict[str, Any]], None] | None = None
    # Closed when `simple_evaluate` returns.
    exit_stack: ExitStack = field(default_factory=ExitStack)


evaluation_context: ContextVar[EvaluationContext | None] = ContextVar("evaluation_context", default=None)


def get_random_seed() -> int:
    """Return the first number of --seed. An earlier evaluation's seed must not carry over to one that sets none."""
    context = evaluation_context.get()
    return (context and context.arguments["random_seed"]) or 0


def is_supported_harness() -> bool:
    """Return whether the `lm_eval` on sys.path has the task loader of 0.4.12 and later.

    A fork's version number is arbitrary, and `lm_eval.__version__` may be that of another installed copy.
    """
    package_paths = getattr(sys.modules.get("lm_eval"), "__path__", ())
    return PathFinder.find_spec("_yaml_loader", [str(Path(path, "tasks")) for path in package_paths]) is not None


def validate_harness() -> None:
    import lm_eval

    if not is_supported_harness():
        raise TadError(
            f"tad-eval needs lm-eval 0.4.13 or later, but the lm_eval in {Path(lm_eval.__file__).parent} is older or "
            "is a fork of an older release. Install tad-eval in an environment of its own."
        )


# The start-up hook calls the next three functions, each with the module that has just been imported.


def register_models(models: ModuleType) -> None:
    from lm_eval.api.registry import model_registry

    for name, target in _MODELS.items():
        if name not in model_registry:
            model_registry.register(name, target=target)


def register_tasks(tasks: ModuleType) -> None:
    """Make every TaskManager find the built-in tasks, and let any task file `include:` one by its file name."""
    upstream_init = tasks.TaskManager.__init__
    upstream_load = tasks._yaml_loader.load_yaml

    @wraps(upstream_init)
    def init_manager(self: Any, verbosity: Any = None, include_path: Any = None, *args: Any, **kwargs: Any) -> None:
        paths = list(include_path) if isinstance(include_path, list | tuple) else [include_path] if include_path else []
        command_names = _get_command_task_names(sys._getframe(1))
        if not paths and command_names and command_names <= {file.stem for file in TASKS_DIRECTORY.glob("*.yaml")}:
            kwargs["include_defaults"] = False  # indexing lm-eval's 14,000 task files takes seconds
        # Later directories take precedence, so a user's task still overrides a built-in one of the same name.
        upstream_init(
            self, verbosity, paths if TASKS_DIRECTORY in paths else [TASKS_DIRECTORY, *paths], *args, **kwargs
        )
        self.include_path = include_path
        directories = [Path(path) for path in paths if Path(path) != TASKS_DIRECTORY]
        _report_invalid_task_files(directories, command_names, self.task_index)

    @wraps(upstream_load)
    def load_yaml(path: str | Path, **options: Any) -> Any:
        builtin_file = TASKS_DIRECTORY / Path(path).name
        return upstream_load(builtin_file if builtin_file.is_file() and not Path(path).exists() else path, **options)

    tasks.TaskManager.__init__ = init_manager
    tasks._yaml_loader.load_yaml = load_yaml


def _is_function(frame: FrameType, module_name: str, function_name: str) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module_name, function_name)


def _get_command_task_names(caller: FrameType) -> set[str]:
    """Return the value of --tasks, if `caller` creates the task manager of an `lm_eval` command."""
    if not _is_function(caller, "lm_eval.config.evaluate_config", "process_tasks"):
        return set()
    tasks = caller.f_locals["self"].tasks
    arguments = [tasks] if isinstance(tasks, str) else tasks
    return {name for argument in arguments for name in str(argument).split(",")}


def patch_simple_evaluate(evaluator: Any) -> None:
    """Set `evaluation_context` during each call of `simple_evaluate`, and end the command on a TadError."""
    patch_evaluate()
    patch_make_table()
    upstream = evaluator.simple_evaluate

    @wraps(upstream)
    def simple_evaluate(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(upstream).bind(*args, **kwargs)
        call.apply_defaults()
        context = EvaluationContext(call.arguments)
        token = evaluation_context.set(context)
        try:
            _validate_model_name(call.arguments)
            with context.exit_stack:
                results = upstream(*args, **kwargs)
        except TadError as error:
            is_debugging = logging.getLogger("lm_eval").isEnabledFor(logging.DEBUG)
            if _is_function(sys._getframe(1), "lm_eval._cli.run", "_execute") and not is_debugging:
                raise SystemExit(f"tad-eval: {error}") from None
            raise
        finally:
            evaluation_context.reset(token)
        if results is not None and context.finalize_results:
            context.finalize_results(results)
        return results

    evaluator.simple_evaluate = simple_evaluate


def _validate_model_name(arguments: Mapping[str, Any]) -> None:
    """Refuse lm-eval's own models on a tad-eval task before they load, which fails on most audio checkpoints."""
    from tad_eval.harness.task_files import find_member_names, get_task_class_name

    model = arguments["model"]
    if not isinstance(model, str) or model.partition("-")[0] not in _UPSTREAM_MODEL_PREFIXES:
        return
    index = getattr(arguments["task_manager"], "task_index", None)
    names = find_member_names(arguments["tasks"] or (), index or {})
    if index is None:
        task_names = [name for name in names if (TASKS_DIRECTORY / f"{name}.yaml").is_file()]
    else:
        task_names = [name for name in names if name in index and get_task_class_name(index[name])]
    if task_names:
        raise TadError(
            f"--model {model} cannot run {min(task_names)}. For the same checkpoint with unmodified decoding, "
            "use --model tad --model_args pretrained=MODEL,method=default."
        )


@cache
def patch_evaluate() -> None:
    """Run each call of `evaluate` inside the model's `prepare_evaluation`, if it has one."""
    evaluator: Any = import_module("lm_eval.evaluator")
    upstream = evaluator.evaluate

    @wraps(upstream)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(upstream).bind(*args, **kwargs).arguments
        prepare = getattr(arguments["lm"], "prepare_evaluation", None)
        task_dict = arguments["task_dict"]
        with ExitStack() as stack:
            if prepare:
                tasks = task_dict["tasks"] if "tasks" in task_dict else evaluator._handle_back_comp(task_dict)[1]
                stack.enter_context(prepare(list(tasks.values())))
            return upstream(*args, **kwargs)

    evaluator.evaluate = evaluate


@cache
def patch_make_table() -> None:
    """Let tad-eval format the results of its tasks. lm-eval's table is alphabetical, and does not name the method."""
    utils: Any = import_module("lm_eval.utils")
    upstream = utils.make_table

    @wraps(upstream)
    def make_table(result_dict: Any, column: str = "results", *args: Any, **kwargs: Any) -> str:
        def make_upstream_table(results: Any) -> str:
            return upstream(results, column, *args, **kwargs)

        task_metadata = (config.get("metadata") or {} for config in result_dict.get("configs", {}).values())
        sections = (result_dict.get("config", {}), *task_metadata)
        if column != "results" or not any("tad_eval" in section for section in sections):
            return make_upstream_table(result_dict)
        from tad_eval.harness.score_table import format_results

        return format_results(result_dict, make_upstream_table)

    utils.make_table = make_table


def make_table(results: Mapping[str, Any]) -> str:
    """Return the table that the `lm_eval` command prints, whether or not the start-up hook has run."""
    patch_make_table()
    return import_module("lm_eval.utils").make_table(results)


def _report_invalid_task_files(directories: list[Path], command_names: set[str], index: Mapping[str, Any]) -> None:
    """lm-eval skips an invalid task file with a debug message, and then reports only an unknown task."""
    from tad_eval.harness.task_files import find_invalid_files, find_member_names

    for directory in directories:
        for declared_names, error in find_invalid_files(directory):
            if declared_names & find_member_names(command_names, index):
                raise SystemExit(f"tad-eval: {error}")
            logging.getLogger(__name__).warning("Skipping a task file: %s", error)


@contextmanager
def override_attributes(instance: Any, **values: Any) -> Iterator[None]:
    """Set attributes of `instance`, which may hide its class's methods, until the block ends."""
    attributes = vars(instance)
    previous_values = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(previous_values)


def build_zero_shot_instances(task: Any, **options: Any) -> list[Any]:
    """Return the instances that lm-eval builds for `task` under a chat template, with only the question's text."""
    options |= {"cache_requests": False, "apply_chat_template": True, "fewshot_as_multiturn": True}
    options["chat_template"] = lambda messages, **_: messages[-1]["content"]
    with override_attributes(task, doc_to_audio=lambda doc: None), override_attributes(task.config, num_fewshot=0):
        type(task).build_all_requests(task, **options)
    return task.instances


def build_messages(task: Any, doc: Any, example_docs: Sequence[Any], system_instruction: str | None) -> list[Any]:
    """Return the chat that lm-eval builds for `doc`, with `example_docs` in place of its sampler's."""
    with override_attributes(task, sampler=SimpleNamespace(sample=lambda **_: example_docs)):
        messages = task.fewshot_context(
            doc,
            num_fewshot=len(example_docs),
            system_instruction=system_instruction,
            apply_chat_template=True,
            fewshot_as_multiturn=True,
            chat_template=lambda messages, **_: messages,
        )
    # With several inputs there is a chat for each, and they differ only in the last message.
    return messages[0] if task.multiple_input else messages


@cache
def patch_scoring(task_class: type, has_no_images: Callable[[Mapping[str, Any]], bool]) -> None:
    """Let tasks of `task_class` aggregate their metrics, and skip the image search if a sample `has_no_images`.

    lm-eval has no standard error for a custom aggregation, and it walks every value of every sample to find images.
    """
    validate_harness()
    from lm_eval import evaluator, evaluator_utils

    upstream_aggregate = evaluator_utils._compute_task_aggregations
    upstream_hash_images = evaluator.hash_dict_images

    @wraps(upstream_aggregate)
    def aggregate_metrics(task: Any, metric_values: Any, *args: Any, **kwargs: Any) -> Any:
        def call_upstream(upstream_values: Any) -> Any:
            return upstream_aggregate(task, upstream_values, *args, **kwargs)

        aggregate = task.aggregate_metrics if issubclass(type(task), task_class) else None
        return aggregate(metric_values, call_upstream) if aggregate else call_upstream(metric_values)

    def hash_images(samples: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        searched = {task: rows for task, rows in samples.items() if not (rows and has_no_images(rows[0]))}
        return {**samples, **upstream_hash_images(searched)}

    evaluator_utils._compute_task_aggregations = aggregate_metrics
    evaluator.hash_dict_images = hash_images


class _EvaluatorOs:
    """The `os` module as lm_eval.evaluator sees it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)

    @property
    def environ(self) -> Mapping[str, str]:
        context = evaluation_context.get()
        # lm-eval converts it to an integer before the model has run.
        is_invalid = not os.environ.get("LOCAL_RANK", "0").isdigit()
        is_ignored = context is not None and (context.ignores_local_rank or is_invalid)
        return {**os.environ, "LOCAL_RANK": "0"} if is_ignored else os.environ


def patch_local_rank() -> None:
    """Make `EvaluationContext.ignores_local_rank` take effect, without modifying the process's environment."""
    from lm_eval import evaluator

    evaluator.os = _EvaluatorOs()


def redact_summary_line(redact: Callable[[Mapping[str, Any]], dict[str, Any]]) -> None:
    """The `lm_eval` command prints its `model_args` above the table of scores, which people copy with the table."""
    for frame, _ in traceback.walk_stack(None):
        if _is_function(frame, "lm_eval._cli.run", "_execute"):
            config = frame.f_locals["cfg"]
            config.model_args = redact(config.model_args)


def bypass_cache(cache_hook: Any) -> Path | None:
    """Disable the table of --use_cache, whose keys omit the model and its method. Return that option's path."""
    table = cache_hook.dbdict
    if table is None:
        return None
    overrides = {"__contains__": lambda *_: False, "__setitem__": lambda *_: None}
    table.__class__ = type("BypassedCache", (type(table),), overrides)
    return Path(table.filename.rpartition("_rank")[0])


def add_metric(task: Any, name: str, higher_is_better: bool | None) -> None:
    """Declare a metric that `task.process_results` computes, so that lm-eval looks up no function for `name`."""
    task.aggregation()[name] = None
    task.higher_is_better()[name] = higher_is_better


def is_predict_only(task: Any) -> bool:
    return "bypass" in task.aggregation()


def set_instances(task: Any, instances: list[Any]) -> None:
    task._instances = instances


def get_sample_size(task: Any, limit: float | None) -> int | None:
    from lm_eval import evaluator_utils

    return evaluator_utils.get_sample_size(task, limit)


def aggregate_results(values_by_task: Mapping[str, Any], task_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Run the last stage of lm-eval's `evaluate`: from each task's values, by metric and filter, to the results."""
    from lm_eval.evaluator_utils import _process_results

    accumulators = {
        name: {"task": task, "raw_metrics": values_by_task[name], "logged_samples": []}
        for name, task in task_dict["tasks"].items()
    }
    return _process_results(accumulators, task_dict.get("groups"))._to_eval_results()


def parse_key_values(text: str) -> dict[str, Any]:
    """Parse `key=value,key=value`, as the `lm_eval` command does."""
    from lm_eval._cli.utils import key_val_to_dict

    return key_val_to_dict(text)
