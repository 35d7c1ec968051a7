"""One forward of the model over the chunks of many sequences, packed into a single row."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tad_eval.engine.attention.backend import AttentionBackend
from tad_eval.engine.attention.layout import RowLayout
from tad_eval.engine.batch import ModelOutput
from tad_eval.engine.runners.steering import SteeringHook
from tad_eval.engine.sequence import SequenceOutput
from tad_eval.models.adapter import ModelAdapter


class PackedForward:
    def __init__(self, layout: RowLayout) -> None:
        self._layout = layout
        self._hidden_states: list[Tensor] = []

    def run_model(self, adapter: ModelAdapter, attention: AttentionBackend[Any]) -> ModelOutput:
        """Write the chunks' keys and values into the pool, and return the output of each sequence that ends here."""
        layout = self._layout
        with ExitStack() as stack:
            stack.enter_context(attention.install(adapter))
            stack.enter_context(adapter.hook_decoder_input(self._insert_audio_embeddings))
            if layout.is_pruned:
                stack.enter_context(adapter.prune_rows(layout.row_count, layout.gather_rows, layout.scatter_rows))
            if any(chunk.steering for chunk in layout.chunks):
                stack.enter_context(adapter.hook_layer_outputs(SteeringHook(layout)))
            if any(sequence.output_hidden_states for chunk in layout.chunks for sequence in chunk.ending_sequences):
                stack.enter_context(adapter.hook_layer_outputs(self._record_hidden_states))
            head_input = adapter.compute_last_hidden_states(self._create_inputs())
        return self._collect_outputs(head_input[0])

    def _create_inputs(self) -> dict[str, Tensor]:
        token_ids = [token_id for chunk in self._layout.chunks for token_id in chunk.token_ids]
        positions = [position for span in self._layout.spans for position in span.positions]
        # numpy converts a list several times faster than torch does.
        return {
            "input_ids": torch.from_numpy(np.array([token_ids])),
            "position_ids": torch.from_numpy(np.array([positions])),
        }

    def _collect_outputs(self, head_input: Tensor) -> ModelOutput:
        hidden_states = None
        if self._hidden_states:
            hidden_states = torch.stack([layer.to(head_input.device) for layer in self._hidden_states], dim=1)
        model_output = {}
        for index, (chunk, last_hidden_state) in enumerate(zip(self._layout.kept_chunks, head_input, strict=True)):
            for sequence in chunk.ending_sequences:
                layers = hidden_states[index] if hidden_states is not None and sequence.output_hidden_states else None
                model_output[sequence] = SequenceOutput(last_hidden_state, layers)
        return model_output

    def _insert_audio_embeddings(self, embeddings: Tensor) -> None:
        for chunk, span in zip(self._layout.chunks, self._layout.spans, strict=True):
            if segment := chunk.audio_segment:
                assert segment.audio_prefix.embeddings is not None
                start = span.positions.start - segment.start
                audio_embeddings = segment.audio_prefix.embeddings[start : start + span.row_count]
                embeddings[0, span.first_row : span.first_row + span.row_count] = audio_embeddings

    def _record_hidden_states(self, layer_index: int, hidden_states: Tensor) -> None:
        has_other_rows = len(hidden_states) > len(self._layout.kept_chunks)
        # A copy either way, since the next layer may overwrite its input.
        kept_states = self._layout.gather_rows(hidden_states, 0) if has_other_rows else hidden_states.clone()
        self._hidden_states.append(kept_states)
