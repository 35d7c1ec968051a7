"""Times tad-eval and its baselines in one run. docs/performance.md explains each section.

python benchmarks/speed.py                                   # the demo model on the demo task
python benchmarks/speed.py --model DIR --data DIR --only popular,table
"""

import argparse
import os
import platform
import random
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import baselines
import interfaces
import torch
from random_models import RANDOM_MODELS, create_model_arguments

from tad_eval.backends.local import LocalBackend
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.engine.request import Request, Response, SamplingParams, group_by_clip
from tad_eval.engine.runners.packed import PackedRunner
from tad_eval.harness.instances import get_request
from tad_eval.harness.loading import build_instances, load_tasks
from tad_eval.methods.base import Method
from tad_eval.methods.registry import DEFAULT_METHOD, PAPER_METHODS, MethodRegistry, MethodSpec

TAD = ("tad:1",)
NO_EARLY_STOP = SamplingParams(stop_at_answer=False)


def disable_workers() -> Any:
    """Run the engine in this process, since a profiler or a timer cannot observe a forked worker."""
    return patch("tad_eval.backends.local.choose_worker_count", return_value=1)


class CustomTAD(Method):
    name = "copy"
    references = ("silence",)

    def scores(self, step: Any) -> torch.Tensor:
        silent = step.references["silence"]
        scores = 2 * step.audio - silent
        if step.number == 0:
            scores[:, step.tokens["yes"]] -= 2.5 * (step.margin(step.audio) - step.margin(silent) < 0.2)[:, None]
        return scores


class BenchmarkSuite:
    """The method `measure_NAME` is the section `--only NAME`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.task = "tad_demo" if options.data is None else "audiocaps_hall_popular"
        self.task_group = "tad_demo" if options.data is None else "audiocaps_hall"

    @cached_property
    def backend(self) -> LocalBackend:
        start_time = time.perf_counter()
        backend = LocalBackend(create_model_arguments(self.options.model, self.options.dtype))
        description = f"{backend.name}, {backend.model.dtype}, {backend.model.device}"  # loads the weights
        print(f"{description}: loaded in {time.perf_counter() - start_time:.1f} s")
        return backend

    def load_requests(self, task: str) -> list[Request]:
        return list(map(get_request, build_instances(load_tasks([task], {}), self.options.limit)))

    def sample_requests(self, requests: list[Request]) -> list[Request]:
        sample = random.Random(0).sample(requests, min(len(requests), self.options.sample))
        return sorted(sample, key=lambda request: request.clip.seconds)

    def time_engine(
        self, requests: list[Request], settings: Sequence[MethodSpec], backend: LocalBackend | None = None
    ) -> tuple[float, list[Response]]:
        """Return the seconds, with audio decoding and tokenization but not the parity check, and the responses."""
        backend = backend or self.backend
        methods = MethodRegistry().create_methods(settings)
        methods_by_request = dict.fromkeys(requests, methods)
        backend.select_runner(methods_by_request)
        backend.prompt_builder._suffix_cache.clear()
        start_time = time.perf_counter()
        steps = backend.generate_outputs(methods_by_request, {})
        responses = {(request, method): response for outputs in steps for request, method, response in outputs}
        seconds = time.perf_counter() - start_time
        return seconds, [responses[request, method] for request in requests for method in methods]

    def print_speedup(
        self, title: str, requests: list[Request], settings: Sequence[str], baseline: float, name: str = "plain"
    ) -> float:
        """`baseline` is the seconds per row of the baseline `name`. Return the engine's seconds."""
        seconds, _ = self.time_engine(requests, settings)
        row_count = len(requests)
        clip_count = len({request.clip for request in requests})
        print(
            f"{title}: {row_count:,} rows on {clip_count} clips in {seconds:.1f} s ({row_count / seconds:.1f} rows/s); "
            f"{name} {1 / baseline:.3f} rows/s on {min(row_count, self.options.sample)} rows; "
            f"{baseline * row_count / seconds:.1f} times"
        )
        return seconds

    def time_two_forwards(self, requests: list[Request]) -> float:
        baselines.time_forward(self.backend, requests[:1])  # warm-up
        return 2 * baselines.time_forward(self.backend, self.sample_requests(requests))

    def time_server(self, requests: list[Request]) -> float:
        """Send one-token requests for three clips, ordered for the server's prefix cache, and scale to all clips."""
        distinct_requests = list(dict.fromkeys(requests))
        groups = group_by_clip(distinct_requests)[-3:]
        sample = [request._replace(sampling_params=SamplingParams(1)) for group in groups for request in group]
        server = OpenAIBackend({"base_url": self.options.server, "model": "any", "concurrency": 1})
        start_time = time.perf_counter()
        list(server.generate_outputs(dict.fromkeys(sample, (DEFAULT_METHOD,)), {}))
        return (time.perf_counter() - start_time) * len(distinct_requests) / len(sample)

    def measure_popular(self) -> None:
        requests = self.load_requests(self.task)
        seconds = self.print_speedup(f"{self.task}, TAD", requests, TAD, self.time_two_forwards(requests))
        if self.options.server:
            server_seconds = self.time_server(requests)
            throughput = len(requests) / server_seconds
            print(f"  server, audio branch only: {throughput:.2f} rows/s; {server_seconds / seconds:.1f} times")

    def measure_table(self) -> None:
        requests = self.load_requests(self.task_group)
        self.print_speedup(
            f"{self.task_group}, five settings", requests, PAPER_METHODS, self.time_two_forwards(requests)
        )

    def measure_clotho(self) -> None:
        requests = self.load_requests("clotho_aqa")
        baseline = self.time_two_forwards(requests)
        self.print_speedup("clotho_aqa, TAD", requests, TAD, baseline)
        self.print_speedup("clotho_aqa, five settings", requests, PAPER_METHODS, baseline)

    def measure_whole(self) -> None:
        requests = [request._replace(sampling_params=NO_EARLY_STOP) for request in self.load_requests(self.task)]
        baseline = baselines.time_generate(self.backend, self.sample_requests(requests))
        self.print_speedup("Whole responses, TAD", requests, TAD, baseline, "generate")

    def measure_long(self) -> None:
        requests = self.load_requests(self.task)
        mixed_requests = list(requests)
        mixed_requests[::5] = [request._replace(sampling_params=NO_EARLY_STOP) for request in requests[::5]]
        with patch.object(self.backend.prompt_builder, "get_eos_token_ids", return_value=frozenset()):
            seconds, mixed_seconds = (self.time_engine(workload, TAD)[0] for workload in (requests, mixed_requests))
        title = f"A fifth of {len(requests):,} answers made to run 256 tokens"
        print(f"{title}: {mixed_seconds:.1f} s, against {seconds:.1f} s")

    def measure_avs(self) -> None:
        requests = self.load_requests(self.task)
        seconds, _ = self.time_engine(requests, ("avs",))
        print(f"AVS: {len(requests):,} rows in {seconds:.1f} s ({len(requests) / seconds:.1f} rows/s)")

    def measure_own_method(self) -> None:
        requests = self.load_requests(self.task)
        builtin_seconds, _ = self.time_engine(requests, TAD)
        custom_seconds, _ = self.time_engine(requests, [CustomTAD])
        title = f"TAD on {len(requests):,} rows"
        print(f"{title}: {builtin_seconds:.1f} s built in, {custom_seconds:.1f} s as a user's class")

    def measure_paths(self) -> None:
        """Time the fallback runners, which serve the models that fail the packed runner's parity check."""
        requests = self.load_requests(self.task)
        arguments = {"pretrained": self.backend.model, "processor": self.backend.prompt_builder.processor}
        for engine in ("shared", "plain"):
            backend = LocalBackend(arguments | {"engine": engine})
            with patch.object(PackedRunner, "profile_memory", side_effect=NotImplementedError("disabled by speed.py")):
                seconds, _ = self.time_engine(requests, TAD, backend)
            runner_name = backend.get_runtime_metadata().engine
            print(f"The {runner_name} path: {len(requests) / seconds:.2f} rows/s on {len(requests)} rows")

    def measure_flips(self) -> None:
        if self.options.questions is None:
            requests = self.load_requests(self.task)
        else:
            task_dict = load_tasks(["audio_yesno"], {"questions": self.options.questions})
            requests = list(map(get_request, build_instances(task_dict)))
        model = self.options.model
        runs = {
            dtype: self.time_engine(requests, PAPER_METHODS, LocalBackend(create_model_arguments(model, dtype)))
            for dtype in ("float32", "bfloat16", "float16")
        }
        _, expected = runs.pop("float32")
        for dtype, (seconds, actual) in runs.items():
            pairs = [(first.evidence, second.evidence) for first, second in zip(expected, actual, strict=True)]
            flip_count = sum(first["answer"] != second["answer"] for first, second in pairs)
            max_error = max(abs(first["margin_audio"] - second["margin_audio"]) for first, second in pairs)
            summary = f"{flip_count} of {len(pairs):,} answers flip; margins move by up to {max_error:.3f}"
            print(f"{dtype}: {summary}; {seconds:.1f} s")

    def measure_profile(self) -> None:
        requests = self.load_requests(self.task)
        with disable_workers(), torch.profiler.profile() as profiler:
            self.time_engine(requests, TAD)
        events = sorted(profiler.key_averages(), key=lambda event: -event.self_cpu_time_total)
        total_time = sum(event.self_cpu_time_total for event in events)
        print("; ".join(f"{event.key} {event.self_cpu_time_total / total_time:.0%}" for event in events[:6]))

    def measure_total(self) -> None:
        arguments = create_model_arguments(self.options.model, self.options.dtype)
        interfaces.time_compare(arguments, self.task_group, self.options.limit)

    def measure_interfaces(self) -> None:
        interfaces.measure_interfaces(self.options.model, self.task, self.options.limit)

    def measure_memory(self) -> None:
        interfaces.measure_memory(self.options.model, self.task, len(self.load_requests(self.task)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="demo", help=f"a checkpoint, or one of {', '.join(RANDOM_MODELS)}")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument(
        "--data", type=Path, help="a directory with local copies of the Hub's data sets; . for the Hub itself"
    )
    parser.add_argument(
        "--only",
        default="popular,table,whole",
        help="also: clotho, long, avs, own_method, paths, flips, profile, total, interfaces, memory",
    )
    parser.add_argument("--limit", type=int, help="rows of each task")
    parser.add_argument("--sample", type=int, default=32, help="rows on which a baseline is timed")
    parser.add_argument("--server", metavar="URL", help="an OpenAI-compatible server with the same model, as a peer")
    parser.add_argument("--questions", type=lambda path: Path(path).resolve(), help="your own questions, for flips")
    options = parser.parse_args()
    options.model = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
    os.chdir(options.data or ".")
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    suite = BenchmarkSuite(options)
    for section in options.only.split(","):
        getattr(suite, f"measure_{section}")()
