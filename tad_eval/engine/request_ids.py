"""Identifies requests and methods by index between processes, since they may contain waveforms and custom code."""

from collections.abc import Iterable
from typing import Any

from tad_eval.engine.request import MethodsByRequest, Request, RequestOutputs, Response, list_methods
from tad_eval.methods.base import Method

# The index of a request, and the index of a method.
type RequestId = tuple[int, int]
# A `RequestId`'s fields and a `Response`'s. A plain tuple is pickled several times faster than a named one.
type EncodedOutput = tuple[int, int, str, dict[str, Any]]


class RequestIdMap:
    """Every process must have the same `requests`, in the same order."""

    def __init__(self, requests: MethodsByRequest) -> None:
        self._requests = list(requests)
        self._methods = list_methods(requests)
        self._request_indices = {request: index for index, request in enumerate(self._requests)}
        self._method_indices = {method: index for index, method in enumerate(self._methods)}

    def get_id(self, request: Request, method: Method) -> RequestId:
        return self._request_indices[request], self._method_indices[method]

    def get_pair(self, request_id: RequestId) -> tuple[Request, Method]:
        request_index, method_index = request_id
        return self._requests[request_index], self._methods[method_index]

    def encode_outputs(self, outputs: RequestOutputs) -> list[EncodedOutput]:
        return [self.get_id(request, method) + response for request, method, response in outputs]

    def decode_outputs(self, encoded_outputs: Iterable[EncodedOutput]) -> RequestOutputs:
        return [
            (self._requests[request_index], self._methods[method_index], Response(text, evidence))
            for request_index, method_index, text, evidence in encoded_outputs
        ]
