"""Which rows of a packed forward belong to which chunk, in each layer."""

from functools import cache, partial

import numpy as np
from torch import Tensor

from tad_eval.engine.attention.tiles import Span
from tad_eval.engine.kv_cache.manager import Chunk
from tad_eval.models.devices import copy_to_device


class RowLayout:
    """Once the last keys and values are written, only the rows whose logits are needed remain: one for each chunk
    that ends a sequence.
    """

    def __init__(self, chunks: list[Chunk], last_kv_layer_index: int) -> None:
        self.last_kv_layer_index = last_kv_layer_index
        self.chunks = chunks
        self.spans: list[Span] = []
        self.kept_chunks: list[Chunk] = []
        self._kept_spans: list[Span] = []
        self.row_count = 0
        kept_rows: list[int] = []
        for chunk in chunks:
            context = chunk.slots, (chunk.prompt_prefix, chunk.steering), chunk.output_token_count
            self.spans.append(Span(self.row_count, len(chunk.token_ids), *context))
            self.row_count += len(chunk.token_ids)
            if chunk.ending_sequences or chunk is chunks[-1]:  # never empty, which some kernels reject
                self.kept_chunks.append(chunk)
                self._kept_spans.append(Span(len(kept_rows), 1, *context))
                kept_rows.append(self.row_count - 1)
        self.is_pruned = len(kept_rows) < self.row_count
        self.edited_layers = frozenset().union(
            *{chunk.attention_edit.layers for chunk in chunks if chunk.attention_edit}
        )
        self._get_kept_rows = cache(partial(copy_to_device, np.array(kept_rows)))
        write_slots = np.concatenate([span.slots[-span.row_count :] for span in self.spans])
        self.get_write_slots = cache(partial(copy_to_device, write_slots))

    def get_spans(self, layer_index: int) -> list[Span]:
        """Return the spans of this layer's queries, and of its output."""
        return self.spans if layer_index < self.last_kv_layer_index else self._kept_spans

    def get_chunks(self, layer_index: int) -> list[Chunk]:
        """Return the chunk of each of `get_spans`."""
        return self.chunks if layer_index < self.last_kv_layer_index else self.kept_chunks

    def gather_rows(self, states: Tensor, dim: int) -> Tensor:
        """Return the kept rows of `states`, which has all rows along `dim`."""
        return states.index_select(dim, self._get_kept_rows(states.device)) if self.is_pruned else states

    def scatter_rows(self, states: Tensor, dim: int) -> Tensor:
        """Undo `gather_rows`, with zeros in the other rows."""
        if not self.is_pruned:
            return states
        shape = list(states.shape)
        shape[dim] = self.row_count
        return states.new_zeros(shape).index_copy_(dim, self._get_kept_rows(states.device), states)
