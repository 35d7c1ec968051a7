import pytest
import torch
from support import assert_same_responses, create_changing_clip, create_clip, run_methods

from tad_eval import TadError
from tad_eval.engine.cpu.workers import WorkerPool
from tad_eval.engine.request import Request, SamplingParams

METHODS = ("default", "tad:1", "avs")
REQUESTS = [
    Request(create_clip(seed=seed), f"Is {index} there?", SamplingParams(6))
    for seed in range(7)
    for index in range(seed % 3 + 1)
]


@pytest.fixture
def two_cores():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_workers_match_a_single_process(model, request):
    expected = run_methods(model, REQUESTS, METHODS)
    assert not isinstance(model.engine, WorkerPool)
    request.getfixturevalue("two_cores")
    assert_same_responses(run_methods(model, REQUESTS, METHODS), expected)
    assert isinstance(model.engine, WorkerPool)


def test_a_worker_error_is_raised_unchanged_and_finished_responses_are_cached(model, two_cores, tmp_path, caplog):
    failing_request = REQUESTS[0]._replace(clip=create_changing_clip(tmp_path))
    with pytest.raises(TadError, match=r"^Clip changed\.wav changed during"):
        run_methods(model, [*REQUESTS, failing_request], cache=tmp_path)
    with caplog.at_level("INFO", "tad_eval"):
        run_methods(model, REQUESTS, cache=tmp_path)
    assert f"{len(REQUESTS)} of {len(REQUESTS)} answers come from the cache" in caplog.text
