"""Times each method and each of the harness's protocols on Popular, relative to zero-shot greedy TAD.

python benchmarks/method_speed.py MODEL DATA

A method is also timed as tests/stock_methods.py writes it on unmodified transformers, on a few rows.
"""

import argparse
import os
import sys
import time
from functools import partial
from pathlib import Path

from workloads import Workload

from tad_eval.answers.base import YES_NO
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.request import Context, Example, Request, Sampling
from tad_eval.methods.registry import MethodRegistry
from tad_eval.methods.step import ModelShape

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import stock_methods

_METHODS = "dola", "amti", "pai", "mata", "match"


def time_engine(backend: LocalBackend, requests: list[Request], *settings: str) -> float:
    methods_by_request = dict.fromkeys(requests, MethodRegistry().create_methods(settings))
    backend.select_runner(methods_by_request)
    start_time = time.perf_counter()
    list(backend.generate_outputs(methods_by_request, {}))
    return time.perf_counter() - start_time


def time_direct(backend: LocalBackend, requests: list[Request], setting: str, row_count: int) -> float:
    """Return the seconds for all `requests`, extrapolated from `row_count`. It too stops at the answer."""
    direct = stock_methods.DirectModel(backend.model, backend.prompt_builder.processor)
    layer_count = len(direct.decoder.layers)
    sample = requests[:: len(requests) // row_count][:row_count]
    waveforms = [request.clip.decode(backend.prompt_builder.sampling_rate) for request in sample]
    run_method = getattr(stock_methods, f"run_{setting}")
    seconds = 0.0
    if setting == "match":  # one description for each clip
        start_time = time.perf_counter()
        run_method = partial(run_method, description=stock_methods.describe_clips(direct, waveforms[:1]))
        seconds = (time.perf_counter() - start_time) * len({request.clip for request in requests})
    elif setting in ("pai", "mata"):
        (method,) = MethodRegistry().create_methods([setting])
        run_method = partial(run_method, layers=method.select_attention_layers(ModelShape(layer_count)))
    start_time = time.perf_counter()
    for request, waveform in zip(sample, waveforms, strict=True):
        steps = run_method(direct, [("user", [waveform], request.prompt)])
        direct.generate(steps, request.sampling_params.max_tokens, backend.answer_types[YES_NO].is_answer_final)
    return seconds + (time.perf_counter() - start_time) * len(requests) / len(sample)


def create_protocol_requests(requests: list[Request]) -> dict[str, list[Request]]:
    prompts_by_clip = {request.clip: request.prompt for request in requests}
    examples = [Example((clip,), prompt, "No") for clip, prompt in list(prompts_by_clip.items())[:4]]
    context = Context(examples=tuple(examples))
    params = requests[0].sampling_params._replace(sampling=Sampling(seed=0))
    sampled = [request._replace(sampling_params=params) for request in requests]
    return {
        "examples": [request._replace(context=context) for request in requests],
        "sampling": sampled,
        "repeats": [request._replace(repeat=repeat) for request in sampled for repeat in range(5)],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=lambda path: Path(path).resolve())
    parser.add_argument("data", type=Path, help="a directory with local copies of the Hub's data sets")
    parser.add_argument("--only", default=",".join([*_METHODS, "all", "examples", "sampling", "repeats"]))
    parser.add_argument("--sample", type=int, default=3, help="rows on which a direct implementation is timed")
    options = parser.parse_args()
    os.chdir(options.data)
    backend = LocalBackend({"pretrained": options.model, "dtype": "float32"})
    requests = list(Workload("audiocaps_hall_popular", ()).load_requests())
    tad_seconds = time_engine(backend, requests, "tad")
    print(f"tad: {tad_seconds:.1f} s for {len(requests):,} distinct rows", flush=True)
    for name in options.only.split(","):
        if name in _METHODS:
            seconds = time_engine(backend, requests, name)
        elif name == "all":
            seconds = time_engine(backend, requests, "tad", *_METHODS)
        else:
            seconds = time_engine(backend, create_protocol_requests(requests)[name], "tad")
        line = f"{name}: {seconds:.1f} s, {seconds / tad_seconds:.2f} times TAD's"
        if name in _METHODS and options.sample:
            line += f"; direct implementation {time_direct(backend, requests, name, options.sample):,.0f} s"
        print(line, flush=True)
