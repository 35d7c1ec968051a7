"""The interface of a model runner."""

from typing import Protocol

from torch import Tensor

from tad_eval.audio.references import AudioInput
from tad_eval.engine.batch import Batch, BatchBuilder, ModelOutput
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.kv_cache.manager import KVCacheManager
from tad_eval.engine.memory import MemoryProfile
from tad_eval.engine.sequence import Sequence
from tad_eval.models.adapter import ModelAdapter


class ModelRunner(Protocol):
    """A sequence's logits depend on that sequence alone. Whatever a runner caches only saves work."""

    # Recorded in the results as `engine` and `attention_backend`.
    name: str
    attention_backend: str | None
    adapter: ModelAdapter

    def profile_memory(self, longest_audio: AudioInput) -> MemoryProfile:
        """Measure the memory that tokens and audio inputs up to the length of `longest_audio` take."""

    def configure(self, config: SchedulerConfig) -> SchedulerConfig:
        """Replace the pool by one of the size in `config`. Return `config` with this runner's own limits."""

    def create_kv_cache(self) -> KVCacheManager:
        """Drop all sequences' state, and return an empty manager. The pool's tensors keep their stale contents."""

    def execute_batch(self, batch: Batch) -> ModelOutput:
        """Compute `batch`, and return the outputs of the sequences that it completes. Does not wait for the device."""

    def compute_logits(self, sequences: list[Sequence]) -> Tensor:
        """Return the logits that follow each of `sequences`: [sequences, vocab_size], in float32."""

    def get_first_layer_keys(self, sequence: Sequence) -> Tensor:
        """Return the first attention layer's keys, [tokens, kv_heads, head_dim], for the parity check."""


def compute_sequences(model_runner: ModelRunner, batch_builder: BatchBuilder, sequences: list[Sequence]) -> None:
    """Compute the output of each of `sequences`, which must fit the pool, without a scheduler."""
    for sequence in sequences:
        batch_builder.add_sequence(sequence)
    while any(sequence.output is None for sequence in sequences):
        batch_builder.record_output(model_runner.execute_batch(batch_builder.build_batch()))
