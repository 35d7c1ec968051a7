"""Plans a forward's attention: which rows attend together, and to which slots of the pool.

Rows of one audio input share nearly all their context, so they form a tile that reads those keys once. Within a tile,
each key belongs to the contexts of a contiguous range of rows, so the mask takes a few integers for each key.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np


class Span(NamedTuple):
    """Consecutive tokens of one sequence, as consecutive rows of a forward."""

    first_row: int
    row_count: int
    # The slot at each position, from the start of the sequence to the span's last token.
    slots: np.ndarray
    # Equal for spans that share their audio.
    prefix_key: Hashable
    # Generated tokens in the context. Other spans are unlikely to share them.
    output_token_count: int

    @property
    def positions(self) -> range:
        """The positions of its rows within their sequence."""
        return range(len(self.slots) - self.row_count, len(self.slots))


class TileTable(NamedTuple):
    """A query sees a key if each lies within the other's range."""

    # [tiles, 4]: the start and stop of the tile's `queries`, and of its `keys`.
    tiles: np.ndarray
    # [queries, 3]: its row in the forward, and the start and stop of the positions that it sees.
    queries: np.ndarray
    # [keys, 4]: its slot, its position, and the start and stop of the `queries` that have it in their context.
    keys: np.ndarray


def group_by_prefix(spans: Iterable[Span]) -> list[list[Span]]:
    groups: dict[Hashable, list[Span]] = defaultdict(list)
    for span in spans:
        groups[span.prefix_key].append(span)
    return list(groups.values())


def partition_spans(spans: Iterable[Span], max_row_count: int, max_output_token_count: int) -> Iterator[list[Span]]:
    """Yield the spans of each tile. Every row is multiplied with every response's keys, hence the second limit."""
    for group in group_by_prefix(spans):
        tile_spans: list[Span] = []
        row_count = output_token_count = 0
        for span in group:
            while row_count + span.row_count > max_row_count:
                head_count = max_row_count - row_count
                head = span._replace(row_count=head_count, slots=span.slots[: head_count - span.row_count])
                yield [*tile_spans, head]
                span = span._replace(first_row=span.first_row + head_count, row_count=span.row_count - head_count)
                tile_spans = []
                row_count = output_token_count = 0
            tile_spans.append(span)
            row_count += span.row_count
            output_token_count += span.output_token_count
            if row_count == max_row_count or output_token_count >= max_output_token_count:
                yield tile_spans
                tile_spans = []
                row_count = output_token_count = 0
        if tile_spans:
            yield tile_spans


def create_tile_table(tiles: list[list[Span]], window: int | None, key_stops: list[int] | None = None) -> TileTable:
    """With `key_stops`, each tile has only the keys at the positions before its stop."""
    spans = [span for tile_spans in tiles for span in tile_spans]
    span_counts = np.array([len(tile_spans) for tile_spans in tiles])
    tile_indices = np.repeat(np.arange(len(tiles)), span_counts)
    first_spans = _compute_offsets(span_counts)[:-1]
    first_rows, row_counts, lengths = np.array([(span.first_row, span.row_count, len(span.slots)) for span in spans]).T

    query_offsets = _compute_offsets(row_counts)
    position_stops = _concatenate_ranges(lengths - row_counts, row_counts) + 1
    position_starts = np.maximum(0, position_stops - window) if window else np.zeros_like(position_stops)
    queries = np.stack([_concatenate_ranges(first_rows, row_counts), position_starts, position_stops], axis=1)

    # A span adds the keys that the span before it in the tile lacks.
    contexts = np.concatenate([span.slots for span in spans])
    context_offsets = _compute_offsets(lengths)[:-1]
    shared_lengths = _find_shared_lengths(contexts, context_offsets, lengths)
    shared_lengths[first_spans] = 0
    tile_stops = np.maximum.reduceat(lengths, first_spans) if key_stops is None else np.array(key_stops)
    tile_starts = np.minimum(np.minimum.reduceat(position_starts, query_offsets[first_spans]), tile_stops - 1)
    starts = np.maximum(shared_lengths, tile_starts[tile_indices])
    key_counts = np.maximum(0, np.minimum(lengths, tile_stops[tile_indices]) - starts)
    positions = _concatenate_ranges(starts, key_counts)
    span_indices = np.repeat(np.arange(len(spans)), key_counts)

    # A key is in the context of all later queries, until another span adds a key at the same position.
    query_starts = query_offsets[span_indices]
    query_stops = np.full_like(query_starts, len(queries))
    cells = tile_indices[span_indices] * lengths.max() + positions
    order = cells.argsort(kind="stable")
    is_replaced = np.diff(cells[order]) == 0
    query_stops[order[:-1][is_replaced]] = query_starts[order[1:][is_replaced]]
    keys = np.stack([contexts[context_offsets[span_indices] + positions], positions, query_starts, query_stops], axis=1)

    key_offsets = _compute_offsets(key_counts)
    span_bounds = first_spans, first_spans + span_counts
    bounds = [offsets[bound] for offsets in (query_offsets, key_offsets) for bound in span_bounds]
    return TileTable(np.stack(bounds, axis=1), queries, keys)


def _compute_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the start of each of consecutive runs of `counts` items, followed by their total."""
    return np.concatenate([[0], counts.cumsum()])


def _concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    offsets = _compute_offsets(counts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)


def _find_shared_lengths(contexts: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the length of each context's common prefix with the previous one, by binary search.

    A slot is a node of the prefix cache, so two contexts that share one also share all before it.
    """
    previous_offsets = np.roll(offsets, 1)
    max_lengths = np.minimum(lengths, np.roll(lengths, 1))
    shared_lengths = np.zeros_like(lengths)
    for bit in reversed(range(int(max_lengths.max()).bit_length())):
        candidates = np.minimum(shared_lengths + (1 << bit), max_lengths)
        is_shared = contexts[offsets + candidates - 1] == contexts[previous_offsets + candidates - 1]
        shared_lengths = np.where(is_shared, candidates, shared_lengths)
    return shared_lengths
