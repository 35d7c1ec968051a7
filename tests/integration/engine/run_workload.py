"""Runs on the simulated GPU, for test_simulated_gpu.py. Usage: run_workload.py CHECKPOINT OUTPUT_FILE"""

import pickle
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import create_gpu_workload, run_engine_features

from tad_eval.backends.local import LocalBackend
from tad_eval.engine import memory

# The simulator counts out-of-memory errors in `shortages`, and synchronizations in `waits`.
(simulator,) = (mode for mode in torch.overrides._get_current_function_mode_stack() if hasattr(mode, "shortages"))
memory._INITIAL_BACKOFF_STEPS = 2


def run_workload(dtype="float32", contended_steps=()):
    """During `contended_steps`, all the free memory is allocated, as if by another process."""
    backend = LocalBackend({"pretrained": sys.argv[1], "dtype": dtype})
    requests = create_gpu_workload()
    initial_oom_count = simulator.shortages
    memory_planner = backend.select_runner(requests).memory_planner
    initial_sync_count = simulator.waits
    responses = {}
    batch_sizes = []
    external_allocation = None
    for step_index, outputs in enumerate(backend.generate_outputs(requests, {})):
        responses |= {(method.label, request): response for request, method, response in outputs}
        batch_sizes.append(memory_planner.config.max_batch_tokens)
        if step_index not in contended_steps:
            external_allocation = None
        elif external_allocation is None:
            external_allocation = torch.empty(torch.cuda.mem_get_info()[0], dtype=torch.uint8, device="cuda")
    return {
        "sync_count": simulator.waits - initial_sync_count,
        "oom_count": simulator.shortages - initial_oom_count,
        "responses": responses,
        "batch_sizes": batch_sizes,
        "metadata": backend.get_runtime_metadata().to_dict(),
    }


results = run_workload(), run_workload(contended_steps=range(1, 4)), run_workload("bfloat16")
simulator.capacity = 2**30  # the sampling noise alone exceeds the small card
features = run_engine_features(LocalBackend({"pretrained": sys.argv[1], "batch_tokens": 256}))
Path(sys.argv[2]).write_bytes(pickle.dumps((*results, features)))
