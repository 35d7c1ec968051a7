"""Helpers that several test modules use."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import lm_eval
import numpy as np
import pytest
import soundfile
import torch
from lm_eval.tasks import TaskManager

from tad_eval.audio.clip import Clip
from tad_eval.audio.synthesis import SAMPLING_RATE, synthesize_waveform
from tad_eval.backends.generation import generate_responses
from tad_eval.cli import main
from tad_eval.engine.memory import MemoryPlanner
from tad_eval.engine.request import Context, Example, Request, Sampling, SamplingParams
from tad_eval.methods.registry import MethodRegistry

EVIDENCE_FIELDS = ("margin", "margin_audio", "margin_silent", "delta", "p_no")
# On a CPU, Triton's kernels run in its interpreter.
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def parse_method(setting):
    return MethodRegistry().create_methods([setting])[0]


def create_waveform(sound="siren", seconds=0.5, seed=0):
    return synthesize_waveform([sound], seconds, np.random.default_rng(seed))


def create_clip(sound="siren", seconds=0.5, seed=0):
    return Clip.from_array(create_waveform(sound, seconds, seed), SAMPLING_RATE, sound)


def create_changing_clip(directory):
    """Return a clip that passes validation and then fails to load. It is the longest, so it is scheduled last."""
    soundfile.write(directory / "changed.wav", create_waveform(seconds=2), SAMPLING_RATE)
    clip = Clip.from_file(directory / "changed.wav", "changed.wav")
    soundfile.write(directory / "changed.wav", create_waveform("bell", seconds=2), SAMPLING_RATE)
    return clip


def create_requests(sampling_params=None):
    """Two of the three clips have equal durations. The prompts share prefixes, and one is a prefix of another."""
    sampling_params = sampling_params or SamplingParams(6, stop_at_answer=False)
    clips = [create_clip("siren"), create_clip("bell"), create_clip("beep", 0.8)]
    prompts = [
        "Is there a sound of dog in the audio?",
        "Is there a sound of bell in the audio?",
        "Is there",
        "Can you?",
    ]
    return [Request(clip, prompt, sampling_params) for clip in clips for prompt in prompts]


def create_gpu_workload():
    """Return enough clips and long responses to fill a small GPU's KV cache many times."""
    params = [SamplingParams(3), SamplingParams(3), SamplingParams(12, stop_at_answer=False)]
    requests = [
        Request(create_clip(seconds=4, seed=index // 3), f"Is {index % 7} there?", params[index % 3])
        for index in range(150)
    ]
    return dict.fromkeys(requests, (parse_method("default"), parse_method("tad:1")))


def run_engine_features(backend):
    """Run each engine feature once: the methods beyond TAD, a few-shot example, sampling and a continuation."""
    request = create_requests(SamplingParams(3, stop_at_answer=False))[0]
    requests = [
        request._replace(context=Context("Be brief.", (Example((create_clip("bell"),), "A dog?", "No"),))),
        request._replace(sampling_params=request.sampling_params._replace(sampling=Sampling(0, 2, 0.9, 50))),
        request._replace(continuation="a dog"),
    ]
    return run_methods(backend, requests, ["dola", "amti", "pai:layers=1", "mata", "match:2"])


def assert_same_features(actual, expected):
    """The arguments are results of `run_engine_features`."""
    for key, (text, evidence) in expected.items():
        name = "loglikelihood" if key[1].continuation else "margin"
        assert (actual[key].text, actual[key].evidence[name]) == (text, pytest.approx(evidence[name], abs=1e-2)), key


def run_methods(backend, requests, methods=("tad:1",), cache=None):
    resolved_methods = MethodRegistry().create_methods(methods)
    responses = generate_responses(backend, dict.fromkeys(requests, resolved_methods), {}, cache).responses
    return {(method.label, request): responses[method][request] for method in resolved_methods for request in requests}


def count_computation(backend, requests, methods=("tad:1",)):
    """Return the number of audio inputs that a run encodes, and the number of tokens that it computes."""
    runner = backend.select_runner(dict.fromkeys(requests, ())).model_runner
    runner.audio_encoder.encoded_count = runner.computed_token_count = 0
    run_methods(backend, requests, methods)
    return runner.audio_encoder.encoded_count, runner.computed_token_count


def fix_scheduler_config(monkeypatch, config):
    """Use `config` whatever the free memory is. The KV cache still grows to hold one response."""
    monkeypatch.setattr(
        MemoryPlanner,
        "_plan_config",
        lambda self, **_: config._replace(slot_count=max(config.slot_count, self._min_slot_count)),
    )


def assert_same_responses(actual, expected, tolerance=1e-3):
    assert actual.keys() == expected.keys()
    for key, (text, evidence) in actual.items():
        assert (text, evidence["answer"]) == (expected[key].text, expected[key].evidence["answer"]), key
        for name in EVIDENCE_FIELDS:
            assert evidence[name] == pytest.approx(expected[key].evidence[name], abs=tolerance), (key, name)


def run_lm_eval(model_args, tasks=("audio_yesno",), metadata=None, model="tad", include_path=None, **options):
    """Call `simple_evaluate` as the command line does, but skip the slow indexing of lm-eval's own tasks."""
    manager = TaskManager(include_path=include_path, include_defaults=False, metadata=model_args | (metadata or {}))
    return lm_eval.simple_evaluate(
        model=model, model_args=model_args, tasks=list(tasks), task_manager=manager, **options
    )


def get_scores(results, task="audio_yesno"):
    return {key.removesuffix(",none"): value for key, value in results["results"][task].items() if "," in key}


def read_scores(directory):
    (file,) = directory.rglob("results_*.json")
    return get_scores(json.loads(file.read_text()))


def read_cached_keys(file, table="responses"):
    with closing(sqlite3.connect(file, timeout=30)) as database:
        return database.execute(f"SELECT job, method FROM {table}").fetchall()


def write_json_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def get_program_path(name):
    return str(Path(sys.executable).with_name(name))


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=280, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process


def run_cli(*arguments):
    return main(list(map(str, arguments)))


def write_clip(directory, sound="siren", seconds=0.5):
    """Return a WAV file, and its clip."""
    file = directory / f"{sound}.wav"
    soundfile.write(file, create_waveform(sound, seconds), SAMPLING_RATE)
    return file, Clip.from_file(file, sound)
