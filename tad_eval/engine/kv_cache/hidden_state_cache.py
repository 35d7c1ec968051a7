"""Caches the outputs of sequences that many clips request, such as a question about their shared silence."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tad_eval.engine.sequence import Sequence, SequenceOutput, TokenIds

if TYPE_CHECKING:
    from tad_eval.models.conversation import Prompt, PromptAudio

# Clips ask their silence the same questions, but their responses diverge within this many tokens.
_MAX_OUTPUT_TOKEN_COUNT = 8


class HiddenStateCache:
    """A hidden state is far smaller than its tokens' keys and values, so many more of them can be kept."""

    def __init__(self, max_bytes_per_audio: int) -> None:
        self._max_bytes_per_audio = max_bytes_per_audio
        # An audio input's entries last as long as some sequence refers to that input.
        self._outputs: WeakKeyDictionary[PromptAudio, dict[tuple[Prompt, TokenIds], SequenceOutput]] = (
            WeakKeyDictionary()
        )

    def get_output(self, sequence: Sequence) -> SequenceOutput | None:
        if not sequence.is_cacheable:
            return None
        output = self._outputs.get(sequence.audio, {}).get((sequence.prompt, sequence.output_token_ids))
        if output is not None and sequence.output_hidden_states and output.hidden_states is None:
            return None
        return output

    def store_output(self, sequence: Sequence, output: SequenceOutput) -> None:
        is_worth_caching = sequence.is_cacheable and len(sequence.output_token_ids) < _MAX_OUTPUT_TOKEN_COUNT
        if not is_worth_caching or self.get_output(sequence) is not None:
            return
        outputs = self._outputs.setdefault(sequence.audio, {})
        last_hidden_state, hidden_states = output
        byte_count = last_hidden_state.nbytes + (0 if hidden_states is None else hidden_states.nbytes)
        if (len(outputs) + 1) * byte_count <= self._max_bytes_per_audio:
            # The tensors are views, which would keep their whole batch alive.
            copy = SequenceOutput(last_hidden_state.clone(), None if hidden_states is None else hidden_states.clone())
            outputs[sequence.prompt, sequence.output_token_ids] = copy
