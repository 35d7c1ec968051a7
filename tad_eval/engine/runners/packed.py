"""The packed runner (`engine=shared`): one forward computes the chunks of many sequences over one KV cache pool."""

from typing import Any

import torch
from torch import Tensor

from tad_eval.audio.references import NO_AUDIO, AudioInput
from tad_eval.engine.attention.backend import AttentionBackend
from tad_eval.engine.attention.layout import RowLayout
from tad_eval.engine.batch import Batch, BatchBuilder, ModelOutput
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.kv_cache.manager import PooledKVCacheManager
from tad_eval.engine.kv_cache.pool import KVCachePool
from tad_eval.engine.memory import MemoryProfile, get_cuda_devices, measure_peak_memory
from tad_eval.engine.runners.audio_encoder import AudioEncoder
from tad_eval.engine.runners.base import compute_sequences
from tad_eval.engine.runners.packed_forward import PackedForward
from tad_eval.engine.sequence import Sequence
from tad_eval.models.adapter import ModelAdapter
from tad_eval.models.prompt_builder import DUMMY_PROMPT, PromptBuilder

_PROFILE_TOKEN_COUNT = 128


class PackedRunner:
    name = "shared"

    def __init__(
        self, adapter: ModelAdapter, prompt_builder: PromptBuilder, backend_class: type[AttentionBackend[Any]]
    ) -> None:
        """Raise NotImplementedError for a model whose sequences cannot share a prefix through attention masks."""
        layer_types = set(getattr(adapter.decoder_config, "layer_types", None) or ())
        if unsupported := layer_types - {"full_attention", "sliding_attention"}:
            raise NotImplementedError(f"it has {', '.join(sorted(unsupported))} layers")
        if not prompt_builder.is_prompt_after_audio:
            raise NotImplementedError("its template puts the question before the audio")
        self.adapter = adapter
        self._prompt_builder = prompt_builder
        self._backend_class = backend_class
        self.attention_backend: str | None = backend_class.name
        self.audio_encoder = AudioEncoder(adapter, prompt_builder)
        self.computed_token_count = 0
        self.configure(SchedulerConfig())

    def configure(self, config: SchedulerConfig) -> SchedulerConfig:
        self._config = config
        self._pool = KVCachePool(config.slot_count)
        return config

    def create_kv_cache(self) -> PooledKVCacheManager:
        self.audio_encoder.clear_prefixes()
        return PooledKVCacheManager(
            self._config, self.audio_encoder.create_prompt_prefix, self._prompt_builder.tokenize_suffix
        )

    def execute_batch(self, batch: Batch) -> ModelOutput:
        if not batch.chunks:
            return {}
        self.computed_token_count += sum(len(chunk.token_ids) for chunk in batch.chunks)
        audio_prefixes = dict.fromkeys(
            chunk.audio_segment.audio_prefix for chunk in batch.chunks if chunk.audio_segment
        )
        unencoded_prefixes = [prefix for prefix in audio_prefixes if prefix.embeddings is None]
        layout = RowLayout(batch.chunks, self.adapter.last_kv_layer_index)
        with self.adapter.use_fast_kernels():
            self.audio_encoder.encode_prefixes(unencoded_prefixes, self._config.encoder_batch_size)
            return PackedForward(layout).run_model(self.adapter, self._backend_class(self._pool, layout, self._config))

    def compute_logits(self, sequences: list[Sequence]) -> Tensor:
        last_hidden_states = [sequence.get_output().last_hidden_state for sequence in sequences]
        return self.adapter.compute_logits(torch.stack(last_hidden_states))

    def get_first_layer_keys(self, sequence: Sequence) -> Tensor:
        assert sequence.slots is not None
        return next(iter(self._pool.layers.values())).keys[sequence.slots.tolist()]

    def profile_memory(self, longest_audio: AudioInput) -> MemoryProfile:
        """Encode `longest_audio`, and run one forward of a text-only sequence."""
        with measure_peak_memory(self.adapter.model) as encoder_bytes, self.adapter.use_fast_kernels():
            if get_cuda_devices(self.adapter.model):  # a CPU encodes one input at a time, whatever that takes
                self.audio_encoder.encode_prefixes([self.audio_encoder.create_audio_prefix(longest_audio)], 1)
        prompt_token_ids = self._prompt_builder.tokenize_suffix(DUMMY_PROMPT, NO_AUDIO)
        padding = prompt_token_ids[-1:] * (_PROFILE_TOKEN_COUNT - len(prompt_token_ids))
        sequence = Sequence(NO_AUDIO, DUMMY_PROMPT, output_token_ids=padding)
        config = self.configure(SchedulerConfig(_PROFILE_TOKEN_COUNT, len(prompt_token_ids) + len(padding)))
        with measure_peak_memory(self.adapter.model) as forward_bytes:
            compute_sequences(self, BatchBuilder(config, self.create_kv_cache()), [sequence])
        bytes_per_slot = self._pool.count_bytes_per_slot()
        attention_bytes = self._backend_class.estimate_bytes_per_token(self.adapter, self._pool)
        # That forward also allocated the pool, with one slot for each token.
        bytes_per_token = {
            device: peak_bytes // _PROFILE_TOKEN_COUNT - bytes_per_slot[device] + attention_bytes
            for device, peak_bytes in forward_bytes.items()
        }
        return MemoryProfile(bytes_per_slot, bytes_per_token, encoder_bytes, self.compute_logits([sequence]).nbytes)
