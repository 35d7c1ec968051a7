"""Runs requests on a backend: reads the cache, shards the rest by clip among the processes, and gathers them."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from tad_eval import custom_code
from tad_eval.backends.base import Backend, PromptLocations
from tad_eval.backends.capabilities import find_missing_logits, validate_requirements
from tad_eval.backends.distributed import DistributedContext
from tad_eval.backends.failures import EmptyReplyMonitor, count_failures, describe_unapplied_gate
from tad_eval.backends.resumption import verify_cached_outputs
from tad_eval.backends.run_cache import RunCache
from tad_eval.engine.request import (
    MethodsByRequest,
    PartialOutputs,
    Request,
    RequestOutputs,
    Response,
    group_by_clip,
    list_methods,
)
from tad_eval.engine.request_ids import RequestIdMap
from tad_eval.errors import TadError
from tad_eval.gc_utils import suspend_full_collections
from tad_eval.methods.base import Method
from tad_eval.methods.registry import is_builtin
from tad_eval.storage.response_cache import CachedOutputs
from tad_eval.storage.schema import MethodMetadata, ModelMetadata, RunMetadata
from tad_eval.storage.writer import create_run_metadata

log = logging.getLogger(__name__)

# Increment it with any change to the code that can change a response or its evidence. Then migrate the cache.
ANSWERING_VERSION = 3
_SECONDS_BETWEEN_WRITES = 1.0


@dataclass
class GenerationResult:
    backend: Backend
    # Without any methods that were skipped.
    requests: MethodsByRequest
    responses: dict[Method, dict[Request, Response]]
    model_metadata: ModelMetadata = field(default_factory=ModelMetadata)
    method_metadata: dict[Method, MethodMetadata] = field(default_factory=dict)

    def get_run_metadata(self, method: Method) -> RunMetadata:
        metadata = create_run_metadata(self.backend.name, method, self.model_metadata, self.backend.display_name)
        return metadata.merge(self.method_metadata.get(method, MethodMetadata()))


def generate_responses(
    backend: Backend,
    requests: MethodsByRequest,
    locations: PromptLocations,
    cache_directory: Path | None = None,
    context: DistributedContext | None = None,
) -> GenerationResult:
    """Return the response of each of `requests` for each of its methods. Without `context`, this process runs alone."""
    with open_run(backend, requests, locations, cache_directory, context) as result:
        return result


@contextmanager
def open_run(
    backend: Backend,
    requests: MethodsByRequest,
    locations: PromptLocations,
    cache_directory: Path | None = None,
    context: DistributedContext | None = None,
    skip_unsupported: bool = False,
) -> Iterator[GenerationResult]:
    """Like `generate_responses`, but the run stays resumable unless the block, which writes its results, succeeds.

    With `skip_unsupported`, a method is left out of the answer types for which the model returns no logits.
    """
    context = context or DistributedContext()
    methods = list_methods(requests)
    custom_methods = [method for method in methods if not is_builtin(type(method))]
    method_versions = {method: custom_code.compute_version(type(method)) for method in custom_methods}
    result = GenerationResult(backend, requests, {method: {} for method in methods})
    with suspend_full_collections(), custom_code.ignore_side_effects(*map(type, custom_methods)):
        # 1. Validate the requests, and read the responses that earlier runs left for reuse.
        with context.propagate_errors():
            validate_requirements(backend, methods)
            validation_metadata = backend.validate_requests(requests, locations)
            fingerprint = backend.get_fingerprint().merge(ModelMetadata(answering_version=ANSWERING_VERSION))
            cache = None
            if cache_directory:
                cache = RunCache(cache_directory, backend, fingerprint, requests, method_versions, context.rank)
            reusable = cache.read_reusable() if cache else CachedOutputs.create_empty()
        # Separately, or a process without a cache would replace a cached `dtype` with its fingerprint's "auto".
        _gather_outputs(result, [], fingerprint, context)
        _gather_outputs(result, reusable.outputs, reusable.metadata, context)

        pending = _select_pending(requests, result)
        # Computing a function's version may hash its weights, so do it once, and only if the function will be called.
        with custom_code.ignore_side_effects(*(backend.custom_callables if pending else ())):
            # 2. Query the model's logits, and resume an interrupted run.
            if answer_types := _find_unsupported_answer_types(backend, pending, context, skip_unsupported):
                _remove_unsupported_methods(result, answer_types)
                pending = _select_pending(result.requests, result)
            resumed = _read_unfinished_run(cache, result, fingerprint, context)
            _gather_outputs(result, resumed.outputs, resumed.metadata.merge(validation_metadata), context)

            # 3. Compute this process's shard of the rest, and gather all shards.
            pending = _select_pending(pending, result)
            total_count = _count_responses(result.requests)
            if cached_count := total_count - _count_responses(pending):
                log.info("%s of %s answers come from the cache.", f"{cached_count:,}", f"{total_count:,}")
            shard = _select_shard(pending, context)
            partial_outputs = {**reusable.partial_outputs, **resumed.partial_outputs}
            with context.propagate_errors():
                outputs = _compute_outputs(result, shard, partial_outputs, cache, context.rank == 0) if shard else []
            _gather_outputs(result, outputs, backend.get_runtime_metadata() if shard else ModelMetadata(), context)

        for method, responses in result.responses.items():
            result.method_metadata[method] = _create_method_metadata(method, responses, method_versions.get(method))
    yield result
    if cache:
        cache.delete_unfinished_run()


def _find_unsupported_answer_types(
    backend: Backend, requests: MethodsByRequest, context: DistributedContext, skip_unsupported: bool
) -> set[str]:
    """Return the answer types for which the model returns no logits. Without `skip_unsupported`, raise TadError."""
    with context.propagate_errors():
        messages = find_missing_logits(backend, requests)
    messages = context.all_gather(messages)[0]
    for answer_type, message in messages.items():
        if not skip_unsupported:
            raise TadError(f"{message} Use method=default.")
        log.info("%s: on %s questions only default decoding is run. %s", backend.name, answer_type, message)
    return set(messages)


def _remove_unsupported_methods(result: GenerationResult, answer_types: set[str]) -> None:
    """Remove the methods that need logits, and their cached responses, from the requests of `answer_types`."""
    result.requests = dict(result.requests)
    for request, methods in result.requests.items():
        if request.answer_type in answer_types:
            result.requests[request] = [method for method in methods if not method.combines_branches]
            for method in methods:
                if method.combines_branches:
                    result.responses[method].pop(request, None)


def _read_unfinished_run(
    cache: RunCache | None, result: GenerationResult, fingerprint: ModelMetadata, context: DistributedContext
) -> CachedOutputs:
    """Return the outputs of an interrupted run of these requests, if every process reproduces its sample of them."""
    if cache is None:
        return CachedOutputs.create_empty()
    with context.propagate_errors():
        unfinished = cache.read_unfinished_run(result.requests)
        is_reproduced = not unfinished.outputs or verify_cached_outputs(result.backend, unfinished.outputs, fingerprint)
    if not all(context.all_gather(is_reproduced)):
        with context.propagate_errors():  # also a barrier: no process writes before all have deleted
            cache.delete_unfinished_run()
        return CachedOutputs.create_empty()
    if not unfinished.outputs:
        return CachedOutputs.create_empty()
    # A partial output is trusted only if finished responses of its method have been reproduced.
    verified_methods = {method for _, method, _ in unfinished.outputs}
    partial_outputs = {key: ids for key, ids in unfinished.partial_outputs.items() if key[1] in verified_methods}
    return unfinished._replace(partial_outputs=partial_outputs)


def _gather_outputs(
    result: GenerationResult, outputs: RequestOutputs, metadata: ModelMetadata, context: DistributedContext
) -> None:
    """Add this process's `outputs` and `metadata` to `result`, and those of every other process."""
    if context.world_size > 1:
        id_map = RequestIdMap(result.requests)
        shards = context.all_gather(id_map.encode_outputs(outputs))
        outputs = [output for shard in shards for output in id_map.decode_outputs(shard)]
    for request, method, response in outputs:
        result.responses[method][request] = response
    for process_metadata in context.all_gather(metadata):
        result.model_metadata = result.model_metadata.merge(process_metadata)


def _select_pending(requests: MethodsByRequest, result: GenerationResult) -> MethodsByRequest:
    """Return the part of `requests` that has no response in `result`."""
    if not any(result.responses.values()):
        return requests
    pending = {
        request: [method for method in methods if request not in result.responses[method]]
        for request, methods in requests.items()
    }
    return {request: methods for request, methods in pending.items() if methods}


def _select_shard(requests: MethodsByRequest, context: DistributedContext) -> MethodsByRequest:
    if context.world_size == 1:
        return requests
    groups = group_by_clip(requests)[context.rank :: context.world_size]
    return {request: requests[request] for group in groups for request in group}


def _compute_outputs(
    result: GenerationResult,
    shard: MethodsByRequest,
    partial_outputs: PartialOutputs,
    cache: RunCache | None,
    show_progress: bool,
) -> RequestOutputs:
    """Return the outputs of `shard`, and write them to `cache` as they finish."""
    backend = result.backend
    monitor = EmptyReplyMonitor(result.requests, result.responses)
    outputs: RequestOutputs = []
    written_count = 0
    last_write_time = time.monotonic()
    progress = tqdm(
        total=_count_responses(shard), desc="Answering", unit="answer", disable=not show_progress, delay=0.01
    )
    try:
        with progress, closing(backend.generate_outputs(shard, partial_outputs)) as steps:
            for step_outputs in steps:
                outputs += step_outputs
                progress.update(len(step_outputs))
                monitor.update(step_outputs)
                if cache and time.monotonic() - last_write_time >= _SECONDS_BETWEEN_WRITES:
                    cache.write_outputs(outputs[written_count:])
                    written_count = len(outputs)
                    last_write_time = time.monotonic()
    finally:  # also after an error or Ctrl-C
        if cache:
            cache.write_outputs(outputs[written_count:])
    return outputs


def _create_method_metadata(
    method: Method, responses: Mapping[Request, Response], version: str | None
) -> MethodMetadata:
    metadata = MethodMetadata()
    if version:
        metadata.method_source = version
    if failures := count_failures(method, responses):
        metadata.failures = failures
    if gate_note := describe_unapplied_gate(method, responses):
        log.info("%s: its gate is %s.", method.label, gate_note)
        metadata.gate = gate_note
    return metadata


def _count_responses(requests: MethodsByRequest) -> int:
    return sum(map(len, requests.values()))
