"""What a method can ask of the engine: layers, attention, a temporary branch, an earlier turn and its history."""

from functools import partial

import numpy as np
import pytest
import torch
from slow_cases import mark_slow_after
from support import (
    TRITON_DEVICE,
    assert_same_responses,
    count_computation,
    create_requests,
    create_waveform,
    fix_scheduler_config,
    parse_method,
    run_methods,
)

from tad_eval import EarlierTurn, Method, TadError
from tad_eval.audio.references import AudioInput, Reference
from tad_eval.backends.function import FunctionBackend
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.request import SamplingParams

PARAMS = SamplingParams(5, stop_at_answer=False)


class Everything(Method):
    """Uses all features at once. Its attention edit needs exactly the visible audio tokens."""

    name = "everything"
    references = ("blur:5",)
    branch_text = "Ignore it"
    uses_history = True

    def select_logit_layers(self, model):
        return [0]

    def edit_attention(self, scores, layer):
        return scores + (1 + layer) * scores.std(dim=-1, keepdim=True, correction=0)

    def create_earlier_turn(self, prompt):
        return EarlierTurn("What is it?" if "dog" in prompt else "Describe it.", max_tokens=3)

    def needs_branch(self, step):
        return step.audio[:, 0] > step.audio[:, 1]

    def scores(self, step):
        step.state["total"] = step.state.get("total", 0) + step.audio
        scores = step.audio + 0.3 * (step.state["total"] - step.branch - step.layers[0] - step.references["blur:5"])
        return scores.scatter(1, step.token_ids, -100.0)


@pytest.mark.parametrize(
    ("family", "options"),
    mark_slow_after(
        1,
        [
            ("qwen2_audio", {}),
            ("gemma3n", {}),
            ("qwen2_audio", {"attention_backend": "triton", "device": TRITON_DEVICE}),
        ],
    ),
)
def test_all_features_together_match_the_eager_runner_in_any_pool(family, options, create_tiny_checkpoint, monkeypatch):
    arguments = {"pretrained": create_tiny_checkpoint(family)}
    requests = create_requests(PARAMS)[:6:2]
    methods = [Everything, "amti:max_entropy=8.3", "dola", "tad:1"]
    expected = run_methods(LocalBackend(arguments | {"engine": "plain"}), requests, methods)
    backend = LocalBackend(arguments | options)
    assert_same_responses(run_methods(backend, requests, methods), expected)
    if not options:
        fix_scheduler_config(monkeypatch, SchedulerConfig(50, 0))
        assert_same_responses(run_methods(backend, requests[::-1], methods), expected)


def test_history_holds_each_responses_own_tokens_and_state(model):
    class Counting(Method):
        name = "counting"
        uses_history = True
        branch_text = "dog"

        def scores(self, step):
            assert step.token_ids.shape == (len(step.audio), step.number)
            previous = step.state.get("token_ids", step.token_ids)
            assert previous.equal(step.token_ids) and bool(step.state) == (step.number > 0)
            step.state["token_ids"] = torch.cat([previous, step.audio.argmax(dim=1, keepdim=True)], dim=1)
            return step.audio

    responses = list(run_methods(model, create_requests(PARAMS), [Counting, "default"]).values())
    assert [response.text for response in responses[:12]] == [response.text for response in responses[12:]]


@pytest.mark.slow
def test_the_methods_share_each_clips_encoding_and_prefill(model):
    requests = create_requests(SamplingParams(1))
    encoded_count, token_count = count_computation(model, requests, ["tad:1"])
    assert count_computation(model, requests, ["tad:1", "dola", "amti:max_entropy=100"]) == (encoded_count, token_count)
    # Only the last token of each of the 12 prompts is computed again.
    assert count_computation(model, requests, ["tad:1", "mata"]) == (encoded_count, token_count + 12)
    assert (
        count_computation(model, requests, ["tad:1", "dola", "amti", "pai:layers=1", "mata", "match:4"])[0]
        == encoded_count
    )


def test_an_earlier_turn_is_generated_once_a_clip_and_logged(model):
    requests = create_requests(SamplingParams(1))
    params = SamplingParams(4, stop_at_answer=False)
    turns = [request._replace(prompt="Describe the audio.", sampling_params=params) for request in requests[::4]]
    descriptions = {
        request.clip: response.text for (_, request), response in run_methods(model, turns, ["default"]).items()
    }
    for (_, request), response in run_methods(model, requests, ["match:4"]).items():
        assert response.evidence["earlier_response"] == descriptions[request.clip].strip()


@pytest.mark.parametrize(
    ("setting", "feature"),
    [
        ("dola", "the model's layers"),
        ("amti", "a temporary branch"),
        ("pai", "the model's attention scores"),
        ("mata", "the model's attention scores"),
        ("match", "an earlier turn"),
    ],
)
def test_a_function_refuses_each_feature_by_name(setting, feature):
    backend = FunctionBackend({"function": lambda *_: pytest.fail("the model was called")})
    with pytest.raises(TadError, match=f"{setting}.* needs {feature}, which a function does not expose"):
        run_methods(backend, create_requests(), [setting])


@pytest.mark.allows_fallback
@pytest.mark.slow
def test_layers_without_attention_are_refused_before_the_run(create_tiny_checkpoint):
    backend = LocalBackend({"pretrained": create_tiny_checkpoint("nemotron_h_omni")})
    with pytest.raises(TadError, match=r"mata:0\.1:layers=0 cannot edit this model's attention scores"):
        backend.select_runner(dict.fromkeys(create_requests(), (parse_method("mata:layers=0"),)))


def get_audio_logits(self, step):
    return step.audio


def store_scalar(self, step):
    step.state["count"] = 1
    return step.audio


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"scores": lambda self, step: step.layers[0]}, r"step\.layers needs the class to define select_logit_layers"),
        ({"scores": lambda self, step: step.references["silence"]}, "not among its references: it has none"),
        ({"scores": lambda self, step: step.state}, r"step\.state needs the class to set uses_history = True"),
        (
            {"scores": get_audio_logits, "select_logit_layers": lambda self, model: [2]},
            "layers from 0 to 1, but returned",
        ),
        ({"scores": get_audio_logits, "needs_branch": get_audio_logits}, "no effect without branch_text"),
        ({"scores": get_audio_logits, "branch_text": "<|im_end|>"}, "special tokens: the branch_text of custom"),
        ({"scores": store_scalar, "uses_history": True}, r"step\.state\['count'\] must be a tensor"),
        ({"edit_attention": lambda self, scores, layer: scores[0]}, "must return a tensor of shape"),
        ({"edit_attention": lambda self, scores, layer: scores - scores.mean()}, "depend on the other questions"),
        ({"create_earlier_turn": lambda self, prompt: "Describe it."}, "must return None or EarlierTurn"),
    ],
)
def test_an_invalid_use_names_its_cause(members, message, model):
    method_class = type(
        "Custom", (Method,), {"name": "custom", "__module__": __name__, "__qualname__": "Custom"} | members
    )
    with pytest.raises(TadError, match=message):
        run_methods(model, create_requests(PARAMS)[:2], [method_class])


def create_reference(spec, waveform, seed=0):
    return Reference.from_spec(spec, seed).create_audio_input(AudioInput.from_waveform(waveform), 16_000).waveform


def test_blur_is_a_hann_window_that_keeps_the_level():
    impulse = np.zeros(1001, np.float32)
    impulse[500] = 1
    window = np.hanning(161)
    assert create_reference("blur:10", impulse) == pytest.approx(np.pad(window / np.linalg.norm(window), 420), abs=1e-6)
    assert not create_reference("blur", np.zeros(100, np.float32)).any()


def test_shuffle_reorders_whole_segments_by_its_seed():
    waveform = np.arange(40, dtype=np.float32)
    first, repeated, other = (create_reference("shuffle", waveform, seed).reshape(10, 4) for seed in (1, 1, 2))
    assert first.tolist() == repeated.tolist() != other.tolist()
    assert first.tolist() != sorted(first.tolist()) == waveform.reshape(10, 4).tolist()
    assert {create_reference("shuffle:2", waveform, seed)[0] for seed in range(10)} == {20}


def test_noise_has_the_requested_snr():
    waveform = create_waveform(seconds=2)
    noise = create_reference("noise:-10", waveform) - waveform
    assert 10 * np.log10(np.mean(waveform**2) / np.mean(noise**2)) == pytest.approx(-10, abs=0.1)


@pytest.mark.parametrize(
    ("setting", "label"),
    [
        ("aad:1:reference=blur:30.0:seed=2", "aad:1:reference=blur:30:seed=2"),
        ("aad:reference=shuffle:10", "aad:1:reference=shuffle"),
        ("tad:reference=noise:-5:tau=0.4", "tad:1:tau=0.4:reference=noise:-5"),
    ],
)
def test_a_references_value_is_part_of_the_label(setting, label):
    assert parse_method(setting).label == parse_method(label).label == label


@pytest.mark.parametrize("reference", ["blur:0", "shuffle:2.5", "shuffle:1", "reverse:2", "noise:1e999"])
def test_an_invalid_value_of_a_reference_is_rejected(reference):
    with pytest.raises(TadError, match=f"reference='{reference}' is invalid: {reference.partition(':')[0]} takes"):
        parse_method(f"aad:reference={reference}")


def test_a_reference_function_can_take_the_methods_parameters(model):
    def scale_waveform(waveform, gain):
        return gain * waveform

    class Quieter(Method):
        name = "quieter"
        gain: float = 0.5

        @property
        def references(self):
            return (partial(scale_waveform, gain=self.gain),)

        def scores(self, step):
            return 2 * step.audio - step.references[scale_waveform]

    half, muted, aad = run_methods(model, create_requests()[:1], [Quieter(), Quieter(gain=0.0), "aad:1"]).values()
    assert muted.evidence["margin"] == pytest.approx(aad.evidence["margin"], abs=1e-4) != half.evidence["margin"]
