"""Eight synthetic sounds, for the demo task and for training the demo model."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

SAMPLING_RATE = 16_000


def _generate_tone(frequency: np.ndarray, harmonics: Sequence[float] = (1.0,)) -> np.ndarray:
    phase = 2 * np.pi * np.cumsum(frequency) / SAMPLING_RATE
    return np.sum([amplitude * np.sin(order * phase) for order, amplitude in enumerate(harmonics, 1)], axis=0)


def _generate_damped_partials(times: np.ndarray, partials: Sequence[float], decay_seconds: float) -> np.ndarray:
    envelope = np.exp(-times / decay_seconds)
    return envelope * np.sum([np.sin(2 * np.pi * frequency * times) for frequency in partials], axis=0)


def _generate_siren(times: np.ndarray, rng: Generator) -> np.ndarray:
    sweep = np.sin(2 * np.pi * rng.uniform(0.5, 2.0) * times + rng.uniform(0, 6))
    return _generate_tone(rng.uniform(750, 1000) + rng.uniform(200, 350) * sweep, (1, 0.4, 0.3, 0.1))


def _generate_beep(times: np.ndarray, rng: Generator) -> np.ndarray:
    tone = _generate_tone(np.full_like(times, rng.uniform(900, 2000)))
    return tone * (times % rng.uniform(0.4, 0.8) < rng.uniform(0.1, 0.2))


def _generate_knock(times: np.ndarray, rng: Generator) -> np.ndarray:
    period = rng.uniform(0.15, 0.25)
    frequency = rng.uniform(180, 320)
    partials = (frequency, 2.3 * frequency, 3.9 * frequency)
    resonance = _generate_damped_partials(times % period, partials, rng.uniform(0.008, 0.016))
    return (resonance + rng.normal(size=times.size) * np.exp(-(times % period) / 0.003)) * (times // period % 6 < 3)


def _generate_bell(times: np.ndarray, rng: Generator) -> np.ndarray:
    frequency = rng.uniform(400, 800)
    partials = [frequency * ratio for ratio in (0.5, 1, 1.19, 1.5, 2, 2.74, 3.76, 5.4)]
    return _generate_damped_partials(times % rng.uniform(1.0, 1.8), partials, rng.uniform(0.3, 0.7))


def _generate_whistle(times: np.ndarray, rng: Generator) -> np.ndarray:
    trill = rng.uniform(60, 150) * np.sin(2 * np.pi * rng.uniform(20, 35) * times)
    tone = _generate_tone(rng.uniform(2500, 3500) + trill) + 0.05 * rng.normal(size=times.size)
    return tone * (times % rng.uniform(1.0, 1.5) < 0.8)


def _generate_buzzer(times: np.ndarray, rng: Generator) -> np.ndarray:
    return _generate_tone(np.full_like(times, rng.uniform(90, 200)), [order**-0.7 for order in range(1, 30)])


def _generate_telephone(times: np.ndarray, rng: Generator) -> np.ndarray:
    frequency = rng.uniform(900, 1300)
    frequencies = np.where(times * rng.uniform(12, 20) % 1 < 0.5, frequency, 1.28 * frequency)
    return _generate_tone(frequencies, (1, 0, 0.3)) * (times % rng.uniform(1.3, 1.8) < 1.0)


def _generate_drum(times: np.ndarray, rng: Generator) -> np.ndarray:
    time_since_onset = times % rng.uniform(0.35, 0.6)
    tone = _generate_tone(rng.uniform(50, 80) + 120 * np.exp(-time_since_onset / 0.03))
    noise = 0.25 * rng.normal(size=times.size) * np.exp(-time_since_onset / 0.05)
    return tone * np.exp(-time_since_onset / 0.12) + noise


SOUND_GENERATORS: dict[str, Callable[[np.ndarray, Generator], np.ndarray]] = {
    "siren": _generate_siren,
    "beep": _generate_beep,
    "knock": _generate_knock,
    "bell": _generate_bell,
    "whistle": _generate_whistle,
    "buzzer": _generate_buzzer,
    "telephone": _generate_telephone,
    "drum": _generate_drum,
}


def synthesize_waveform(sounds: Sequence[str], seconds: float, rng: Generator, overlap: float = 0.0) -> np.ndarray:
    """Concatenate `sounds` and add low-level noise. Consecutive sounds overlap by the fraction `overlap`."""
    segment_length = round(seconds * SAMPLING_RATE / (len(sounds) - overlap * (len(sounds) - 1)))
    times = np.arange(segment_length) / SAMPLING_RATE
    segments = [SOUND_GENERATORS[sound](times, rng) for sound in sounds]
    hop_length = round(times.size * (1 - overlap))
    waveform = np.zeros(hop_length * (len(segments) - 1) + times.size)
    for index, segment in enumerate(segments):
        start = index * hop_length
        waveform[start : start + segment_length] += rng.uniform(0.2, 0.8) * segment / np.abs(segment).max()
    waveform /= max(1.0, np.abs(waveform).max())
    return (waveform + 10 ** rng.uniform(-3.5, -2) * rng.normal(size=waveform.size)).astype(np.float32)
