"""The cache policy: which responses any later run may reuse, and which only resume the run that computed them.

A response is reused across runs only if its method is built in and its model is provably the same or has a `revision`.
Every other response is deleted when its run finishes, and is trusted on resumption only if `resumption.py` verifies it.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tad_eval import fingerprints
from tad_eval.backends.base import Backend
from tad_eval.backends.cache_migration import read_format_1
from tad_eval.engine.request import MethodsByRequest, RequestOutputs, Response, list_methods
from tad_eval.methods.base import Method
from tad_eval.storage.response_cache import CachedOutputs, ResponseCache, compute_request_key
from tad_eval.storage.schema import ModelMetadata


class RunCache:
    def __init__(
        self,
        directory: Path,
        backend: Backend,
        fingerprint: ModelMetadata,
        requests: MethodsByRequest,
        method_versions: Mapping[Method, str],
        rank: int,
    ) -> None:
        """`method_versions` has the version of each custom method."""
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._backend = backend
        self._fingerprint = fingerprint.to_dict()
        self._requests = requests
        policy = backend.get_cache_policy()
        reusable_keys = {}
        resumable_keys = {}
        for method in list_methods(requests):
            if policy.is_reusable and method.is_pure and method not in method_versions:
                reusable_keys[method] = method.label
            else:
                resumable_keys[method] = f"{method.label}@{method_versions.get(method, '')}"
        self._has_reusable_methods = bool(reusable_keys)
        get_request_key = cache(compute_request_key)
        key = {**self._fingerprint, **policy.extra_key}
        # The run's key omits the methods, so a run that skips some still resumes the others.
        run_key = fingerprints.hash_json(sorted(map(get_request_key, requests))) if resumable_keys else None
        self._reusable_cache = ResponseCache(directory, key, rank, reusable_keys, get_request_key)
        self._resumable_cache = ResponseCache(directory, key | {"run": run_key}, rank, resumable_keys, get_request_key)

    def read_reusable(self) -> CachedOutputs:
        if not self._has_reusable_methods:
            return CachedOutputs.create_empty()
        current = self._reusable_cache.read(self._requests)
        migrated = read_format_1(self._directory, self._backend, self._fingerprint, self._requests)
        outputs = migrated.outputs + current.outputs
        return CachedOutputs(outputs, current.partial_outputs, migrated.metadata.merge(current.metadata))

    def read_unfinished_run(self, requests: MethodsByRequest) -> CachedOutputs:
        return self._resumable_cache.read(requests)

    def write_outputs(self, outputs: RequestOutputs) -> None:
        """Store `outputs`, with the backend's current partial outputs and metadata."""
        complete_outputs = [output for output in outputs if _is_complete(output[2])]
        partial_outputs = self._backend.get_partial_outputs()
        for response_cache in (self._reusable_cache, self._resumable_cache):
            response_cache.write(complete_outputs, partial_outputs, self._backend.get_runtime_metadata())

    def delete_unfinished_run(self) -> None:
        self._resumable_cache.clear()


def _is_complete(response: Response) -> bool:
    """An empty reply that is not truncated may be a transient server error, so it is not cached."""
    return response.evidence.get("failure") != "empty" or "truncated" in response.evidence
