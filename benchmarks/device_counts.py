"""Counts what the engine asks of a GPU, on any machine: it runs a full-size model on torch's `meta` device.

python benchmarks/device_counts.py --data DIR --work table,captions --model random:qwen2-audio-7b

These are counts and not timings. A real card is slower than the ideal one that they are charged to.
"""

import argparse
import os
import statistics
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from operation_counter import CATEGORIES, OperationCounter
from random_models import RANDOM_MODELS, create_random_model
from workloads import WORKLOADS, Workload

from tad_eval.backends.local import LocalBackend
from tad_eval.engine import memory
from tad_eval.engine.attention import triton_kernels
from tad_eval.engine.attention.triton_backend import TritonBackend
from tad_eval.engine.parity_check import ParityCheck, ParityReport
from tad_eval.engine.runners.packed import PackedRunner

# The memory of an 80 GB card that the engine plans with, beside a 7B model.
_USABLE_BYTES = 50 * 2**30
# Memory cannot be measured on `meta`. About this many clips of 10 s fit.
_ENCODER_BATCH_SIZE = 256


def move_inputs_to_meta(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    """The engine takes weights on `meta` for offloaded ones, and would leave the inputs on the host."""
    return {
        name: value.to("meta", model.dtype if name.endswith("features") else None) if torch.is_tensor(value) else value
        for name, value in inputs.items()
    }


def count_workload(backend: LocalBackend, workload: Workload) -> tuple[OperationCounter, str]:
    """Return the counts of the engine's run, without the parity check, and a description of the work."""
    requests = workload.load_requests()
    encode = backend.prompt_builder.tokenizer.encode
    words = " Yes" if workload.response_length is None else " a dog barks while the wind blows and birds sing in it"
    token_ids = torch.tensor(encode(words, add_special_tokens=False))
    generator = torch.Generator().manual_seed(0)
    counter = OperationCounter(lambda count: token_ids[torch.randint(len(token_ids), [count], generator=generator)])
    steps = []
    execute_batch = PackedRunner.execute_batch

    def record_step(runner: PackedRunner, batch: Any) -> Any:
        steps.append((counter.launch_count, all(chunk.is_decode for chunk in batch.chunks)))
        return execute_batch(runner, batch)

    with counter, patch.object(triton_kernels, "launch_kernel", counter.count_triton_kernel):
        selection = backend.select_runner(requests)
        planner = selection.memory_planner
        planner._profile = planner._profile._replace(
            bytes_per_audio={torch.device("meta"): _USABLE_BYTES // (2 * _ENCODER_BATCH_SIZE)}
        )
        runner: Any = selection.model_runner
        runner.computed_token_count = counter.synchronization_count = 0
        counter.counts.clear()
        counter.counts_by_operation.clear()
        with patch.object(PackedRunner, "execute_batch", record_step):
            for _ in backend.generate_outputs(requests, {}):
                pass
    stops = [start for start, _ in steps[1:]] + [counter.launch_count]
    decode_launch_counts = [stop - start for (start, is_decode), stop in zip(steps, stops, strict=True) if is_decode]
    description = (
        f"{len(requests):,} distinct rows on {len({request.clip for request in requests})} clips, "
        f"{runner.computed_token_count:,} tokens in {len(steps)} steps, {counter.synchronization_count} waits"
    )
    if decode_launch_counts:
        description += f", {statistics.median(decode_launch_counts):,.0f} launches in a decode step"
    return counter, description


def print_counts(counter: OperationCounter, operation_count: int) -> None:
    """Print each category, and then the `operation_count` operations that cost most."""
    total_seconds = sum(counts.seconds for counts in counter.counts.values())
    operations = sorted(counter.counts_by_operation.items(), key=lambda item: -item[1].seconds)[:operation_count]
    for name, counts in [*((category, counter.counts[category]) for category in CATEGORIES), *operations]:
        print(
            f"  {name:<30}{counts.flop_count / 1e12:>10,.1f} TFLOP{counts.byte_count / 1e9:>10,.1f} GB"
            f"{counts.launch_count:>10,} launches{counts.seconds:>9.3f} s{counts.seconds / total_seconds:>6.0%}"
        )
    print(f"  counted time on an ideal H100: {total_seconds:.3f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=".", help="a directory with local copies of the Hub's data sets")
    parser.add_argument("--model", choices=RANDOM_MODELS, default="random:qwen2-audio-7b")
    parser.add_argument("--work", default=",".join(WORKLOADS))
    parser.add_argument("--clips", type=int, help="in place of each workload's own number")
    parser.add_argument("--attention_backend", choices=("triton", "sdpa"), default="triton")
    parser.add_argument("--operations", type=int, default=0, help="also list this many of the costliest operations")
    options = parser.parse_args()
    os.chdir(options.data)
    arguments = create_random_model(options.model, "bfloat16", "meta")
    backend = LocalBackend(arguments | {"attention_backend": options.attention_backend})
    with (
        patch.object(memory, "get_usable_bytes", return_value=_USABLE_BYTES),
        patch("tad_eval.models.adapter.move_inputs_to_device", move_inputs_to_meta),
        patch.object(TritonBackend, "validate_driver"),
        patch.object(ParityCheck, "measure_audio_effect", return_value=1.0),
        patch.object(ParityCheck, "compare_runner", return_value=ParityReport()),
    ):
        for name in options.work.split(","):
            workload = WORKLOADS[name]._replace(clip_count=options.clips or WORKLOADS[name].clip_count)
            counter, description = count_workload(backend, workload)
            print(f"{name}: {description}")
            print_counts(counter, options.operations)
