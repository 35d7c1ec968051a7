"""Pads tiles of similar shape into batches, each of which is one call of torch's attention."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tad_eval.engine.attention.tiles import Span, create_tile_table, group_by_prefix, partition_spans

# Kernels need aligned rows, and oneDNN compiles one for each shape.
_ROW_MULTIPLE = 4
_KEY_MULTIPLE = 16
_SCORES_PER_KEY_LOAD = 8


class TileConfig(NamedTuple):
    """The tile sizes that suit a type of device."""

    max_row_count: int
    max_output_token_count: int
    # From this length on, a response attends to its own keys alone and to the shared ones in a tile.
    min_cascade_length: float
    # Scores of padding that cost as much as one more call.
    call_overhead: int


# A CPU pays for every masked score. A GPU pays for every call, and hardly for scores.
CPU_TILE_CONFIG = TileConfig(max_row_count=64, max_output_token_count=12, min_cascade_length=12, call_overhead=8192)
GPU_TILE_CONFIG = TileConfig(
    max_row_count=128, max_output_token_count=1024, min_cascade_length=math.inf, call_overhead=2**19
)


class Tile(NamedTuple):
    """A batch of tiles has the same fields, with one more dimension in front."""

    rows: np.ndarray
    slots: np.ndarray
    # [rows, slots]
    visible: np.ndarray


class TilePlan(NamedTuple):
    # Batches of tiles that attend to their whole context: the rows of prompts and of short responses.
    full_context: list[Tile]
    # Cascade attention, for long responses: each row attends to the shared prefix in a tile, and alone to its suffix.
    prefix: list[Tile]
    suffix: list[Tile]


def plan_tiles(spans: list[Span], window: int | None, config: TileConfig, max_kv_tokens: int) -> TilePlan:
    """A batch of several tiles has at most `max_kv_tokens` keys."""
    regular_spans: list[Span] = []
    cascade_spans: list[Span] = []
    for span in spans:
        is_cascaded = span.row_count == 1 and span.output_token_count >= config.min_cascade_length
        (cascade_spans if is_cascaded else regular_spans).append(span)

    prefix_spans = []
    prefix_lengths = []
    suffix_tiles = []
    for group in group_by_prefix(cascade_spans):
        length = _get_common_prefix_length(group)
        for start in range(0, len(group), config.max_row_count):
            prefix_spans.append(group[start : start + config.max_row_count])
            prefix_lengths.append(length)
        for span in group:
            slots = span.slots[length:][-(window or len(span.slots)) :]
            suffix_tiles.append(Tile(np.array([span.first_row]), slots, np.ones((1, len(slots)), bool)))
    full_context_spans = list(partition_spans(regular_spans, config.max_row_count, config.max_output_token_count))
    tile_lists = (
        create_tiles(full_context_spans, window),
        create_tiles(prefix_spans, window, prefix_lengths),
        suffix_tiles,
    )
    return TilePlan(*(list(batch_tiles(tiles, config, max_kv_tokens)) for tiles in tile_lists))


def create_tiles(tile_spans: list[list[Span]], window: int | None, key_stops: list[int] | None = None) -> list[Tile]:
    """Return the tiles of `create_tile_table`, each with a dense mask."""
    if not tile_spans:
        return []
    table = create_tile_table(tile_spans, window, key_stops)
    # Contiguous columns of 32 bits make the comparisons several times faster.
    query_columns, key_columns = (np.ascontiguousarray(part.T, np.int32) for part in (table.queries, table.keys))
    tiles = []
    for query_start, query_stop, key_start, key_stop in table.tiles.tolist():
        rows, position_starts, position_stops = query_columns[:, query_start:query_stop, None]
        slots, positions, query_starts, query_stops = key_columns[:, key_start:key_stop]
        queries = np.arange(query_start, query_stop, dtype=np.int32)[:, None]
        visible = (query_starts <= queries) & (queries < query_stops) & (positions < position_stops)
        if window:
            visible &= position_starts <= positions
        tiles.append(Tile(rows[:, 0], slots, visible))
    return tiles


def _get_common_prefix_length(spans: list[Span]) -> int:
    """Return how many positions the contexts of `spans` share, not counting any span's last token."""
    shortest = min(len(span.slots) for span in spans) - 1
    contexts = np.stack([span.slots[:shortest] for span in spans])
    return int((contexts == contexts[0]).all(axis=0).sum())


def batch_tiles(tiles: list[Tile], config: TileConfig, max_kv_tokens: int) -> Iterator[Tile]:
    """Yield batches of `tiles`. A new batch starts where padding would cost more than `config.call_overhead`."""
    batch: list[Tile] = []
    row_count = key_count = unpadded_cost = 0
    for tile in sorted(tiles, key=_get_padded_shape, reverse=True):
        tile_row_count, tile_key_count = _get_padded_shape(tile)
        tile_cost = _estimate_cost(tile_row_count, tile_key_count)
        kv_token_count = (len(batch) + 1) * max(key_count, tile_key_count)
        padding_cost = _estimate_cost(row_count, kv_token_count) - unpadded_cost - tile_cost
        if batch and (kv_token_count > max_kv_tokens or padding_cost > config.call_overhead):
            yield _pad_tiles(batch, row_count, key_count)
            batch = []
            row_count = key_count = unpadded_cost = 0
        batch.append(tile)
        row_count = max(row_count, tile_row_count)
        key_count = max(key_count, tile_key_count)
        unpadded_cost += tile_cost
    if batch:
        yield _pad_tiles(batch, row_count, key_count)


def _estimate_cost(row_count: int, key_count: int) -> int:
    """Return the cost of a tile in attention scores. Loading a key costs as much as several."""
    return key_count * (row_count + _SCORES_PER_KEY_LOAD)


def _get_padded_shape(tile: Tile) -> tuple[int, int]:
    row_count, key_count = tile.visible.shape
    if row_count > 1:
        row_count += -row_count % _ROW_MULTIPLE
    return row_count, key_count + -key_count % _KEY_MULTIPLE


def _pad_tiles(tiles: list[Tile], row_count: int, key_count: int) -> Tile:
    """Padding repeats a tile's last row, and its last key, masked: a slot that was never written may hold NaN."""
    shape = len(tiles), row_count, key_count
    batch = Tile(np.empty((len(tiles), row_count), int), np.empty((len(tiles), key_count), int), np.zeros(shape, bool))
    for index, tile in enumerate(tiles):
        tile_row_count, tile_key_count = tile.visible.shape
        batch.rows[index, :tile_row_count], batch.rows[index, tile_row_count:] = tile.rows, tile.rows[-1]
        batch.slots[index, :tile_key_count], batch.slots[index, tile_key_count:] = tile.slots, tile.slots[-1]
        batch.visible[index, :tile_row_count, :tile_key_count] = tile.visible
        batch.visible[index, tile_row_count:, :tile_key_count] = tile.visible[-1]
    return batch
