"""Assigns KV cache slots to sequences, and finds the tokens that must be computed. No torch is imported."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.kv_cache.prefix_cache import ROOT, PrefixCache
from tad_eval.engine.sequence import AttentionEdit, AudioSegment, PromptPrefix, Sequence, Steering, TokenIds

if TYPE_CHECKING:
    from tad_eval.models.conversation import Prompt, PromptAudio


@dataclass(slots=True, eq=False)
class Chunk:
    """Consecutive tokens of a sequence that have slots but are not computed yet."""

    token_ids: TokenIds
    # The slot at each position, from the start of the sequence to the chunk's last token.
    slots: np.ndarray
    prompt_prefix: PromptPrefix
    steering: Steering | None
    # The number of generated tokens in the sequence.
    output_token_count: int = 0
    # Set if the tokens are audio.
    audio_segment: AudioSegment | None = None
    attention_edit: AttentionEdit | None = None
    # The position of the first token to which `attention_edit` applies.
    edit_start: int = 0
    # True for the single next token of a response whose context is already computed.
    is_decode: bool = False
    # The sequences that end with this chunk, and so need its last hidden state. They are all equal.
    ending_sequences: list[Sequence] = field(default_factory=list)

    def split_off(self, token_count: int) -> Chunk:
        """Remove the first `token_count` tokens, and return them as a chunk."""
        slots = self.slots[: token_count - len(self.token_ids)]
        head = replace(self, token_ids=self.token_ids[:token_count], slots=slots, ending_sequences=[])
        self.token_ids = self.token_ids[token_count:]
        return head


class KVCacheManager:
    """The manager for a runner that keeps transformers' own cache for each sequence, and so has no slots."""

    def count_free_slots(self, sequences: Iterable[Sequence]) -> float:
        """Return the number of free slots after allocating `sequences`; negative if they do not fit."""
        return math.inf

    def allocate_slots(self, sequence: Sequence) -> list[Chunk]:
        """Set `sequence.slots`, and return the new chunks that must be computed, in order."""
        return []

    def free_slots(self, sequence: Sequence) -> None:
        """Release the slots of `sequence`. Later sequences can find them until they are evicted."""

    def mark_scheduled(self, chunks: list[Chunk]) -> None:
        """Record that `chunks` are in the next batch, so that no further sequence can join them."""


class PooledKVCacheManager(KVCacheManager):
    """Shares the slots of one pool among sequences, through a prefix cache."""

    def __init__(
        self,
        config: SchedulerConfig,
        create_prompt_prefix: Callable[[PromptAudio], PromptPrefix],
        tokenize_suffix: Callable[[Prompt, PromptAudio], TokenIds],
    ) -> None:
        """`tokenize_suffix` gives a prompt's tokens after the audio."""
        self._prefix_cache = PrefixCache(config.slot_count, config.max_retained_slots)
        self._create_prompt_prefix = create_prompt_prefix
        self._tokenize_suffix = tokenize_suffix
        # An entry lasts as long as some sequence refers to its audio.
        self._prompt_prefixes: WeakKeyDictionary[PromptAudio, PromptPrefix] = WeakKeyDictionary()
        # The unscheduled chunks that end a sequence, by their last slot, so that equal sequences share one.
        self._ending_chunks: dict[int, Chunk] = {}
        # The prefixes that sequences allocated since the last batch refer to. This spares walking the trie.
        self._pinned_prefix_slots: dict[tuple[PromptPrefix, Steering | None], np.ndarray] = {}

    def count_free_slots(self, sequences: Iterable[Sequence]) -> int:
        required_count = 0
        # Equal sequences and their prefixes share slots, so each is counted once.
        counted: set[Hashable] = set()
        for sequence in sequences:
            parent = sequence.parent
            if parent is not None and parent.slots is not None:
                required_count += len(sequence.output_token_ids) - len(parent.output_token_ids)
                continue
            prefix = self._get_prompt_prefix(sequence.audio)
            prefix_key = prefix, sequence.steering
            if prefix_key not in self._pinned_prefix_slots and prefix_key not in counted:
                required_count += len(prefix.token_ids)
            suffix_token_ids = self._get_suffix_token_ids(sequence)
            suffix_key = prefix_key, suffix_token_ids, sequence.attention_edit
            if suffix_key not in counted:
                required_count += len(suffix_token_ids)
            counted.update((prefix_key, suffix_key))
        return self._prefix_cache.free_slot_count - required_count

    def allocate_slots(self, sequence: Sequence) -> list[Chunk]:
        parent = sequence.parent
        sequence.parent = None
        prefix = self._get_prompt_prefix(sequence.audio)
        if parent is not None and parent.slots is not None:
            if new_token_ids := sequence.output_token_ids[len(parent.output_token_ids) :]:
                return self._allocate_suffix(sequence, prefix, parent.slots, new_token_ids)
            # It waits for a temporary branch, and so repeats its parent's step.
            self._prefix_cache.insert_tokens(_get_last_slot(parent.slots), ())
            sequence.slots = parent.slots
            sequence.output = parent.output
            return []
        suffix_token_ids = self._get_suffix_token_ids(sequence)
        prefix_slots = self._pinned_prefix_slots.get((prefix, sequence.steering))
        if prefix_slots is not None:
            return self._allocate_suffix(sequence, prefix, prefix_slots, suffix_token_ids)
        prefix_slots, chunks = self._allocate_prefix(prefix, sequence.steering)
        self._pinned_prefix_slots[prefix, sequence.steering] = prefix_slots
        chunks += self._allocate_suffix(sequence, prefix, prefix_slots, suffix_token_ids)
        self._prefix_cache.release_node(_get_last_slot(prefix_slots))  # the suffix now refers to the prefix
        return chunks

    def free_slots(self, sequence: Sequence) -> None:
        if sequence.slots is not None:
            self._prefix_cache.release_node(_get_last_slot(sequence.slots))

    def mark_scheduled(self, chunks: list[Chunk]) -> None:
        self._pinned_prefix_slots.clear()
        for chunk in chunks:
            if chunk.ending_sequences:
                del self._ending_chunks[_get_last_slot(chunk.slots)]

    def _get_prompt_prefix(self, audio: PromptAudio) -> PromptPrefix:
        prefix = self._prompt_prefixes.get(audio)
        if prefix is None:
            prefix = self._prompt_prefixes[audio] = self._create_prompt_prefix(audio)
        return prefix

    def _get_suffix_token_ids(self, sequence: Sequence) -> TokenIds:
        return self._tokenize_suffix(sequence.prompt, sequence.audio) + sequence.output_token_ids

    def _allocate_prefix(self, prefix: PromptPrefix, steering: Steering | None) -> tuple[np.ndarray, list[Chunk]]:
        """Return the slots of `prefix`, the last of which is now referenced, and the chunks that the cache lacked."""
        token_ids = prefix.token_ids
        if not token_ids:
            return np.empty(0, int), []
        # All clips have the same audio token ids, and steering changes every position, so both are part of the key.
        keys: list[Hashable] = list(token_ids)
        for segment in prefix.segments:
            keys[segment.start] = keys[segment.start], segment.audio_key
        keys[0] = keys[0], steering
        nodes, new_count = self._prefix_cache.insert_tokens(ROOT, keys)
        slots = np.array(nodes)
        chunks = []
        start = len(token_ids) - new_count
        for segment in prefix.segments:
            audio_stop = segment.start + len(segment.audio_prefix.audio_token_ids)
            for stop, audio_segment in ((segment.start, None), (audio_stop, segment)):
                if start < stop:
                    chunks.append(Chunk(token_ids[start:stop], slots[:stop], prefix, steering, 0, audio_segment))
                    start = stop
        return slots, chunks

    def _allocate_suffix(
        self, sequence: Sequence, prefix: PromptPrefix, context_slots: np.ndarray, token_ids: TokenIds
    ) -> list[Chunk]:
        """Allocate `token_ids` after `context_slots`. Return their chunk, unless an equal sequence has queued it."""
        # The last prompt token and all generated ones have other keys and values under an attention edit.
        edit_index = len(token_ids) - len(sequence.output_token_ids) - 1
        keys: tuple[Hashable, ...] = token_ids
        if sequence.attention_edit and edit_index >= 0:
            keys = *keys[:edit_index], (keys[edit_index], sequence.attention_edit), *keys[edit_index + 1 :]
        nodes, new_count = self._prefix_cache.insert_tokens(_get_last_slot(context_slots), keys, sequence.is_cacheable)
        sequence.slots = np.concatenate([context_slots, nodes])
        queued_chunk = self._ending_chunks.get(nodes[-1])
        if queued_chunk is not None:
            queued_chunk.ending_sequences.append(sequence)
            return []
        # The pool holds no hidden states, so a last token that is already cached is computed again.
        chunk = Chunk(
            token_ids[-max(new_count, 1) :],
            sequence.slots,
            prefix,
            sequence.steering,
            output_token_count=len(sequence.output_token_ids),
            attention_edit=sequence.attention_edit,
            edit_start=len(context_slots) + edit_index,
            is_decode=bool(sequence.output_token_ids) and len(token_ids) == 1,
            ending_sequences=[sequence],
        )
        self._ending_chunks[nodes[-1]] = chunk
        return [chunk]


def _get_last_slot(slots: np.ndarray) -> int:
    return int(slots[-1]) if len(slots) else ROOT
