"""Applies a steering method's vectors to the decoder layers' outputs."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from tad_eval.engine.attention.layout import RowLayout
from tad_eval.models.devices import copy_to_device


def apply_steering(hidden_states: Tensor, vectors: Tensor) -> Tensor:
    """Return `hidden_states + vectors`, rescaled to the norm of `hidden_states`."""
    original = hidden_states.float()
    shifted = original + vectors
    scale = original.norm(dim=-1, keepdim=True) / shifted.norm(dim=-1, keepdim=True).clamp_min(1e-12)
    return (shifted * scale).to(hidden_states.dtype)


class SteeringHook:
    """A layer output hook that steers the rows of each chunk of a packed batch by that chunk's own vectors."""

    def __init__(self, layout: RowLayout) -> None:
        self._layout = layout
        steerings = list(dict.fromkeys(chunk.steering for chunk in layout.chunks if chunk.steering))
        self._steering_indices = {steering: index for index, steering in enumerate(steerings)}
        # [layers, steerings, hidden_size]
        self._vectors = torch.stack([steering.vectors for steering in steerings], dim=1)
        self._get_indices = cache(self._create_indices)

    def __call__(self, layer_index: int, hidden_states: Tensor) -> None:
        is_pruned = layer_index >= self._layout.last_kv_layer_index
        rows, steering_indices = self._get_indices(is_pruned, hidden_states.device)
        vectors = self._vectors[layer_index].to(hidden_states.device).index_select(0, steering_indices)
        hidden_states.index_copy_(0, rows, apply_steering(hidden_states.index_select(0, rows), vectors))

    def _create_indices(self, is_pruned: bool, device: torch.device) -> Tensor:
        """Return [2, steered rows]: each one's index, and that of its vectors."""
        chunks = self._layout.kept_chunks if is_pruned else self._layout.chunks
        chunk_indices = [self._steering_indices[chunk.steering] if chunk.steering else -1 for chunk in chunks]
        indices = np.repeat(chunk_indices, [1 if is_pruned else len(chunk.token_ids) for chunk in chunks])
        (rows,) = (indices >= 0).nonzero()
        return copy_to_device(np.stack([rows, indices[rows]]), device)
