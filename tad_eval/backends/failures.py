"""Counts and reports responses that are filtered, empty or truncated, or that bypass TAD's gate."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tad_eval.answers import preamble
from tad_eval.answers.base import YES_NO
from tad_eval.answers.multiple_choice.parser import parse_choice
from tad_eval.backends.openai.server_check import TOKEN_LIMIT_HINT
from tad_eval.engine.request import MethodsByRequest, Request, RequestOutputs, Response
from tad_eval.errors import TadError
from tad_eval.methods.base import Method
from tad_eval.methods.tad import TAD

log = logging.getLogger(__name__)

# By cause. The causes are stored keys.
_FAILURE_MESSAGES = {
    "filtered": "were stopped by the server's content filter, and count as unanswered.",
    "empty": f"are empty, and count as unanswered. {TOKEN_LIMIT_HINT}",
    "unfinished_thought": f"end inside a reasoning block, and count as unanswered. {TOKEN_LIMIT_HINT}",
    "truncated": f"reach the token limit before an answer, and count as unanswered. {TOKEN_LIMIT_HINT}",
    "truncated_text": "of free text reach the token limit, and are scored as they stand. Raise max_gen_toks.",
    "unreported": "lack an answer among the server's top tokens, and count as unanswered. Raise top_logprobs.",
    "past_the_gate": "start with a preamble. TAD's gate acts on the first token, so for them TAD equals AAD.",
}
# With more empty replies than both of these, a score would measure the server or the token limit and not the model.
_MAX_EMPTY_RATE = 0.1
_MAX_EMPTY_COUNT = 2
# To stop early, the running rate must be this many standard errors too high, over this many replies and clips.
_MIN_Z_SCORE = 3
_MIN_EMPTY_COUNT = 10
_MIN_CLIP_COUNT = 3


class EmptyReplyMonitor:
    """Stops a run as soon as it is clear that too many of a method's replies will be empty."""

    def __init__(
        self, requests: MethodsByRequest, cached_responses: Mapping[Method, Mapping[Request, Response]]
    ) -> None:
        self._total_counts = Counter(method for methods in requests.values() for method in methods)
        self._reply_counts = Counter({method: len(responses) for method, responses in cached_responses.items()})
        self._empty_requests: dict[Method, list[Request]] = {}
        for method, responses in cached_responses.items():
            self._empty_requests[method] = [request for request, response in responses.items() if _is_empty(response)]

    def update(self, outputs: RequestOutputs) -> None:
        for request, method, response in outputs:
            self._reply_counts[method] += 1
            if _is_empty(response):
                self._empty_requests[method].append(request)
                self._validate_rate(method)

    def _validate_rate(self, method: Method) -> None:
        empty_requests = self._empty_requests[method]
        reply_count = self._reply_counts[method]
        sampling_error = _MIN_Z_SCORE * math.sqrt(reply_count * _MAX_EMPTY_RATE * (1 - _MAX_EMPTY_RATE))
        is_rate_too_high = (
            len(empty_requests) >= max(_MIN_EMPTY_COUNT, _MAX_EMPTY_RATE * reply_count + sampling_error)
            and len({request.clip for request in empty_requests}) >= _MIN_CLIP_COUNT
        )
        if is_rate_too_high or _exceeds_empty_limit(len(empty_requests), self._total_counts[method]):
            raise _create_empty_replies_error(len(empty_requests), reply_count)


def count_failures(method: Method, responses: Mapping[Request, Response]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for request, (text, evidence) in responses.items():
        if request.continuation is not None:
            continue
        is_gated = isinstance(method, TAD) and request.sampling_params.answer_type == YES_NO
        if is_gated and "margin" not in evidence and preamble.starts_with_preamble(text):
            counts["past_the_gate"] += 1
        if evidence["answer"] is None and (cause := _get_failure_cause(request, text, evidence)):
            counts[cause] += 1
    if _exceeds_empty_limit(counts["empty"], len(responses)):
        raise _create_empty_replies_error(counts["empty"], len(responses))
    for cause, count in counts.items():
        log.warning("%s: %s responses %s", method.label, f"{count:,} of {len(responses):,}", _FAILURE_MESSAGES[cause])
    return dict(counts)


def _get_failure_cause(request: Request, text: str, evidence: Mapping[str, Any]) -> str | None:
    """Return the key in `_FAILURE_MESSAGES`, if any, for a response whose `evidence` has no answer."""
    if "failure" in evidence:
        return evidence["failure"]
    if preamble.get_unclosed_reasoning_tag(text):
        return "unfinished_thought"
    if "truncated" not in evidence:
        return None
    if request.choices:
        return "truncated" if parse_choice(text, request.choices, is_truncated=True) is None else None
    return "truncated" if request.answer_type == YES_NO else "truncated_text"


def _is_empty(response: Response) -> bool:
    return response.evidence.get("failure") == "empty"


def _exceeds_empty_limit(empty_count: int, total_count: int) -> bool:
    return empty_count > max(_MAX_EMPTY_COUNT, _MAX_EMPTY_RATE * total_count)


def _create_empty_replies_error(empty_count: int, reply_count: int) -> TadError:
    return TadError(f"{empty_count:,} of the server's first {reply_count:,} replies are empty. {TOKEN_LIMIT_HINT}")


def describe_unapplied_gate(method: Method, requests: Iterable[Request]) -> str | None:
    """Return the `gate` metadata of a TAD run in which some of `requests` are not yes/no questions."""
    if not isinstance(method, TAD):
        return None
    ungated_requests = (request for request in requests if request.sampling_params.answer_type != YES_NO)
    count = len({request._replace(repeat=0, continuation=None) for request in ungated_requests})
    return f"not applied to the {count:,} questions that are not yes/no: on them TAD is AAD" if count else None
