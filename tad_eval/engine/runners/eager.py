"""The eager runners, which call the model's unmodified forward for one sequence at a time."""

import copy
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tad_eval.audio.references import AudioInput
from tad_eval.engine.attention.eager_edit import EagerEdit
from tad_eval.engine.batch import Batch, ModelOutput
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.kv_cache.manager import KVCacheManager
from tad_eval.engine.memory import MemoryProfile
from tad_eval.engine.runners.steering import apply_steering
from tad_eval.engine.sequence import Sequence, SequenceOutput, TokenIds
from tad_eval.models.adapter import ModelAdapter
from tad_eval.models.conversation import PromptAudio, get_context
from tad_eval.models.model_utils import move_inputs_to_device
from tad_eval.models.prompt_builder import DUMMY_PROMPT, ModelInputs, PromptBuilder

# The value with which each per-token input continues.
_PADDING_VALUES = {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}


class _ForwardState(NamedTuple):
    # transformers' cache, which the next forward extends in place.
    kv_cache: Any
    token_ids: TokenIds
    output: SequenceOutput


def _replace_token_ids(inputs: ModelInputs, token_ids: TokenIds) -> ModelInputs:
    """Return `inputs` for `token_ids`, which are its own tokens truncated or extended."""
    length_change = len(token_ids) - inputs["input_ids"].shape[1]
    replaced = inputs | {"input_ids": torch.tensor([token_ids])}
    for name, value in _PADDING_VALUES.items():
        if name in inputs:
            replaced[name] = torch.nn.functional.pad(inputs[name], (0, length_change), value=value)
    return replaced


class EagerRunner:
    """`engine=plain`. It shares nothing between sequences, and defines the right result."""

    name = "plain"
    attention_backend: str | None = None

    def __init__(self, adapter: ModelAdapter, prompt_builder: PromptBuilder) -> None:
        self.adapter = adapter
        self._prompt_builder = prompt_builder
        self._states: WeakKeyDictionary[Sequence, _ForwardState] = WeakKeyDictionary()

    def profile_memory(self, longest_audio: AudioInput) -> MemoryProfile:
        return MemoryProfile()

    def configure(self, config: SchedulerConfig) -> SchedulerConfig:
        return config._replace(max_running_groups=1, hidden_state_cache_bytes=0)

    def create_kv_cache(self) -> KVCacheManager:
        self._states.clear()
        return KVCacheManager()

    def execute_batch(self, batch: Batch) -> ModelOutput:
        # A temporary branch copies its parent's cache, before a sibling takes that over.
        for sequence in sorted(batch.new_sequences, key=lambda sequence: not sequence.is_temporary):
            self._states[sequence] = self._compute_sequence(sequence)
        return {sequence: self._states[sequence].output for sequence in batch.new_sequences}

    def compute_logits(self, sequences: list[Sequence]) -> Tensor:
        return torch.stack([sequence.get_output().last_hidden_state for sequence in sequences])

    def get_first_layer_keys(self, sequence: Sequence) -> Tensor:
        layer_keys = (getattr(layer, "keys", None) for layer in self._states[sequence].kv_cache.layers)
        return next(keys for keys in layer_keys if keys is not None)[0].transpose(0, 1)

    def _compute_sequence(self, sequence: Sequence) -> _ForwardState:
        parent = sequence.parent
        sequence.parent = None
        # A cache is extended in place, so where two methods diverge the second child starts from the prompt.
        if parent is not None and parent in self._states:
            state = copy.deepcopy(self._states[parent]) if sequence.is_temporary else self._states.pop(parent)
            computed_count = len(parent.output_token_ids)
        else:
            state = self._prefill_prompt(sequence)
            computed_count = 0
        for index in range(computed_count, len(sequence.output_token_ids)):
            if len(state.token_ids) == self.adapter.rope_switch_length:  # the cached keys have the other scale
                state = self._compute_from_start(sequence, sequence.output_token_ids[: index + 1])
            else:
                state = self._extend_state(sequence, state, sequence.output_token_ids[index : index + 1])
        return state

    def _prefill_prompt(self, sequence: Sequence) -> _ForwardState:
        return self._compute_from_start(sequence, ())

    def _compute_from_start(self, sequence: Sequence, output_token_ids: TokenIds) -> _ForwardState:
        inputs = self._prompt_builder.build_inputs(sequence.audio, sequence.prompt)
        token_ids = (*inputs["input_ids"][0].tolist(), *output_token_ids)
        return self._run_model(sequence, _replace_token_ids(inputs, token_ids), (), 1 + len(output_token_ids))

    def _extend_state(self, sequence: Sequence, state: _ForwardState, token_ids: TokenIds) -> _ForwardState:
        inputs = {"input_ids": torch.tensor([token_ids]), "cache": state.kv_cache}
        return self._run_model(sequence, inputs, state.token_ids, edited_count=1)

    def _run_model(
        self, sequence: Sequence, inputs: ModelInputs, context_token_ids: TokenIds, edited_count: int
    ) -> _ForwardState:
        """`inputs` follow `context_token_ids`. An attention edit applies to their last `edited_count` tokens."""
        last_token_states: list[Tensor] = []

        def process_layer_output(layer_index: int, hidden_states: Tensor) -> None:
            if sequence.steering:
                vector = sequence.steering.vectors[layer_index].to(hidden_states.device)
                hidden_states.copy_(apply_steering(hidden_states, vector))
            device = last_token_states[0].device if last_token_states else hidden_states.device
            last_token_states.append(hidden_states[-1].to(device, copy=True))

        token_ids = (*context_token_ids, *inputs["input_ids"][0].tolist())
        # Qwen's Omni models would otherwise take their positions from whichever prompt they saw last.
        inputs = inputs | {"position_ids": torch.arange(len(context_token_ids), len(token_ids))[None]}
        with ExitStack() as stack:
            stack.enter_context(self.adapter.use_float32_logits())
            if sequence.steering or sequence.output_hidden_states:
                stack.enter_context(self.adapter.hook_layer_outputs(process_layer_output))
            if sequence.attention_edit and edited_count:
                audio_positions = self._find_audio_positions(sequence.audio, token_ids)
                edited_positions = range(len(token_ids) - edited_count, len(token_ids))
                stack.enter_context(
                    EagerEdit(sequence.attention_edit, audio_positions, edited_positions).install(self.adapter)
                )
            output = self.adapter.run_forward(move_inputs_to_device(inputs, self.adapter.model))
        hidden_states = torch.stack(last_token_states) if last_token_states else None
        return _ForwardState(output.cache, token_ids, SequenceOutput(output.logits[0, -1], hidden_states))

    def _find_audio_positions(self, audio: PromptAudio, token_ids: TokenIds) -> tuple[int, ...]:
        """Count the question's audio tokens, since the model may have generated that token too."""
        count = self._prompt_builder.count_audio_tokens(get_context(audio).audio_inputs)
        return self._prompt_builder.find_question_audio(audio, token_ids)[:count]


class PrefixCopyRunner(EagerRunner):
    """For layers that ignore masks (state-space models): each question extends a copy of its audio prefix's cache."""

    name = "prefix"

    def __init__(self, adapter: ModelAdapter, prompt_builder: PromptBuilder) -> None:
        if not prompt_builder.is_prompt_after_audio:
            raise NotImplementedError("its template puts the question before the audio")
        super().__init__(adapter, prompt_builder)
        self._prefix_states: WeakKeyDictionary[PromptAudio, _ForwardState] = WeakKeyDictionary()

    def configure(self, config: SchedulerConfig) -> SchedulerConfig:
        return super().configure(config)._replace(hidden_state_cache_bytes=config.hidden_state_cache_bytes)

    def create_kv_cache(self) -> KVCacheManager:
        self._prefix_states.clear()
        return super().create_kv_cache()

    def execute_batch(self, batch: Batch) -> ModelOutput:
        with self.adapter.use_fast_kernels():
            return super().execute_batch(batch)

    def _prefill_prompt(self, sequence: Sequence) -> _ForwardState:
        audio = sequence.audio
        if sequence.steering or audio.waveform is None:
            return super()._prefill_prompt(sequence)
        if audio not in self._prefix_states:
            inputs = self._prompt_builder.build_inputs(audio, DUMMY_PROMPT)
            prefix_inputs = _replace_token_ids(inputs, self._prompt_builder.split_tokens(inputs).prefix_token_ids)
            self._prefix_states[audio] = self._run_model(sequence, prefix_inputs, (), edited_count=0)
        prefix_state = copy.deepcopy(self._prefix_states[audio])
        return self._extend_state(sequence, prefix_state, self._prompt_builder.tokenize_suffix(sequence.prompt))
