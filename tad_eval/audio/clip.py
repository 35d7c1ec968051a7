"""An audio clip: identified by its content hash, validated once, and decoded on demand."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
import soxr
from numpy.typing import ArrayLike

from tad_eval import fingerprints, limits
from tad_eval.audio import decoding, durations
from tad_eval.audio.decoding import Block
from tad_eval.errors import TadError

log = logging.getLogger(__name__)

# A clip's `error` completes "the clip is ...". Results store it in `skipped_clips`.
MISSING_FILE_ERROR = "missing or unreadable"
_CANCELLATION_ERROR = "made of channels that cancel when averaged (invert one, or keep only one)"
# Mixtures that are saved as floats can exceed 1, but not by 30 dB.
_MAX_AMPLITUDE = 32
# The mean of n independent channels has 1/n of their power. Below this fraction of that, the channels cancel.
_MIN_DOWNMIX_ENERGY_RATIO = 0.01
# Each content hash's duration and error, since several tasks and prompts use the same clips.
_INSPECTION_CACHE: dict[str, tuple[float, str | None]] = {}


@dataclass(frozen=True, slots=True)
class Clip:
    """Clips with equal content are equal. An invalid clip has an `error`, which `validate_clips` reports."""

    id: str
    name: str = field(compare=False)
    seconds: float = field(default=0.0, compare=False)
    # A file, samples with their rate, or a function from a sampling rate to the waveform.
    source: Path | tuple[np.ndarray, int] | Callable[[int], np.ndarray] | None = field(
        default=None, compare=False, repr=False
    )
    error: str | None = field(default=None, compare=False)

    def __hash__(self) -> int:
        return hash(self.id)

    @classmethod
    def from_error(cls, name: str, error: str) -> Self:
        return cls(f"unusable:{name}", name, error=error)

    @classmethod
    def from_file(cls, path: Path, name: str | None = None, is_published: bool = False) -> Self:
        """With `is_published`, the clip belongs to a published benchmark, and cancelling channels are only logged."""
        name = name or str(path)
        try:
            if path.stat().st_size > limits.MAX_CLIP_BYTES:
                return cls.from_error(name, f"over the limit of {limits.MAX_CLIP_BYTES // 2**30} GiB")
            clip_id = fingerprints.hash_file(path)
        except (OSError, ValueError):
            return cls.from_error(name, MISSING_FILE_ERROR)
        if clip_id not in _INSPECTION_CACHE:
            _INSPECTION_CACHE[clip_id] = _inspect_published_file(path, clip_id) if is_published else _inspect_file(path)
        seconds, error = _INSPECTION_CACHE[clip_id]
        if error == _CANCELLATION_ERROR and is_published:
            log.warning("The channels of %s cancel. They are still averaged, to match the published scores.", name)
        elif error:
            return cls.from_error(name, error)
        return cls(clip_id, name, seconds, path)

    @classmethod
    def from_array(cls, array: ArrayLike, sampling_rate: int, name: str) -> Self:
        samples = np.asarray(array)
        if samples.ndim not in (1, 2) or samples.dtype.kind not in "fi":
            return cls.from_error(name, "not a one- or two-dimensional array of samples")
        if samples.dtype.kind == "i":
            if samples.dtype.itemsize > 2 and 0 < np.abs(samples).max(initial=0) <= 2**15:
                return cls.from_error(name, "made of integers of unknown scale (give int16, or floats from -1 to 1)")
            samples = samples / -float(np.iinfo(samples.dtype).min)
        channels = samples[:, None] if samples.ndim == 1 else samples
        channels = channels.T if channels.shape[0] < channels.shape[1] else channels
        seconds, error = _inspect_blocks([Block(channels, sampling_rate)] if samples.size else [])
        if error:
            return cls.from_error(name, error)
        waveform = _downmix_channels(channels).astype(np.float32, copy=False)
        clip_id = f"{fingerprints.hash_bytes(waveform.tobytes())}@{sampling_rate}"
        return cls(clip_id, name, seconds, (waveform, sampling_rate))

    def decode(self, sampling_rate: int, max_samples: int | None = None) -> np.ndarray:
        """Return a mono float32 waveform. The mean downmix and soxr's default quality match the published scripts."""
        assert self.source is not None, "validate_clips rejects a clip with an error before it is decoded"
        if callable(self.source):
            return self.source(sampling_rate)[:max_samples]
        if not isinstance(self.source, Path):
            waveform, source_rate = self.source
            if source_rate == sampling_rate:
                return waveform[:max_samples].copy()
            return soxr.resample(waveform, source_rate, sampling_rate)[:max_samples]
        if fingerprints.hash_file(self.source) != self.id:
            raise TadError(f"Clip {self.name} changed during the run. Run again.")
        # Growing one buffer in place takes half the peak memory of concatenating the blocks.
        buffer = bytearray()
        with self.source.open("rb") as file:
            for block in _resample_blocks(decoding.decode_blocks(file), sampling_rate):
                buffer += block.data
                if max_samples is not None and len(buffer) >= max_samples * block.itemsize:
                    break
        return np.frombuffer(buffer, np.float32)[:max_samples]


def _resample_blocks(blocks: Iterable[Block], target_rate: int) -> Iterator[np.ndarray]:
    """Downmix and resample one block at a time. The samples equal those of one `soxr.resample` call per segment."""
    for (_, source_rate), segment in groupby(blocks, lambda block: (block.segment_id, block.sampling_rate)):
        waveforms = (_downmix_channels(block.samples) for block in segment)
        if source_rate == target_rate:
            yield from waveforms
        else:
            resampler = soxr.ResampleStream(source_rate, target_rate, num_channels=1)
            yield from map(resampler.resample_chunk, waveforms)
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _inspect_published_file(path: Path, clip_id: str) -> tuple[float, str | None]:
    """Every run on a benchmark has the same clips, so a valid one is decoded only in the first."""
    if stored_seconds := durations.read_duration(clip_id):
        return stored_seconds, None
    seconds, error = _inspect_file(path)
    if error is None:
        durations.write_duration(clip_id, seconds)
    return seconds, error


def _inspect_file(path: Path) -> tuple[float, str | None]:
    try:
        with path.open("rb") as file:
            return _inspect_blocks(decoding.decode_blocks(file) if path.stat().st_size else [])
    except decoding.DecodingError as error:
        return 0, str(error)


def _downmix_channels(channels: np.ndarray) -> np.ndarray:
    if channels.shape[1] == 1:
        return np.ascontiguousarray(channels[:, 0])
    return np.einsum("fc->f", channels) / channels.shape[1]  # mean() is slow along a short axis


def _compute_energy(samples: np.ndarray) -> float:
    return float(np.einsum("i,i", samples.ravel(), samples.ravel()))


def _inspect_blocks(blocks: Iterable[Block]) -> tuple[float, str | None]:
    """Return the duration in seconds and the error, if any, holding one block in memory at a time."""
    seconds = 0.0
    has_cancellation = False
    for (_, sampling_rate), segment in groupby(blocks, lambda block: (block.segment_id, block.sampling_rate)):
        frame_count = 0
        downmix_energy = independent_energy = 0.0
        for samples, *_ in segment:
            frame_count += len(samples)
            if seconds + frame_count / sampling_rate > limits.MAX_CLIP_SECONDS:
                return 0, f"over the limit of {limits.MAX_CLIP_SECONDS // 60} minutes"
            peak = np.maximum(samples.max(initial=0), -samples.min(initial=0))
            if not np.isfinite(peak):
                return 0, "with non-finite samples (NaN or infinity)"
            if peak > _MAX_AMPLITUDE:
                return 0, "with float samples far outside -1 to 1 (divide 16-bit values by 32,768)"
            if (channel_count := samples.shape[1]) > 1:
                downmix_energy += _compute_energy(_downmix_channels(samples))
                independent_energy += _compute_energy(samples) / channel_count**2
        seconds += frame_count / sampling_rate
        has_cancellation |= downmix_energy < _MIN_DOWNMIX_ENERGY_RATIO * independent_energy
    if seconds == 0:
        return 0, "empty"
    if seconds < limits.MIN_CLIP_SECONDS:
        return seconds, f"too short to give one audio token (under {limits.MIN_CLIP_SECONDS} s)"
    return seconds, _CANCELLATION_ERROR if has_cancellation else None
