"""Attention in which a method edits the last query's scores on the audio tokens, before the softmax."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tad_eval.engine.attention import sdpa_plan
from tad_eval.engine.attention.tiles import Span, partition_spans
from tad_eval.engine.kv_cache.manager import Chunk
from tad_eval.engine.kv_cache.pool import LayerKVCache
from tad_eval.engine.sequence import AttentionEdit
from tad_eval.models.devices import copy_to_device

# The keys of one call, for each of `max_batch_tokens`. They are gathered in float32.
_KV_TOKENS_PER_BATCH_TOKEN = 1


class EditBatch(NamedTuple):
    """Padded tiles that have their audio's keys in the same columns."""

    edit: AttentionEdit
    # [tiles, rows] and [tiles, keys]
    rows: Tensor
    slots: Tensor
    # [tiles, rows, keys]
    visible: Tensor
    audio_columns: Tensor


def compute_edited_attention(
    edit: AttentionEdit,
    layer_index: int,
    states: tuple[Tensor, Tensor, Tensor],
    visible: Tensor,
    audio_columns: Tensor,
    scale: float,
) -> Tensor:
    """`states` is the queries, keys and values, each [tiles, tokens, heads, head_dim] like the result."""
    queries, keys, values = states
    tile_count, row_count, head_count, _ = queries.shape
    # [tiles, kv_heads, rows × group, head_dim]: heads that share a KV head are extra rows.
    grouped_queries = queries.unflatten(2, (keys.shape[2], -1)).transpose(1, 2).flatten(2, 3)
    scores = ((grouped_queries.float() * scale) @ keys.float().permute(0, 2, 3, 1)).unflatten(2, (row_count, -1))
    if len(audio_columns):  # a sliding window may have passed the audio
        scores_by_row = scores.transpose(1, 2)
        audio_scores = scores_by_row.index_select(-1, audio_columns)
        edited = edit.method.compute_attention_scores(
            audio_scores.view(tile_count * row_count, head_count, -1), layer_index
        )
        scores_by_row.index_copy_(-1, audio_columns, edited.reshape(audio_scores.shape))
    weights = scores.masked_fill_(~visible[:, None, :, None], -torch.inf).softmax(dim=-1)
    output = weights.flatten(2, 3).to(values.dtype) @ values.transpose(1, 2)
    return output.unflatten(2, (row_count, -1)).transpose(1, 2).flatten(2, 3)


def plan_edits(
    chunks: list[Chunk], spans: list[Span], window: int | None, max_batch_tokens: int, device: torch.device
) -> list[EditBatch]:
    """Return the batches of the edited rows of `chunks`, whose rows are `spans`."""
    config = sdpa_plan.CPU_TILE_CONFIG if device.type == "cpu" else sdpa_plan.GPU_TILE_CONFIG
    # By the edit and the audio's columns.
    spans_by_group: dict[tuple[AttentionEdit, tuple[int, ...]], list[Span]] = defaultdict(list)
    for chunk, span in zip(chunks, spans, strict=True):
        row_count = min(span.row_count, len(span.slots) - chunk.edit_start)
        if chunk.attention_edit is None or row_count <= 0:
            continue
        span = span._replace(first_row=span.first_row + span.row_count - row_count, row_count=row_count)
        audio_positions = chunk.prompt_prefix.question_audio_positions
        if not window or len(span.slots) <= window:
            spans_by_group[chunk.attention_edit, audio_positions].append(span)
            continue
        # Each row sees another part of the audio, and so is a tile of its own.
        for row, position in enumerate(span.positions, span.first_row):
            start = max(0, position + 1 - window)
            columns = tuple(index - start for index in audio_positions if index >= start)
            spans_by_group[chunk.attention_edit, columns].append(Span(row, 1, span.slots[: position + 1], row, 0))

    batches = []
    for (edit, audio_columns), group in spans_by_group.items():
        tile_spans = list(
            partition_spans(group, config.max_row_count, sdpa_plan.GPU_TILE_CONFIG.max_output_token_count)
        )
        tiles = sdpa_plan.create_tiles(tile_spans, window)
        for batch in sdpa_plan.batch_tiles(tiles, config, _KV_TOKENS_PER_BATCH_TOKEN * max_batch_tokens):
            arrays = *batch, np.array(audio_columns, int)
            batches.append(EditBatch(edit, *(copy_to_device(array, device) for array in arrays)))
    return batches


def apply_edits(
    batches: list[EditBatch], layer_index: int, query: Tensor, kv_cache: LayerKVCache, scale: float, output: Tensor
) -> None:
    """Replace the edited rows of `output`, which like `query` is [rows, heads, head_dim]."""
    for edit, rows, slots, visible, audio_columns in batches:
        if layer_index in edit.layers:
            keys, values = (part.index_select(0, slots.flatten()).unflatten(0, slots.shape) for part in kv_cache)
            states = query[rows], keys, values
            # Padding repeats a row, and writes the same values again.
            output[rows] = compute_edited_attention(edit, layer_index, states, visible, audio_columns, scale)
