"""A file is decoded completely, or its clip has an error."""

import io
import tracemalloc
from unittest.mock import Mock

import av
import numpy as np
import pytest
import soundfile
import soxr
from unit_support import SHARED, needs_shared

from tad_eval.audio import decoding
from tad_eval.audio.clip import Clip

SAMPLING_RATE = 48_000


def create_sweep(seconds, sampling_rate=SAMPLING_RATE):
    """Return an aperiodic signal. Its silent start biases a duration estimate from a variable bit rate."""
    times = np.arange(round(seconds * sampling_rate)) / sampling_rate
    return (0.4 * np.sin(2 * np.pi * (200 + 60 * times) * times) * (times > seconds / 5)).astype(np.float32)


class UnseekableStream(io.BytesIO):
    def seekable(self):
        return False


def encode_with_ffmpeg(samples, container, codec, is_streamed=False, has_video=False, **options):
    file = UnseekableStream() if is_streamed else io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        video_stream = output.add_stream("mpeg4", rate=1, width=16, height=16) if has_video else None
        stream = output.add_stream(codec, rate=SAMPLING_RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = SAMPLING_RATE
        frame.pts = 0
        if video_stream:
            output.mux([*video_stream.encode(av.VideoFrame(16, 16, "yuv420p")), *video_stream.encode()])
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def encode_with_libsndfile(samples, sampling_rate=SAMPLING_RATE, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, sampling_rate, **options)
    return file.getvalue()


@pytest.fixture
def load_clip(tmp_path):
    def load_content(content):
        (tmp_path / "clip").write_bytes(content)
        return Clip.from_file(tmp_path / "clip")

    return load_content


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp3", "libmp3lame"), ("flac", "flac"), ("wav", "pcm_s16le"), ("webm", "libopus"), ("ogg", "libopus")],
)
def test_file_is_decoded_completely_with_or_without_a_duration_header(container, codec, is_streamed, load_clip):
    waveform = load_clip(encode_with_ffmpeg(create_sweep(6), container, codec, is_streamed)).decode(SAMPLING_RATE)
    assert len(waveform) / SAMPLING_RATE == pytest.approx(6, abs=0.06)
    assert waveform[-SAMPLING_RATE:].std() == pytest.approx(create_sweep(6)[-SAMPLING_RATE:].std(), rel=0.1)


@pytest.mark.parametrize("has_video", [False, True])
def test_mp4_audio_track_is_decoded(has_video, load_clip):
    waveform = load_clip(encode_with_ffmpeg(create_sweep(3), "mp4", "aac", has_video=has_video)).decode(SAMPLING_RATE)
    assert np.abs(waveform[: 3 * SAMPLING_RATE] - create_sweep(3)).mean() < 0.01


def test_chained_ogg_equals_the_concatenation_of_its_links(load_clip):
    link_formats = [(SAMPLING_RATE, 1, 0.1), (SAMPLING_RATE, 1, 0.9), (16_000, 2, 0.5)]
    links = [
        encode_with_libsndfile(
            np.tile(create_sweep(2, sampling_rate)[:, None], channel_count),
            sampling_rate,
            format="OGG",
            compression_level=level,
        )
        for sampling_rate, channel_count, level in link_formats
    ]
    expected = np.concatenate([load_clip(link).decode(16_000) for link in links])
    assert len(expected) == 6 * 16_000 and np.array_equal(load_clip(b"".join(links)).decode(16_000), expected)


@pytest.mark.parametrize("seconds", [0.3, 1, 5.01])
@pytest.mark.parametrize("file_format", ["WAV", "AIFF", "FLAC", "OGG", "MP3"])
def test_samples_match_libsndfile(file_format, seconds, load_clip):
    content = encode_with_libsndfile(
        np.stack([create_sweep(seconds, 22_050), 0.5 * create_sweep(seconds, 22_050)], 1), 22_050, format=file_format
    )
    expected = soundfile.read(io.BytesIO(content), dtype="float32")[0].mean(1)
    np.testing.assert_allclose(load_clip(content).decode(22_050), expected, atol=5e-6)


@pytest.mark.parametrize("channel_count", [1, 2, 3])
@pytest.mark.parametrize("dropped_byte_count", [0, 1, 3])
def test_pcm16_samples_equal_those_of_ffmpegs_decoder(channel_count, dropped_byte_count, load_clip, monkeypatch):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, (300_001, channel_count), np.int16)
    content = encode_with_libsndfile(samples, format="WAV")
    clip = load_clip(content[: len(content) - dropped_byte_count])
    actual = clip.decode(16_000)
    monkeypatch.setattr(decoding, "_DECODERS", {})
    assert np.array_equal(actual, clip.decode(16_000))


@pytest.mark.parametrize("file_format", ["WAV", "AIFF", "FLAC", "OGG", "MP3", "opus", "m4a", "webm"])
@pytest.mark.parametrize("kept_fraction", [0.5, 0.83])
def test_truncated_file_has_an_error(file_format, kept_fraction, load_clip):
    ffmpeg_formats = {"opus": ("ogg", "libopus"), "m4a": ("mp4", "aac"), "webm": ("webm", "libopus")}
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, 4 * SAMPLING_RATE).astype(np.float32)
    content = (
        encode_with_ffmpeg(samples, *ffmpeg_formats[file_format])
        if file_format in ffmpeg_formats
        else encode_with_libsndfile(samples, format=file_format)
    )
    # An MP4's index is at its end, and without it nothing can be read.
    assert load_clip(content[: int(kept_fraction * len(content))]).error.startswith(("damaged", "undecodable"))


def test_ogg_truncated_at_a_page_boundary_has_an_error(load_clip):
    content = encode_with_libsndfile(np.random.default_rng(0).uniform(-0.3, 0.3, 4 * SAMPLING_RATE), format="OGG")
    assert load_clip(content[: content.rindex(b"OggS")]).error.startswith("damaged")


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(("container", "codec"), [("ogg", "libopus"), ("flac", "flac"), ("webm", "libopus")])
def test_zeroed_byte_range_has_an_error(container, codec, is_streamed, load_clip):
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, 12 * SAMPLING_RATE).astype(np.float32)
    content = bytearray(encode_with_ffmpeg(samples, container, codec, is_streamed))
    start = len(content) // 4
    size = len(content) // 8 if container == "webm" else 40
    content[start : start + size] = bytes(size)
    assert load_clip(content).error.startswith("damaged")


def test_missing_ogg_page_has_an_error(load_clip):
    pages = encode_with_libsndfile(np.random.default_rng(0).uniform(-0.3, 0.3, 4 * SAMPLING_RATE), format="OGG").split(
        b"OggS"
    )
    del pages[len(pages) // 2]
    assert load_clip(b"OggS".join(pages)).error.startswith("damaged")


@pytest.mark.parametrize("file_format", ["WAV", "OGG"])
def test_block_size_does_not_change_the_samples(file_format, load_clip, monkeypatch):
    clip = load_clip(encode_with_libsndfile(np.stack([create_sweep(3), 0.5 * create_sweep(3)], 1), format=file_format))
    expected = soxr.resample(clip.decode(SAMPLING_RATE), SAMPLING_RATE, 16_000)
    monkeypatch.setattr(decoding, "_BLOCK_SAMPLES", 30_000)
    assert np.array_equal(clip.decode(16_000), expected)
    assert np.array_equal(clip.decode(16_000, max_samples=20_000), expected[:20_000])


def test_decoding_memory_is_bounded_by_the_output_size(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_SAMPLES", 2**16)
    soundfile.write(tmp_path / "four_channels.wav", np.tile(create_sweep(20)[:, None], 4), SAMPLING_RATE)
    tracemalloc.start()
    try:
        waveform = Clip.from_file(tmp_path / "four_channels.wav").decode(16_000)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(waveform) == 20 * 16_000 and peak_bytes < 3 * waveform.nbytes


@pytest.mark.parametrize(
    ("samples", "expected_error"),
    [
        (create_sweep(1) * 32_768, "far outside"),
        (np.stack([create_sweep(1), -create_sweep(1)], 1), "cancel"),
        (np.where(create_sweep(1) > 0.39, np.nan, create_sweep(1)), "non-finite"),
    ],
)
def test_invalid_samples_have_an_error(samples, expected_error, load_clip):
    assert expected_error in load_clip(encode_with_libsndfile(samples, format="WAV", subtype="FLOAT")).error
    assert expected_error in Clip.from_array(samples, SAMPLING_RATE, "array").error


@pytest.mark.parametrize(
    "samples", [create_sweep(1) * 5, np.stack([create_sweep(1), 0 * create_sweep(1)], 1), np.zeros((SAMPLING_RATE, 2))]
)
def test_high_amplitude_one_silent_channel_and_silence_are_valid(samples, load_clip):
    assert load_clip(encode_with_libsndfile(samples, format="WAV", subtype="FLOAT")).error is None


def test_playlist_does_not_open_another_file(load_clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", create_sweep(1), SAMPLING_RATE)
    assert load_clip(b"ffconcat version 1.0\nfile other.wav\n").error


@needs_shared
def test_durations_of_real_files_with_unreliable_headers():
    durations = {"streamed.mp3": 7, "chained.ogg": 10, "overestimate.mp3": 5.5, "streamed.flac": 5, "dog.m4a": 5}
    for name, seconds in durations.items():
        assert Clip.from_file(SHARED / "faults/audio" / name).seconds == pytest.approx(seconds, abs=0.05)


@pytest.mark.parametrize(("seconds", "expected_decode_count"), [(1.234, 1), (0.001, 2)])
def test_a_published_clip_is_inspected_again_only_if_it_is_invalid(
    seconds, expected_decode_count, tmp_path, monkeypatch
):
    monkeypatch.setenv("TAD_EVAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(decoding, "decode_blocks", Mock(wraps=decoding.decode_blocks))
    (tmp_path / "clip").write_bytes(encode_with_libsndfile(create_sweep(seconds), format="WAV"))
    clips = []
    for _ in range(2):
        monkeypatch.setattr("tad_eval.audio.clip._INSPECTION_CACHE", {})
        clips.append(Clip.from_file(tmp_path / "clip", is_published=True))
    assert repr(clips[0]) == repr(clips[1]) and decoding.decode_blocks.call_count == expected_decode_count
