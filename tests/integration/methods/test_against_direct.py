"""DoLa, AMTI, PAI, MATA and MATCH give the margins and responses of direct implementations."""

from functools import partial

import pytest
import soundfile
import soxr
import stock_methods
import tiny_models
from slow_cases import mark_slow_after
from support import parse_method, run_methods, write_clip
from unit_support import SHARED, needs_shared
from upstream_models import load_direct_model

from tad_eval.audio.clip import Clip
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.request import Request, SamplingParams


def assert_methods_match(backends, direct, questions, implementations, max_tokens):
    """`questions` has files, their clips and prompts. `implementations` has a direct one for each setting."""
    params = SamplingParams(max_tokens, stop_at_answer=False)
    requests = [Request(clip, prompt, params) for _, clip, prompt in questions]
    responses = [run_methods(backend, requests, [*implementations, "default"]) for backend in backends]
    for request, (file, _, prompt) in zip(requests, questions, strict=True):
        for setting, run_direct in implementations.items():
            text, margin = direct.generate(run_direct(direct, [("user", [file], prompt)]), max_tokens)
            for actual in responses:
                response = actual[parse_method(setting).label, request]
                assert (response.text, response.evidence["margin"]) == (text, pytest.approx(margin, abs=2e-3)), setting
                unmodified_margin = actual["default", request].evidence["margin"]
                assert response.evidence["margin_audio"] == pytest.approx(unmodified_margin, abs=1e-3), setting


def run_match(direct, messages, max_tokens):
    return stock_methods.run_match(direct, messages, stock_methods.describe_clips(direct, messages[0][1], max_tokens))


@pytest.mark.parametrize("family", mark_slow_after(1, tiny_models.FAMILIES))
def test_each_family_with_each_runner(family, create_tiny_checkpoint, tmp_path):
    checkpoint = create_tiny_checkpoint(family)
    direct = load_direct_model(family, checkpoint)
    last_layer = len(direct.decoder.layers) - 1
    implementations = {
        "dola": stock_methods.run_dola,
        "dola:plausibility=0": partial(stock_methods.run_dola, plausibility=0),
        "amti": stock_methods.run_amti,
        # About the entropy of these random models, so that only some steps branch.
        "amti:max_entropy=8.3": partial(stock_methods.run_amti, max_entropy=8.3),
        f"pai:layers=1-{last_layer}:plausibility=0": partial(
            stock_methods.run_pai, layers=range(1, last_layer + 1), plausibility=0
        ),
        "mata:2:layers=0-1": partial(stock_methods.run_mata, layers=range(2), alpha=2),
        "match:5": partial(run_match, max_tokens=5),
    }
    # The short prompt leaves some of the audio within Gemma's window.
    questions = [(*write_clip(tmp_path), "dog?"), (*write_clip(tmp_path, "bell", 0.8), "Is there a bell?")]
    backends = [LocalBackend({"pretrained": checkpoint, "engine": engine}) for engine in ("shared", "plain")]
    assert_methods_match(backends, direct, questions, implementations, max_tokens=4)


@needs_shared
@pytest.mark.slow
def test_the_listener_at_the_default_settings(listener_checkpoint, tmp_path):
    direct = load_direct_model("qwen2_audio", listener_checkpoint)
    waveform, sampling_rate = soundfile.read(min((SHARED / "data/esc10/audio").iterdir()))
    file = tmp_path / "clip.wav"
    soundfile.write(file, soxr.resample(waveform, sampling_rate, 16_000), 16_000)
    prompts = "Is there a sound of dog in the audio?", "Can you hear the sound of rain in the audio?", "What is it?"
    description = stock_methods.describe_clips(direct, [file])
    implementations = {
        "dola": stock_methods.run_dola,
        "amti": stock_methods.run_amti,
        "pai": partial(stock_methods.run_pai, layers=range(2, 30)),
        "mata": partial(stock_methods.run_mata, layers=range(11, 22)),
        "match": partial(stock_methods.run_match, description=description),
    }
    questions = [(file, Clip.from_file(file), prompt) for prompt in prompts]
    assert_methods_match([LocalBackend({"pretrained": listener_checkpoint})], direct, questions, implementations, 12)
