"""The backend for a transformers model in this process."""

import logging
import math
from collections.abc import Generator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
import transformers

from tad_eval import custom_code
from tad_eval.answers.base import YES_NO, get_answer_token_ids
from tad_eval.audio.clip import Clip
from tad_eval.audio.references import AudioInput
from tad_eval.audio.validation import validate_clip_durations
from tad_eval.backends.base import Backend, CachePolicy, Capabilities, PromptLocations
from tad_eval.engine.audio_loader import AudioLoader, choose_loader_count
from tad_eval.engine.cpu.workers import WorkerPool, choose_worker_count
from tad_eval.engine.engine import Engine
from tad_eval.engine.input_processor import InputProcessor, create_attention_edit
from tad_eval.engine.memory import OUT_OF_MEMORY_ADVICE, MemoryPlanner
from tad_eval.engine.output_processor import OutputProcessor
from tad_eval.engine.parity_check import ParityCheck
from tad_eval.engine.request import (
    MethodsByRequest,
    PartialOutputs,
    Request,
    RequestOutputs,
    group_by_clip,
    list_clips,
    list_methods,
)
from tad_eval.engine.request_checks import create_longest_silence, find_long_requests, validate_protocols
from tad_eval.engine.runner_selection import EngineOptions, RunnerSelection, list_candidates, select_runner
from tad_eval.engine.runners.base import ModelRunner
from tad_eval.engine.runners.eager import EagerRunner
from tad_eval.engine.runners.packed import PackedRunner
from tad_eval.engine.sampler import Sampler
from tad_eval.engine.stop_checker import StopChecker
from tad_eval.errors import TadError, format_first_items, is_out_of_memory
from tad_eval.methods.base import Method
from tad_eval.methods.step import ModelShape
from tad_eval.methods.validation import validate_batch_invariance
from tad_eval.models.adapter import ModelAdapter
from tad_eval.models.kernels import enter_inference_mode
from tad_eval.models.loading.checkpoint import Checkpoint
from tad_eval.models.loading.loaded_model import LoadedCheckpoint
from tad_eval.models.loading.options import ModelOptions
from tad_eval.models.modifications import Modifications, find_library_patches, find_model_modifications
from tad_eval.models.prompt_builder import PromptBuilder
from tad_eval.storage.schema import ModelMetadata

log = logging.getLogger(__name__)


class LocalBackend(Backend):
    OPTIONS = (ModelOptions, EngineOptions, *Backend.OPTIONS)
    CAPABILITIES = Capabilities(has_engine_features=True, has_vocabulary_logits=True)
    DESCRIPTION = "a local model"

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        model_options = ModelOptions.from_arguments(arguments)
        self._is_loaded_by_caller = not isinstance(model_options.pretrained, str)
        self.checkpoint = LoadedCheckpoint(model_options) if self._is_loaded_by_caller else Checkpoint(model_options)
        self.options = EngineOptions.from_arguments(arguments)
        super().__init__(self.checkpoint.name, arguments, self._is_loaded_by_caller)
        self.engine: Engine | WorkerPool | None = None
        self.runner_selection: RunnerSelection | None = None
        self._is_runner_selected = False
        self._is_modified = False

    @cached_property
    def prompt_builder(self) -> PromptBuilder:
        return PromptBuilder(self.checkpoint.processor, self.checkpoint.model_spec)

    @cached_property
    def model(self) -> Any:
        return self.checkpoint.load_model()

    @cached_property
    def _answer_token_ids(self) -> dict[str, dict[str, list[int]]]:
        tokenizer = self.prompt_builder.tokenizer
        return {name: get_answer_token_ids(answer_type, tokenizer) for name, answer_type in self.answer_types.items()}

    @property
    def _yes_no_token_sets(self) -> dict[str, torch.Tensor]:
        """The checks before a run compare margins, whatever its answer types are."""
        return {answer: torch.tensor(token_ids) for answer, token_ids in self._answer_token_ids[YES_NO].items()}

    @cached_property
    def _model_shape(self) -> ModelShape:
        layer_count = self.checkpoint.config.get_text_config().num_hidden_layers
        return ModelShape(layer_count, self.checkpoint.model_spec.avs_layers.get(layer_count))

    def validate_source(self) -> None:
        # With several processes the error is left to the run, which stops all of them together.
        if isinstance(self.checkpoint, Checkpoint) and self.distributed_context.world_size == 1:
            self.checkpoint.validate_sources()

    def validate_requests(self, requests: MethodsByRequest, locations: PromptLocations) -> ModelMetadata:
        builder = self.prompt_builder
        _ = builder.dummy_prompt_tokens  # validates the chat template, before anything else renders it
        metadata = validate_clip_durations(list_clips(requests), builder.window_seconds, self.long_audio)
        methods = list_methods(requests)
        validate_protocols(builder, requests, locations, self.name)
        text_config = self.checkpoint.config.get_text_config()
        context_length = getattr(text_config, "max_position_embeddings", None) or math.inf
        if long_requests := find_long_requests(builder, requests, context_length, count_responses=False):
            names = dict.fromkeys(locations.get(request.prompt, request.clip.name) for request in long_requests)
            raise TadError(
                f"These prompts, with their audio, exceed the model's context of {context_length:,} tokens: "
                f"{format_first_items(names)}."
            )
        for method in methods:
            if method.has_attention_edit:
                self._validate_attention_functions(method)
                layers = method.resolve_layers(method.select_attention_layers, self._model_shape)
                metadata.setdefault("attention_layers", {})[method.label] = list(layers)
            if not method.is_pure:
                validate_batch_invariance(method, self._yes_no_token_sets, text_config.vocab_size, self._model_shape)
            for name, value in method.validate_model(self._model_shape).items():
                metadata.setdefault(name, {})[method.label] = value
        return ModelMetadata(**metadata)

    def get_fingerprint(self) -> ModelMetadata:
        options = self.checkpoint.options
        builder = self.prompt_builder
        dummy_prompt = builder.dummy_prompt_tokens
        answer_tokens = {
            answer: [builder.tokenizer.decode([token_id]) for token_id in token_ids]
            for answer, token_ids in self._answer_token_ids[YES_NO].items()
        }
        fingerprint = ModelMetadata(
            engine=self.options.engine,
            family=self.checkpoint.config.model_type,
            dtype=options.dtype,
            attn_implementation=options.attn_implementation,
            transformers=transformers.__version__,
            chat_format=builder.format_tokens(dummy_prompt.prefix_token_ids + dummy_prompt.suffix_token_ids),
            sampling_rate=builder.sampling_rate,
            window_seconds=builder.window_seconds,
            yes_tokens=answer_tokens["yes"],
            no_tokens=answer_tokens["no"],
            **self.checkpoint.get_versions(),
            **self.yes_no_options.model_dump(mode="json"),
        )
        if self._is_loaded_by_caller and options.revision:
            fingerprint.revision = options.revision
        if self.options.parity_check == "warn":  # other runs must not reuse its responses
            fingerprint.parity_check = "warn"
        if modifications := self._find_modifications():
            # Reports must not take it for the unmodified model.
            fingerprint.weights = f"xxh128:{custom_code.compute_version([fingerprint.weights, modifications])}"
            fingerprint.modifications = format_first_items(modifications)
        return fingerprint

    def get_cache_policy(self) -> CachePolicy:
        """A checkpoint's files determine the model. A loaded model's tensors do not: any attribute may differ."""
        if self._is_loaded_by_caller:
            return CachePolicy(self.checkpoint.options.revision is not None, {"name": self.display_name})
        if self._find_modifications() or self._runs_unhashed_remote_code():
            return CachePolicy(False, {"name": self.display_name})
        return CachePolicy(True, {})

    def select_runner(self, requests: MethodsByRequest) -> RunnerSelection:
        """Load the weights and select the fastest runner that passes the parity check on one clip of `requests`.

        `generate_outputs` calls this if its caller has not.
        """
        candidates = list_candidates(self.options, self.model.device)
        # The other runners pack sequences, skip positions and replace forwards, which would bypass or mislead a hook.
        modifications = find_library_patches(self.model.config) | find_model_modifications(self.model)
        self._is_modified = bool(modifications)
        if candidates and modifications:
            names = format_first_items(modifications)
            if self.options.attention_backend != "auto":
                raise TadError(f"attention_backend has no effect on a model with hooks or patches: {names}.")
            log.warning("Using engine=plain, which runs the model's hooks and patches: %s.", names)
            candidates = []

        groups = group_by_clip(requests)
        check = self._create_parity_check(groups[len(groups) // 2], requests)
        longest_audio = create_longest_silence(self.prompt_builder, max(clip.seconds for clip in list_clips(requests)))
        self.runner_selection = None
        try:
            with enter_inference_mode():
                self.runner_selection = select_runner(
                    candidates, self._create_adapter, self.prompt_builder, check, longest_audio, self.options
                )
        except RuntimeError as error:
            if is_out_of_memory(error):
                context = f"device={self.model.device}, dtype={self.model.dtype}"
                raise TadError(f"Out of memory in the parity check ({context}). {OUT_OF_MEMORY_ADVICE}") from error
            raise
        self._is_runner_selected = True
        return self.runner_selection

    def generate_outputs(
        self, requests: MethodsByRequest, partial_outputs: PartialOutputs
    ) -> Generator[RequestOutputs, None, None]:
        # Where positions are rescaled beyond some length, a long sequence would rescale the rest of its batch too.
        max_length = self._create_adapter().rope_switch_length
        long_requests = find_long_requests(self.prompt_builder, requests, max_length, count_responses=True)
        batchable = {request: methods for request, methods in requests.items() if request not in long_requests}
        if not self._is_runner_selected:
            self.select_runner(batchable or requests)
        self._is_runner_selected = False  # the next run checks again, on its own requests
        assert self.runner_selection is not None
        memory_planner = self.runner_selection.memory_planner

        eos_token_ids = self.prompt_builder.get_eos_token_ids(self.model)
        stop_checker = StopChecker(self.answer_types, self.prompt_builder, eos_token_ids)
        output_processor = OutputProcessor(
            self._answer_token_ids, stop_checker, self.prompt_builder, self._model_shape, partial_outputs
        )
        create_engine = partial(self._create_engine, output_processor, memory_planner)
        if batchable:
            # What a hook records in a forked worker would be lost.
            worker_count = 1 if self._is_modified else choose_worker_count(self.model, batchable)
            memory_planner.set_worker_count(worker_count)
            create_shard = partial(create_engine, self.runner_selection.model_runner)
            self.engine = (
                WorkerPool(batchable, worker_count, create_shard) if worker_count > 1 else create_shard(batchable)
            )
            yield from self.engine.generate_responses()
        if long_requests:
            eager_runner = EagerRunner(self._create_adapter(), self.prompt_builder)
            self.engine = create_engine(eager_runner, {request: requests[request] for request in long_requests})
            yield from self.engine.generate_responses()

    def get_partial_outputs(self) -> PartialOutputs:
        return self.engine.get_partial_outputs() if self.engine else {}

    def get_runtime_metadata(self) -> ModelMetadata:
        if self.runner_selection is None:
            return ModelMetadata()
        metadata = ModelMetadata(
            engine=self.runner_selection.model_runner.name,
            dtype=str(self.model.dtype).removeprefix("torch."),
            device=self.model.device.type,
        )
        if attention_backend := self.runner_selection.model_runner.attention_backend:
            metadata.attention_backend = attention_backend
        if parity_failure := self.runner_selection.parity_report.failure:
            metadata.parity_failure = parity_failure
        if self.checkpoint.unused_weights:
            metadata.unused_weights = self.checkpoint.unused_weights
        return metadata

    def _create_adapter(self) -> ModelAdapter:
        """Each runner has its own, so that a rejected runner's packed weights are freed with it."""
        return ModelAdapter(self.model, self.checkpoint.model_spec)

    def _create_engine(
        self,
        output_processor: OutputProcessor,
        memory_planner: MemoryPlanner,
        model_runner: ModelRunner,
        requests: MethodsByRequest,
    ) -> Engine:
        # On a CPU, processes that load clips ahead would only delay the model's own threads.
        is_cpu = self.model.device.type == "cpu"
        loader_count = 0 if is_cpu else choose_loader_count(len({request.clip for request in requests}))
        audio_encoder = model_runner.audio_encoder if isinstance(model_runner, PackedRunner) else None
        loader = AudioLoader(self._load_audio, audio_encoder, loader_count)
        groups_by_clip = self._create_input_processor(loader).iterate_groups(requests)
        sampler = Sampler(self._answer_token_ids, self._model_shape, self.prompt_builder.tokenize_text)
        return Engine(groups_by_clip, model_runner, sampler, output_processor, memory_planner)

    def _create_input_processor(self, loader: AudioLoader) -> InputProcessor:
        answer_types_with_evidence = [name for name, token_sets in self._answer_token_ids.items() if token_sets]
        sampling_rate = self.prompt_builder.sampling_rate
        return InputProcessor(
            loader.load_clips, self._load_audio, sampling_rate, self._model_shape, answer_types_with_evidence
        )

    def _create_parity_check(self, clip_requests: list[Request], requests: MethodsByRequest) -> ParityCheck:
        """The check has the prompts of `clip_requests`, and each feature that any of `requests` uses."""
        request = max(
            [*clip_requests, *requests],
            key=lambda request: (
                bool(request.context.examples) + bool(request.further_clips),
                request.context.system_prompt is not None,
            ),
        )
        processor = self._create_input_processor(AudioLoader(self._load_audio, None, 0))
        methods = list_methods(requests)
        return ParityCheck(
            self._create_adapter(),
            self.prompt_builder,
            self._yes_no_token_sets,
            processor.create_prompt_audio(request.context, tuple(map(self._load_audio, request.clips))),
            [request.prompt for request in clip_requests],
            any(method.has_earlier_turn for method in methods),
            [create_attention_edit(method, self._model_shape) for method in methods if method.has_attention_edit],
        )

    def _runs_unhashed_remote_code(self) -> bool:
        """`auto_map` names code in another repository as REPOSITORY--MODULE.CLASS."""
        auto_map = getattr(self.checkpoint.config, "auto_map", {})
        return self.checkpoint.options.trust_remote_code and "--" in str(auto_map)

    def _find_modifications(self) -> Modifications:
        """Return the hooks and patches that are known without loading the weights."""
        modifications = find_library_patches(self.checkpoint.config, self.checkpoint.options.attn_implementation)
        if self._is_loaded_by_caller or "model" in vars(self):
            modifications |= find_model_modifications(self.model)
        return modifications

    def _validate_attention_functions(self, method: Method) -> None:
        if names := [
            name for name in self._find_modifications() if "attention function" in name or "_attention_forward" in name
        ]:
            raise TadError(
                f"{method.label} computes the attention itself, which would bypass {format_first_items(names)}."
            )

    def _load_audio(self, clip: Clip) -> AudioInput:
        return AudioInput.from_clip(clip, self.prompt_builder.sampling_rate, self.prompt_builder.window_seconds)
