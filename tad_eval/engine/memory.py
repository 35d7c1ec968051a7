"""Sizes the KV cache pool and the batches from the free memory."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil
import torch

from tad_eval.engine.config import MAX_SLOT_COUNT, MIN_BATCH_TOKENS, SchedulerConfig
from tad_eval.errors import TadError

log = logging.getLogger(__name__)

OUT_OF_MEMORY_ADVICE = "Use dtype=bfloat16 or device_map=auto."

# Larger batches are no faster.
_MAX_BATCH_TOKENS = 8192
_MAX_LOGIT_ROWS = 1024
# On a CPU, larger batches than these are slower, unless the model is so small that they still fit its cache.
_CPU_BATCH_TOKENS = 1024
_CPU_LOGIT_ROWS = 96
_CPU_CACHE_BYTES = 2**24
# The pool holds at least this many batches' tokens.
_SLOTS_PER_BATCH_TOKEN = 4
# A CPU's pool takes memory only as its slots are first written, so there retained slots are reused early.
_MAX_CPU_RETAINED_SLOTS = 1024
# The fractions of the free memory that are planned. The rest of a GPU's covers allocator fragmentation.
_GPU_MEMORY_FRACTION = 0.85
_HOST_MEMORY_FRACTION = 0.5
_HIDDEN_STATE_CACHE_FRACTION = 0.05
_MAX_HIDDEN_STATE_CACHE_BYTES = 2**28
# During sampling a row of logits exists gathered, contrasted and in the head's own temporaries.
_LOGIT_COPY_COUNT = 4
_INITIAL_BACKOFF_STEPS = 32
# A new pool discards the running sequences' keys and values, which is worth it only for this much more capacity.
_MIN_GROWTH_FACTOR = 1.5


class MemoryProfile(NamedTuple):
    """Bytes on each device: of a pool slot, of one token's activations, and of encoding one audio input."""

    bytes_per_slot: Mapping[torch.device, int] = {}
    bytes_per_token: Mapping[torch.device, int] = {}
    bytes_per_audio: Mapping[torch.device, int] = {}
    bytes_per_logit_row: int = 1


def get_cuda_devices(model: Any) -> set[torch.device]:
    return {weight.device for weight in model.parameters() if weight.device.type == "cuda"}


@contextmanager
def measure_peak_memory(model: Any) -> Iterator[Counter[torch.device]]:
    """Yield a counter that, on exit, holds the block's peak allocation on each CUDA device of `model`."""
    initial_bytes = {device: torch.cuda.memory_allocated(device) for device in get_cuda_devices(model)}
    for device in initial_bytes:
        torch.cuda.reset_peak_memory_stats(device)
    peak_bytes: Counter[torch.device] = Counter()
    yield peak_bytes
    for device, byte_count in initial_bytes.items():
        peak_bytes[device] = torch.cuda.max_memory_allocated(device) - byte_count


def get_usable_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return _HOST_MEMORY_FRACTION * psutil.virtual_memory().available
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _GPU_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached_bytes)


class MemoryPlanner:
    """Keeps `config`: smaller after an out-of-memory error, and larger again after a backoff."""

    def __init__(self, profile: MemoryProfile, max_batch_tokens: int | None) -> None:
        """`max_batch_tokens` is the user's `batch_tokens`."""
        self._profile = profile
        self._max_batch_tokens = max_batch_tokens
        self._scale = 1.0
        self._min_slot_count = 0
        self._worker_count = 1
        self._backoff_steps = _INITIAL_BACKOFF_STEPS
        self._remaining_backoff_steps = _INITIAL_BACKOFF_STEPS
        self.config = self._plan_config()

    def set_worker_count(self, worker_count: int) -> None:
        """Plan for one of `worker_count` processes that share the memory."""
        self._worker_count = worker_count
        self.config = self._plan_config()

    def shrink_config(self) -> None:
        """Halve the plan after an out-of-memory error. The pool must have been freed."""
        if self.config.max_batch_tokens <= MIN_BATCH_TOKENS and self._scale < 1:
            batch_size = f"{self.config.max_batch_tokens} tokens"
            raise TadError(f"Out of memory at the minimum batch size ({batch_size}). {OUT_OF_MEMORY_ADVICE}")
        gc.collect()
        torch.cuda.empty_cache()
        self._scale /= 2
        self._backoff_steps *= 2
        self._remaining_backoff_steps = self._backoff_steps
        self.config = self._plan_config()
        log.info("Out of memory: continuing with batches of %d tokens.", self.config.max_batch_tokens)

    def require_slots(self, slot_count: int) -> None:
        """Plan a pool of at least `slot_count` slots, at the expense of the batch size."""
        self._min_slot_count = slot_count
        self.config = self._plan_config()

    def try_grow_config(self) -> bool:
        """Count one step, and return whether `config` has grown."""
        self._remaining_backoff_steps -= 1
        if self._remaining_backoff_steps > 0:
            return False
        self._remaining_backoff_steps = self._backoff_steps
        self._scale = min(1.0, 2 * self._scale)
        candidate = self._plan_config(allocated_slot_count=self.config.slot_count)
        has_more_slots = candidate.slot_count >= _MIN_GROWTH_FACTOR * self.config.slot_count
        has_larger_batches = candidate.max_batch_tokens >= _MIN_GROWTH_FACTOR * self.config.max_batch_tokens
        if has_more_slots or has_larger_batches:
            self.config = candidate
        return self.config is candidate

    def _plan_config(self, allocated_slot_count: int = 0) -> SchedulerConfig:
        """Return the smallest of the devices' plans, field by field."""
        devices = {*self._profile.bytes_per_slot, *self._profile.bytes_per_token} or {torch.device("cpu")}
        configs = [self._plan_device(device, allocated_slot_count) for device in devices]
        return SchedulerConfig(*map(min, zip(*configs, strict=True)))

    def _plan_device(self, device: torch.device, allocated_slot_count: int) -> SchedulerConfig:
        slot_bytes = max(1, self._profile.bytes_per_slot.get(device, 0))
        token_bytes = max(1, self._profile.bytes_per_token.get(device, 0))
        audio_bytes = max(1, self._profile.bytes_per_audio.get(device, 0))
        is_cpu = device.type == "cpu"
        usable_bytes = self._scale * (get_usable_bytes(device) / self._worker_count + allocated_slot_count * slot_bytes)
        max_batch_tokens = _MAX_BATCH_TOKENS
        max_logit_rows = _MAX_LOGIT_ROWS
        if is_cpu:
            max_batch_tokens = min(max_batch_tokens, max(_CPU_BATCH_TOKENS, _CPU_CACHE_BYTES // slot_bytes))
            max_logit_rows = min(
                max_logit_rows, max(_CPU_LOGIT_ROWS, _CPU_CACHE_BYTES // self._profile.bytes_per_logit_row)
            )
        max_slot_count = MAX_SLOT_COUNT // self._worker_count
        if self._max_batch_tokens:
            max_batch_tokens = min(max_batch_tokens, self._max_batch_tokens)
            max_slot_count = min(max_slot_count, _SLOTS_PER_BATCH_TOKEN * self._max_batch_tokens)

        # A batch leaves memory for a pool in proportion, and for the sequence group that needs the most slots.
        tokens_beside_usual_pool = usable_bytes / (token_bytes + _SLOTS_PER_BATCH_TOKEN * slot_bytes)
        tokens_beside_required_pool = (usable_bytes - self._min_slot_count * slot_bytes) / token_bytes
        batch_tokens = min(tokens_beside_usual_pool, tokens_beside_required_pool, self._scale * max_batch_tokens)
        batch_tokens = min(max(batch_tokens, MIN_BATCH_TOKENS), max_batch_tokens)

        # The encoder, the decoder and the head run one after another, so they reuse the same working memory.
        pool_bytes = usable_bytes - max(batch_tokens * token_bytes, audio_bytes)
        slot_count = max(min(pool_bytes / slot_bytes, self._scale * max_slot_count), self._min_slot_count)
        working_bytes = usable_bytes - slot_count * slot_bytes
        logit_rows = working_bytes / (_LOGIT_COPY_COUNT * self._profile.bytes_per_logit_row)
        return SchedulerConfig(
            max_batch_tokens=max(1, int(batch_tokens)),
            slot_count=int(slot_count),
            max_retained_slots=_MAX_CPU_RETAINED_SLOTS if is_cpu else MAX_SLOT_COUNT,
            encoder_batch_size=1 if is_cpu else max(1, int(working_bytes / audio_bytes)),
            max_logit_rows=max(2, int(min(logit_rows, max_logit_rows))),
            hidden_state_cache_bytes=int(
                min(_HIDDEN_STATE_CACHE_FRACTION * usable_bytes, _MAX_HIDDEN_STATE_CACHE_BYTES)
            ),
        )
