import functools
import io
import json
import os
import sys
import tarfile
import tempfile

_temporary_directory = tempfile.TemporaryDirectory(prefix="tad-eval-tests-")
os.environ["TAD_EVAL_CACHE"] = f"{_temporary_directory.name}/tad-eval"
os.environ["HF_DATASETS_CACHE"] = f"{_temporary_directory.name}/datasets"
os.environ["LM_HARNESS_CACHE_PATH"] = f"{_temporary_directory.name}/requests"
# Tests run two at a time, and thread pools that contend for cores slow each other tenfold.
os.environ["OMP_NUM_THREADS"] = "1"

import torch

# Triton reads this when it is imported, which transformers does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import lm_eval.evaluator
import pandas as pd
import pytest
import soundfile
import tiny_models
import transformers
from safetensors.torch import load_file, save_file
from support import create_waveform, run_command, write_json_lines
from unit_support import SHARED

from tad_eval.audio.references import encode_wav
from tad_eval.backends import local
from tad_eval.backends.local import LocalBackend
from tad_eval.benchmarks.builder import create_questions
from tad_eval.engine import runner_selection

REQUIRED_MODULES = {
    "voxtral": ["mistral_common"],
    "granite_speech": ["torchaudio", "peft"],
    "phi4_multimodal": ["peft"],
}
FALLBACK_LOGGERS = (runner_selection.log.name, local.log.name)
SOUNDS = ("siren", "bell", "beep", "knock", "drum", "buzzer")


def pytest_addoption(parser):
    parser.addoption("--small", action="store_true", help="without a GPU, run a subset of tests/gpu on the CPU")


@pytest.fixture(autouse=True)
def skip_environment_info(monkeypatch):
    """lm-eval would spend a second listing the installed packages after every run."""
    monkeypatch.setattr(lm_eval.evaluator, "add_env_info", lambda results: None)


@pytest.fixture(autouse=True)
def fail_on_unexpected_fallback(request, caplog):
    """After a fallback, a test would compare the eager runner with itself. The mark `allows_fallback` opts out."""
    yield
    if not request.node.get_closest_marker("allows_fallback") and "nemotron" not in request.node.name:
        records = caplog.get_records("call")
        assert not [record.message for record in records if record.name in FALLBACK_LOGGERS]


@pytest.fixture(autouse=True)
def skip_figure_rendering(request, monkeypatch):
    """Rendering takes most of a small report's time. The mark `renders_figures` opts out."""
    if not request.node.get_closest_marker("renders_figures"):
        monkeypatch.setattr(
            "tad_eval.reports.rendering.figures.render_figure", lambda draw: dict.fromkeys(("pdf", "svg", "png"), b"")
        )
        monkeypatch.setattr("tad_eval.reports.rendering.page._MIN_FIGURES_PER_PROCESS", 10**6)


@pytest.fixture(scope="session")
def create_tiny_checkpoint(tmp_path_factory):
    @functools.cache
    def create_checkpoint(family, seed=0):
        for module in REQUIRED_MODULES.get(family, ()):
            pytest.importorskip(module, reason=f"{family} needs the extra that installs {module}")
        return str(tiny_models.save_checkpoint(family, tmp_path_factory.mktemp(family), seed))

    return create_checkpoint


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A tiny Qwen2-Audio whose first token is often Yes or No, and often neither."""
    directory = tiny_models.save_checkpoint("qwen2_audio", tmp_path_factory.mktemp("tiny_checkpoint"))
    weights = load_file(directory / "model.safetensors")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    (lm_head,) = (tensor for name, tensor in weights.items() if name.endswith("lm_head.weight"))
    for yes, no in (("Yes", "No"), (" yes", " no")):
        (yes_id,) = tokenizer.encode(yes)
        (no_id,) = tokenizer.encode(no)
        lm_head[yes_id] *= 5
        lm_head[no_id] = -lm_head[yes_id]
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    return str(directory)


@pytest.fixture
def model(tiny_checkpoint):
    return LocalBackend({"pretrained": tiny_checkpoint})


def write_questions(directory):
    for sound in SOUNDS:
        soundfile.write(directory / f"{sound}.wav", create_waveform(sound), 16_000)
    rows = create_questions({f"{sound}.wav": [sound] for sound in SOUNDS}, "random", 0)[::3]
    records = [
        {"audio": row.audio, "question": row.question, "answer": row.label, "object": row.object} for row in rows
    ]
    return write_json_lines(directory / "questions.jsonl", records)


@pytest.fixture
def questions(tmp_path):
    return write_questions(tmp_path)


def write_choice_sets(root, audio):
    """Write MMAU, MMAR and SAKURA in the Hub's layouts. Each question asks for its clip's sound."""
    mmau = []
    mmar = []
    sakura = []
    for index, (sound, clip) in enumerate(audio.items()):
        options = ["rain", "wind"]
        options.insert(index % 3, sound)
        upper = [f"({letter}) {option}" for letter, option in zip("ABC", options, strict=True)]
        lower = [option.lower() for option in upper]
        attributes = {"task": "sound", "difficulty": "easy", "modality": "sound", "category": "all"}
        attributes["sub-category"] = sound
        question_fields = {"instruction": "Which is it?", "choices": upper, "answer": upper[index % 3]}
        other_attributes = json.dumps(attributes | {"id": sound})
        mmau.append({"context": clip | {"path": None}, "other_attributes": other_attributes} | question_fields)
        mmar.append({"id": sound, "audio_path": f"./audio/{sound}.wav", "question": "Which is it?"} | attributes)
        mmar[-1] |= {"choices": options, "answer": sound}
        sakura.append({"audio": clip, "file": f"{sound}.wav"})
        for hop in ("single", "multi"):
            sakura[-1] |= {f"{hop}_instruction": " ".join([f"{hop}?", *lower]), f"{hop}_answer": lower[index % 3]}
    datasets = {f"SLLM-multi-hop/{track}QA": sakura for track in ("Animal", "Emotion", "Gender", "Language")}
    for name, rows in (datasets | {"gamma-lab-umd/MMAU-test-mini": mmau, "BoJack/MMAR": mmar}).items():
        (root / name).mkdir(parents=True)
        pd.DataFrame(rows).to_parquet(root / name / "test.parquet")
    with tarfile.open(root / "BoJack/MMAR/mmar-audio.tar.gz", "w:gz") as archive:
        for sound, clip in audio.items():
            member = tarfile.TarInfo(f"audio/{sound}.wav")
            member.size = len(clip["bytes"])
            archive.addfile(member, io.BytesIO(clip["bytes"]))


@pytest.fixture(scope="session")
def small_hub(tmp_path_factory):
    """Local data sets with the ids and columns of the real ones. The popular split's first label is wrong."""
    root = tmp_path_factory.mktemp("hub")

    def write_parquet(path, rows):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows).to_parquet(root / path)

    labels = {f"Y{sound:_<11}": [sound] for sound in SOUNDS}
    audio = {
        name: {"bytes": encode_wav(create_waveform(sounds[0]), 16_000), "path": f"{name}.wav"}
        for name, sounds in labels.items()
    }
    write_parquet(
        "kuanhuggingface/audiocaps_hallucination/test.parquet",
        [
            {"audio": audio[name], "youtube_id": name, "label": sounds, "caption": [f"A {sounds[0]}.", "A man talks."]}
            for name, sounds in labels.items()
        ],
    )
    write_choice_sets(root, dict(zip(SOUNDS, audio.values(), strict=True)))
    for sampling in ("random", "popular", "adversarial"):
        rows = [
            {
                "entry_id": row.id,
                "audio_index": row.audio,
                "prompt_text": row.question,
                "object": row.object,
                "label": row.label.title(),
            }
            for row in create_questions(labels, sampling, 0)
        ]
        rows[0]["label"] = "No" if sampling == "popular" else "Yes"
        write_parquet(f"kuanhuggingface/AudioHallucination_AudioCaps-{sampling.title()}/test.parquet", rows)

    card = "---\nconfigs:\n- config_name: clotho_aqa\n  data_files:\n"
    for split, clips in {"test": list(audio.values())[:2], "val": list(audio.values())[2:4]}.items():
        rows = [
            {"audio": clip, "question": f"Is it {answer}?", "answer": answer}
            for clip in clips
            for answer in ("yes", "no")
        ]
        write_parquet(f"lmms-lab-audio/ClothoAQA/{split}.parquet", rows)
        card += f"  - {{split: clotho_aqa_{split}_filtered, path: {split}.parquet}}\n"
    (root / "lmms-lab-audio/ClothoAQA/README.md").write_text(card + "---\n")
    return root


@pytest.fixture
def in_small_hub(small_hub, monkeypatch):
    monkeypatch.chdir(small_hub)
    return small_hub


@pytest.fixture(scope="session")
def listener_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("listener")
    run_command(sys.executable, SHARED / "tools/make_listener.py", directory)
    return str(directory)


@pytest.fixture(scope="session")
def all_questions_hub(tmp_path_factory):
    """The released questions in full, without audio."""
    root = tmp_path_factory.mktemp("released")
    for sampling in ("random", "popular", "adversarial"):
        directory = root / f"kuanhuggingface/AudioHallucination_AudioCaps-{sampling.title()}"
        directory.mkdir(parents=True)
        (directory / "test.parquet").write_bytes(
            (SHARED / f"data/audiocaps_hallucination/{sampling}.parquet").read_bytes()
        )
    return root
