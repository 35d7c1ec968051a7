"""`attention_backend=sdpa`: gathers each tile's keys and calls torch's own kernels. It runs on any device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tad_eval.engine.attention import sdpa_plan
from tad_eval.engine.attention.backend import AttentionBackend
from tad_eval.engine.attention.sdpa_kernels import (
    AttentionOutput,
    SuffixBatch,
    TileBatch,
    attend_suffixes,
    attend_tiles,
    expand_head_indices,
)
from tad_eval.engine.attention.tiles import Span
from tad_eval.engine.config import TYPICAL_CONTEXT_LENGTH
from tad_eval.engine.kv_cache.pool import KVCachePool, LayerKVCache
from tad_eval.models.adapter import ModelAdapter
from tad_eval.models.devices import copy_to_device

# One call gathers at most this many keys for each of `max_batch_tokens`.
_KV_TOKENS_PER_BATCH_TOKEN = 4
# Keys of one call on a CPU: few enough that their scores stay near the core.
_MAX_CPU_KV_TOKENS = 1536


class SDPAMetadata(NamedTuple):
    """A tile plan as tensors on a device. Its indices count each row once for every KV head."""

    full_context: list[TileBatch]
    prefix: list[TileBatch]
    suffix: list[SuffixBatch]
    # The index of each row of `suffix` in the outputs of `prefix`.
    prefix_order: Tensor
    # The index of each row of the forward in the outputs of `full_context` and then `suffix`.
    order: Tensor


class SDPABackend(AttentionBackend[SDPAMetadata]):
    name = "sdpa"

    @classmethod
    def estimate_bytes_per_token(cls, adapter: ModelAdapter, pool: KVCachePool) -> int:
        """Count the gathered keys and values, and a mask for each head."""
        largest_layer_bytes = max(kv_cache.bytes_per_slot for kv_cache in pool.layers.values())
        mask_bytes = adapter.decoder_config.num_attention_heads * TYPICAL_CONTEXT_LENGTH * adapter.model.dtype.itemsize
        return _KV_TOKENS_PER_BATCH_TOKEN * largest_layer_bytes + mask_bytes

    def create_metadata(self, spans: list[Span], window: int | None, query: Tensor, kv_head_count: int) -> SDPAMetadata:
        max_kv_tokens = _KV_TOKENS_PER_BATCH_TOKEN * self._config.max_batch_tokens
        if query.is_cpu:
            max_kv_tokens = min(max_kv_tokens, _MAX_CPU_KV_TOKENS)
        tile_config = sdpa_plan.CPU_TILE_CONFIG if query.is_cpu else sdpa_plan.GPU_TILE_CONFIG
        tiles = sdpa_plan.plan_tiles(spans, window, tile_config, max_kv_tokens)
        suffix_rows = np.concatenate([[], *(expand_head_indices(batch.rows, kv_head_count) for batch in tiles.suffix)])
        size = len(query) * kv_head_count
        prefix_order = _find_output_indices(tiles.prefix, kv_head_count, size)[suffix_rows.astype(int)]
        order = _find_output_indices(tiles.full_context + tiles.suffix, kv_head_count, size)
        return SDPAMetadata(
            [TileBatch.from_tiles(batch, query, kv_head_count) for batch in tiles.full_context],
            [TileBatch.from_tiles(batch, query, kv_head_count) for batch in tiles.prefix],
            [SuffixBatch.from_tiles(batch, query, kv_head_count) for batch in tiles.suffix],
            copy_to_device(prefix_order, query.device),
            copy_to_device(order, query.device),
        )

    def run_kernel(self, query: Tensor, kv_cache: LayerKVCache, metadata: SDPAMetadata, scale: float) -> Tensor:
        # [rows × kv_heads, group, head_dim]: heads that share a KV head are extra rows of its tile.
        queries = query.reshape(len(query) * kv_cache.keys.shape[1], -1, query.shape[-1])
        outputs = [attend_tiles(queries, kv_cache, batch, scale).output for batch in metadata.full_context]
        if metadata.suffix:
            parts = [attend_tiles(queries, kv_cache, batch, scale, return_lse=True) for batch in metadata.prefix]
            prefix = AttentionOutput(
                *(torch.cat(field).index_select(0, metadata.prefix_order) for field in zip(*parts, strict=True))
            )
            outputs += attend_suffixes(queries, kv_cache, metadata.suffix, scale, prefix)
        return torch.cat(outputs).index_select(0, metadata.order).view(*query.shape[:2], -1)


def _find_output_indices(batches: list[sdpa_plan.Tile], kv_head_count: int, size: int) -> np.ndarray:
    """Return each row's index in the concatenated outputs of `batches`, or 0 for a row that they lack."""
    indices = np.zeros(size, int)
    offset = 0
    for batch in batches:
        rows = expand_head_indices(batch.rows, kv_head_count)
        indices[rows] = np.arange(offset, offset + len(rows))
        offset += len(rows)
    return indices
