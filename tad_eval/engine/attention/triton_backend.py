"""`attention_backend=triton`: one kernel a layer reads the pool in place, and Llama-style layers run fused.

torch's `varlen_attn` would read the audio's keys once for every question, since each sequence has its own block table.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton
from torch import Tensor

from tad_eval.engine.attention import triton_kernels
from tad_eval.engine.attention.backend import AttentionBackend
from tad_eval.engine.attention.tiles import Span, create_tile_table, partition_spans
from tad_eval.engine.kv_cache.pool import KVCachePool, LayerKVCache
from tad_eval.models.adapter import ModelAdapter
from tad_eval.models.devices import copy_to_device
from tad_eval.models.kernels import add_projection

# A program reads its tile's keys one block after another, so a long tile would finish after all the others.
_MAX_TILE_OUTPUT_TOKENS = 512


class TritonBackend(AttentionBackend[tuple[Tensor, ...]]):
    name = "triton"

    @staticmethod
    def validate_driver() -> None:
        """Raise NotImplementedError if Triton cannot launch kernels. Its first use builds a module in C."""
        try:
            if not triton.knobs.runtime.interpret:
                triton.runtime.driver.active.get_current_target()
        except Exception as error:  # a missing compiler, header or library, each with its own type
            cause = " ".join(str(error).split())
            raise NotImplementedError(f"Triton needs a GPU, a C compiler and Python's headers ({cause})") from error

    @classmethod
    def estimate_bytes_per_token(cls, adapter: ModelAdapter, pool: KVCachePool) -> int:
        return 0

    @contextmanager
    def install(self, adapter: ModelAdapter) -> Iterator[None]:
        with super().install(adapter), adapter.replace_llama_layers(self._run_llama_layer):
            yield

    def create_metadata(
        self, spans: list[Span], window: int | None, query: Tensor, kv_head_count: int
    ) -> tuple[Tensor, ...]:
        group_size = query.shape[1] // kv_head_count
        max_row_count = triton_kernels.choose_attention_blocks(query).query_count // group_size
        if not max_row_count:
            raise NotImplementedError(f"{group_size} of its heads share each KV head, which is too many for one tile")
        table = create_tile_table(list(partition_spans(spans, max_row_count, _MAX_TILE_OUTPUT_TOKENS)), window)
        return tuple(copy_to_device(part.astype(np.int32), query.device) for part in table)

    def run_kernel(self, query: Tensor, kv_cache: LayerKVCache, metadata: tuple[Tensor, ...], scale: float) -> Tensor:
        if kv_cache.keys.shape != kv_cache.values.shape:
            raise NotImplementedError("its keys and values differ in shape")
        return triton_kernels.attend_in_place(query, kv_cache, metadata, scale)

    def _run_llama_layer(
        self, layer: Any, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        """Compute `layer` in 12 device operations, in the memory of `hidden_states`."""
        attention = layer.self_attn
        residual = hidden_states[0]
        normalized = layer.input_layernorm(residual)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        states = tuple(project(normalized).unflatten(1, (-1, attention.head_dim)) for project in projections)
        kv_cache = self._pool.get_layer_cache(attention, *states[1:])
        slots = self._layout.get_write_slots(residual.device)
        query = triton_kernels.rotate_and_store(states, position_embeddings, slots, kv_cache)
        window = getattr(attention, "sliding_window", None)
        output = self.attend(attention.layer_idx, query, kv_cache, attention.scaling, window)
        add_projection(residual, attention.o_proj, output.flatten(1))

        normalized = layer.post_attention_layernorm(residual)
        activations = triton_kernels.compute_swiglu(layer.mlp.gate_proj(normalized), layer.mlp.up_proj(normalized))
        add_projection(residual, layer.mlp.down_proj, activations)
        return hidden_states
