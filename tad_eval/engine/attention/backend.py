"""The base of the attention backends for packed batches, which plug into transformers' attention interface."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from torch import Tensor

from tad_eval.engine.attention.edits import EditBatch, apply_edits, plan_edits
from tad_eval.engine.attention.layout import RowLayout
from tad_eval.engine.attention.tiles import Span
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.kv_cache.pool import KVCachePool, LayerKVCache
from tad_eval.models.adapter import ModelAdapter


class AttentionBackend[Metadata](ABC):
    """The attention of one forward."""

    # Recorded in the results as `attention_backend`.
    name: ClassVar[str]

    def __init__(self, pool: KVCachePool, layout: RowLayout, config: SchedulerConfig) -> None:
        self._pool = pool
        self._layout = layout
        self._config = config
        self._metadata_cache: dict[tuple[Any, ...], Metadata] = {}
        self._edit_batches: dict[tuple[Any, ...], list[EditBatch]] = {}
        # The cache of the last layer of each type, which Gemma's later layers of that type share.
        self._kv_caches: dict[str | None, LayerKVCache] = {}

    @classmethod
    @abstractmethod
    def estimate_bytes_per_token(cls, adapter: ModelAdapter, pool: KVCachePool) -> int:
        """Return the working memory that a typical context adds to each token of a batch."""

    @abstractmethod
    def create_metadata(self, spans: list[Span], window: int | None, query: Tensor, kv_head_count: int) -> Metadata:
        """Plan the attention of `spans`, for all layers with this `window` and these shapes."""

    @abstractmethod
    def run_kernel(self, query: Tensor, kv_cache: LayerKVCache, metadata: Metadata, scale: float) -> Tensor:
        """`query` and the result are [rows, heads, head_dim]."""

    def install(self, adapter: ModelAdapter) -> AbstractContextManager[None]:
        return adapter.use_attention_implementation(self.compute_attention)

    def compute_attention(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,  # transformers passes it by position. The tiles have their own.
        scaling: float | None = None,
        sliding_window: int | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        """Store `key` and `value` in the pool, and attend. All three inputs are [1, heads, rows, head_dim]."""
        if feature := find_unsupported_feature(kwargs):
            raise NotImplementedError(f"its attention uses {feature}")
        layout = self._layout
        layer_type = _get_layer_type(module)
        window = get_sliding_window(module, sliding_window)
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        if module.layer_idx <= layout.last_kv_layer_index:
            slots = layout.get_write_slots(query.device)
            self._kv_caches[layer_type] = self._pool.write_slots(module, slots, key, value)
        kv_cache = self._kv_caches[layer_type]

        prunes_rows = module.layer_idx == layout.last_kv_layer_index
        kept_query = layout.gather_rows(query, 0) if prunes_rows else query
        # With `device_map`, a shared cache may be on another device.
        kept_query = kept_query.to(kv_cache.keys.device)
        output = self.attend(module.layer_idx, kept_query, kv_cache, scaling, window).to(query.device)
        return (layout.scatter_rows(output, 0) if prunes_rows else output)[None], None

    def attend(
        self, layer_index: int, query: Tensor, kv_cache: LayerKVCache, scale: float | None, window: int | None
    ) -> Tensor:
        """Return the attention output for `query`, which has the rows of this layer's spans."""
        kv_head_count = kv_cache.keys.shape[1]
        # A pruned layer has the same spans as the others if it has as many rows.
        cache_key = window, query.shape, kv_head_count, query.device
        spans = self._layout.get_spans(layer_index)
        if cache_key not in self._metadata_cache:
            self._metadata_cache[cache_key] = self.create_metadata(spans, window, query, kv_head_count)
        scale = scale or query.shape[-1] ** -0.5
        output = self.run_kernel(query, kv_cache, self._metadata_cache[cache_key], scale)
        if layer_index in self._layout.edited_layers:
            if cache_key not in self._edit_batches:
                chunks = self._layout.get_chunks(layer_index)
                self._edit_batches[cache_key] = plan_edits(
                    chunks, spans, window, self._config.max_batch_tokens, query.device
                )
            apply_edits(self._edit_batches[cache_key], layer_index, query, kv_cache, scale, output)
        return output


def find_unsupported_feature(attention_kwargs: Mapping[str, Any]) -> str | None:
    return next(
        (name for name in ("softcap", "s_aux", "position_bias") if attention_kwargs.get(name) is not None), None
    )


def get_sliding_window(module: Any, sliding_window: int | None) -> int | None:
    """Some families do not pass `sliding_window`, and put it only in the mask."""
    if sliding_window is None and _get_layer_type(module) == "sliding_attention":
        return module.config.sliding_window
    return sliding_window


def _get_layer_type(module: Any) -> str | None:
    layer_types = getattr(getattr(module, "config", None), "layer_types", None)
    return layer_types[module.layer_idx] if layer_types else None
