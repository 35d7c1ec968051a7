"""Times Qwen2-Audio-7B's full size on this GPU, with random weights and synthetic clips, and without a download.

make benchmark-gpu            # prints a Markdown table, which we would be glad to receive
make benchmark-gpu SMALL=1    # the same steps with a tiny model, on any machine
"""

import argparse
import gc
import importlib.util
import json
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

_directory = tempfile.TemporaryDirectory(prefix="tad-eval-benchmark-")
# An empty Triton cache shows the compilation time of a first run.
os.environ |= {
    name: f"{_directory.name}/{name}" for name in ("TAD_EVAL_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR")
}

import baselines
import torch
from random_models import create_random_model, train_tokenizer
from synthetic_data import write_audiocaps
from tabulate import tabulate
from workloads import WORKLOADS

from tad_eval.audio.references import NO_AUDIO
from tad_eval.backends.local import LocalBackend
from tad_eval.cli import main
from tad_eval.engine.request import MethodsByRequest
from tad_eval.models.loading.loaded_model import LoadedCheckpoint

_FULL_CLIP_COUNT = 957
_CAPPED_MEMORY_BYTES = 24 * 2**30
# A slower card runs `compare` on fewer clips, so that the benchmark still ends within five minutes.
_MAX_COMPARE_SECONDS = 60
_VLLM_TIMEOUT_SECONDS = 150


def measure_seconds(function: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


@contextmanager
def cap_memory() -> Iterator[None]:
    """Occupy all of the card's memory beyond `_CAPPED_MEMORY_BYTES`."""
    gc.collect()
    torch.cuda.empty_cache()
    excess_bytes = torch.cuda.mem_get_info()[1] - _CAPPED_MEMORY_BYTES if torch.cuda.is_available() else 0
    reserved = torch.empty(excess_bytes, dtype=torch.uint8, device="cuda") if excess_bytes > 0 else None
    yield
    del reserved


class GPUBenchmark:
    def __init__(self, is_small: bool) -> None:
        self._is_small = is_small
        self._clip_count = 4 if is_small else _FULL_CLIP_COUNT
        write_audiocaps(Path(), self._clip_count)
        self._workloads = {
            "table": WORKLOADS["table"]._replace(clip_count=2 if is_small else 48),
            "captions": WORKLOADS["captions"]._replace(clip_count=2, response_length=4)
            if is_small
            else WORKLOADS["captions"],
        }
        self._requests = {name: workload.load_requests() for name, workload in self._workloads.items()}
        all_requests = [*WORKLOADS["table"].load_requests(), *self._requests["captions"]]
        self._dtype = "bfloat16" if torch.cuda.is_available() else "float32"
        self._model_args = create_random_model(
            "random:qwen2-audio-tiny" if is_small else "random:qwen2-audio-7b",
            self._dtype,
            "cuda" if torch.cuda.is_available() else "cpu",
            train_tokenizer({request.prompt for request in all_requests}),
        )

    def print_results(self, vllm_command: list[str]) -> None:
        backend = LocalBackend(self._model_args)
        check_seconds = [measure_seconds(lambda: backend.select_runner(self._requests["table"])) for _ in range(2)]
        metadata = backend.get_runtime_metadata()
        rows = {f"tad-eval ({metadata.attention_backend or metadata.engine})": self._time_engine(backend)}
        compare_summary = self._time_compare(next(iter(rows.values()))["table"])
        with cap_memory():
            rows["tad-eval, memory capped at 24 GB"] = self._time_engine(backend)
        rows["tad-eval, attention_backend=sdpa"] = self._time_engine(
            LocalBackend(self._model_args | {"attention_backend": "sdpa"})
        )
        rows["transformers, extrapolated from one batch"] = self._time_transformers(backend)
        if vllm_command:
            rows["vLLM, branches not contrasted"] = self._time_vllm(backend, vllm_command)

        device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        print(f"\n{device_name}, torch {torch.__version__}, {backend.name}, {self._dtype}\n")
        table, captions = self._workloads.values()
        headers = [
            "Engine, in seconds",
            f"Three splits, five settings, {table.clip_count} clips",
            f"Captions, TAD, {captions.clip_count} clips, {captions.response_length} tokens",
        ]
        cells = [[name, *map(seconds.get, self._requests)] for name, seconds in rows.items()]
        print(tabulate(cells, headers, "github", ".2f", missingval="failed"), end="\n\n")
        print(compare_summary)
        print("The parity check: {:.1f} s with compilation, then {:.1f} s.".format(*check_seconds))
        if not vllm_command:
            print("vLLM is not installed. --vllm_python names another environment's Python.")

    def _iterate_workloads(self) -> Iterator[tuple[str, MethodsByRequest]]:
        """Without the weights that force short answers, each caption has tokens of its own."""
        flag_weights = self._model_args["pretrained"].lm_head.weight.data[:, 0]
        original_weights = flag_weights.clone()
        for name, requests in self._requests.items():
            if name == "captions":
                flag_weights.zero_()
            yield name, requests
            flag_weights.copy_(original_weights)

    def _time_engine(self, backend: LocalBackend) -> dict[str, float]:
        seconds = {}
        for name, requests in self._iterate_workloads():
            backend.select_runner(requests)
            with patch.object(backend.prompt_builder, "get_eos_token_ids", return_value=frozenset()):
                start_time = time.perf_counter()
                list(backend.generate_outputs(requests, {}))
                seconds[name] = time.perf_counter() - start_time
        return seconds

    def _time_compare(self, table_seconds: float) -> str:
        """Run the command in this process, on the loaded model. Its imports are timed in another process."""
        seconds_per_clip = table_seconds / (self._workloads["table"].clip_count or 1)
        clip_count = min(self._clip_count, int(_MAX_COMPARE_SECONDS / seconds_per_clip))
        limit = [] if clip_count == self._clip_count else ["--limit", str(clip_count / self._clip_count)]
        command = ["compare", "--model", "random", "--tasks", "audiocaps_hall", "--output", "results", *limit]
        with (
            patch("tad_eval.commands.compare.parse_model_arguments", return_value=dict(self._model_args)),
            patch.object(LoadedCheckpoint, "get_versions", return_value={"weights": "random"}),
            redirect_stdout(sys.stderr),
        ):
            seconds = measure_seconds(lambda: main(command) and sys.exit("compare failed."))
        imports = "import tad_eval.commands.compare, tad_eval.backends.local, tad_eval.reports.report"
        seconds += measure_seconds(lambda: subprocess.run([sys.executable, "-c", imports], check=True))
        work = f"three splits and five settings on {clip_count} clips"
        return f"`tad-eval compare`, {work}, without loading the weights: {seconds:.1f} s."

    def _time_transformers(self, backend: LocalBackend) -> dict[str, float]:
        """One pair of forwards serves all five settings, which the papers' scripts do not exploit."""
        seconds = {}
        for name, requests in self._iterate_workloads():
            batch = list(requests)[: 1 if self._is_small else baselines.BATCH_SIZE]
            baselines.time_forward(backend, batch[:1])  # warm-up
            if max_tokens := self._workloads[name].response_length:
                seconds[name] = len(requests) * baselines.time_generate(backend, batch, max_tokens)
            else:
                seconds[name] = len(requests) * 2 * baselines.time_forward(backend, batch)
        return seconds

    def _time_vllm(self, backend: LocalBackend, command: list[str]) -> dict[str, float]:
        processor = backend.prompt_builder.processor
        jobs = {}
        for name, requests in self._requests.items():
            max_tokens = self._workloads[name].response_length or 1
            waveforms = {clip.id: clip.decode(16_000).tobytes() for clip in {request.clip for request in requests}}
            prompts = []
            for request in requests:
                conversation = backend.prompt_builder.build_conversation(NO_AUDIO, request.prompt)
                prompt = processor.apply_chat_template(conversation, add_generation_prompt=True)
                byte_count = len(waveforms[request.clip.id])
                waveforms[f"silence-{byte_count}"] = bytes(byte_count)
                prompts += [(request.clip.id, prompt), (f"silence-{byte_count}", prompt)]
            # A long response's silent branch follows its own clip's tokens, so it cannot be shared.
            prompts = sorted(prompts if max_tokens > 1 else set(prompts))
            jobs[name] = {"waveforms": waveforms, "prompts": prompts, "max_tokens": max_tokens}
        Path("jobs.pickle").write_bytes(pickle.dumps(jobs))
        backend.model.config.architectures = [type(backend.model).__name__]
        backend.model.config.save_pretrained("model")
        processor.save_pretrained("model")
        backend.model.to("meta")  # frees the card
        gc.collect()
        torch.cuda.empty_cache()
        command = [*command, str(Path(__file__).with_name("vllm_peer.py")), "model", "jobs.pickle", self._dtype]
        try:
            subprocess.run(command, stdout=sys.stderr, timeout=_VLLM_TIMEOUT_SECONDS, check=True)
        except subprocess.SubprocessError as error:
            print(error, file=sys.stderr)
            return {}
        return json.loads(Path("jobs.json").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument(
        "--vllm_python", type=shlex.split, default=[sys.executable] if importlib.util.find_spec("vllm") else []
    )
    options = parser.parse_args()
    if not (options.small or torch.cuda.is_available()):
        sys.exit("No CUDA GPU was found. To try the benchmark without one, run: make benchmark-gpu SMALL=1")
    os.chdir(_directory.name)
    GPUBenchmark(options.small).print_results(options.vllm_python)
