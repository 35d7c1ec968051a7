"""The workloads that device_counts.py counts and gpu.py times."""

from typing import NamedTuple

from tad_eval.engine.request import MethodsByRequest
from tad_eval.harness.instances import get_request
from tad_eval.harness.loading import build_instances, load_tasks
from tad_eval.methods.registry import PAPER_METHODS, MethodRegistry


class Workload(NamedTuple):
    task: str
    methods: tuple[str, ...]
    clip_count: int | None = None
    # The length of every response. With None, a response stops at its answer.
    response_length: int | None = None

    def load_requests(self) -> MethodsByRequest:
        """Return the distinct requests about the task's first `clip_count` clips."""
        requests = list(map(get_request, build_instances(load_tasks([self.task], {}))))
        clips = set(list(dict.fromkeys(request.clip for request in requests))[: self.clip_count])
        requests = [request for request in requests if request.clip in clips]
        if self.response_length:
            changes = {"max_tokens": self.response_length, "stop_at_answer": False, "until": ()}
            params = requests[0].sampling_params._replace(**changes)
            requests = [request._replace(sampling_params=params) for request in requests]
        return dict.fromkeys(requests, MethodRegistry().create_methods(self.methods))


WORKLOADS = {
    "table": Workload("audiocaps_hall", PAPER_METHODS),
    "captions": Workload("audiocaps_hall_captions", ("tad:1",), 30, 64),
    "mmau": Workload("mmau_test_mini", ("tad:1",), 100, 8),
    "clotho": Workload("clotho_aqa", PAPER_METHODS, 30),
    "avs": Workload("audiocaps_hall_popular", ("avs",), 12),
}
