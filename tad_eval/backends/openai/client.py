"""HTTP requests to an OpenAI-compatible server, with retries, and redacted errors."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from tad_eval.backends.openai.options import ServerOptions, redact_message
from tad_eval.backends.openai.replies import (
    FILTER_PATTERN,
    IncompleteReplyError,
    MalformedReplyError,
    Reply,
    parse_reply,
)
from tad_eval.errors import TadError
from tad_eval.redaction import redact_url

# The `openai` client's own backoff.
_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 8.0
_MAX_REASON_LENGTH = 300
# OpenAI returns status 400 if reasoning exhausts the token limit.
_TOKEN_LIMIT_PATTERN = re.compile("max_tokens or model output limit was reached")
_is_client_request: ContextVar[bool] = ContextVar("is_client_request", default=False)


def _redact_log_record(record: logging.LogRecord) -> bool:
    """The HTTP library logs each request's whole URL at the INFO level."""
    if _is_client_request.get() and isinstance(record.args, tuple):
        record.args = tuple(redact_url(str(value)) if "://" in str(value) else value for value in record.args)
    return True


logging.getLogger("httpx2").addFilter(_redact_log_record)


class ServerError(TadError):
    def __init__(self, base_url: str, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"The server at {redact_url(base_url)} failed: {reason.rstrip('.')}. "
            "With --use_cache, or in compare, the same command resumes."
        )


class RequestRejectedError(ServerError):
    """The server rejects the request in this format. It may accept another format."""


def sleep_before_retry(attempt: int, scale: float = 1.0) -> None:
    time.sleep(min(scale * _INITIAL_BACKOFF_SECONDS * 2**attempt, _MAX_BACKOFF_SECONDS))


def select_served_models(listed_models: dict[str, dict[str, Any]], name: str) -> dict[str, dict[str, Any]]:
    """Return the entry for `name` in `listed_models`, or else all of them, since llama.cpp ignores the name."""
    name = name.removeprefix("models/")
    return {key: listed_models[key] for key in ([name] if name in listed_models else sorted(listed_models))}


class ChatClient:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options

    @cached_property
    def _client(self) -> Any:
        import openai

        url = urlsplit(self._options.base_url)
        api_key = os.environ.get(self._options.API_KEY_VARIABLE) or "unused"
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        headers: dict[str, Any] = {}
        if self._options.API_KEY_VARIABLE != ServerOptions.API_KEY_VARIABLE:
            # The library would add these headers, which may be the credentials of the evaluated model's host.
            lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
            names = (line.partition(":")[0].strip() for line in lines if ":" in line)
            headers = {name: openai.omit for name in names if name.lower() != "authorization"}
            headers["Authorization"] = f"Bearer {api_key}"
        if "api-version" in query:
            headers["api-key"] = api_key  # Azure's own header
        return openai.OpenAI(
            base_url=url._replace(query="", fragment="").geturl(),
            api_key=api_key,
            default_query=query,
            default_headers=headers,
            timeout=self._options.timeout,
            max_retries=self._options.max_retries,
        )

    def list_models(self) -> dict[str, dict[str, Any]]:
        """Return the entries of `/models` by id. Many hosts forbid the request or lack the endpoint."""
        import openai

        with self._translate_errors():
            try:
                listing = self._client.get("/models", cast_to=object)
            except openai.APIStatusError as error:
                if error.status_code in (429, 502, 503, 504):  # transient: a retry would get another fingerprint
                    raise
                return {}
        entries = listing.get("data") if isinstance(listing, dict) else listing
        if not isinstance(entries, list):
            return {}
        entries = [entry if isinstance(entry, dict) else {"id": entry} for entry in entries]
        return {str(entry.get("id")).removeprefix("models/"): entry for entry in entries}  # Gemini adds that prefix

    def tokenize_text(self, text: str) -> list[int]:
        """Return the token ids from vLLM's `/tokenize`, which is beside `/v1`. A proxy may not forward that path."""
        url = urlsplit(self._options.base_url)
        url = url._replace(path=url.path.removesuffix("/v1") + "/tokenize", query="", fragment="")
        body = {"model": self._options.model, "prompt": text, "add_special_tokens": False}
        with self._translate_errors(rejection_codes=(401, 403, 404, 405, 501)):
            reply = self._client.post(url.geturl(), body=body, cast_to=object)
            match reply:
                case {"tokens": [int(), *_] as token_ids}:
                    return token_ids
            raise MalformedReplyError(f"its reply from /tokenize has no token ids for {text!r}")

    def create_completion(self, body: dict[str, Any], max_tokens: int) -> Reply:
        """Return a complete reply, or raise. The `openai` client retries HTTP errors, but not incomplete replies."""
        # OpenAI returns status 403 for a request for log-probabilities from a reasoning model.
        with self._translate_errors(rejection_codes=(403, 501) if "logprobs" in body else ()):
            for attempt in range(self._options.max_retries):
                try:
                    return self._send_request(body, max_tokens)
                except IncompleteReplyError:
                    sleep_before_retry(attempt)
            return self._send_request(body, max_tokens)

    def _send_request(self, body: dict[str, Any], max_tokens: int) -> Reply:
        import openai

        is_streamed = body.get("stream", False)
        is_stream_open = False
        try:
            response = self._client.post(
                "/chat/completions", body=body, cast_to=object, stream=is_streamed, stream_cls=openai.Stream[object]
            )
            is_stream_open = is_streamed
            chunks = list(response) if is_streamed else [response]
        except openai.APIError as error:
            if FILTER_PATTERN.search(str(error.body)):
                return Reply(is_filtered=True)
            if _TOKEN_LIMIT_PATTERN.search(str(error.body)):
                return Reply(is_truncated=True, has_reasoning=True)
            if is_stream_open:
                raise IncompleteReplyError(f"its stream was interrupted: {error}") from error
            raise
        except ValueError as error:
            raise MalformedReplyError(f"its reply is not JSON: {error}") from error
        return parse_reply(chunks, is_streamed, max_tokens)

    @contextmanager
    def _translate_errors(self, rejection_codes: tuple[int, ...] = ()) -> Iterator[None]:
        import openai

        token = _is_client_request.set(True)
        try:
            yield
        except (openai.OpenAIError, IncompleteReplyError, ValueError) as error:
            is_rejected = getattr(error, "status_code", None) in (400, 422, *rejection_codes)
            is_rejected = is_rejected or isinstance(error, MalformedReplyError)
            reason = redact_message(str(error), self._options)[:_MAX_REASON_LENGTH]
            if isinstance(error, IncompleteReplyError):
                reason += f" (max_retries={self._options.max_retries})"
            # The original error may quote a secret, so it is not chained.
            raise (RequestRejectedError if is_rejected else ServerError)(self._options.base_url, reason) from None
        finally:
            _is_client_request.reset(token)
