"""A user's hooks and patches take effect or are rejected, and never get another model's cached responses."""

import functools

import pytest
import torch
import transformers
from slow_cases import mark_slow_after
from support import assert_same_responses, create_requests, run_methods
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen2 import modeling_qwen2

from tad_eval import TadError
from tad_eval.answers.base import YES_NO, get_answer_token_ids
from tad_eval.audio.references import AudioInput
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.request import SamplingParams
from tad_eval.models.model_utils import get_decoder

pytestmark = pytest.mark.allows_fallback
REQUESTS = create_requests(SamplingParams(1))[::5]


@pytest.fixture
def upstream_model(tiny_checkpoint):
    return transformers.AutoModelForMultimodalLM.from_pretrained(tiny_checkpoint)


@pytest.fixture
def create_backend(upstream_model, tiny_checkpoint):
    processor = transformers.AutoProcessor.from_pretrained(tiny_checkpoint)
    return lambda **arguments: LocalBackend({"pretrained": upstream_model, "processor": processor} | arguments)


def compute_yes_logits(backend, cache):
    responses = run_methods(backend, REQUESTS, ["default"], cache).values()
    return torch.tensor([response.evidence["yes_logits_audio"] for response in responses])


@torch.no_grad()
def compute_upstream_yes_logits(backend):
    builder = backend.prompt_builder
    yes_token_ids = get_answer_token_ids(backend.answer_types[YES_NO], builder.tokenizer)["yes"]
    rows = []
    for request in REQUESTS:
        inputs = builder.build_inputs(AudioInput.from_waveform(request.clip.decode(16_000)), request.prompt)
        rows.append(backend.model(**inputs).logits[0, -1, yes_token_ids])
    return torch.stack(rows)


def scale_output(function):
    @functools.wraps(function)
    def call_and_scale(*args, **kwargs):
        output = function(*args, **kwargs)
        return (3 * output[0], *output[1:]) if isinstance(output, tuple) else 3 * output

    return call_and_scale


def hook_attention(upstream_model, monkeypatch):
    """Add a hook that depends on the position, which a packed forward would get wrong."""

    def amplify_last_position(module, args, output):
        output[0][:, -1] *= 5

    get_decoder(upstream_model).layers[0].self_attn.register_forward_hook(amplify_last_position)


def hook_fused_projection(upstream_model, monkeypatch):
    get_decoder(upstream_model).layers[0].mlp.gate_proj.register_forward_pre_hook(lambda module, args: (3 * args[0],))


def hook_every_module(upstream_model, monkeypatch):
    hooks = {-1: lambda module, args, output: 3 * output if type(module).__name__ == "Qwen2MLP" else None}
    monkeypatch.setattr(torch.nn.modules.module, "_global_forward_hooks", hooks)


def patch_norm(upstream_model, monkeypatch):
    get_decoder(upstream_model).norm.forward = scale_output(get_decoder(upstream_model).norm.forward)


def patch_head(upstream_model, monkeypatch):
    upstream_model.lm_head.forward = scale_output(upstream_model.lm_head.forward)


def patch_class(upstream_model, monkeypatch):
    monkeypatch.setattr(modeling_qwen2.Qwen2MLP, "forward", scale_output(modeling_qwen2.Qwen2MLP.forward))


def patch_modeling_function(upstream_model, monkeypatch):
    monkeypatch.setattr(modeling_qwen2, "rotate_half", scale_output(modeling_qwen2.rotate_half))


def patch_attention_function(upstream_model, monkeypatch):
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", scale_output(ALL_ATTENTION_FUNCTIONS["sdpa"]))


def subclass_layer(upstream_model, monkeypatch):
    class ScaledMLP(modeling_qwen2.Qwen2MLP):
        forward = scale_output(modeling_qwen2.Qwen2MLP.forward)

    get_decoder(upstream_model).layers[0].mlp.__class__ = ScaledMLP


PROCESS_WIDE_MODIFICATIONS = [hook_every_module, patch_class, patch_modeling_function, patch_attention_function]


@pytest.mark.parametrize(
    "modify",
    mark_slow_after(
        2, [hook_attention, hook_fused_projection, patch_norm, patch_head, subclass_layer, *PROCESS_WIDE_MODIFICATIONS]
    ),
)
def test_a_modification_of_a_loaded_model_takes_effect(modify, upstream_model, create_backend, tmp_path, monkeypatch):
    backend = create_backend(revision="1")
    baseline = compute_yes_logits(backend, tmp_path)
    baseline_fingerprint = backend.get_fingerprint()
    assert backend.get_runtime_metadata().engine == "shared"
    assert "modifications" not in baseline_fingerprint.to_dict()
    modify(upstream_model, monkeypatch)
    actual = compute_yes_logits(backend, tmp_path)
    torch.testing.assert_close(actual, compute_upstream_yes_logits(backend), atol=1e-3, rtol=0)
    assert not torch.allclose(actual, baseline, atol=1e-3)
    assert backend.get_runtime_metadata().engine == "plain"
    assert backend.get_fingerprint().weights != baseline_fingerprint.weights
    assert backend.get_fingerprint().modifications


@pytest.mark.parametrize("modify", mark_slow_after(1, PROCESS_WIDE_MODIFICATIONS))
def test_a_patched_library_does_not_reuse_the_response_cache(modify, tiny_checkpoint, tmp_path, monkeypatch):
    baseline = compute_yes_logits(LocalBackend({"pretrained": tiny_checkpoint}), tmp_path)
    modify(None, monkeypatch)
    assert not torch.allclose(
        compute_yes_logits(LocalBackend({"pretrained": tiny_checkpoint}), tmp_path), baseline, atol=1e-3
    )


def test_a_registered_attention_function_disables_cache_reuse(tiny_checkpoint, monkeypatch):
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "custom", scale_output(ALL_ATTENTION_FUNCTIONS["sdpa"]))
    assert LocalBackend({"pretrained": tiny_checkpoint}).get_cache_policy().is_reusable
    assert (
        not LocalBackend({"pretrained": tiny_checkpoint, "attn_implementation": "custom"})
        .get_cache_policy()
        .is_reusable
    )


def test_a_changed_attribute_does_not_get_stale_responses(upstream_model, create_backend, tmp_path):
    baseline = run_methods(create_backend(), REQUESTS, cache=tmp_path)
    get_decoder(upstream_model).layers[0].self_attn.scaling *= 20
    actual = run_methods(create_backend(), REQUESTS, cache=tmp_path)
    assert_same_responses(actual, run_methods(create_backend(engine="plain"), REQUESTS))
    assert actual != baseline


def test_a_patched_generate_is_rejected(upstream_model, create_backend):
    upstream_model.generate = lambda **inputs: None
    with pytest.raises(TadError, match=r"no effect: \w+\.generate"):
        run_methods(create_backend(), REQUESTS)


def test_a_hook_on_a_wrapper_is_rejected(upstream_model, create_backend):
    peft = pytest.importorskip("peft")
    wrapper = peft.get_peft_model(upstream_model, peft.LoraConfig(target_modules=["q_proj"])).eval()
    assert "modifications" not in create_backend(pretrained=wrapper).get_fingerprint().to_dict()
    wrapper.register_forward_hook(lambda module, args, output: output)
    with pytest.raises(TadError, match=r"no effect: PeftModel \(forward hook\)"):
        run_methods(create_backend(pretrained=wrapper), REQUESTS)


def test_training_mode_is_rejected_at_each_run(upstream_model, create_backend):
    backend = create_backend()
    upstream_model.train()
    with pytest.raises(TadError, match="training mode"):
        run_methods(backend, REQUESTS)
