"""Parses a chat completion, or the chunks of a streamed one, and rejects any that is incomplete."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tad_eval.engine.request import replace_surrogates

# The codes of Azure, OpenAI, Gemini and Alibaba for a request that their content filter blocks.
FILTER_PATTERN = re.compile("content_filter|content_policy|invalid_prompt|data_?inspection_?failed", re.IGNORECASE)
# Any other `finish_reason`, such as `abort` or `error`, means that the text may be partial.
_STOP_REASONS = frozenset({"stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete"})
_LENGTH_REASONS = frozenset({"length", "max_tokens", "model_length", "max_output_tokens"})
# OpenAI's log-probability for a token whose value it does not report.
_UNREPORTED_LOGPROB = -9999


class Reply(NamedTuple):
    text: str = ""
    # Whether the token limit ended it. None if the server does not report it.
    is_truncated: bool | None = False
    # The first token's top log-probabilities, if the server returned any.
    logprobs: dict[str, float] | None = None
    has_reasoning: bool = False
    is_filtered: bool = False
    # The server's reason, if it rejected the request because it asked for log-probabilities.
    logprobs_rejection: str | None = None


class IncompleteReplyError(Exception):
    """The server dropped the request. A retry may succeed."""


class MalformedReplyError(IncompleteReplyError):
    """The body is not a chat completion."""


def parse_reply(chunks: list[Any], is_streamed: bool, max_tokens: int) -> Reply:
    """`chunks` holds the JSON body of a completion, or that of each event of a stream."""
    try:
        return _parse_chunks(chunks, is_streamed, max_tokens)
    except (AttributeError, KeyError, TypeError) as error:
        raise MalformedReplyError(f"its reply is not a chat completion: {chunks[:1]!r}") from error


def _parse_chunks(chunks: list[Any], is_streamed: bool, max_tokens: int) -> Reply:
    choices = [choice for chunk in chunks for choice in (chunk.get("choices") or [])[:1]]
    messages = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    parts = [part for message in messages for part in _list_content_parts(message)]
    part_types = {part.get("type") for part in parts}
    errors = [str(item["error"]) for item in (*chunks, *choices) if item.get("error")]
    # DashScope writes the string "null" in a stream's intermediate chunks.
    reasons = {str(choice.get("finish_reason") or "").lower() for choice in choices} - {"", "null"}
    if "refusal" in part_types or any(map(FILTER_PATTERN.search, (*reasons, *errors))):
        return Reply(is_filtered=True)
    if errors:
        raise IncompleteReplyError(f"its reply contains the error {errors[0]}")
    if unexpected_reasons := reasons - _STOP_REASONS - _LENGTH_REASONS:
        raise IncompleteReplyError(f"its reply ended with finish_reason={min(unexpected_reasons)!r}")

    text = "".join(part.get("text") or "" for part in parts if part.get("type", "text") in ("text", "output_text"))
    tokens = [token for choice in choices for token in (choice.get("logprobs") or {}).get("content") or []]
    if not (text or tokens or reasons):
        raise MalformedReplyError("its reply has neither text nor a finish_reason")
    if is_streamed and not reasons:
        raise IncompleteReplyError("its stream ended without a finish_reason")

    is_truncated: bool | None = bool(reasons & _LENGTH_REASONS)
    if not reasons:
        token_count = (chunks[-1].get("usage") or {}).get("completion_tokens")
        is_truncated = token_count >= max_tokens if token_count else None
    logprobs = {
        candidate["token"]: float(candidate["logprob"])
        for token in tokens[:1]
        for candidate in reversed(token.get("top_logprobs") or [])
        if candidate.get("logprob") is not None and candidate["logprob"] > _UNREPORTED_LOGPROB
    }
    return Reply(replace_surrogates(text), is_truncated, logprobs or None, bool(part_types & {"thinking", "reasoning"}))


def _list_content_parts(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a message's content, reasoning and refusal as typed parts."""
    content = message.get("content") or []
    for part in content if isinstance(content, list) else [content]:
        yield {"type": "text", "text": part} if isinstance(part, str) else part
    if message.get("reasoning") or message.get("reasoning_content"):
        yield {"type": "reasoning"}
    if message.get("refusal"):
        yield {"type": "refusal"}
