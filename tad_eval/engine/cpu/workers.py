"""On a CPU with few cores, a small model runs as one forked process a core, each with its own clips.

Its operations are so short that threads would lose a quarter of their time in moving data between the cores' caches.
The processes share the weights.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from tad_eval.engine.engine import Engine
from tad_eval.engine.processes import can_fork, create_data_loader
from tad_eval.engine.request import MethodsByRequest, PartialOutputs, Request, RequestOutputs, group_by_clip
from tad_eval.engine.request_ids import EncodedOutput, RequestId, RequestIdMap
from tad_eval.errors import TadError
from tad_eval.models.kernels import is_small_model

# Each worker computes the silence again, so many workers, or few clips for each, would undo the gain.
_MAX_WORKER_COUNT = 4
_MIN_CLIPS_PER_WORKER = 3
# The cost of a clip's audio prefix, in questions.
_AUDIO_PREFIX_COST = 25
_PREFETCHED_STEP_COUNT = 64


def choose_worker_count(model: Any, requests: MethodsByRequest) -> int:
    core_count = torch.get_num_threads()
    clip_count = len({request.clip for request in requests})
    is_faster = core_count <= _MAX_WORKER_COUNT and clip_count >= _MIN_CLIPS_PER_WORKER * core_count
    is_on_cpu = all(weight.is_cpu for weight in model.parameters())
    return core_count if can_fork() and is_faster and is_on_cpu and is_small_model(model) else 1


def _shard_requests(requests: MethodsByRequest, worker_count: int) -> list[MethodsByRequest]:
    """Shard by `requests` alone, since in half precision the rounding depends on the other clips in a batch."""
    shards: list[dict[Request, Any]] = [{} for _ in range(worker_count)]
    loads = [0] * worker_count
    for clip_requests in group_by_clip(requests):
        worker_index = loads.index(min(loads))
        shards[worker_index].update((request, requests[request]) for request in clip_requests)
        loads[worker_index] += _AUDIO_PREFIX_COST + len(clip_requests)
    return list(shards)


class _WorkerOutput(NamedTuple):
    """One step of one worker."""

    worker_index: int
    finished: list[EncodedOutput]
    partial_outputs: dict[RequestId, tuple[int, ...]]
    error: TadError | None = None


class WorkerPool(IterableDataset[_WorkerOutput]):
    """Has the interface of `Engine`."""

    def __init__(
        self, requests: MethodsByRequest, worker_count: int, create_engine: Callable[[MethodsByRequest], Engine]
    ) -> None:
        self._shards = _shard_requests(requests, worker_count)
        self._create_engine = create_engine
        self._id_map = RequestIdMap(requests)
        self._partial_outputs: list[dict[RequestId, tuple[int, ...]]] = [{} for _ in range(worker_count)]

    def generate_responses(self) -> Iterator[RequestOutputs]:
        error = None
        for worker_output in create_data_loader(self, len(self._shards), _PREFETCHED_STEP_COUNT, in_order=False):
            self._partial_outputs[worker_output.worker_index] = worker_output.partial_outputs
            error = error or worker_output.error
            yield self._id_map.decode_outputs(worker_output.finished)
        if error:
            raise error

    def get_partial_outputs(self) -> PartialOutputs:
        return {
            self._id_map.get_pair(request_id): token_ids
            for partial_outputs in self._partial_outputs
            for request_id, token_ids in partial_outputs.items()
        }

    def __iter__(self) -> Iterator[_WorkerOutput]:
        """Run this worker's shard, in the forked process."""
        worker = get_worker_info()
        assert worker is not None
        engine = self._create_engine(self._shards[worker.id])
        try:
            for finished in engine.generate_responses():
                partial_outputs = {
                    self._id_map.get_id(*pair): token_ids for pair, token_ids in engine.get_partial_outputs().items()
                }
                yield _WorkerOutput(worker.id, self._id_map.encode_outputs(finished), partial_outputs)
        except TadError as error:  # DataLoader would embed its message in a traceback
            yield _WorkerOutput(worker.id, [], {}, error)
