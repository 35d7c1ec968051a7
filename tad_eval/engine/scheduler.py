"""Decides what each forward computes: admission, batching and preemption. This module does not import torch."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Mapping

from tad_eval.engine.batch import Batch, BatchBuilder, ModelOutput
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.kv_cache.manager import KVCacheManager
from tad_eval.engine.sequence import SequenceGroup


class Scheduler:
    """Keeps a queue of waiting sequence groups and a list of running ones."""

    def __init__(
        self, groups_by_clip: Iterator[list[SequenceGroup]], config: SchedulerConfig, kv_cache_manager: KVCacheManager
    ) -> None:
        """`groups_by_clip` is consumed lazily, so only the clips in flight are held in memory."""
        self._groups_by_clip = groups_by_clip
        self._arrival_indices = itertools.count()
        self._length_predictor = LengthPredictor()
        self.waiting: deque[SequenceGroup] = deque()
        self.running: list[SequenceGroup] = []
        self.preemption_count = 0
        self.reset_kv_cache(config, kv_cache_manager)

    def reset_kv_cache(self, config: SchedulerConfig, kv_cache_manager: KVCacheManager) -> None:
        """Switch to an empty KV cache. The running groups wait again, and keep their tokens."""
        self._requeue_groups(self.running)
        self.running = []
        self._config = config
        self._batch_builder = BatchBuilder(config, kv_cache_manager)
        # Set if the next group does not fit even an empty pool: the `slot_count` with which it can finish.
        self.required_slot_count: int | None = None

    def has_unfinished_groups(self) -> bool:
        return bool(self.running) or self._fetch_waiting_groups()

    def schedule_batch(self) -> Batch:
        self.admit_groups()
        return self._batch_builder.build_batch()

    def admit_groups(self) -> None:
        """Start waiting groups while the next batch has capacity and the pool keeps slots for the running to grow."""
        if not self._can_admit_group():
            return
        reserved_slot_count = sum(map(self._length_predictor.predict_slot_count, self.running))
        while self._can_admit_group():
            group = self.waiting[0]
            free_slot_count = self._batch_builder.count_free_slots(group.sequences)
            reserved_slot_count += self._length_predictor.predict_slot_count(group)
            if self.running and free_slot_count < reserved_slot_count:
                return
            if free_slot_count < 0:
                remaining_token_count = group.request.sampling_params.max_tokens - len(group.output_token_ids)
                growth = len(group.sequences) * remaining_token_count
                self.required_slot_count = self._config.slot_count - int(free_slot_count) + growth
                return
            self._start_group(self.waiting.popleft())

    def record_model_output(self, model_output: ModelOutput) -> list[SequenceGroup]:
        """Store `model_output` in its sequences, and return the groups whose next token can now be sampled."""
        self._batch_builder.record_output(model_output)
        return [group for group in self.running if group.is_ready]

    def update_from_outputs(self, children_by_group: Mapping[SequenceGroup, list[SequenceGroup]]) -> None:
        """Replace each sampled group by its children. A group without children has finished."""
        self.running = [group for group in self.running if group not in children_by_group]
        continuing: dict[SequenceGroup, list[SequenceGroup]] = {}
        requeued: list[SequenceGroup] = []
        for group, children in children_by_group.items():
            if children and children[0].sequences[0].parent:
                continuing[group] = children
                continue
            if not children:
                self._length_predictor.record_length(len(group.output_token_ids) + 1)
            requeued += children  # a steered group or a second turn has a new prompt, and so waits for admission
            self._free_group(group)

        while continuing and not self._can_allocate_children(continuing):
            newest_group = max(continuing, key=lambda group: group.arrival_index)
            requeued += continuing.pop(newest_group)
            self._free_group(newest_group)
            self.preemption_count += 1

        for group, children in continuing.items():
            for child in children:
                self._start_group(child)
            self._free_group(group)  # only now, since the children extend its slots
        self._requeue_groups(requeued)

    def _can_admit_group(self) -> bool:
        is_full = self._batch_builder.is_full or len(self.running) >= self._config.max_running_groups
        return not is_full and self._fetch_waiting_groups()

    def _can_allocate_children(self, children_by_group: Mapping[SequenceGroup, list[SequenceGroup]]) -> bool:
        children = itertools.chain.from_iterable(children_by_group.values())
        sequences = (sequence for child in children for sequence in child.sequences)
        uncached_sequences = itertools.filterfalse(self._batch_builder.has_cached_output, sequences)
        return self._batch_builder.count_free_slots(uncached_sequences) >= 0

    def _fetch_waiting_groups(self) -> bool:
        """Refill an empty queue with the next clip's groups. Return whether any group is waiting."""
        if not self.waiting:
            for group in next(self._groups_by_clip, []):
                group.arrival_index = next(self._arrival_indices)
                self.waiting.append(group)
        return bool(self.waiting)

    def _start_group(self, group: SequenceGroup) -> None:
        for sequence in group.sequences:
            self._batch_builder.add_sequence(sequence)
        self.running.append(group)

    def _free_group(self, group: SequenceGroup) -> None:
        for sequence in group.sequences:
            self._batch_builder.free_sequence(sequence)

    def _requeue_groups(self, groups: list[SequenceGroup]) -> None:
        """Put `groups` at the front of the waiting queue, oldest first."""
        for group in reversed(sorted(groups, key=lambda group: group.arrival_index)):  # noqa: C413 (keeps ties stable)
            group.discard_computation()
            self.waiting.appendleft(group)


class LengthPredictor:
    """Predicts how much a group will grow, so that admission rarely leads to preemption."""

    def __init__(self) -> None:
        self._finished_counts: Counter[int] = Counter()
        # By the current length and `max_tokens`.
        self._remaining_lengths: dict[tuple[int, int], float] = {}

    def record_length(self, token_count: int) -> None:
        self._finished_counts[token_count] += 1
        self._remaining_lengths.clear()

    def predict_slot_count(self, group: SequenceGroup) -> float:
        """Return the expected number of further slots that `group` allocates."""
        key = len(group.output_token_ids), group.request.sampling_params.max_tokens
        if key not in self._remaining_lengths:
            self._remaining_lengths[key] = self._predict_remaining_length(*key)
        return self._remaining_lengths[key] * len(group.sequences)

    def _predict_remaining_length(self, current_length: int, max_tokens: int) -> float:
        """Average over the finished responses that were longer than `current_length`, and one of `max_tokens`."""
        longer_counts = Counter({max_tokens: 1})
        for length, count in self._finished_counts.items():
            if length > current_length:
                longer_counts[min(length, max_tokens)] += count
        mean_length = sum(length * count for length, count in longer_counts.items()) / longer_counts.total()
        return mean_length - 1 - current_length  # the last token is never fed to the model
