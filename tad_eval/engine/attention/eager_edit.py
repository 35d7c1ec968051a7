"""An attention edit in the eager runner, where transformers' own cache holds the keys of one sequence."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tad_eval.engine.attention.backend import find_unsupported_feature, get_sliding_window
from tad_eval.engine.attention.edits import compute_edited_attention
from tad_eval.engine.sequence import AttentionEdit
from tad_eval.errors import TadError
from tad_eval.models.adapter import ModelAdapter


class EagerEdit:
    def __init__(self, edit: AttentionEdit, audio_positions: tuple[int, ...], edited_positions: range) -> None:
        """`edited_positions` are those of the forward's last queries."""
        self._edit = edit
        self._audio_positions = audio_positions
        self._edited_positions = edited_positions
        self._is_applied = False

    @contextmanager
    def install(self, adapter: ModelAdapter) -> Iterator[None]:
        with adapter.use_attention_implementation(self.compute_attention, needs_mask=True):
            yield
        if not self._is_applied:
            raise self._create_error("none of the layers that it selects calls transformers' attention interface")

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """The three tensors are [1, heads, tokens, head_dim]."""
        if feature := find_unsupported_feature(kwargs):
            raise self._create_error(f"its attention uses {feature}")
        output, _ = sdpa_attention_forward(module, query, key, value, *args, **kwargs)
        if module.layer_idx not in self._edit.layers:
            return output, None
        self._is_applied = True
        window = get_sliding_window(module, kwargs.get("sliding_window"))
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        token_count = self._edited_positions.stop
        # The cache of a sliding layer has only the last keys, so both ends are counted from `token_count`.
        for position in self._edited_positions:
            start = max(0, position + 1 - window) if window else 0
            columns = slice(key.shape[2] - (token_count - start), key.shape[2] - (token_count - position - 1))
            row = position - token_count
            states = query[:, :, row, None], key[:, :, columns], value[:, :, columns]
            queries, keys, values = (part.transpose(1, 2) for part in states)
            audio_columns = [index - start for index in self._audio_positions if index >= start]
            output[:, row] = compute_edited_attention(
                self._edit,
                module.layer_idx,
                (queries, keys, values),
                keys.new_ones((1, 1, keys.shape[1]), dtype=torch.bool),
                keys.new_tensor(audio_columns, dtype=torch.long),
                scale,
            )[:, 0]
        return output, None

    def _create_error(self, cause: str) -> TadError:
        return TadError(f"{self._edit.method.label} cannot edit this model's attention scores: {cause}.")
