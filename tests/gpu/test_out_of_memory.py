from contextlib import suppress

import pytest
import torch
from support import assert_same_responses, create_gpu_workload

from tad_eval.backends.local import LocalBackend
from tad_eval.engine.memory import MemoryPlanner


def allocate_free_memory():
    torch.cuda.empty_cache()
    tensors = []
    for exponent in range(36, 8, -1):
        with suppress(torch.OutOfMemoryError):
            while True:
                tensors.append(torch.empty(2**exponent, dtype=torch.uint8, device="cuda"))
    return tensors


@pytest.mark.parametrize("attention_backend", ["triton", "sdpa"])
def test_a_run_recovers_when_other_tensors_fill_the_gpu(attention_backend, device, tiny_checkpoint, monkeypatch):
    if device == "cpu":
        pytest.skip("it needs CUDA's allocator; test_simulated_gpu.py covers the recovery without one")
    backend = LocalBackend({"pretrained": tiny_checkpoint, "attention_backend": attention_backend, "batch_tokens": 512})
    requests = create_gpu_workload()
    other_tensors = []
    shrink_config = MemoryPlanner.shrink_config

    def free_memory_and_shrink(planner):
        other_tensors.clear()
        shrink_config(planner)

    def collect_responses(contended_step):
        responses = {}
        for step_index, outputs in enumerate(backend.generate_outputs(requests, {})):
            responses |= {(method.label, request): response for request, method, response in outputs}
            if step_index == contended_step:
                other_tensors.extend(allocate_free_memory())
                assert other_tensors
        return responses

    monkeypatch.setattr(MemoryPlanner, "shrink_config", free_memory_and_shrink)
    expected = collect_responses(contended_step=None)
    assert_same_responses(collect_responses(contended_step=2), expected)
    assert not other_tensors, "memory never ran out"
