"""Changes to a waveform, for references and conditions. A built-in one has a specification such as `blur:30`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from tad_eval import limits
from tad_eval.custom_code import count_required_arguments
from tad_eval.errors import TadError

# The fraction of the signal's power that remains after each of ACD's diffusion steps.
_DIFFUSION_STEP_ALPHA = 0.9


class Parameter(NamedTuple):
    description: str
    # If it is an integer, so is every value.
    default: float
    min_value: float
    max_value: float


class Perturbation(NamedTuple):
    # From a waveform, its sampling rate, the parameter's value and a random generator.
    function: Callable[[np.ndarray, int, float, Generator], np.ndarray]
    parameter: Parameter | None = None
    is_random: bool = False


def _add_noise(waveform: np.ndarray, sampling_rate: int, snr: float, rng: Generator) -> np.ndarray:
    return waveform + rng.standard_normal(waveform.size, np.float32) * np.sqrt(np.mean(waveform**2)) * 10 ** (-snr / 20)


def _diffuse_waveform(waveform: np.ndarray, sampling_rate: int, step_count: float, rng: Generator) -> np.ndarray:
    alpha_bar = _DIFFUSION_STEP_ALPHA**step_count
    return alpha_bar**0.5 * waveform + (1 - alpha_bar) ** 0.5 * rng.standard_normal(waveform.size, np.float32)


def _blur_waveform(waveform: np.ndarray, sampling_rate: int, milliseconds: float, rng: Generator) -> np.ndarray:
    """Convolve `waveform` with a Hann window, and restore its RMS level."""
    half_length = max(1, round(milliseconds * sampling_rate / 2000))
    window = np.hanning(2 * half_length + 1)
    blurred = np.convolve(waveform, window / window.sum())[half_length:-half_length]
    gain = np.linalg.norm(waveform) / np.linalg.norm(blurred) if blurred.any() else 0.0
    return (gain * blurred).astype(np.float32)


def _shuffle_segments(waveform: np.ndarray, sampling_rate: int, segment_count: float, rng: Generator) -> np.ndarray:
    """Reorder equal segments of `waveform`. The order is never the original one."""
    segments = np.array_split(waveform, int(segment_count))
    order = list(range(len(segments)))
    while order == sorted(order):
        rng.shuffle(order)
    return np.concatenate([segments[index] for index in order])


PERTURBATIONS = {
    "silence": Perturbation(lambda waveform, *_: np.zeros_like(waveform)),
    "noise": Perturbation(_add_noise, Parameter("the SNR in dB", 0.0, -60, 100), is_random=True),
    "diffusion": Perturbation(_diffuse_waveform, Parameter("the number of steps", 100, 1, 1000), is_random=True),
    "reverse": Perturbation(lambda waveform, *_: waveform[::-1].copy()),
    "blur": Perturbation(_blur_waveform, Parameter("the window's length in ms", 20.0, 0.25, 200)),
    "shuffle": Perturbation(_shuffle_segments, Parameter("the number of segments", 10, 2, 1000), is_random=True),
}


def parse_spec_value(spec: str, perturbation: Perturbation) -> float:
    """Return the value in `spec`, or else the default. It is NaN if `perturbation` has no parameter."""
    name, has_value, text = spec.partition(":")
    parameter = perturbation.parameter
    if not has_value:
        return parameter.default if parameter else math.nan
    if parameter is None:
        raise TadError(f"{name} takes no value, but got {text!r}.")
    try:
        value = type(parameter.default)(text)
    except ValueError:
        value = math.nan
    if not parameter.min_value <= value <= parameter.max_value:
        value_range = f"from {parameter.min_value:g} to {parameter.max_value:g}"
        raise TadError(f"{name} takes {parameter.description}, {value_range}, but got {text!r}.")
    return value


def normalize_spec(spec: str) -> str:
    """Validate the value in `spec`, whose name is in `PERTURBATIONS`. Return `spec` without a default value."""
    name = spec.partition(":")[0]
    parameter = PERTURBATIONS[name].parameter
    value = parse_spec_value(spec, PERTURBATIONS[name])
    return name if parameter is None or value == parameter.default else f"{name}:{value:g}"


def is_random_spec(spec: str) -> bool:
    perturbation = PERTURBATIONS.get(spec.partition(":")[0])
    return perturbation is not None and perturbation.is_random


def perturb_waveform(spec: str, waveform: np.ndarray, sampling_rate: int, rng: Generator) -> np.ndarray:
    """`spec` is from `normalize_spec`."""
    perturbation = PERTURBATIONS[spec.partition(":")[0]]
    return perturbation.function(waveform, sampling_rate, parse_spec_value(spec, perturbation), rng)


def get_function_name(function: Callable[..., Any]) -> str:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)


def call_custom_function(
    function: Callable[..., Any],
    description: str,
    waveform: np.ndarray,
    sampling_rate: int,
    max_samples: int,
    **keywords: Any,
) -> np.ndarray:
    """Call `function` on `waveform`, and on `sampling_rate` if it requires a second argument. Validate its output."""
    arguments = [sampling_rate] if count_required_arguments(function, keywords) == 2 else []
    try:
        output = np.ascontiguousarray(function(waveform.copy(), *arguments, **keywords), np.float32)
    except Exception as error:
        raise TadError(f"The {description} raised {type(error).__name__}: {error}") from error
    min_samples = min(len(waveform), limits.MIN_CLIP_SECONDS * sampling_rate)
    if output.ndim != 1 or not min_samples <= len(output) <= max_samples or not np.isfinite(output).all():
        raise TadError(
            f"The {description} must return one channel of finite samples, from {limits.MIN_CLIP_SECONDS} s to "
            f"{max_samples:,} samples. For {len(waveform):,} samples it returned the shape {list(output.shape)}."
        )
    return output
