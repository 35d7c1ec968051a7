"""Loads the clips of the Audio-Hallucination existence, order and attribute sets (Kuan and Lee, ICASSP 2025)."""

from collections.abc import Collection

from tad_eval.audio.clip import Clip
from tad_eval.audio.directories import search_clips
from tad_eval.benchmarks.loaders.archives import extract_archive
from tad_eval.errors import TadError

_BEAF_ARCHIVE = "kuanhuggingface/BEAF-Audio/BEAF_Audio.tar"


def beaf_clips(names: Collection[str]) -> dict[str, Clip]:
    return search_clips(extract_archive(_BEAF_ARCHIVE), names, is_published=True)


def compa_clips(names: Collection[str]) -> dict[str, Clip]:
    raise TadError("This task's data set has no audio. Download CompA's, and set --metadata audio_dir=DIR.")
