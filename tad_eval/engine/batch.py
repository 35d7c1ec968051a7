"""Turns sequences into batches of token chunks, within the token budget. This module does not import torch."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from tad_eval.engine.config import TYPICAL_CONTEXT_LENGTH, SchedulerConfig
from tad_eval.engine.kv_cache.hidden_state_cache import HiddenStateCache
from tad_eval.engine.kv_cache.manager import Chunk, KVCacheManager
from tad_eval.engine.sequence import Sequence, SequenceOutput

type ModelOutput = dict[Sequence, SequenceOutput]


class Batch(NamedTuple):
    """The input of one forward."""

    # The tokens to compute, for the packed runner.
    chunks: list[Chunk]
    # The sequences added since the last batch, for the eager runners, which compute each one whole.
    new_sequences: list[Sequence]


class BatchBuilder:
    """Allocates KV cache slots for sequences, and queues the tokens that no cache holds."""

    def __init__(self, config: SchedulerConfig, kv_cache_manager: KVCacheManager) -> None:
        self._max_batch_tokens = config.max_batch_tokens
        self._kv_cache_manager = kv_cache_manager
        self._hidden_state_cache = HiddenStateCache(config.hidden_state_cache_bytes)
        # A chunk never stands before the chunks of its own context.
        self._chunks: deque[Chunk] = deque()
        self._queued_token_count = 0
        self._new_sequences: list[Sequence] = []

    @property
    def is_full(self) -> bool:
        return self._queued_token_count >= self._max_batch_tokens

    def count_free_slots(self, sequences: Iterable[Sequence]) -> float:
        """Return the number of free KV cache slots after allocating `sequences`; negative if they do not fit."""
        return self._kv_cache_manager.count_free_slots(sequences)

    def has_cached_output(self, sequence: Sequence) -> bool:
        """Return whether `sequence` needs neither slots nor computation."""
        return self._hidden_state_cache.get_output(sequence) is not None

    def add_sequence(self, sequence: Sequence) -> None:
        """Queue `sequence`, which must fit, unless its output is cached."""
        sequence.output = self._hidden_state_cache.get_output(sequence)
        if sequence.output is not None:
            sequence.parent = None
            return
        self._new_sequences.append(sequence)
        for chunk in self._kv_cache_manager.allocate_slots(sequence):
            self._queued_token_count += len(chunk.token_ids)
            if chunk.is_decode:  # a response's next token should not wait behind a prefill
                self._chunks.appendleft(chunk)
            else:
                self._chunks.append(chunk)

    def free_sequence(self, sequence: Sequence) -> None:
        self._kv_cache_manager.free_slots(sequence)

    def build_batch(self) -> Batch:
        """Dequeue chunks up to the token budget. The last one is split if it does not fit (chunked prefill)."""
        batch = Batch([], self._new_sequences)
        self._new_sequences = []
        token_budget = self._max_batch_tokens
        while self._chunks and token_budget > 0:
            chunk = self._chunks[0]
            token_cost = 1 + len(chunk.slots) // TYPICAL_CONTEXT_LENGTH
            max_token_count = max(1, token_budget // token_cost)
            if len(chunk.token_ids) > max_token_count:
                chunk = chunk.split_off(max_token_count)
            else:
                self._chunks.popleft()
            batch.chunks.append(chunk)
            token_budget -= token_cost * len(chunk.token_ids)
            self._queued_token_count -= len(chunk.token_ids)
        self._kv_cache_manager.mark_scheduled(batch.chunks)
        return batch

    def record_output(self, model_output: ModelOutput) -> None:
        """Give each computed sequence its output, and cache the outputs that other clips will request."""
        for sequence, output in model_output.items():
            sequence.output = output
            self._hidden_state_cache.store_output(sequence, output)
