"""Clip construction, validation and lookup in directories."""

import unicodedata

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from support import create_waveform

from tad_eval import TadError, limits
from tad_eval.audio.clip import Clip
from tad_eval.audio.directories import search_clips
from tad_eval.audio.validation import validate_clips


def create_tone(sampling_rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(sampling_rate) / sampling_rate)


@pytest.mark.parametrize(
    ("suffix", "subtype", "sampling_rate", "channel_count"),
    [
        ("wav", "PCM_16", 8000, 1),
        ("wav", "PCM_24", 96_000, 2),
        ("wav", "FLOAT", 44_100, 6),
        ("flac", None, 22_050, 2),
        ("ogg", None, 48_000, 2),
        ("mp3", None, 44_100, 1),
    ],
)
def test_every_format_decodes_to_the_same_waveform(suffix, subtype, sampling_rate, channel_count, tmp_path):
    file = tmp_path / f"café au lait.{suffix}"
    soundfile.write(file, np.tile(create_tone(sampling_rate)[:, None], channel_count), sampling_rate, subtype)
    decoded = Clip.from_file(file).decode(16_000)
    assert decoded.dtype == np.float32 and len(decoded) == 16_000
    assert np.abs(decoded - create_tone(16_000))[800:-800].max() < 0.03


@pytest.mark.parametrize(
    "convert",
    [
        lambda waveform: np.stack([2 * waveform, 0 * waveform]),
        lambda waveform: np.stack([waveform, waveform], 1),
        lambda waveform: (waveform * 32768).astype(np.int16),
        list,
    ],
)
def test_from_array_accepts_either_channel_axis_int16_and_lists(convert):
    decoded = Clip.from_array(convert(create_tone(8000)), 8000, "array").decode(16_000)
    assert np.abs(decoded - create_tone(16_000))[800:-800].max() < 1e-3


def test_validate_clips_reports_all_errors_at_once(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("not audio")
    for name, sample_count in {"short": 320, "long": 17_700, "tolerated": 17_500}.items():
        soundfile.write(tmp_path / f"{name}.wav", np.zeros(sample_count), 16_000)
    names = ["empty", "text", "short", "long", "tolerated", *(f"absent{index}" for index in range(7))]
    clips = [Clip.from_file(tmp_path / f"{name}.wav", name) for name in names]
    with pytest.raises(TadError) as error:
        validate_clips(clips, window_seconds=1, truncate=False)
    for expected in ("1 empty: empty", "read): text", "s): short", "window: long\n", "7 missing", "absent4 and 2 more"):
        assert expected in str(error.value)
    assert validate_clips(clips[3:5], window_seconds=1, truncate=True) == 1


def test_clip_over_the_duration_limit_has_an_error(tmp_path):
    soundfile.write(tmp_path / "long.flac", np.zeros(100 * (limits.MAX_CLIP_SECONDS + 1)), 100)
    assert "limit" in Clip.from_file(tmp_path / "long.flac").error


def test_decode_raises_if_the_file_changed(tmp_path):
    soundfile.write(tmp_path / "a.wav", create_waveform(), 16_000)
    clip = Clip.from_file(tmp_path / "a.wav")
    soundfile.write(tmp_path / "a.wav", create_waveform("bell"), 16_000)
    with pytest.raises(TadError, match="changed"):
        clip.decode(16_000)


def write_silent_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True, parents=True)
        soundfile.write(directory / name, np.zeros(800), 8000)


NAMING_SCHEMES = ["Y{}.wav", "{}.wav", "{}_30.wav", "test/{}_120.flac"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.dictionaries(
        st.text("Y_-a03", min_size=11, max_size=11), st.sampled_from(NAMING_SCHEMES), min_size=1, max_size=4
    )
)
def test_search_clips_matches_every_audiocaps_naming_scheme(tmp_path_factory, schemes):
    directory = tmp_path_factory.mktemp("clips")
    write_silent_files(directory, *(scheme.format(youtube_id) for youtube_id, scheme in schemes.items()))
    clips = search_clips(directory, [f"Y{youtube_id}" for youtube_id in schemes])
    assert [clip.source for clip in clips.values()] == [
        directory / scheme.format(youtube_id) for youtube_id, scheme in schemes.items()
    ]


def test_search_clips_raises_on_an_ambiguous_name(tmp_path):
    write_silent_files(tmp_path, "Yabcdefghijk.wav", "abcdefghijk_30.flac")
    with pytest.raises(TadError, match="1 clips match several files"):
        search_clips(tmp_path, ["Yabcdefghijk"])


def test_search_clips_matches_parent_directories_and_normalizes_unicode(tmp_path):
    write_silent_files(
        tmp_path,
        "compa/order/1.wav",
        "compa/attribute/1.wav",
        "compa/attribute/2.wav",
        unicodedata.normalize("NFD", "é.flac"),
    )
    clips = search_clips(tmp_path, ["order/1.wav", "order/2.wav", "audio/é.wav"])
    assert clips["order/1.wav"].source == tmp_path / "compa/order/1.wav"
    assert clips["order/2.wav"].error and not clips["audio/é.wav"].error
