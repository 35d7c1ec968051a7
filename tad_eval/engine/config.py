"""The limits within which the scheduler and the model runner work."""

import math
from typing import NamedTuple

MIN_BATCH_TOKENS = 16
# More KV cache slots than this are not needed to keep batches of long responses full.
MAX_SLOT_COUNT = 65_536
# The context length for which attention masks are budgeted. A token with a longer context counts as several.
TYPICAL_CONTEXT_LENGTH = 1024


class SchedulerConfig(NamedTuple):
    """`MemoryPlanner` derives the values from the free memory. The defaults allocate nothing."""

    max_batch_tokens: int = MIN_BATCH_TOKENS
    # The size of the KV cache pool. A slot holds one token's keys and values in every layer.
    slot_count: int = 0
    # Unreferenced slots of cacheable sequences above this number are reused before new ones.
    max_retained_slots: int = MAX_SLOT_COUNT
    encoder_batch_size: int = 1
    # The rows of logits that may exist at once.
    max_logit_rows: int = 2
    hidden_state_cache_bytes: int = 0
    max_running_groups: float = math.inf
