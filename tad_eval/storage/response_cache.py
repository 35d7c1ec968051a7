"""Responses on disk under one key. run_cache.py decides which key a response may be stored under."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from tad_eval import fingerprints
from tad_eval.answers.base import FREE_TEXT, YES_NO
from tad_eval.engine.request import MethodsByRequest, PartialOutputs, Request, RequestOutputs, Response
from tad_eval.methods.base import Method
from tad_eval.storage import cache_file
from tad_eval.storage.cache_file import METADATA, PARTIAL_OUTPUTS, RESPONSES, Row
from tad_eval.storage.schema import ModelMetadata

# A shorter partial output is cheaper to decode again than to store.
_MIN_PARTIAL_TOKEN_COUNT = 4


class CachedOutputs(NamedTuple):
    outputs: RequestOutputs
    partial_outputs: PartialOutputs
    # What the backend reported once it had started, such as the dtype that `dtype=auto` resolved to.
    metadata: ModelMetadata

    @classmethod
    def create_empty(cls) -> "CachedOutputs":
        return cls([], {}, ModelMetadata())


def compute_request_key(request: Request) -> str:
    *stop_criteria, answer_type, sampling = request.sampling_params
    # The format writes its first two answer types as booleans.
    params = [*stop_criteria, {YES_NO: True, FREE_TEXT: False}.get(answer_type, answer_type)]
    fields: list[object] = [request.clip.id, request.prompt, params, *request.choices]
    system_prompt, examples = request.context
    optional_fields = {
        "further_clips": [clip.id for clip in request.further_clips],
        "system_prompt": [] if system_prompt is None else [system_prompt],
        "examples": [[[clip.id for clip in clips], *texts] for clips, *texts in examples],
        "sampling": [*sampling, request.repeat] if sampling else [],
        "requires_letter": [True] if request.requires_letter else [],
        "continuation": [] if request.continuation is None else [request.continuation],
    }
    # A request without them has the key of earlier releases.
    if used_fields := {name: value for name, value in optional_fields.items() if value}:
        fields.append(used_fields)
    return fingerprints.hash_json(fields)


class ResponseCache:
    """One SQLite file for each key and process. A process writes its own file and reads all that it can see."""

    def __init__(
        self,
        directory: Path,
        key: Mapping[str, Any],
        rank: int,
        method_keys: Mapping[Method, str],
        get_request_key: Callable[[Request], str] = compute_request_key,
    ) -> None:
        """Read and write only the methods in `method_keys`."""
        self._directory = directory
        self._method_keys = method_keys
        self._get_request_key = get_request_key
        self._prefix = fingerprints.hash_json([cache_file.FORMAT_VERSION, key])
        self._file = directory / f"{self._prefix}-{rank}.sqlite"

    def read(self, requests: MethodsByRequest) -> CachedOutputs:
        """Return the stored part of `requests`."""
        files = self._list_files()
        requests_by_key = {self._get_request_key(request): request for request in requests} if files else {}
        methods_by_key = {key: method for method, key in self._method_keys.items()}

        def select_requested(rows: list[Row]) -> Iterator[tuple[tuple[Request, Method], Any]]:
            for request_key, method_key, content in rows:
                request = requests_by_key.get(request_key)
                method = methods_by_key.get(method_key)
                if request and method and method in requests[request]:
                    yield (request, method), orjson.loads(content)

        responses: dict[tuple[Request, Method], Any] = {}
        partial_outputs: dict[tuple[Request, Method], tuple[int, ...]] = {}
        metadata_rows: list[Row] = []
        for tables in map(cache_file.read_tables, files):
            responses.update(select_requested(tables[RESPONSES]))
            for key, token_ids in select_requested(tables[PARTIAL_OUTPUTS]):
                partial_outputs[key] = max(tuple(token_ids), partial_outputs.get(key, ()), key=len)
            metadata_rows += tables[METADATA]
        if responses and not metadata_rows:  # that row was corrupt, and recomputing one response restores it
            responses.popitem()
        metadata = {name: value for _, _, content in metadata_rows for name, value in orjson.loads(content).items()}
        outputs = [(request, method, Response(*fields)) for (request, method), fields in responses.items()]
        return CachedOutputs(outputs, partial_outputs, ModelMetadata(**metadata))

    def write(self, outputs: RequestOutputs, partial_outputs: PartialOutputs, metadata: ModelMetadata) -> None:
        response_rows = [
            self._create_row(request, method, tuple(response))
            for request, method, response in outputs
            if method in self._method_keys
        ]
        partial_rows = [
            self._create_row(request, method, token_ids)
            for (request, method), token_ids in partial_outputs.items()
            if method in self._method_keys and len(token_ids) >= _MIN_PARTIAL_TOKEN_COUNT
        ]
        if response_rows or partial_rows:
            metadata_rows = [("", "", orjson.dumps(metadata.to_dict()))]
            tables = {RESPONSES: response_rows, PARTIAL_OUTPUTS: partial_rows, METADATA: metadata_rows}
            cache_file.write_tables(self._file, tables)

    def clear(self) -> None:
        for file in self._list_files():
            cache_file.delete_file(file)

    def _list_files(self) -> list[Path]:
        return sorted(self._directory.glob(f"{self._prefix}-*.sqlite"))

    def _create_row(self, request: Request, method: Method, content: Any) -> Row:
        return self._get_request_key(request), self._method_keys[method], orjson.dumps(content)
