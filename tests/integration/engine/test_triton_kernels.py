"""The Triton kernels run on a GPU if there is one, and otherwise in Triton's interpreter."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from support import TRITON_DEVICE, create_requests, run_command
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tad_eval import TadError
from tad_eval.backends.local import LocalBackend
from tad_eval.engine import runner_selection
from tad_eval.engine.kv_cache.pool import LayerKVCache

triton = pytest.importorskip("triton")
triton_kernels = pytest.importorskip("tad_eval.engine.attention.triton_kernels")

MAX_SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


@pytest.mark.parametrize(("head_count", "kv_head_count", "head_dim"), [(4, 4, 128), (7, 1, 64), (9, 3, 80)])
def test_the_rotary_kernel_matches_transformers(head_count, kv_head_count, head_dim):
    torch.manual_seed(0)
    with torch.device(TRITON_DEVICE):
        query, key, value = (torch.randn(5, count, head_dim) for count in (head_count, kv_head_count, kv_head_count))
        cos, sin = torch.randn(2, 1, 5, head_dim)
        slots = torch.tensor([7, 0, 3, 8, 2])
        kv_cache = LayerKVCache(*torch.zeros(2, 10, kv_head_count, head_dim))
    actual = triton_kernels.rotate_and_store((query, key, value), (cos, sin), slots, kv_cache)
    expected_query, expected_key = apply_rotary_pos_emb(query[None], key[None], cos, sin, unsqueeze_dim=2)
    torch.testing.assert_close(actual, expected_query[0])
    for cache, expected in zip(kv_cache, (expected_key[0], value), strict=True):
        torch.testing.assert_close(cache, torch.zeros_like(cache).index_copy_(0, slots, expected))


@pytest.mark.parametrize("width", [48, 2048, 5000])
def test_the_swiglu_kernel_matches_torch(width):
    gate, up = 10 * torch.randn(2, 3, width, generator=torch.Generator().manual_seed(0)).to(TRITON_DEVICE)
    expected = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(triton_kernels.compute_swiglu(gate, up), expected)


@pytest.mark.slow
def test_each_kernel_compiles_within_the_shared_memory_of_each_gpu(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    process = run_command(sys.executable, Path(__file__).with_name("compile_kernels.py"), env=environment)
    records = list(map(json.loads, process.stdout.splitlines()))
    assert len({(record["kernel"], record["capability"]) for record in records}) == 9
    assert [record for record in records if record["shared_bytes"] > MAX_SHARED_BYTES[record["capability"]]] == []


def fail_to_compile(*arguments, **constants):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.allows_fallback
@pytest.mark.parametrize(
    ("name", "replacement", "cause"),
    [
        ("launch_kernel", fail_to_compile, "raised RuntimeError"),
        pytest.param("compute_swiglu", lambda gate, up: gate * up, "failed the parity check", marks=pytest.mark.slow),
    ],
)
def test_a_failing_kernel_falls_back_to_sdpa(name, replacement, cause, tiny_checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(triton_kernels, name, replacement)
    arguments = {"pretrained": tiny_checkpoint, "device": TRITON_DEVICE}
    requests = dict.fromkeys(create_requests(), ())
    with pytest.raises(TadError, match=f"attention_backend=triton {cause}.*Omit attention_backend"):
        LocalBackend(arguments | {"attention_backend": "triton"}).select_runner(requests)

    monkeypatch.setattr(runner_selection, "supports_triton", lambda device: True)
    runner = LocalBackend(arguments).select_runner(requests).model_runner
    assert (runner.name, runner.attention_backend) == ("shared", "sdpa")
    assert f"attention_backend=triton {cause}" in caplog.messages[-1]
    assert "Using attention_backend=sdpa, which takes up to twice" in caplog.messages[-1]
    assert ("Traceback" in caplog.text) == (replacement is fail_to_compile)


def test_the_options_of_the_packed_runner_are_rejected_with_the_eager_one():
    for option in ({"attention_backend": "sdpa"}, {"parity_check": "warn"}):
        with pytest.raises(TadError, match="is invalid: it has no effect with engine=plain"):
            runner_selection.EngineOptions.from_arguments({"engine": "plain"} | option)
