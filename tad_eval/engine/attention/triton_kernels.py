"""Triton kernels: attention over the pool's slots, rotary embedding with the cache write, and SwiGLU.

All tensors are contiguous. Only the model's shapes are compile-time constants, so each kernel compiles once a model.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tad_eval.engine.kv_cache.pool import LayerKVCache

# The smallest dimension of `tl.dot`.
_MIN_BLOCK_SIZE = 16
_MAX_BLOCK_SIZE = 64
# With these sizes the kernel fits the 99 KiB of shared memory of compute capabilities 8.6 and 8.9.
_MAX_QUERY_BLOCK_BYTES = 2**15
_MAX_KEY_BLOCK_BYTES = 2**14
_ELEMENTWISE_BLOCK_SIZE = 2048


class AttentionBlocks(NamedTuple):
    # The queries of one program: its tile's rows, times the heads that share a KV head.
    query_count: int
    key_count: int
    # `head_dim`, padded to a power of two.
    channel_count: int


def choose_attention_blocks(query: Tensor) -> AttentionBlocks:
    channel_count = max(_MIN_BLOCK_SIZE, triton.next_power_of_2(query.shape[-1]))
    # float32 products use no tensor cores, and compile to unrolled code whose size grows with the block.
    row_bytes = channel_count * query.itemsize * (2 if query.dtype == torch.float32 else 1)
    query_count, key_count = (
        min(max(_MIN_BLOCK_SIZE, max_bytes // row_bytes), _MAX_BLOCK_SIZE)
        for max_bytes in (_MAX_QUERY_BLOCK_BYTES, _MAX_KEY_BLOCK_BYTES)
    )
    return AttentionBlocks(query_count, key_count, channel_count)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: int) -> None:
    """Triton launches on the current device, which with `device_map` need not be the tensors'."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)


def attend_in_place(query: Tensor, kv_cache: LayerKVCache, table: tuple[Tensor, ...], scale: float) -> Tensor:
    """`query` and the result are [rows, heads, head_dim]. `table` is a `TileTable` in int32 on their device."""
    query = query.contiguous()
    output = torch.empty_like(query)
    _, kv_head_count, head_dim = kv_cache.keys.shape
    blocks = choose_attention_blocks(query)
    launch_kernel(
        attention_kernel,
        (len(table[0]), kv_head_count),
        *(query, *kv_cache, output, *table, scale * math.log2(math.e)),
        KV_HEAD_COUNT=kv_head_count,
        GROUP_SIZE=query.shape[1] // kv_head_count,
        HEAD_DIM=head_dim,
        BLOCK_M=blocks.query_count,
        BLOCK_N=blocks.key_count,
        BLOCK_D=blocks.channel_count,
        num_warps=4 if blocks.channel_count <= 128 else 8,
        num_stages=2,
    )
    return output


def rotate_and_store(
    states: tuple[Tensor, ...], position_embeddings: tuple[Tensor, Tensor], slots: Tensor, kv_cache: LayerKVCache
) -> Tensor:
    """`states` is the query, key and value, each [rows, heads, head_dim]. Store the last two, and return the first."""
    query, key, value = (part.contiguous() for part in states)
    cos, sin = (part.contiguous() for part in position_embeddings)
    row_count, head_count, head_dim = query.shape
    rotated_query = torch.empty_like(query)
    launch_kernel(
        rotary_kernel,
        (row_count,),
        *(query, key, value, cos, sin, slots, rotated_query, *kv_cache),
        HEAD_COUNT=head_count,
        KV_HEAD_COUNT=key.shape[1],
        HEAD_DIM=head_dim,
        BLOCK_HEADS=triton.next_power_of_2(head_count),
        BLOCK_KV_HEADS=triton.next_power_of_2(key.shape[1]),
        BLOCK_HALF=triton.next_power_of_2(head_dim // 2),
    )
    return rotated_query


def compute_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, in the memory of `gate`. Both are [rows, intermediate_size]."""
    gate = gate.contiguous()
    row_count, width = gate.shape
    grid = row_count, triton.cdiv(width, _ELEMENTWISE_BLOCK_SIZE)
    launch_kernel(swiglu_kernel, grid, gate, up.contiguous(), WIDTH=width, BLOCK=_ELEMENTWISE_BLOCK_SIZE)
    return gate


@triton.jit
def attention_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    output_ptr: tl.tensor,
    tile_table: tl.tensor,
    query_table: tl.tensor,
    key_table: tl.tensor,
    log2_scale: tl.tensor,
    KV_HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program for each tile and KV head, with an online softmax (Milakov and Gimelshein, 2018)."""
    tile = tile_table + 4 * tl.program_id(0)
    kv_head = tl.program_id(1)
    channels = tl.arange(0, BLOCK_D)[None, :]
    is_channel = channels < HEAD_DIM

    query_indices = tl.load(tile) + tl.arange(0, BLOCK_M) // GROUP_SIZE
    is_query = query_indices < tl.load(tile + 1)
    rows = tl.load(query_table + 3 * query_indices, is_query, 0)
    position_starts = tl.load(query_table + 3 * query_indices + 1, is_query, 0)[:, None]
    position_stops = tl.load(query_table + 3 * query_indices + 2, is_query, 0)[:, None]
    heads = (rows.to(tl.int64) * KV_HEAD_COUNT + kv_head) * GROUP_SIZE + tl.arange(0, BLOCK_M) % GROUP_SIZE
    query_offsets = heads[:, None] * HEAD_DIM + channels
    queries = tl.load(query_ptr + query_offsets, is_query[:, None] & is_channel, 0.0)

    # Finite, so that a block in which a query sees no key gives it weights of 0 and not NaN.
    max_scores = tl.full([BLOCK_M], -1e30, tl.float32)
    denominators = tl.zeros([BLOCK_M], tl.float32)
    output = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    key_stop = tl.load(tile + 3)
    for key_start in range(tl.load(tile + 2), key_stop, BLOCK_N):
        key_indices = key_start + tl.arange(0, BLOCK_N)
        is_key = key_indices < key_stop
        slots = tl.load(key_table + 4 * key_indices, is_key, 0)
        positions = tl.load(key_table + 4 * key_indices + 1, is_key, 0)[None, :]
        query_starts = tl.load(key_table + 4 * key_indices + 2, is_key, 0)[None, :]
        query_stops = tl.load(key_table + 4 * key_indices + 3, is_key, 0)[None, :]
        key_offsets = (slots.to(tl.int64) * KV_HEAD_COUNT + kv_head)[:, None] * HEAD_DIM + channels
        keys = tl.load(key_ptr + key_offsets, is_key[:, None] & is_channel, 0.0)
        values = tl.load(value_ptr + key_offsets, is_key[:, None] & is_channel, 0.0)

        is_in_context = (query_starts <= query_indices[:, None]) & (query_indices[:, None] < query_stops)
        is_visible = is_in_context & (position_starts <= positions) & (positions < position_stops)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * log2_scale
        scores = tl.where(is_visible, scores, float("-inf"))
        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max_scores[:, None])
        correction = tl.exp2(max_scores - new_max_scores)
        denominators = denominators * correction + tl.sum(weights, 1)
        output = tl.dot(weights.to(values.dtype), values, output * correction[:, None], input_precision="ieee")
        max_scores = new_max_scores
    output = output / tl.where(is_query, denominators, 1.0)[:, None]
    tl.store(output_ptr + query_offsets, output.to(queries.dtype), is_query[:, None] & is_channel)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    destination: tl.tensor,
    cos_row: tl.tensor,
    sin_row: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Compute transformers' `x * cos + rotate_half(x) * sin` for one row, in float32."""
    half: tl.constexpr = HEAD_DIM // 2
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.arange(0, BLOCK_HALF)[None, :]
    is_channel = channels < half
    mask = (heads < HEAD_COUNT) & is_channel
    offsets = heads * HEAD_DIM + channels
    first = tl.load(source + offsets, mask).to(tl.float32)
    second = tl.load(source + offsets + half, mask).to(tl.float32)
    first_cos = tl.load(cos_row + channels, is_channel).to(tl.float32)
    first_sin = tl.load(sin_row + channels, is_channel).to(tl.float32)
    second_cos = tl.load(cos_row + channels + half, is_channel).to(tl.float32)
    second_sin = tl.load(sin_row + channels + half, is_channel).to(tl.float32)
    tl.store(destination + offsets, first * first_cos - second * first_sin, mask)
    tl.store(destination + offsets + half, second * second_cos + first * second_sin, mask)


@triton.jit
def rotary_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    rotated_query_ptr: tl.tensor,
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """One program for each row."""
    row = tl.program_id(0).to(tl.int64)
    cos_row = cos_ptr + row * HEAD_DIM
    sin_row = sin_ptr + row * HEAD_DIM
    query_row = query_ptr + row * HEAD_COUNT * HEAD_DIM
    rotated_row = rotated_query_ptr + row * HEAD_COUNT * HEAD_DIM
    _rotate_heads(query_row, rotated_row, cos_row, sin_row, HEAD_COUNT, HEAD_DIM, BLOCK_HEADS, BLOCK_HALF)

    kv_width: tl.constexpr = KV_HEAD_COUNT * HEAD_DIM
    slot_offset = tl.load(slot_ptr + row).to(tl.int64) * kv_width
    key_row = key_ptr + row * kv_width
    key_slot = key_cache_ptr + slot_offset
    _rotate_heads(key_row, key_slot, cos_row, sin_row, KV_HEAD_COUNT, HEAD_DIM, BLOCK_KV_HEADS, BLOCK_HALF)
    offsets = tl.arange(0, BLOCK_KV_HEADS * BLOCK_HALF * 2)
    values = tl.load(value_ptr + row * kv_width + offsets, offsets < kv_width)
    tl.store(value_cache_ptr + slot_offset + offsets, values, offsets < kv_width)


@triton.jit
def swiglu_kernel(gate_ptr: tl.tensor, up_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gate = tl.load(gate_ptr + offsets, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(up_ptr + offsets, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(gate_ptr + offsets, gate * tl.sigmoid(gate) * up, columns < WIDTH)
