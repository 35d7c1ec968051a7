"""`open_run`: skipped methods, the cost of a function's version, and nodes with different caches."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier
from types import SimpleNamespace

import numpy as np
from support import create_requests, parse_method

from tad_eval.backends.function import FunctionBackend
from tad_eval.backends.generation import generate_responses, open_run
from tad_eval.backends.local import LocalBackend
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.engine.request import SamplingParams

REQUESTS = create_requests(SamplingParams(8))
DEFAULT = parse_method("default")
TAD = parse_method("tad:1")


def test_skipped_method_is_not_counted_and_loses_its_cached_responses(server, tmp_path, caplog):
    backend = OpenAIBackend(server.arguments | {"revision": "1"})
    generate_responses(backend, dict.fromkeys(REQUESTS[:4], (DEFAULT, TAD)), {}, tmp_path)
    server.top_logprobs = {}
    requests = dict.fromkeys(REQUESTS, (DEFAULT, TAD))
    with (
        caplog.at_level("INFO", "tad_eval"),
        open_run(backend, requests, {}, tmp_path, skip_unsupported=True) as result,
    ):
        assert len(result.responses[DEFAULT]) == 12 and not result.responses[TAD]
    assert "4 of 12 answers come from the cache" in caplog.text
    assert set(requests.values()) == {(DEFAULT, TAD)}


def test_function_weights_are_hashed_three_times_per_run_and_once_if_cached(tmp_path, monkeypatch):
    weights = np.ones(1)
    hashed_arrays = []
    monkeypatch.setattr("tad_eval.custom_code._hash_array", lambda array: hashed_arrays.append(array) or "")
    backend = FunctionBackend({"function": lambda *_: ("Yes", weights[0], 0.0), "revision": "1"})
    for expected_count in (3, 1):
        hashed_arrays.clear()
        generate_responses(backend, dict.fromkeys(REQUESTS, (TAD,)), {}, tmp_path)
        assert len(hashed_arrays) == expected_count


def test_node_without_a_cache_keeps_the_cached_metadata_of_another_node(tiny_checkpoint, tmp_path):
    requests = dict.fromkeys(REQUESTS[:2], (DEFAULT,))
    backend = LocalBackend({"pretrained": tiny_checkpoint})
    expected = generate_responses(backend, requests, {}, tmp_path / "0").model_metadata
    assert expected.dtype != backend.get_fingerprint().dtype
    barrier = Barrier(2, timeout=30)
    values = [None, None]

    def run_rank(rank):
        def all_gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        context = SimpleNamespace(rank=rank, world_size=2, all_gather=all_gather, propagate_errors=nullcontext)
        return generate_responses(backend, requests, {}, tmp_path / str(rank), context).model_metadata

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(run_rank, (0, 1))) == [expected] * 2
