"""The lm-eval models `tad` and `tad-server`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from lm_eval.api.model import LM
from lm_eval.utils import simple_parse_args_string

from tad_eval.audio.conditions import NO_PERTURBATION
from tad_eval.backends.generation import GenerationResult, generate_responses
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.backends.registry import (
    IGNORED_ARGUMENTS,
    AnyBackend,
    get_backend_class,
    get_model_argument,
    validate_parameter_names,
)
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.console import configure_logging
from tad_eval.engine.request import Request
from tad_eval.errors import TadError, create_unknown_name_error
from tad_eval.gc_utils import suspend_full_collections
from tad_eval.harness import patches
from tad_eval.harness.instances import (
    AudioInstance,
    create_outputs,
    list_requests,
    locate_prompts,
    validate_gen_kwargs_are_used,
    validate_options_are_used,
)
from tad_eval.harness.plain_tasks import build_plain_requests, is_plain_audio_task
from tad_eval.harness.random_state import preserve_random_state
from tad_eval.harness.scored_task import ScoredTask
from tad_eval.harness.task_secrets import redact_data_source
from tad_eval.methods.base import Method
from tad_eval.methods.registry import DEFAULT_METHOD, MethodRegistry
from tad_eval.options import validate_option_names
from tad_eval.redaction import redact_model_args
from tad_eval.storage.directories import get_model_directory
from tad_eval.storage.schema import RunMetadata

# Model options that may also be given in --metadata.
RUN_OPTIONS = {"long_audio", "reading"}


class TADLM(LM):
    """Takes the arguments of `--model_args`; see docs/models.md.

    To lm-eval it is always a single process. Under `accelerate launch` every process receives every request, and
    they are sharded by clip, where lm-eval would make each process encode every clip.
    """

    MULTIMODAL = True
    BACKEND_CLASS: type[AnyBackend] | None = None

    def __init__(self, pretrained: Any = None, **arguments: Any) -> None:
        patches.validate_harness()
        patches.patch_local_rank()
        patches.patch_evaluate()
        patches.redact_summary_line(redact_model_args)
        super().__init__()
        configure_logging()
        self._arguments = {name: value for name, value in arguments.items() if name not in IGNORED_ARGUMENTS}
        if pretrained is not None:
            self._arguments |= get_model_argument(pretrained)
        self._method_registry = MethodRegistry(self._arguments.get("method_file"))
        self.method = self._method_registry.create_method_from_arguments(self._arguments)
        validate_parameter_names(self._method_registry)
        is_random = any(reference.is_random for reference in self.method.resolved_references)
        self._uses_harness_seed = is_random and "seed" not in self.method.model_fields_set

        backend_class = self.BACKEND_CLASS or get_backend_class(self._arguments)
        method_options = {"method", "method_file", *self._method_registry.list_parameter_names()}
        validate_option_names(
            "model argument", self._arguments, *backend_class.OPTIONS, TaskOptions, also=method_options
        )
        self._option_names = method_options.union(*(options.model_fields for options in backend_class.OPTIONS))
        self.backend = backend_class(self._arguments)
        self.backend.validate_source()
        self._cache_directory: Path | None = None
        self._result = GenerationResult(self.backend, {}, {})
        # The tasks of the current evaluation until they have run, and then the outputs that lm-eval has yet to take.
        self._pending_tasks: Sequence[Any] = ()
        self._outputs: dict[int, list[Any]] = {}

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> "TADLM":
        # The upstream method raises if `device` is among the model's arguments as well.
        return cls(**{name: value for name, value in (additional_config or {}).items() if value is not None} | arg_dict)

    @contextmanager
    def prepare_evaluation(self, tasks: Sequence[Any]) -> Iterator[None]:
        """Wrap a call of lm-eval's `evaluate` on `tasks`."""
        context = patches.evaluation_context.get()
        validate_gen_kwargs_are_used(context and context.arguments["gen_kwargs"], tasks)
        for task in (task for task in tasks if isinstance(task, ScoredTask)):
            task.connect_judge()
        with ExitStack() as stack:
            for task in filter(is_plain_audio_task, tasks):
                if (task.config.metadata or {}).get("perturbation") not in (None, NO_PERTURBATION):
                    raise TadError(f"perturbation needs a task class of tad-eval, but {task.config.task} has none.")
                build_requests = partial(build_plain_requests, task, patches.get_random_seed())
                stack.enter_context(patches.override_attributes(task, build_all_requests=build_requests))
            self._pending_tasks = tasks
            try:
                yield
            finally:
                self._pending_tasks = ()
                self._outputs = {}

    def generate_until(self, instances: Sequence[Any], disable_tqdm: bool = False) -> list[Any]:
        """lm-eval passes an instance once for each repeat."""
        distinct_instances = {id(instance): instance for instance in instances}
        if distinct_instances.keys() - self._outputs.keys():
            # lm-eval makes one call for each request type. Running them together shares their clips and metadata.
            later_instances = {id(instance): instance for task in self._pending_tasks for instance in task.instances}
            self._pending_tasks = ()
            self._outputs = self._compute_outputs(list((distinct_instances | later_instances).values()))
        outputs = {key: cycle(self._outputs.pop(key)) for key in distinct_instances}
        return [next(outputs[id(instance)]) for instance in instances]

    def loglikelihood(self, instances: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return self.generate_until(instances)

    def loglikelihood_rolling(self, instances: Sequence[Any], disable_tqdm: bool = False) -> Any:
        raise TadError("output_type=loglikelihood_rolling is unsupported: this model needs audio and a prompt.")

    def _compute_outputs(self, instances: Sequence[Any]) -> dict[int, list[Any]]:
        """Return the outputs of each of `instances`, by its `id`."""
        task_instances = {item.task_name: item for item in instances if isinstance(item, AudioInstance)}.values()
        validate_options_are_used(instance.unused_options for instance in task_instances)
        self.backend.set_run_options(self._merge_task_options(instance.task_options for instance in task_instances))
        seed = patches.get_random_seed()
        if self._uses_harness_seed:
            self.method = self._method_registry.create_method_from_arguments(self._arguments | {"seed": seed})
        if context := patches.evaluation_context.get():
            self._register_in_context(context)

        request_lists = [list_requests(instance, seed) for instance in instances]
        methods = [self.method if isinstance(item, AudioInstance) else self._other_tasks_method for item in instances]
        methods_by_request: dict[Request, list[Method]] = {}
        for requests, method in zip(request_lists, methods, strict=True):
            for request in requests:
                if method not in (request_methods := methods_by_request.setdefault(request, [])):
                    request_methods.append(method)
        locations = locate_prompts(instances, request_lists)
        with preserve_random_state(self.backend):
            self._result = generate_responses(
                self.backend, methods_by_request, locations, self._cache_directory, self.backend.distributed_context
            )
        outputs = {}
        for instance, requests, method in zip(instances, request_lists, methods, strict=True):
            responses = list(map(self._result.responses[method].__getitem__, requests))
            outputs[id(instance)] = create_outputs(instance, responses, self.backend.yes_no_options)
        return outputs

    def get_model_info(self) -> dict[str, Any]:
        """Return the entries that lm-eval merges into `results["config"]`."""
        model_info = {"tad_eval": self._get_run_metadata().to_dict()}
        # `simple_evaluate` is unpatched if it was imported before the start-up hook, so `_finalize_results` never runs.
        if patches.evaluation_context.get() is None and "base_url" in self._arguments:
            model_info["model_args"] = redact_model_args(self._arguments)
        return model_info

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Replace the table of --use_cache with a response cache beside it."""
        if path := patches.bypass_cache(cache_hook):
            self._cache_directory = Path(f"{path}_tad")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The checkpoint's template is always applied, with the audio, so --apply_chat_template changes nothing."""
        if [message["role"] for message in chat_history] != ["user"]:
            raise TadError(
                "A system instruction or examples need a task with doc_to_audio, and gen_prefix is unsupported."
            )
        return chat_history[0]["content"]

    @property
    def tokenizer_name(self) -> str:
        return "tad"

    @property
    def _other_tasks_method(self) -> Method:
        return self.method if self._arguments.keys() & {"method", "method_file"} else DEFAULT_METHOD

    def _get_run_metadata(self) -> RunMetadata:
        metadata = self._result.get_run_metadata(self.method)
        metadata.other_tasks_setting = self._other_tasks_method.label
        return metadata

    def _merge_task_options(self, options_by_task: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        """Return the model's arguments with the tasks' `RUN_OPTIONS`.

        Raise TadError for any other option on the wrong side, which would be recorded without taking effect.
        """
        arguments = dict(self._arguments)
        for options in options_by_task:
            for name in options.keys() - TaskOptions.model_fields.keys() - arguments.keys():
                # Other tasks share the metadata, so only a near miss is certainly a typo.
                if get_close_matches(name, TaskOptions.model_fields, cutoff=0.8):
                    raise create_unknown_name_error("metadata option", name, TaskOptions.model_fields)
            arguments = {name: options[name] for name in RUN_OPTIONS & options.keys()} | arguments
            # A pilot has its own seed, and a task may have any name.
            task_names = {"name", "seed"} if "clips" in options else {"name"}
            for name in (self._option_names & options.keys()) - task_names:
                if name not in arguments or options[name] != arguments[name]:
                    raise TadError(f"{name} is an option of the model. Pass it in --model_args, not in --metadata.")
            for name in TaskOptions.model_fields.keys() & arguments.keys() - {"seed"}:
                if name not in options or options[name] != arguments[name]:
                    raise TadError(f"{name} is an option of the task. Pass it in --metadata, not in --model_args.")
        return arguments

    def _register_in_context(self, context: patches.EvaluationContext) -> None:
        context.exit_stack.enter_context(suspend_full_collections())  # while lm-eval creates the samples
        distributed_context = self.backend.distributed_context
        context.ignores_local_rank = distributed_context.rank == 0 and not distributed_context.is_in_user_job
        context.finalize_results = partial(self._finalize_results, context.arguments["evaluation_tracker"])

    def _finalize_results(self, tracker: Any, results: dict[str, Any]) -> None:
        """Remove credentials from `results`, and set the model's name and directory in lm-eval's `tracker`."""
        if model_args := results["config"]["model_args"]:
            is_text = isinstance(model_args, str)
            results["config"]["model_args"] = redact_model_args(
                simple_parse_args_string(model_args) if is_text else model_args
            )
        # A task of another class records its data source, and its copy of `model_args`, unredacted.
        for config in results["configs"].values():
            metadata = config.get("metadata") or {}
            if "tad_eval" not in metadata:
                config.update(redact_data_source(config), metadata=redact_model_args(metadata))
        if tracker is not None and tracker.output_path:
            run_metadata = self._get_run_metadata()
            directory = get_model_directory(Path(tracker.output_path), run_metadata)
            tracker.general_config_tracker.model_name = run_metadata.name
            tracker.general_config_tracker.model_name_sanitized = directory.name


class ServerLM(TADLM):
    BACKEND_CLASS = OpenAIBackend
