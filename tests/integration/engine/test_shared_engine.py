import random
from functools import partial
from itertools import batched

import numpy as np
import pytest
import stock
import torch
import transformers as tf
from slow_cases import mark_slow_after
from support import assert_same_responses, count_computation, create_requests, run_methods

from tad_eval import Method, TadError, TADLogitsProcessor
from tad_eval.audio.clip import Clip
from tad_eval.audio.references import AudioInput
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.request import Request, SamplingParams
from tad_eval.models.model_utils import get_decoder

METHODS = ("default", "aad:0.5", "tad:1:tau=0.1:gamma=6")


@pytest.fixture(params=mark_slow_after(1, ["qwen2_audio", "gemma3n"]))
def checkpoint(request, tiny_checkpoint, create_tiny_checkpoint):
    return tiny_checkpoint if request.param == "qwen2_audio" else create_tiny_checkpoint("gemma3n")


@pytest.mark.slow  # test_engine.py covers the same for one family
def test_the_packed_runner_matches_the_eager_runner_for_any_batch_size_and_order(checkpoint):
    requests = create_requests(SamplingParams(14, stop_at_answer=False))[1:10]
    expected = run_methods(LocalBackend({"pretrained": checkpoint, "engine": "plain"}), requests, METHODS)
    assert any(response.evidence["answer"] is None for response in expected.values())
    for batch_tokens in (7, 100, None):
        random.Random(batch_tokens).shuffle(requests)
        model = LocalBackend({"pretrained": checkpoint, "batch_tokens": batch_tokens})
        assert_same_responses(run_methods(model, requests, METHODS), expected)
        assert model.get_runtime_metadata().engine == "shared"


@pytest.mark.parametrize("sample_count", mark_slow_after(2, [961, 8159, 640, 8001, 479_500, 480_000]))
def test_the_unpadded_encoder_is_exact_at_any_length(sample_count, model, tiny_checkpoint):
    noise = Clip.from_array(np.random.default_rng(0).normal(size=sample_count), 16_000, "noise")
    requests = [Request(noise, "Is it?", SamplingParams(2))]
    assert_same_responses(
        run_methods(model, requests),
        run_methods(LocalBackend({"pretrained": tiny_checkpoint, "engine": "plain"}), requests),
        1e-4,
    )
    assert model.get_runtime_metadata().engine == "shared"


def test_stop_at_answer_does_not_change_the_answer(model):
    (comma_token_id,) = model.prompt_builder.tokenizer.encode(",")

    class ForceComma(Method):
        """Forces a comma as the second token, which makes a leading Yes or No a final answer."""

        name = "comma"

        def scores(self, step):
            step.audio[:, comma_token_id] += 1000 * (step.number == 1)
            return step.audio

    methods = [*METHODS, ForceComma]
    stopped = run_methods(model, create_requests(SamplingParams(20, stop_at_answer=True)), methods)
    complete = run_methods(model, create_requests(SamplingParams(20, stop_at_answer=False)), methods)
    pairs = list(zip(stopped.values(), complete.values(), strict=True))
    for stopped_response, complete_response in pairs:
        assert stopped_response.evidence["answer"] == complete_response.evidence["answer"]
        assert complete_response.text.startswith(stopped_response.text.rstrip("\ufffd"))
    assert any(
        len(stopped_response.text) < len(complete_response.text) for stopped_response, complete_response in pairs
    )


def test_the_gate_applies_to_the_first_step_only(model):
    methods = ("aad:1", "tad:1:tau=1000:gamma=0.001", "tad:1:tau=1000:gamma=1000", "tad:1:tau=-1000")
    requests = create_requests()
    aad, small_gamma, large_gamma, ungated = batched(run_methods(model, requests, methods).values(), len(requests))
    for aad_response, small, large, ungated_response in zip(aad, small_gamma, large_gamma, ungated, strict=True):
        assert ungated_response.text == small.text == aad_response.text
        assert large.evidence["gated"]
        assert not ungated_response.evidence["gated"] and not aad_response.evidence["gated"]
        assert large.evidence["margin"] + 1000 == pytest.approx(aad_response.evidence["margin"], abs=1e-3)
        assert not large.text.lower().lstrip().startswith("yes")
    assert any("yes" in response.text.lower() for response in large_gamma)


def test_each_audio_input_is_encoded_once_and_methods_share_the_first_step(model):
    requests = create_requests(SamplingParams(1))
    assert count_computation(model, requests, ("tad:1",)) == count_computation(model, requests, METHODS)
    assert count_computation(model, requests, METHODS)[0] == 5  # three clips, and silences of two lengths


@pytest.mark.parametrize("reference", mark_slow_after(2, ["silence", "noise", "none", "text", "diffusion", "reverse"]))
def test_references_are_shared_by_content(reference, model, tiny_checkpoint):
    requests = create_requests()[:8:4]
    method = f"aad:1:reference={reference}"
    batched_responses = run_methods(model, requests, [method])
    first_margin, second_margin = (response.evidence["margin_silent"] for response in batched_responses.values())
    assert (first_margin == second_margin) == (reference in ("silence", "none", "text"))
    eager_backend = LocalBackend({"pretrained": tiny_checkpoint, "engine": "plain"})
    assert_same_responses(
        batched_responses,
        run_methods(eager_backend, requests[:1], [method]) | run_methods(eager_backend, requests[1:], [method]),
    )


def test_the_noise_reference_is_determined_by_its_seed(model):
    first, repeated, other = (
        next(iter(run_methods(model, create_requests()[:1], [f"aad:1:reference=noise:seed={seed}"]).values()))
        for seed in (1, 1, 2)
    )
    assert first == repeated
    assert first.evidence["margin_silent"] != other.evidence["margin_silent"]


def test_steering_matches_direct_hooks(checkpoint):
    backend = LocalBackend({"pretrained": checkpoint})
    builder = backend.prompt_builder
    request = create_requests()[0]
    (response,) = run_methods(backend, [request], ["avs:0.4:layers=1"]).values()
    layers = get_decoder(backend.model).layers
    waveform = request.clip.decode(16_000)
    audio_inputs = builder.build_inputs(AudioInput.from_waveform(waveform), request.prompt)
    silent_inputs = builder.build_inputs(AudioInput.from_waveform(np.zeros_like(waveform)), request.prompt)
    last_token_states = []

    def get_active_stream(output):
        return output[0] if output.ndim == 4 else output

    def record_last_token(module, args, output):
        last_token_states.append(get_active_stream(output)[0, -1].clone())

    def apply_steering(vector, module, args, output):
        states = get_active_stream(output)
        states.copy_(torch.nn.functional.normalize(states + vector, dim=-1) * states.norm(dim=-1, keepdim=True))

    handles = [layer.register_forward_hook(record_last_token) for layer in layers]
    with torch.no_grad():
        backend.model(**audio_inputs)
        backend.model(**silent_inputs)
    for index, layer in enumerate(layers):
        handles[index].remove()
        strength = 0.4 * (1 + 0.5 * (len(layers) - 1) if index == 1 else 0.5)
        vector = strength * (last_token_states[index] - last_token_states[len(layers) + index])
        layer.register_forward_hook(partial(apply_steering, vector))
    output = backend.model.generate(
        **audio_inputs,
        do_sample=False,
        repetition_penalty=1.0,
        max_new_tokens=6,
        eos_token_id=sorted(builder.get_eos_token_ids(backend.model)),
        return_dict_in_generate=True,
        output_logits=True,
    )
    assert response.text == builder.detokenize(output.sequences[0, audio_inputs["input_ids"].shape[1] :].tolist())
    yes_score, no_score = (
        output.logits[0][0, stock.get_answer_token_ids(builder.tokenizer, word)].logsumexp(0) for word in ("yes", "no")
    )
    assert response.evidence["margin"] == pytest.approx(float(yes_score - no_score), abs=1e-3)
    assert abs(response.evidence["margin"] - response.evidence["margin_audio"]) > 1e-3


def test_steering_at_zero_strength_equals_default(checkpoint):
    backend = LocalBackend({"pretrained": checkpoint})
    actual, expected = (
        dict(enumerate(run_methods(backend, create_requests(), [method]).values())) for method in ("avs:0", "default")
    )
    assert_same_responses(actual, expected)


def test_the_logits_processor_matches_the_engine_on_a_padded_batch(model, tiny_checkpoint):
    processor = tf.AutoProcessor.from_pretrained(tiny_checkpoint)
    requests = create_requests()[::3]

    def build_batch(gain):
        contents = [
            [{"type": "audio", "audio": gain * request.clip.decode(16_000)}, {"type": "text", "text": request.prompt}]
            for request in requests
        ]
        return processor.apply_chat_template(
            [[{"role": "user", "content": content}] for content in contents],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )

    inputs = build_batch(gain=1)
    options = {
        "logits_processor": [TADLogitsProcessor(model.model, processor.tokenizer, build_batch(gain=0))],
        "do_sample": False,
        "repetition_penalty": 1.0,
        "max_new_tokens": 6,
        "eos_token_id": processor.tokenizer.eos_token_id,
        "pad_token_id": processor.tokenizer.pad_token_id,
    }
    output_token_ids = model.model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
    expected = [response.text for response in run_methods(model, requests).values()]
    assert processor.batch_decode(output_token_ids, skip_special_tokens=True) == expected
    with pytest.raises(TadError, match="one generate"):
        model.model.generate(**inputs, **options)


def test_non_finite_logits_stop_the_run(model):
    model.model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(TadError, match=r"non-finite logits.*float16"):
        run_methods(model, create_requests())
