"""What a prompt can hold besides one audio input and one text. This module does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

    from tad_eval.audio.references import AudioInput


class Turn(NamedTuple):
    """A few-shot example."""

    audio_inputs: tuple[AudioInput, ...]
    prompt: str
    response: str


@dataclass(frozen=True, eq=False)
class AudioContext:
    """All that precedes a question's text. It stands wherever one `AudioInput` does."""

    system_prompt: str | None
    examples: tuple[Turn, ...]
    # The question's own, or their references.
    audio_inputs: tuple[AudioInput, ...]

    @property
    def waveform(self) -> np.ndarray | None:
        """The waveform that directly precedes the question's text."""
        return self.audio_inputs[-1].waveform

    @cached_property
    def encoded_inputs(self) -> list[AudioInput]:
        """The audio inputs that have a waveform, in the order of the prompt."""
        example_inputs = [audio for example in self.examples for audio in example.audio_inputs]
        return [audio for audio in (*example_inputs, *self.audio_inputs) if audio.waveform is not None]


class FollowUp(NamedTuple):
    """A question in a second turn. The audio stands in the first."""

    earlier_prompt: str
    earlier_response: str
    prompt: str


type PromptAudio = AudioInput | AudioContext
type Prompt = str | FollowUp


def get_context(audio: PromptAudio) -> AudioContext:
    return audio if isinstance(audio, AudioContext) else AudioContext(None, (), (audio,))


def list_texts(prompt: Prompt) -> tuple[str, ...]:
    return (prompt,) if isinstance(prompt, str) else prompt
