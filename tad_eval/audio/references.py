"""The model's audio inputs: a decoded clip, and the references that are derived from it."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import soundfile

from tad_eval import fingerprints
from tad_eval.audio.clip import Clip
from tad_eval.audio.perturbations import (
    PERTURBATIONS,
    call_custom_function,
    get_function_name,
    is_random_spec,
    normalize_spec,
    perturb_waveform,
)
from tad_eval.errors import create_unknown_name_error


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class AudioInput:
    """`key` is the hash of the samples, so all silent inputs of the same length have the same key."""

    key: str
    waveform: np.ndarray | None

    @property
    def sample_count(self) -> int:
        return 0 if self.waveform is None else len(self.waveform)

    @classmethod
    def from_waveform(cls, waveform: np.ndarray) -> "AudioInput":
        return cls(fingerprints.hash_bytes(waveform.tobytes()), waveform)

    @classmethod
    def from_clip(cls, clip: Clip, sampling_rate: int, window_seconds: float | None) -> "AudioInput":
        """Decode at most the first `window_seconds` of `clip`."""
        max_samples = None if window_seconds is None else round(window_seconds * sampling_rate)
        return cls.from_waveform(clip.decode(sampling_rate, max_samples))


# The prompt keeps its audio placeholder, unexpanded.
NO_AUDIO = AudioInput("none", None)
# The prompt has no audio placeholder.
TEXT_ONLY = AudioInput("text", None)
_EMPTY_INPUTS = {audio.key: audio for audio in (NO_AUDIO, TEXT_ONLY)}


class Reference(NamedTuple):
    """The input that a method contrasts with the clip: a built-in one, or a custom `function` of the waveform."""

    name: str
    seed: int = 0
    function: Callable[..., Any] | None = None

    @classmethod
    def from_spec(cls, spec: str | Callable[..., Any], seed: int = 0) -> "Reference":
        name = get_reference_name(spec)
        return cls(name, 0, spec) if callable(spec) else cls(name, seed if is_random_spec(name) else 0)

    @property
    def is_shared_across_clips(self) -> bool:
        return self.function is None and self.name in ("silence", "none", "text")

    @property
    def is_random(self) -> bool:
        return self.function is None and is_random_spec(self.name)

    def create_audio_input(self, audio: AudioInput, sampling_rate: int) -> AudioInput:
        waveform = audio.waveform
        assert waveform is not None
        if self.function:
            description = f"reference {self.name}"
            output = call_custom_function(self.function, description, waveform, sampling_rate, len(waveform))
            return AudioInput.from_waveform(output)
        if self.name in _EMPTY_INPUTS:
            return _EMPTY_INPUTS[self.name]
        # Seeding by content makes a random reference independent of the request order.
        rng = np.random.default_rng([self.seed, int(audio.key, 16)])
        return AudioInput.from_waveform(perturb_waveform(self.name, waveform, sampling_rate, rng))


SILENCE = Reference("silence")


def is_builtin_reference(spec: str) -> bool:
    return spec in _EMPTY_INPUTS or spec.partition(":")[0] in PERTURBATIONS


def get_reference_name(spec: str | Callable[..., Any]) -> str:
    """Return a function's name, or a built-in reference's validated specification."""
    if callable(spec):
        return get_function_name(spec)
    if not (isinstance(spec, str) and is_builtin_reference(spec)):
        raise create_unknown_name_error("reference", spec, [*PERTURBATIONS, *_EMPTY_INPUTS])
    return spec if spec in _EMPTY_INPUTS else normalize_spec(spec)


def create_blank_audio(sample_count: int) -> AudioInput:
    return AudioInput.from_waveform(np.zeros(sample_count, np.float32))


def create_silence(audio: AudioInput) -> AudioInput:
    return create_blank_audio(audio.sample_count)


def encode_wav(waveform: np.ndarray, sampling_rate: int, subtype: str = "PCM_16") -> bytes:
    file = io.BytesIO()
    soundfile.write(file, waveform, sampling_rate, format="WAV", subtype=subtype)
    return file.getvalue()
