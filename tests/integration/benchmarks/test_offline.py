"""Every task runs offline after its first download."""

import os
import shutil
import sys
import tarfile

import pandas as pd
import pytest
from stub_hub import serve_hub
from support import create_waveform, run_command, write_json_lines

from tad_eval.audio.references import encode_wav

pytestmark = pytest.mark.slow

# Runs in a subprocess, since the Hub's libraries read the environment at import time.
LOAD_SCRIPT = """
import sys
import datasets
from tad_eval.console import configure_logging
from tad_eval.harness.loading import load_tasks

datasets.config.USE_PARQUET_EXPORT = False  # the export is on another host
configure_logging()
for with_audio in eval(sys.argv[1]):
    for name, task in load_tasks(sys.argv[2:], {"questions": "lab/set"}, ".", with_audio=with_audio)["tasks"].items():
        names = {row.audio for row in task.benchmark.questions}
        clips = task.benchmark.load_clips(names, None).values() if with_audio else []
        print(name, task.benchmark.compute_fingerprint(), sorted(clip.id for clip in clips))
"""


@pytest.fixture
def hub_root(small_hub, tmp_path):
    root = shutil.copytree(small_hub, tmp_path / "hub")
    (audio_file := tmp_path / "a.wav").write_bytes(encode_wav(create_waveform(), 16_000))
    rows = {
        "kuanhuggingface/Audio-Hallucination_Object-Existence_AudioCaps-ESC50-VocalSound": {"audio": "a.wav"},
        "lab/set": {"audio": {"bytes": audio_file.read_bytes(), "path": "a.wav"}},
    }
    for name in (*rows, "kuanhuggingface/BEAF-Audio"):
        (root / name).mkdir(parents=True)
    for name, row in rows.items():
        row |= {"entry_id": 0, "query": "Is it?", "ground_truth": "Yes"}
        pd.DataFrame([row]).to_parquet(root / name / "test.parquet")
    with tarfile.open(root / "kuanhuggingface/BEAF-Audio/BEAF_Audio.tar", "w") as archive:
        archive.add(audio_file, "a.wav")
    return root


def run_load_script(directory, endpoint, with_audio, tasks, **extra_variables):
    cache_directories = {
        "HF_HOME": directory / "hf",
        "HF_DATASETS_CACHE": directory / "datasets",
        "TAD_EVAL_CACHE": directory / "tad-eval",
    }
    hub_flags = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
    endpoint_variables = {"HF_ENDPOINT": endpoint, "HF_HUB_ETAG_TIMEOUT": "10"}
    env = (
        os.environ
        | {name: str(path) for name, path in cache_directories.items()}
        | hub_flags
        | endpoint_variables
        | extra_variables
    )
    return run_command(sys.executable, "-c", LOAD_SCRIPT, with_audio, *tasks, env=env, cwd=directory)


def test_download_size_is_logged_once_and_tasks_then_load_offline(hub_root, tmp_path):
    tasks = ["audiocaps_hall_popular", "clotho_aqa", "audio_hall_existence", "audio_yesno"]
    with serve_hub(hub_root) as endpoint:
        online = run_load_script(tmp_path, endpoint, [True, True], tasks)
    size = sum(file.stat().st_size for file in hub_root.glob("lmms-lab-audio/ClothoAQA/*.parquet"))
    assert online.stderr.count(f"Downloading {size / 1000:.1f}kB from lmms-lab-audio/ClothoAQA") == 1
    assert online.stderr.count("B from ") == 7 and "unusable" not in online.stdout

    # The server is stopped, and HF_HUB_OFFLINE is not set.
    lines = online.stdout.splitlines()[: len(tasks)]
    without_audio = [f"{line.partition('[')[0]}[]" for line in lines]
    assert run_load_script(tmp_path, endpoint, [True, False], tasks).stdout.splitlines() == lines + without_audio


def test_clotho_questions_without_audio_are_cached(hub_root, tmp_path):
    with serve_hub(hub_root) as endpoint:
        online = run_load_script(tmp_path, endpoint, [False], ["clotho_aqa"])
    assert "B from " not in online.stderr
    assert run_load_script(tmp_path, endpoint, [False], ["clotho_aqa"], HF_HUB_OFFLINE="1").stdout == online.stdout


def test_a_task_that_selects_data_files_loads_offline(tmp_path):
    audio = {"bytes": encode_wav(create_waveform(), 16_000), "path": "a.wav"}
    for subset, label in {"present_sound": "Yes", "mismatch_query": "No"}.items():
        (directory := tmp_path / "hub/zhaozhao09/HalluAudio/sound_subset" / subset).mkdir(parents=True)
        pd.DataFrame([{"audio": audio, "prompt": subset, "reference": label}]).to_parquet(directory / "data.parquet")
    with serve_hub(tmp_path / "hub") as endpoint:
        online = run_load_script(tmp_path, endpoint, [True], ["halluaudio_presence"]).stdout
    assert online.startswith("halluaudio_presence ") and "unusable" not in online
    assert run_load_script(tmp_path, endpoint, [True], ["halluaudio_presence"]).stdout == online


def test_task_file_loads_audio_files_from_its_repository(tmp_path):
    row = {"question": "Is it?", "answer": "yes"}
    for name, (table, column) in {
        "with_metadata": ("metadata.jsonl", "file_name"),
        "with_paths": ("train.jsonl", "audio"),
    }.items():
        (repository := tmp_path / "hub/lab" / name).mkdir(parents=True)
        (repository / "a.wav").write_bytes(encode_wav(create_waveform(), 16_000))
        write_json_lines(repository / table, [row | {column: "a.wav"}])
        keys = f"dataset_path: lab/{name}\ntest_split: train\ndoc_to_audio: audio\ndoc_to_target: answer"
        (tmp_path / f"{name}.yaml").write_text(f"include: _yes_no_base\ntask: {name}\n{keys}")
    with serve_hub(tmp_path / "hub") as endpoint:
        online = run_load_script(tmp_path, endpoint, [True], ["with_metadata", "with_paths"]).stdout
    assert len({line.partition(" ")[2] for line in online.splitlines()}) == 1 and "unusable" not in online
    assert run_load_script(tmp_path, endpoint, [True], ["with_metadata", "with_paths"]).stdout == online
