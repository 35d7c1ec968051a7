"""Attention kernels for batches of tiles. Queries and outputs are [rows × kv_heads, group, head_dim]."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tad_eval.engine.attention.sdpa_plan import Tile
from tad_eval.engine.kv_cache.pool import LayerKVCache
from tad_eval.models.devices import copy_to_device
from tad_eval.models.kernels import use_fp32_precision


def expand_head_indices(indices: np.ndarray, head_count: int) -> np.ndarray:
    """Expand [tiles, n] row or slot `indices` to [tiles, heads, n], flattened, so one gather gives that layout."""
    return (indices[:, None, :] * head_count + np.arange(head_count)[:, None]).ravel()


def _create_additive_mask(visible: np.ndarray, query: Tensor, dtype: torch.dtype) -> Tensor:
    # Not minus infinity: a window can hide all of a tile's keys from a row.
    return copy_to_device(~visible, query.device).to(dtype).mul_(torch.finfo(query.dtype).min)


class TileBatch(NamedTuple):
    rows: Tensor
    slots: Tensor
    # Added to the scores of the last keys, or of all: [tiles, 1, rows × group, keys].
    mask: Tensor

    @classmethod
    def from_tiles(cls, tiles: Tile, query: Tensor, kv_head_count: int) -> "TileBatch":
        if _prefers_unfused(query):  # every row sees the first keys, which are its audio prefix's
            mask = _create_additive_mask(
                tiles.visible[..., tiles.visible.all(axis=(0, 1)).argmin() :], query, torch.float32
            )
        else:
            mask = _create_additive_mask(tiles.visible, query, query.dtype)
        mask = mask[:, None, :, None].expand(-1, -1, -1, query.shape[1] // kv_head_count, -1).flatten(2, 3)
        rows, slots = (
            copy_to_device(expand_head_indices(part, kv_head_count), query.device) for part in (tiles.rows, tiles.slots)
        )
        return cls(rows, slots, mask)


class AttentionOutput(NamedTuple):
    output: Tensor
    # The log of the softmax's denominator, by which attention over two sets of keys is joined.
    lse: Any = None


def attend_tiles(
    queries: Tensor, kv_cache: LayerKVCache, batch: TileBatch, scale: float, return_lse: bool = False
) -> AttentionOutput:
    """`return_lse` is for a CPU only."""
    shape = len(batch.mask), kv_cache.keys.shape[1], -1
    group_size = queries.shape[1]
    queries = queries.index_select(0, batch.rows).view(*shape, queries.shape[-1])
    keys, values = (part.flatten(0, 1).index_select(0, batch.slots).view(*shape, part.shape[-1]) for part in kv_cache)
    if _prefers_unfused(queries):
        output, lse = _compute_unfused_attention(queries, keys, values, batch.mask, scale, return_lse)
    elif return_lse:
        flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, lse = flash_attention(queries, keys, values, attn_mask=batch.mask, scale=scale)
    else:
        output = nn.functional.scaled_dot_product_attention(queries, keys, values, batch.mask, scale=scale)
    return AttentionOutput(
        output.reshape(-1, group_size, output.shape[-1]), lse.reshape(-1, group_size, 1) if return_lse else None
    )


def _prefers_unfused(queries: Tensor) -> bool:
    """For bfloat16 on a CPU, oneDNN's products and a softmax take half the time of torch's fused kernel."""
    return queries.is_cpu and queries.dtype == torch.bfloat16


def _compute_unfused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, return_lse: bool
) -> AttentionOutput:
    """Scores stay in float32, as they do in the fused kernel."""
    queries = queries.flatten(0, 1).float()
    keys = keys.flatten(0, 1).float()
    scores = queries.new_empty((*queries.shape[:2], keys.shape[1]))
    # This sends the product to oneDNN, and lets it round the operands to bfloat16, which they already are.
    with use_fp32_precision(torch.backends.mkldnn.matmul, "bf16"):  # type: ignore[attr-defined]
        scores.baddbmm_(queries, keys.mT, beta=0, alpha=scale)
    scores.unflatten(0, values.shape[:2])[..., -mask.shape[-1] :].add_(mask)
    max_scores = scores.amax(dim=-1) if return_lse else None
    probabilities = torch.softmax(scores, dim=-1, out=scores)
    output = torch.bmm(probabilities.to(values.dtype), values.flatten(0, 1))
    return AttentionOutput(output, None if max_scores is None else max_scores - probabilities.amax(dim=-1).log())


class SuffixBatch(NamedTuple):
    """A batch of tiles of one row each, on a CPU."""

    rows: Tensor
    slots: Tensor
    mask: Tensor
    # For each row and head, the values that it sums: [rows × heads, keys].
    bags: Tensor

    @classmethod
    def from_tiles(cls, tiles: Tile, query: Tensor, kv_head_count: int) -> "SuffixBatch":
        values = expand_head_indices(tiles.slots, kv_head_count).astype(np.int32).reshape(-1, tiles.slots.shape[1])
        parts = (
            expand_head_indices(tiles.rows, kv_head_count),
            tiles.slots.ravel(),
            values.repeat(query.shape[1] // kv_head_count, axis=0),
        )
        rows, slots, bags = map(torch.from_numpy, parts)
        return cls(rows, slots, _create_additive_mask(tiles.visible[:, None], query, torch.float32), bags)


def attend_suffixes(
    queries: Tensor, kv_cache: LayerKVCache, batches: list[SuffixBatch], scale: float, prefix: AttentionOutput
) -> list[Tensor]:
    """Merge each long response's attention over its own suffix with `prefix`, its attention over the shared keys."""
    sizes = [len(batch.rows) for batch in batches]
    outputs = []
    for batch, output, lse in zip(batches, prefix.output.split(sizes), prefix.lse.split(sizes), strict=True):
        keys = kv_cache.keys.index_select(0, batch.slots).unflatten(0, (len(batch.mask), -1)).transpose(1, 2)
        keys = keys.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        scores = queries.index_select(0, batch.rows).float().unflatten(0, keys.shape[:2]) @ keys.mT
        scores = torch.add(batch.mask, scores, alpha=scale).flatten(0, 1)
        # The prefix keys count as one more key, whose value is their output.
        probabilities = torch.cat([scores, lse], dim=-1).softmax(dim=-1).to(queries.dtype)
        # This sums the values directly from the pool, with no copy.
        suffix_output = nn.functional.embedding_bag(
            batch.bags,
            kv_cache.values.flatten(0, 1),
            mode="sum",
            per_sample_weights=probabilities[..., :-1].flatten(0, 1),
        )
        outputs.append(suffix_output.view_as(output).addcmul_(probabilities[..., -1:], output))
    return outputs
