"""A condition: the perturbation of the clips that a run's questions are about, such as `snr:10`."""

import dataclasses
import math
import re
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tad_eval import custom_code, fingerprints, limits
from tad_eval.audio.clip import Clip
from tad_eval.audio.perturbations import (
    PERTURBATIONS,
    call_custom_function,
    get_function_name,
    parse_spec_value,
)
from tad_eval.errors import TadError

NO_PERTURBATION = "none"
# A reference's name says what replaces the clip, and a condition's what its value is.
_BUILTIN_CONDITIONS = {"snr" if name == "noise" else name: item for name, item in PERTURBATIONS.items()}
_FUNCTION_SPEC = re.compile(r"(?P<file>.+\.py):(?P<function>\w+)(?::(?P<value>.*))?")
# A custom function runs before any model is loaded, at the sampling rate of every supported family.
_CUSTOM_SAMPLING_RATE = 16_000

ConditionSpec = str | Callable[..., Any]


class Condition(Protocol):
    # The name, followed by the value if there is one.
    label: str
    is_random: bool
    # The hash of a custom function's code.
    version: str | None

    def perturb_clip(self, clip: Clip, seed: int) -> Clip:
        """`clip` is valid."""


class BuiltinCondition:
    """The id of a perturbed clip follows from the original's, so it is perturbed only when a model decodes it."""

    version: str | None = None

    def __init__(self, spec: str) -> None:
        name = spec.partition(":")[0]
        self._perturbation = _BUILTIN_CONDITIONS[name]
        self._value = parse_spec_value(spec, self._perturbation) + 0  # -0.0 becomes 0.0
        self.label = name if math.isnan(self._value) else f"{name}:{self._value:.15g}"
        self.is_random = self._perturbation.is_random

    def perturb_clip(self, clip: Clip, seed: int) -> Clip:
        clip_id = fingerprints.hash_json([clip.id, self.label, seed if self.is_random else None])
        return dataclasses.replace(clip, id=clip_id, source=partial(self._decode_clip, clip, seed))

    def _decode_clip(self, clip: Clip, seed: int, sampling_rate: int) -> np.ndarray:
        rng = _create_generator(clip.id, seed)
        return _limit_peak(self._perturbation.function(clip.decode(sampling_rate), sampling_rate, self._value, rng))


class CustomCondition:
    """A function may read files, so a perturbed clip is identified by its samples, which a temporary file holds."""

    def __init__(self, function: Callable[..., Any], name: str, value: float | None = None) -> None:
        parameters = custom_code.get_parameters(function)
        if value is not None and "value" not in parameters:
            raise TadError(f"The perturbation {name} has no parameter named value, but got {value:g}.")
        if value is None and "value" in parameters and parameters["value"].default is parameters["value"].empty:
            raise TadError(f"The perturbation {name} needs a value, as in FILE.py:{name}:0.5.")
        if name in (NO_PERTURBATION, *_BUILTIN_CONDITIONS):
            raise TadError(f"The name of the perturbation {name} is that of a built-in one. Rename the function.")
        self.label = name if value is None else f"{name}:{value:.15g}"
        self.is_random = "rng" in parameters
        self.version: str | None = custom_code.compute_version(function)
        self._function = function
        self._keywords = {} if value is None else {"value": value}
        # By the original clip's id and the seed.
        self._perturbed_clips: dict[tuple[str, int], Clip] = {}

    def perturb_clip(self, clip: Clip, seed: int) -> Clip:
        from scipy.io import wavfile  # only custom perturbations need it, and every command imports this module

        key = clip.id, seed if self.is_random else 0
        if key not in self._perturbed_clips:
            waveform = self._call_function(clip, seed)
            if not self._perturbed_clips and not np.array_equal(waveform, self._call_function(clip, seed)):
                raise TadError(
                    f"The perturbation {self.label} returns different samples for the same clip. Give it a parameter "
                    "named rng, and draw its random numbers from that seeded numpy.random.Generator."
                )
            samples_hash = fingerprints.hash_bytes(waveform.tobytes())
            file = Path(_get_temporary_directory().name, f"{samples_hash}.wav")
            # Unlike libsndfile, SciPy writes no timestamp into a float file, whose hash is the clip's id.
            wavfile.write(file, _CUSTOM_SAMPLING_RATE, waveform)
            self._perturbed_clips[key] = Clip.from_file(file)
        return dataclasses.replace(self._perturbed_clips[key], name=clip.name)

    def _call_function(self, clip: Clip, seed: int) -> np.ndarray:
        keywords = self._keywords | ({"rng": _create_generator(clip.id, seed)} if self.is_random else {})
        waveform = call_custom_function(
            self._function,
            f"perturbation {self.label}, on the clip {clip.name},",
            clip.decode(_CUSTOM_SAMPLING_RATE),
            _CUSTOM_SAMPLING_RATE,
            limits.MAX_CLIP_SECONDS * _CUSTOM_SAMPLING_RATE,
            **keywords,
        )
        return _limit_peak(waveform)


def is_builtin_condition(spec: str) -> bool:
    return spec.partition(":")[0] in _BUILTIN_CONDITIONS


def create_condition(spec: ConditionSpec) -> Condition | None:
    """`spec` is `none`, a built-in specification, `FILE.py:FUNCTION`, `FILE.py:FUNCTION:VALUE` or a function."""
    if callable(spec):
        value = spec.keywords.get("value") if isinstance(spec, partial) else None
        return CustomCondition(spec, get_function_name(spec), value if isinstance(value, int | float) else None)
    if spec == NO_PERTURBATION:
        return None
    if is_builtin_condition(spec):
        return BuiltinCondition(spec)
    if not (match := _FUNCTION_SPEC.fullmatch(spec)):
        names = ", ".join([NO_PERTURBATION, *_BUILTIN_CONDITIONS, "FILE.py:FUNCTION"])
        raise TadError(f"Unknown perturbation {spec!r}. Choose from: {names}. Noise is snr:DB, as in snr:10.")
    function = getattr(custom_code.import_file(match["file"], "perturbation"), match["function"], None)
    if not callable(function):
        raise TadError(f"perturbation={spec}: {match['file']} has no function {match['function']}.")
    if match["value"] is not None and not re.fullmatch(r"-?\d*\.?\d+(?:e-?\d{1,2})?", match["value"]):
        raise TadError(f"perturbation={spec}: the value must be a number, not {match['value']!r}.")
    return CustomCondition(function, match["function"], _parse_number(match["value"]) if match["value"] else None)


def _parse_number(text: str) -> float:
    """An integer stays one, so that a function can use it as a count."""
    return int(text) if text.removeprefix("-").isdecimal() else float(text)


@cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """The directory is removed when the process exits."""
    return tempfile.TemporaryDirectory(prefix="tad-eval-perturbed-")


def _create_generator(clip_id: str, seed: int) -> np.random.Generator:
    """The values of one perturbation share their random numbers, so a curve over them has less variance."""
    return np.random.default_rng([seed, int(fingerprints.hash_json(clip_id), 16)])


def _limit_peak(waveform: np.ndarray) -> np.ndarray:
    """Scale `waveform` into [-1, 1], which keeps its SNR. Otherwise the 16-bit audio for a server would be clipped."""
    return (waveform / max(1.0, float(np.abs(waveform).max()))).astype(np.float32)
