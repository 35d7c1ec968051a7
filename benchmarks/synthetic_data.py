"""Writes data sets with the ids, columns and sizes of AudioCaps-Hallucination, for timing without a download."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from tad_eval.audio.references import encode_wav
from tad_eval.benchmarks.builder import create_questions

_SAMPLING_RATE = 22_050
_SOUNDS = ["".join(letters) for letters in product("bdfgklmp", "aeiou", "bdgkpz")]


def write_audiocaps(root: Path, clip_count: int) -> None:
    """As in the real set, most clips last 10 s and have about three sounds, of which a few are far the most common."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, len(_SOUNDS) + 1)
    labels = {
        f"Y{index:011}": rng.choice(_SOUNDS, 1 + rng.poisson(2.2), False, frequencies / frequencies.sum()).tolist()
        for index in range(clip_count)
    }
    clips = []
    for name, sounds in labels.items():
        seconds = 10 if rng.random() < 0.85 else rng.uniform(3, 10)
        waveform = rng.random(round(seconds * _SAMPLING_RATE), np.float32) - 0.5
        audio = {"bytes": encode_wav(waveform, _SAMPLING_RATE), "path": f"{name}.wav"}
        clips.append({"audio": audio, "youtube_id": name, "label": sounds, "caption": [f"A {sounds[0]}."]})
    _write_rows(root / "kuanhuggingface/audiocaps_hallucination", clips)
    for sampling in ("random", "popular", "adversarial"):
        rows = [
            {"entry_id": row.id, "audio_index": row.audio, "prompt_text": row.question}
            | {"object": row.object, "label": row.label.title()}
            for row in create_questions(labels, sampling, 0)
        ]
        _write_rows(root / f"kuanhuggingface/AudioHallucination_AudioCaps-{sampling.title()}", rows)


def _write_rows(directory: Path, rows: list[dict]) -> None:
    directory.mkdir(parents=True)
    pd.DataFrame(rows).to_parquet(directory / "test.parquet", row_group_size=100 if "audio" in rows[0] else None)
