"""Matches the methods' requirements with a backend's capabilities, before any response is generated."""

from collections import defaultdict
from collections.abc import Iterable

from tad_eval.backends.base import Backend
from tad_eval.engine.request import MethodsByRequest, Request
from tad_eval.errors import TadError
from tad_eval.methods.base import Method
from tad_eval.methods.validation import needs_only_answer_logits


def validate_requirements(backend: Backend, methods: Iterable[Method]) -> None:
    """Raise TadError if one of `methods` needs what no backend of this class provides."""
    capabilities = backend.CAPABILITIES
    for method in methods:
        if method.engine_features and not capabilities.has_engine_features:
            features = " and ".join(method.engine_features)
            raise TadError(f"{method.label} needs {features}, which {backend.DESCRIPTION} does not expose.")
        if method.combines_branches and not capabilities.has_vocabulary_logits and not needs_only_answer_logits(method):
            raise TadError(
                f"{method.label} needs the whole vocabulary's logits, which {backend.DESCRIPTION} does not return."
            )


def find_missing_logits(backend: Backend, requests: MethodsByRequest) -> dict[str, str]:
    """Return an error message for each answer type whose `requests` need logits that this model does not return."""
    if backend.CAPABILITIES.has_vocabulary_logits:
        return {}
    requests_by_answer_type: dict[str, list[Request]] = defaultdict(list)
    for request, methods in requests.items():
        if any(method.combines_branches for method in methods):
            requests_by_answer_type[request.answer_type].append(request)
    messages = {}
    for answer_type, group in requests_by_answer_type.items():
        if cause := backend.find_missing_logits_cause(group):
            method = next(method for method in requests[group[0]] if method.combines_branches)
            messages[answer_type] = f"{method.label} needs logits on {answer_type} questions, but {cause}."
    return messages
