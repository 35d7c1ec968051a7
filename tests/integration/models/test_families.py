"""Each model family gives the results of unmodified transformers, with every runner."""

import importlib.util
import json
import shutil

import pytest
import stock
import tiny_models
import torch
import transformers as tf
from slow_cases import mark_slow_after
from support import (
    assert_same_responses,
    create_clip,
    create_requests,
    create_waveform,
    fix_scheduler_config,
    run_lm_eval,
    run_methods,
    write_json_lines,
)
from unit_support import read_json_lines
from upstream_models import TEMPLATE_ARGUMENTS, load_upstream_model

from tad_eval import TADLM, TadError
from tad_eval.audio.references import AudioInput
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.request import Request, SamplingParams
from tad_eval.engine.runners.audio_encoder import AudioEncoder
from tad_eval.models import registry
from tad_eval.models.adapter import ModelAdapter
from tad_eval.models.model_utils import get_decoder


def get_expected_runner(family):
    return "prefix" if family == "nemotron_h_omni" else "shared"


@pytest.mark.parametrize("family", mark_slow_after(5, tiny_models.FAMILIES))
def test_lm_eval_matches_transformers_generate(family, create_tiny_checkpoint, questions):
    write_json_lines(questions, read_json_lines(questions)[3:5])
    model, processor = load_upstream_model(family, create_tiny_checkpoint(family))
    for method, (alpha, gamma) in {"default": (0, 0), "tad": (1, 2.5)}.items():
        arguments = {"pretrained": create_tiny_checkpoint(family), "method": method}
        results = run_lm_eval(
            arguments, metadata={"questions": questions}, gen_kwargs="max_gen_toks=3,stop_at_answer=false"
        )
        assert results["config"]["tad_eval"]["engine"] == get_expected_runner(family)
        for sample in results["samples"]["audio_yesno"]:
            file = questions.parent / sample["doc"]["audio"]
            prompt = sample["arguments"][0][0]
            files = file, stock.write_silent_copy(file)
            audio_inputs, silent_inputs = (
                stock.build_inputs(processor, path, prompt, **TEMPLATE_ARGUMENTS.get(family, {})) for path in files
            )
            eos_token_ids = [processor.tokenizer.eos_token_id]
            text, margins = stock.generate_with_tad(
                model, processor.tokenizer, audio_inputs, silent_inputs, alpha, gamma, 3, eos_token_ids
            )
            assert sample["filtered_resps"][0] == text
            actual = [sample["evidence"][name] for name in ("margin_audio", "margin_silent", "margin")]
            assert actual == pytest.approx(margins, abs=2e-3)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.slow
def test_every_method_matches_the_eager_runner_for_any_pool_and_order(family, create_tiny_checkpoint, monkeypatch):
    requests = create_requests(SamplingParams(3, stop_at_answer=False))[2:6]
    requests[0] = requests[0]._replace(sampling_params=SamplingParams(16, stop_at_answer=False))
    methods = ("avs:0.3", "aad:1:reference=none", "aad:1:reference=text", "tad:1")
    arguments = {"pretrained": create_tiny_checkpoint(family)}
    expected = run_methods(LocalBackend(arguments | {"engine": "plain"}), requests, methods)
    backend = LocalBackend(arguments)
    large_config = SchedulerConfig(500, 5000, encoder_batch_size=4, max_logit_rows=64)
    single_response_config = SchedulerConfig(50, 0)
    for config, ordered_requests in ((large_config, requests), (single_response_config, requests[::-1])):
        fix_scheduler_config(monkeypatch, config)
        assert_same_responses(run_methods(backend, ordered_requests, methods), expected)
        assert backend.get_runtime_metadata().engine == get_expected_runner(family)


def test_a_conventional_family_needs_no_registry_entry(create_tiny_checkpoint):
    assert "audioflamingo3" not in registry.MODEL_SPECS
    backend = LocalBackend({"pretrained": create_tiny_checkpoint("audioflamingo3")})
    assert backend.get_fingerprint().window_seconds == 600


@pytest.mark.slow
def test_audio_flamingo_next_has_the_window_of_its_processor(create_tiny_checkpoint, tmp_path):
    """It has Music Flamingo's `model_type`, so a window in the registry would apply to both."""
    checkpoint = shutil.copytree(create_tiny_checkpoint("musicflamingo"), tmp_path / "checkpoint")
    assert LocalBackend({"pretrained": checkpoint}).get_fingerprint().window_seconds == 1200
    (checkpoint / "processor_config.json").write_text(json.dumps({"max_audio_len": 1800}))
    assert LocalBackend({"pretrained": checkpoint}).get_fingerprint().window_seconds == 1800


@pytest.mark.parametrize(
    "family", mark_slow_after(1, [name for name, spec in registry.MODEL_SPECS.items() if spec.audio_features_field])
)
def test_get_audio_features_equals_the_decoder_input(family, create_tiny_checkpoint):
    backend = LocalBackend({"pretrained": create_tiny_checkpoint(family)})
    audio = AudioInput.from_waveform(create_waveform(seconds=1.37))
    embeddings = []
    for spec in (backend.checkpoint.model_spec, registry.ModelSpec()):
        encoder = AudioEncoder(ModelAdapter(backend.model, spec), backend.prompt_builder)
        prefix = encoder.create_audio_prefix(audio)
        with torch.inference_mode():
            encoder.encode_prefixes([prefix], batch_size=1)
        embeddings.append(prefix.embeddings)
    assert torch.equal(*embeddings)


def test_the_eager_runner_computes_every_position_in_gemma4s_kv_shared_layers(create_tiny_checkpoint):
    """`logits_to_keep=1` would leave them one position, which changes the rounding."""
    model = LocalBackend({"pretrained": create_tiny_checkpoint("gemma4")}).model
    shapes = []
    with get_decoder(model).layers[-1].register_forward_hook(lambda _, args, output: shapes.append(output.shape)):
        logits = ModelAdapter(model).run_forward({"input_ids": torch.tensor([[5, 6, 7]])}).logits
    assert (shapes[0][1], logits.shape[1]) == (3, 1)


@pytest.mark.parametrize("family", ["audioflamingo3", "phi4_multimodal"])
def test_audio_encoding_does_not_run_the_decoder_layers(family, create_tiny_checkpoint):
    backend = LocalBackend({"pretrained": create_tiny_checkpoint(family)})
    encoder = AudioEncoder(ModelAdapter(backend.model, backend.checkpoint.model_spec), backend.prompt_builder)
    prefix = encoder.create_audio_prefix(AudioInput.from_waveform(create_waveform()))
    token_counts = []
    mlp = get_decoder(backend.model).layers[0].mlp
    with torch.inference_mode(), mlp.register_forward_pre_hook(lambda _, args: token_counts.append(args[0].shape[1])):
        encoder.encode_prefixes([prefix], batch_size=1)
    assert token_counts in ([], [1])  # the adapter's one dummy token


def test_gemma_gets_one_bos_and_no_vision_tower(create_tiny_checkpoint):
    backend = LocalBackend({"pretrained": create_tiny_checkpoint("gemma3n")})
    assert backend.get_fingerprint().chat_format.count("<bos>") == 1
    assert not list(backend.model.model.vision_tower.parameters())


def test_thinking_is_disabled(create_tiny_checkpoint):
    backend = LocalBackend({"pretrained": create_tiny_checkpoint("nemotron_h_omni")})
    assert backend.get_fingerprint().chat_format.endswith("<think></think>")


@pytest.mark.parametrize("family", mark_slow_after(1, ["phi4_multimodal", "granite_speech"]))
def test_the_speech_adapter_is_active(family, create_tiny_checkpoint):
    backend = LocalBackend({"pretrained": create_tiny_checkpoint(family)})
    requests = create_requests()[:1]
    (with_adapter,) = run_methods(backend, requests).values()
    for module in backend.model.modules():
        if hasattr(module, "base_layer"):
            module.enable_adapters(False)
    (without_adapter,) = run_methods(backend, requests).values()
    assert abs(with_adapter.evidence["margin_audio"] - without_adapter.evidence["margin_audio"]) > 1e-2


def test_a_prompt_beyond_the_rope_switch_length_does_not_affect_other_requests(create_tiny_checkpoint):
    short_request = Request(create_clip(), "Is it?", SamplingParams(4, stop_at_answer=False))
    requests = [short_request, short_request._replace(prompt="dog " * 420)]
    arguments = {"pretrained": create_tiny_checkpoint("phi4_multimodal")}
    expected = run_methods(LocalBackend(arguments | {"engine": "plain"}), requests)
    assert_same_responses(run_methods(LocalBackend(arguments), requests), expected)


def test_a_missing_extra_error_gives_the_install_command(tmp_path, monkeypatch):
    tf.VoxtralConfig().save_pretrained(tmp_path)
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "mistral_common" else find_spec(name))
    with pytest.raises(TadError, match=r'pip install "\.\[voxtral\]"'):
        LocalBackend({"pretrained": tmp_path}).get_fingerprint()


@pytest.mark.parametrize("arguments", mark_slow_after(1, [{"attn_implementation": "eager"}, {"device_map": "auto"}]))
def test_loading_options_do_not_change_responses(arguments, tiny_checkpoint, model):
    actual = run_methods(LocalBackend({"pretrained": tiny_checkpoint} | arguments), create_requests())
    assert_same_responses(actual, run_methods(model, create_requests()))


def test_disk_offloading_does_not_change_responses(tiny_checkpoint, model, tmp_path):
    device_map = {
        "model.audio_tower": "cpu",
        "model.multi_modal_projector": "cpu",
        "model.language_model": "disk",
        "lm_head": "disk",
    }
    offloaded_model = tf.AutoModelForMultimodalLM.from_pretrained(
        tiny_checkpoint, device_map=device_map, offload_folder=tmp_path
    )
    processor = tf.AutoProcessor.from_pretrained(tiny_checkpoint)
    backend = LocalBackend({"pretrained": offloaded_model, "processor": processor})
    assert_same_responses(run_methods(backend, create_requests()), run_methods(model, create_requests()))
    assert backend.get_runtime_metadata().engine == "shared"


def test_a_run_does_not_modify_a_loaded_model(tiny_checkpoint, questions):
    model = tf.AutoModelForMultimodalLM.from_pretrained(tiny_checkpoint)
    processor = tf.AutoProcessor.from_pretrained(tiny_checkpoint)
    inputs = processor(text="<|AUDIO|> Is it?", audio=create_waveform(), sampling_rate=16_000, return_tensors="pt")
    expected = model(**inputs).logits
    lm = TADLM(model, processor=processor, method="avs")
    results = run_lm_eval({}, model=lm, metadata={"questions": questions}, limit=2)
    json.dumps(results["config"])
    assert torch.equal(model(**inputs).logits, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), mark_slow_after(1, [("bfloat16", 0.1), ("float16", 0.02)]))
def test_half_precision_uses_the_packed_runner_and_float32_logits(dtype, tolerance, tiny_checkpoint):
    def compute_yes_logits(backend):
        responses = run_methods(backend, create_requests(SamplingParams(1))).values()
        return torch.tensor([response.evidence["yes_logits_audio"] for response in responses])

    backend = LocalBackend({"pretrained": tiny_checkpoint, "dtype": dtype})
    actual = compute_yes_logits(backend)
    expected = compute_yes_logits(LocalBackend({"pretrained": tiny_checkpoint, "engine": "plain"}))
    # The tolerance is relative to the standard deviation across questions.
    assert 0 < (actual - expected).abs().mean() < tolerance * expected.std(dim=0).mean()
    metadata = backend.get_runtime_metadata().to_dict()
    assert metadata.pop("attention_backend") == ("triton" if backend.model.device.type == "cuda" else "sdpa")
    assert metadata == {"dtype": dtype, "engine": "shared", "device": backend.model.device.type}
    assert (actual - actual.to(getattr(torch, dtype)).float()).abs().median() > 2e-5
