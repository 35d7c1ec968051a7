"""The tensors of the KV cache: every attention layer's keys and values, by slot."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn


class LayerKVCache(NamedTuple):
    """Both tensors are [slots, kv_heads, head_dim]."""

    keys: Tensor
    values: Tensor

    @property
    def bytes_per_slot(self) -> int:
        return self.keys[0].nbytes + self.values[0].nbytes


class KVCachePool:
    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        # Each cache is allocated at its layer's first write, on the device where that layer runs.
        self.layers: dict[nn.Module, LayerKVCache] = {}

    def get_layer_cache(self, layer: nn.Module, keys: Tensor, values: Tensor) -> LayerKVCache:
        """Return the cache of `layer`, whose slots have the shapes of a row of `keys` and `values`."""
        if layer not in self.layers:
            tensors = (part.new_empty((self._slot_count, *part.shape[1:])) for part in (keys, values))
            self.layers[layer] = LayerKVCache(*tensors)
        return self.layers[layer]

    def write_slots(self, layer: nn.Module, slots: Tensor, keys: Tensor, values: Tensor) -> LayerKVCache:
        """Store `keys` and `values` in `slots`, and return the whole cache of `layer`."""
        kv_cache = self.get_layer_cache(layer, keys, values)
        kv_cache.keys.index_copy_(0, slots, keys)
        kv_cache.values.index_copy_(0, slots, values)
        return kv_cache

    def count_bytes_per_slot(self) -> Counter[torch.device]:
        byte_counts: Counter[torch.device] = Counter()
        for kv_cache in self.layers.values():
            byte_counts[kv_cache.keys.device] += kv_cache.bytes_per_slot
        return byte_counts
