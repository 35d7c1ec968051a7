"""The engine on a simulated CUDA GPU that cannot hold the whole workload, offline, with default settings."""

import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
from support import (
    assert_same_features,
    assert_same_responses,
    create_gpu_workload,
    run_command,
    run_engine_features,
    run_methods,
)
from unit_support import SHARED, needs_shared

from tad_eval.backends.local import LocalBackend
from tad_eval.models import devices, kernels


@needs_shared
@pytest.mark.slow
def test_a_gpu_with_little_memory_matches_the_cpu(tiny_checkpoint, tmp_path):
    script = Path(__file__).with_name("run_workload.py")
    output_file = tmp_path / "runs.pickle"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0"}
    process = run_command(
        sys.executable, SHARED / "tools/stand_in_gpu.py", 0.008, script, tiny_checkpoint, output_file, env=environment
    )
    uncontended, contended, bfloat16, features = pickle.loads(output_file.read_bytes())
    requests = create_gpu_workload()
    labels = [method.label for method in next(iter(requests.values()))]
    expected = run_methods(LocalBackend({"pretrained": tiny_checkpoint}), list(requests), labels)

    # Triton finds no driver, as on a node without a C compiler.
    assert "attention_backend=triton is not supported: Triton needs" in process.stderr
    assert uncontended["metadata"] == {
        "dtype": "float32",
        "engine": "shared",
        "device": "cuda",
        "attention_backend": "sdpa",
    }
    assert_same_responses(uncontended["responses"], expected)
    assert uncontended["oom_count"] == 0
    assert len(uncontended["batch_sizes"]) > 10
    # A step copies its token ids and its answer logits to the host, consecutively.
    assert uncontended["sync_count"] <= 2 * len(uncontended["batch_sizes"])

    assert_same_responses(contended["responses"], expected)
    assert 1 <= contended["oom_count"] <= 2
    assert min(contended["batch_sizes"]) < 0.6 * contended["batch_sizes"][0] < contended["batch_sizes"][-1]

    assert_same_features(features, run_engine_features(LocalBackend({"pretrained": tiny_checkpoint})))

    assert bfloat16["metadata"] == uncontended["metadata"] | {"dtype": "bfloat16"}
    assert bfloat16["oom_count"] == 0
    for key, response in bfloat16["responses"].items():
        assert response.evidence["margin_audio"] == pytest.approx(expected[key].evidence["margin_audio"], abs=0.5)


@pytest.mark.parametrize(("local_rank", "process_count", "gpu_index"), [(0, 1, 0), (1, 2, 1), (2, 3, 0)])
def test_local_rank_selects_the_gpu(local_rank, process_count, gpu_index, monkeypatch, caplog):
    activated_devices = []
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(process_count))
    launch_variables = {"RANK": local_rank, "WORLD_SIZE": process_count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    for name, value in launch_variables.items():
        monkeypatch.setenv(name, str(value))
    for name, value in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "set_device": activated_devices.append,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    assert [devices.resolve_device("cuda:0")] == activated_devices == [f"cuda:{gpu_index}"]
    assert ("3 processes share 2 GPUs" in caplog.text) == (process_count == 3)


@pytest.mark.parametrize("supports_out_dtype", [True, False])
def test_a_half_precision_head_gives_float32_logits_without_a_float32_copy(supports_out_dtype, monkeypatch):
    head = torch.nn.Linear(64, 1000).bfloat16().requires_grad_(False)
    hidden_states = torch.randn(1, 3, 64).bfloat16()
    expected = torch.nn.functional.linear(hidden_states.float(), head.weight.float(), head.bias.float())
    if supports_out_dtype:
        monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: (a.double() @ b.double()).to(out_dtype))
    monkeypatch.setattr(kernels, "_MAX_UPCAST_ELEMENTS", 64 * 300)
    upcast_sizes = [0]

    def record_upcast(tensor):
        upcast_sizes.append(tensor.numel())
        return tensor.to(torch.float32)

    monkeypatch.setattr(torch.Tensor, "float", record_upcast)
    torch.testing.assert_close(kernels.compute_float32_logits(head, hidden_states), expected)
    assert max(upcast_sizes) == (0 if supports_out_dtype else 64 * 300)
