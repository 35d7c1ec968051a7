"""Sends requests to a judge's server, and caches its replies."""

import importlib.util
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import ClassVar

import orjson

from tad_eval import fingerprints
from tad_eval.backends.judge.verdicts import JudgeRequest, Judgment, parse_verdict
from tad_eval.backends.openai.chat import ChatInput, ChatSession, get_sampling_overrides
from tad_eval.backends.openai.client import ChatClient, ServerError, select_served_models
from tad_eval.backends.openai.options import ServerOptions
from tad_eval.backends.openai.replies import Reply
from tad_eval.backends.openai.thread_pool import merge_in_threads
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.errors import TadError, create_missing_extra_error, format_first_items
from tad_eval.locks import lock_file
from tad_eval.paths import get_cache_directory
from tad_eval.redaction import redact_url
from tad_eval.storage import cache_file

log = logging.getLogger(__name__)

_CACHE_WRITE_INTERVAL_SECONDS = 2.0
_PROGRESS_INTERVAL_SECONDS = 30.0
_TEST_REQUEST = JudgeRequest('Is the response "A dog barks." written in English?', ("yes", "no"))


class _JudgeServerOptions(ServerOptions):
    # The evaluated model's key must not reach the judge's host.
    API_KEY_VARIABLE: ClassVar[str] = "TAD_EVAL_JUDGE_API_KEY"


class Judge:
    def __init__(self, options: TaskOptions) -> None:
        """Identify the served model and send it one request, so that a failure precedes the evaluated model's run."""
        if not importlib.util.find_spec("openai"):
            raise create_missing_extra_error("A judge", "server")
        try:
            server_options = _JudgeServerOptions.from_arguments({"base_url": options.judge_url, "model": ""})
        except TadError as error:
            raise TadError(str(error).replace("base_url", "judge_url")) from None
        self._options = options
        self._url = redact_url(server_options.base_url)
        client = ChatClient(server_options)
        try:
            listed_models = client.list_models()
            self.model = options.judge_model or self._get_only_model(listed_models)
            entries = list(select_served_models(listed_models, self.model).values())
            server_options = server_options.model_copy(update={"model": self.model})
            self._chat = ChatSession(client, server_options, get_sampling_overrides(entries))
            self._chat.negotiate_request_format(_create_chat_input(_TEST_REQUEST), options.judge_max_tokens)
        except ServerError as error:
            raise TadError(f"The judge at {self._url} failed: {error.reason.rstrip('.')}.") from None
        served_models = [[entry.get(key) for key in ("id", "root", "meta")] for entry in entries]
        # A server that lists no models is identified only by its address.
        identity = served_models or server_options.base_url
        self.fingerprint = fingerprints.hash_json(
            [self.model, identity, options.judge_revision, options.judge_max_tokens]
        )

    def get_judgments(self, requests: Iterable[JudgeRequest]) -> dict[JudgeRequest, Judgment]:
        """Return the judgment for each of `requests`. Only those that are not in the cache are sent."""
        keys = {request: fingerprints.hash_json([request.system_prompt, request.prompt]) for request in requests}
        file = get_cache_directory("judgments") / f"{self.fingerprint}.sqlite"
        # With several processes, the first sends the requests and the others read its replies.
        with lock_file(file.with_suffix(".lock")):
            rows = cache_file.read_tables(file)[cache_file.RESPONSES]
            contents = {key: content for key, _, content in rows}
            if pending := {request: key for request, key in keys.items() if key not in contents}:
                log.info("Judging %s responses with %s.", f"{len(pending):,}", self.model)
                contents |= self._send_requests(pending, file)
        judgments = {}
        for request, key in keys.items():
            reply, is_complete = orjson.loads(contents[key])
            judgments[request] = Judgment(reply, parse_verdict(reply, request.verdicts) if is_complete else None)
        return judgments

    def _get_only_model(self, listed_models: dict[str, dict]) -> str:
        if len(listed_models) != 1:
            listing = format_first_items(listed_models) or "no models"
            raise TadError(f"The judge at {self._url} lists {listing}. Add judge_model=NAME to --metadata.")
        return next(iter(listed_models))

    def _send_requests(self, keys: dict[JudgeRequest, str], file: Path) -> dict[str, bytes]:
        """Return the content of each reply by its key, and store it in the cache `file` as it arrives."""
        contents: dict[str, bytes] = {}
        unwritten: list[cache_file.Row] = []
        last_write = last_log = time.monotonic()
        tasks = [self._request_reply(request, key) for request, key in keys.items()]
        try:
            with closing(merge_in_threads(tasks, self._options.judge_concurrency)) as batches:
                for rows in batches:
                    unwritten += rows
                    contents.update((key, content) for key, _, content in rows)
                    now = time.monotonic()
                    if unwritten and now - last_write > _CACHE_WRITE_INTERVAL_SECONDS:
                        cache_file.write_tables(file, {cache_file.RESPONSES: unwritten})
                        unwritten = []
                        last_write = now
                    if now - last_log > _PROGRESS_INTERVAL_SECONDS:
                        log.info("Judged %s of %s responses.", f"{len(contents):,}", f"{len(keys):,}")
                        last_log = now
        except ServerError as error:
            reason = error.reason.rstrip(".")
            raise TadError(f"The judge at {self._url} failed: {reason}. Its replies so far are cached.") from None
        finally:
            cache_file.write_tables(file, {cache_file.RESPONSES: unwritten})
        return contents

    def _request_reply(self, request: JudgeRequest, key: str) -> Iterator[list[cache_file.Row]]:
        reply = self._chat.request_completion(_create_chat_input(request), self._options.judge_max_tokens)
        yield [(key, "", _serialize_reply(reply))]


def _create_chat_input(request: JudgeRequest) -> ChatInput:
    return ChatInput([], request.prompt, request.system_prompt)


def _serialize_reply(reply: Reply) -> bytes:
    """A reply that the token limit ended may have been about to revise its verdict."""
    return orjson.dumps([reply.text, not reply.is_truncated and not reply.is_filtered])
