"""Decodes an audio or video file with FFmpeg, and detects the corruption that FFmpeg ignores."""

import io
from collections.abc import Iterator
from itertools import groupby, islice
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np

from tad_eval.audio import ogg

AUDIO_SUFFIXES = frozenset(
    {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".m4a", ".aac", ".mp4", ".webm", ".mka", ".mkv"}
)
_TRUNCATED_ERROR = "damaged (the file ends before its audio does)"
_CORRUPT_ERROR = "damaged (part of it is missing or cannot be decoded)"

# A playlist must not make FFmpeg open another file or URL. Codec probing would dominate a WAV's decoding time.
_CONTAINER_OPTIONS = {"protocol_whitelist": "none", "max_probe_packets": "1"}
# An encoder that writes to a pipe cannot seek back to the size field, and leaves a placeholder at least this large.
_MIN_PLACEHOLDER_SIZE = 0x7F000000
# Headers are often wrong by a few bytes, and codecs trim or pad a little.
_TOLERANCE_BYTES = 128
_TOLERANCE_SECONDS = 0.25
_MAX_VORBIS_BLOCK_SIZE = 8192
# The largest gap between two frames' timestamps, by container. These demuxers resynchronize after corrupt data.
_MAX_GAP_SECONDS = {"flac": 0.001, "matroska": _TOLERANCE_SECONDS}
# Samples per block, over all channels. It bounds the decoder's memory.
_BLOCK_SAMPLES = 2**19


class DecodingError(Exception):
    """Its message completes "the clip is ..."."""


class Block(NamedTuple):
    # [frames, channels], float32
    samples: np.ndarray
    sampling_rate: int
    # Equal for the blocks of one continuous signal. It changes at each Ogg link and each change of sample format.
    segment_id: tuple[int, int] = (0, 0)

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sampling_rate


def decode_blocks(file: BinaryIO) -> Iterator[Block]:
    """Yield all the audio in `file`. The header's duration is not trusted: a streamed file has none, or an estimate."""
    # FFmpeg can decode the later links of a chained Ogg with the first one's codebooks, which gives noise.
    is_ogg = _read_at(file, 0, len(ogg.CAPTURE_PATTERN)) == ogg.CAPTURE_PATTERN
    links = map(io.BytesIO, ogg.split_links(_read_at(file, 0, -1))) if is_ogg else [file]
    try:
        for link_index, link in enumerate(links):
            yield from _decode_link(link, link_index)
    except ogg.TruncatedStreamError as error:
        raise DecodingError(_TRUNCATED_ERROR) from error
    except ogg.CorruptPageError as error:
        raise DecodingError(_CORRUPT_ERROR) from error


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Read without moving the file position, which FFmpeg depends on."""
    position = file.tell()
    file.seek(offset)
    content = file.read(size)
    file.seek(position)
    return content


def _decode_link(file: BinaryIO, link_index: int) -> Iterator[Block]:
    if _is_truncated(file):
        raise DecodingError(_TRUNCATED_ERROR)
    file.seek(0)
    # Without the file's name, FFmpeg determines the format from the content alone.
    reader: Any = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
    try:
        container = av.open(reader, "r", container_options=_CONTAINER_OPTIONS)
    except av.FFmpegError as error:
        raise DecodingError("undecodable (WAV, FLAC, Ogg, MP3, M4A, WebM and MP4 are read)") from error
    with container:
        stream: Any = container.streams.best("audio")
        if stream is None:
            raise DecodingError("without an audio track")
        header_seconds = _get_header_seconds(container, stream, file)
        decoded_seconds = 0.0
        decode = _DECODERS.get((container.format.name, stream.codec_context.name), _decode_stream)
        try:
            for block in decode(container, stream, link_index):
                decoded_seconds += block.seconds
                yield block
        except av.FFmpegError as error:
            raise DecodingError(_CORRUPT_ERROR) from error
    if decoded_seconds < header_seconds - _TOLERANCE_SECONDS:
        raise DecodingError(_TRUNCATED_ERROR)


def _decode_vorbis(container: Any, stream: Any, link_index: int) -> Iterator[Block]:
    """FFmpeg trims the padding of a short file wrongly, so trim it to the last page's granule position."""
    stream.codec_context.options = {"flags2": "+skip_manual"}
    pending = None
    frame_count = 0
    for block in _decode_stream(container, stream, link_index, priming_frames=1):
        frame_count += len(block.samples)
        if pending and len(block.samples) < _MAX_VORBIS_BLOCK_SIZE:  # the padding may span both blocks
            block = block._replace(samples=np.concatenate([pending.samples, block.samples]))
        elif pending:
            yield pending
        pending = block
    if pending:
        padding = frame_count - (stream.duration or 0)
        yield pending._replace(samples=pending.samples[:-padding]) if 0 < padding < _MAX_VORBIS_BLOCK_SIZE else pending


def _decode_pcm16(container: Any, stream: Any, link_index: int) -> Iterator[Block]:
    """Give the samples of `_decode_stream`, whose calls for each small frame take most of the time of such a file."""
    channel_count = stream.codec_context.channels
    frame_size = 2 * channel_count
    packets = container.demux(stream)
    chunks = (np.frombuffer(bytes(packet), "<i2", packet.size // frame_size * channel_count) for packet in packets)
    for samples in _concatenate_chunks(chunks):
        scaled_samples = samples * np.float32(2**-15)
        yield Block(scaled_samples.reshape(-1, channel_count), stream.codec_context.sample_rate, (link_index, 0))


# By container and codec. `_decode_stream` decodes all others.
_DECODERS = {("ogg", "vorbis"): _decode_vorbis, ("wav", "pcm_s16le"): _decode_pcm16}


def _decode_stream(container: Any, stream: Any, link_index: int, priming_frames: int = 0) -> Iterator[Block]:
    frames = islice(_decode_contiguous_frames(container, stream), priming_frames, None)
    segments = groupby(frames, lambda frame: (frame.sample_rate, frame.layout.nb_channels, frame.format.name))
    for segment_index, ((sampling_rate, channel_count, _), segment_frames) in enumerate(segments):
        # This only converts the samples to floats: the rate is left for soxr, as in the published scripts.
        converter = av.AudioResampler(format="flt")
        chunks = (converted.to_ndarray()[0] for frame in segment_frames for converted in converter.resample(frame))
        for samples in _concatenate_chunks(chunks):
            yield Block(samples.reshape(-1, channel_count), sampling_rate, (link_index, segment_index))


def _decode_contiguous_frames(container: Any, stream: Any) -> Iterator[Any]:
    max_gap_seconds = _MAX_GAP_SECONDS.get(container.format.name.partition(",")[0])
    previous_end = None
    for frame in container.decode(stream):
        if max_gap_seconds and frame.time is not None:
            if previous_end is not None and frame.time - previous_end > max_gap_seconds:
                raise DecodingError(_CORRUPT_ERROR)
            previous_end = frame.time + frame.samples / frame.sample_rate
        yield frame


def _concatenate_chunks(chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Join consecutive chunks into arrays of about `_BLOCK_SAMPLES` samples."""
    buffer = []
    sample_count = 0
    for chunk in chunks:
        buffer.append(chunk)
        sample_count += len(chunk)
        if sample_count >= _BLOCK_SAMPLES:
            yield np.concatenate(buffer)
            buffer = []
            sample_count = 0
    if sample_count:
        yield np.concatenate(buffer)


def _get_header_seconds(container: Any, stream: Any, file: BinaryIO) -> float:
    """Return the duration in the header, or 0 if FFmpeg only estimates it from the bit rate."""
    format_name = container.format.name.partition(",")[0]
    if format_name == "matroska":  # the container's duration is that of its longest track
        return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
    if format_name in ("flac", "mov") or (format_name == "mp3" and _has_frame_count(file)):
        return float((stream.duration or 0) * stream.time_base)
    return 0


def _has_frame_count(mp3_file: BinaryIO) -> bool:
    # An ID3 tag comes first, and stores its size as a synchsafe integer (seven bits a byte).
    header = _read_at(mp3_file, 0, 10)
    tag_size = 10 + sum(byte << 7 * index for index, byte in enumerate(header[9:5:-1]))
    first_frame = _read_at(mp3_file, tag_size if header.startswith(b"ID3") else 0, 64)
    return any(tag in first_frame for tag in (b"Xing", b"Info", b"VBRI"))


def _is_truncated(file: BinaryIO) -> bool:
    """Compare the file's size with the size field of a WAV or AIFF header."""
    header = _read_at(file, 0, 8)
    max_size = file.seek(0, io.SEEK_END) + _TOLERANCE_BYTES
    declared_size = int.from_bytes(header[4:], "little" if header.startswith(b"RIFF") else "big")
    return header.startswith((b"RIFF", b"FORM")) and max_size < declared_size < _MIN_PLACEHOLDER_SIZE
