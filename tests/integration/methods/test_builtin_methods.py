"""Each built-in method against a direct computation."""

import math

import numpy as np
import pytest
import torch
from support import create_requests, parse_method, run_methods

from tad_eval import TadError
from tad_eval.audio.references import AudioInput
from tad_eval.engine.request import SamplingParams
from tad_eval.methods.step import ModelShape, Step
from tad_eval.methods.validation import needs_only_answer_logits

AUDIO_LOGITS = torch.tensor([[1.0, 2.0, 0.5, 9.0]])
SILENT_LOGITS = torch.tensor([[3.0, 1.0, 0.0, 1.0]])
TOKEN_SETS = {"yes": torch.tensor([0, 1]), "no": torch.tensor([2])}
DELTA = math.log(math.e + math.e**2) - 0.5 - math.log(math.e**3 + math.e)


def compute_scores(spec, number=0, tokens=TOKEN_SETS):
    step = Step(AUDIO_LOGITS, {"silence": SILENT_LOGITS}, number, tokens)
    return parse_method(spec).compute_final_scores(step).tolist()


def test_gate_penalizes_yes_only_at_the_first_step_of_a_yes_no_question():
    assert compute_scores(f"tad:0.5:gamma=2:tau={DELTA + 0.01}") == [[-2, 0.5, 0.75, 13]]
    assert compute_scores(f"tad:0.5:gamma=2:tau={DELTA - 0.01}") == compute_scores("aad:0.5") == [[0, 2.5, 0.75, 13]]
    assert (
        compute_scores("tad:0.5:tau=99", number=1)
        == compute_scores("tad:0.5:tau=99", tokens={})
        == compute_scores("aad:0.5")
    )


def test_plausibility_masks_tokens_that_are_unlikely_given_the_audio():
    assert compute_scores(f"aad:0.5:plausibility={math.exp(-7.5)}") == [[-math.inf, 2.5, -math.inf, 13]]


def compute_logits(model, waveform, prompt):
    with torch.no_grad():
        return model.model(**model.prompt_builder.build_inputs(AudioInput.from_waveform(waveform), prompt)).logits[
            0, -1
        ]


def compute_margin(model, logits):
    fingerprint = model.get_fingerprint()
    yes_ids, no_ids = (
        [model.prompt_builder.tokenizer.encode(token)[0] for token in tokens]
        for tokens in (fingerprint.yes_tokens, fingerprint.no_tokens)
    )
    return float(logits[yes_ids].logsumexp(0) - logits[no_ids].logsumexp(0))


def test_calibration_answers_by_the_sign_of_delta(model):
    for (_, request), (text, evidence) in run_methods(model, create_requests(SamplingParams(1)), ["calibrate"]).items():
        waveform = request.clip.decode(16_000)
        audio_margin = compute_margin(model, compute_logits(model, waveform, request.prompt))
        delta = audio_margin - compute_margin(model, compute_logits(model, 0 * waveform, request.prompt))
        assert evidence["margin"] == pytest.approx(delta, abs=1e-3)
        assert text.strip().lower() == ("yes" if delta > 0 else "no")


def test_acd_contrasts_with_diffused_audio_among_plausible_tokens(model):
    signal_fraction = 0.9**100
    constrained_count = 0
    for (_, request), (text, evidence) in run_methods(model, create_requests(SamplingParams(1)), ["acd:5"]).items():
        waveform = request.clip.decode(16_000)
        rng = np.random.default_rng([0, int(AudioInput.from_waveform(waveform).key, 16)])
        noise = rng.standard_normal(len(waveform), np.float32)
        diffused = signal_fraction**0.5 * waveform + (1 - signal_fraction) ** 0.5 * noise
        audio_logits = compute_logits(model, waveform, request.prompt)
        reference_logits = compute_logits(model, diffused, request.prompt)
        contrast = 6 * audio_logits - 5 * reference_logits
        is_plausible = audio_logits.softmax(0) >= 0.1 * audio_logits.softmax(0).max()
        expected_id = int(contrast.where(is_plausible, -math.inf).argmax())
        assert text == model.prompt_builder.detokenize((expected_id,)) and math.isfinite(evidence["margin"])
        assert evidence["margin_silent"] == pytest.approx(compute_margin(model, reference_logits), abs=1e-3)
        constrained_count += expected_id != int(contrast.argmax())
    assert constrained_count


def test_text_reference_has_no_audio_tokens(model):
    request = create_requests(SamplingParams(1))[0]
    chat = [{"role": "user", "content": [{"type": "text", "text": request.prompt}]}]
    prompt = model.checkpoint.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert "audio_bos" not in prompt
    inputs = model.prompt_builder.tokenizer(prompt, return_tensors="pt")
    with torch.no_grad():
        expected = compute_margin(model, model.model(**inputs).logits[0, -1])
    text, none = run_methods(model, [request], ["aad:1:reference=text", "aad:1:reference=none"]).values()
    assert text.evidence["margin_silent"] == pytest.approx(expected, abs=1e-3) != none.evidence["margin_silent"]


@pytest.mark.parametrize(
    "label",
    [
        *("default", "aad:0.5", "tad:1:tau=-0.5:reference=noise:seed=3", "avs:0.05:layers=2-3"),
        *("calibrate", "calibrate:reference=text", "acd:1", "tad:1:plausibility=0.1"),
    ],
)
def test_label_round_trips(label):
    assert parse_method(label).label == label


@pytest.mark.parametrize(
    "text",
    [
        *("tda", "tad:-1", "tad:nan", "tad:x", "aad:1:gamma=2", "default:1", "tad:1:2", "avs:layers=a"),
        *("tad:1:alpha=2", "default:plausibility=0.1", "aad:1:plausibility=2"),
    ],
)
def test_invalid_spec_is_rejected(text):
    with pytest.raises(TadError):
        parse_method(text)


def test_plausibility_and_steering_need_more_than_the_answer_logits():
    specs = ["aad:2", "tad", "calibrate", "acd:1:plausibility=0", "acd", "tad:1:plausibility=0.01", "avs"]
    assert [needs_only_answer_logits(parse_method(spec)) for spec in specs] == [True] * 4 + [False] * 3


def test_avs_layer_strengths_preserve_their_sum():
    method = parse_method("avs")
    assert method.select_boosted_layers(ModelShape(32)) == range(14, 30)
    assert float(method.compute_layer_strengths(ModelShape(35, range(16, 33))).sum()) == pytest.approx(35 * 0.05)
    with pytest.raises(TadError, match="0-3"):
        parse_method("avs:layers=2-9").validate_model(ModelShape(4))
