"""Sends chat completion requests with audio, in the format that the server accepts."""

import base64
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tad_eval.audio.references import AudioInput, encode_wav
from tad_eval.backends.black_box import EncodedExample
from tad_eval.backends.openai.client import ChatClient, RequestRejectedError, ServerError, sleep_before_retry
from tad_eval.backends.openai.options import ServerOptions
from tad_eval.backends.openai.replies import Reply
from tad_eval.errors import TadError

log = logging.getLogger(__name__)

# DashScope rejects `max_tokens` below 10, and OpenAI's newer models below 16.
SAFE_MIN_TOKENS = 16
# Every host takes 16-bit samples, but rounding to them changes the log-mel features of quiet passages.
DEFAULT_WAV_SUBTYPE = "PCM_16"
# A model may really emit EOS first, so empty replies are retried sooner than dropped requests.
_EMPTY_REPLY_BACKOFF_SCALE = 0.2
_MAX_TOKENS_UNSUPPORTED = re.compile(
    r"max_completion_tokens|(?:unsupported|unknown|unrecognized) \w+\W+max_tokens|max_tokens\W+is not supported",
    re.IGNORECASE,
)
# These apply the checkpoint's repetition penalty unless the request overrides it. Other hosts reject the field.
_REPETITION_PENALTY_SERVERS = ("vllm", "sglang")
# The servers that take top_k and min_p, whose defaults truncate sampling, with the top_k that keeps all tokens.
_UNLIMITED_TOP_K = {"vllm": -1, "sglang": -1, "llamacpp": 0}


class _Transport(NamedTuple):
    is_streamed: bool
    audio_prefix: str


# Alibaba's Qwen-Omni only streams, and takes the audio as a data URL.
_TRANSPORTS = (_Transport(False, ""), _Transport(True, ""), _Transport(True, "data:;base64,"))


class ChatInput(NamedTuple):
    # Each clip from `encode_audio`.
    audio: Sequence[str | None]
    prompt: str
    system_prompt: str | None = None
    examples: Sequence[EncodedExample] = ()
    # The request fields that replace those of greedy decoding.
    sampling_fields: Mapping[str, float] | None = None
    # The tokens that a request for log-probabilities asks for, in place of the most probable ones.
    logprob_token_ids: tuple[int, ...] = ()


class _ChatRequest(NamedTuple):
    chat_input: ChatInput
    max_tokens: int
    logprobs: bool = False


class LogprobsUnsupportedError(TadError):
    """The server accepts the request only without log-probabilities."""


def get_sampling_overrides(model_entries: list[dict[str, Any]]) -> dict[str, float]:
    """Return the extra request fields that make decoding greedy on a server with these entries in `/models`."""
    has_default_penalty = any(entry.get("owned_by") in _REPETITION_PENALTY_SERVERS for entry in model_entries)
    return {"repetition_penalty": 1.0} if has_default_penalty else {}


def is_vllm(model_entries: list[dict[str, Any]]) -> bool:
    return any(entry.get("owned_by") == "vllm" for entry in model_entries)


def get_unlimited_top_k(model_entries: list[dict[str, Any]]) -> int | None:
    """Return the top_k that keeps all tokens, or None if the server is not known to take that field."""
    owners = (str(entry.get("owned_by")) for entry in model_entries)
    return next((_UNLIMITED_TOP_K[owner] for owner in owners if owner in _UNLIMITED_TOP_K), None)


class ChatSession:
    """The state of one run: the request format that the server is known to accept."""

    def __init__(
        self,
        client: ChatClient,
        options: ServerOptions,
        sampling_overrides: dict[str, float],
        wav_subtype: str = DEFAULT_WAV_SUBTYPE,
    ) -> None:
        self._client = client
        self._options = options
        self._wav_subtype = wav_subtype
        self._transport = _TRANSPORTS[0]
        self._max_tokens_field = "max_tokens"
        self._min_tokens = 1
        self._sampling_fields: dict[str, float] = {"temperature": 0, **sampling_overrides}
        self._last_successful_request: _ChatRequest | None = None
        self.has_returned_logprobs = False

    @property
    def is_greedy(self) -> bool:
        return "temperature" in self._sampling_fields

    def encode_audio(self, audio: AudioInput) -> str | None:
        if audio.waveform is None:
            return None
        return base64.b64encode(encode_wav(audio.waveform, self._options.sampling_rate, self._wav_subtype)).decode()

    def negotiate_request_format(self, chat_input: ChatInput, max_tokens: int) -> Reply:
        """Like `request_completion`, but first find the transport and fields that the server accepts."""
        reasons = []
        greedy_fields = self._sampling_fields | {"temperature": 0}
        for transport in _TRANSPORTS:
            self._transport = transport
            # An error may name a field only because it quotes the request, so each transport starts with all of them.
            self._max_tokens_field = "max_tokens"
            self._sampling_fields = dict(greedy_fields)
            try:
                return self._negotiate_fields(_ChatRequest(chat_input, max_tokens))
            except RequestRejectedError as error:
                reasons.append(error.reason)
        reason = " / ".join(dict.fromkeys(reasons))
        if self._max_tokens_field in reason:
            reason += f". The request had max_gen_toks={max_tokens}; change it with --gen_kwargs"
        if self._options.extra_body:
            reason += f". The request had these fields from extra_body: {', '.join(self._options.extra_body)}"
        raise RequestRejectedError(self._options.base_url, reason)

    def request_completion(self, chat_input: ChatInput, max_tokens: int) -> Reply:
        return self._retry_empty_replies(_ChatRequest(chat_input, max_tokens))

    def request_short_completion(self, chat_input: ChatInput, max_tokens: int, logprobs: bool = False) -> Reply:
        """Request `max_tokens` tokens, or more if the server has a minimum."""
        request = _ChatRequest(chat_input, max(max_tokens, self._min_tokens), logprobs)
        try:
            return self._retry_empty_replies(request)
        except RequestRejectedError:
            if request.max_tokens >= SAFE_MIN_TOKENS:
                raise
        reply = self._retry_empty_replies(request._replace(max_tokens=SAFE_MIN_TOKENS))
        self._min_tokens = SAFE_MIN_TOKENS
        return reply

    def request_logprobs(self, chat_input: ChatInput) -> Reply:
        """Request the first token's log-probabilities."""
        try:
            return self.request_short_completion(chat_input, 1, logprobs=True)
        except RequestRejectedError as error:
            if self.has_returned_logprobs:
                raise
            self.request_short_completion(chat_input, 1)  # raises if the rejection has another cause
            raise LogprobsUnsupportedError(error.reason) from None

    def _negotiate_fields(self, request: _ChatRequest) -> Reply:
        """OpenAI's reasoning models accept neither `max_tokens` nor a temperature."""
        try:
            reply = self._retry_empty_replies(request)
        except RequestRejectedError as error:
            if self._max_tokens_field == "max_tokens" and _MAX_TOKENS_UNSUPPORTED.search(error.reason):
                self._max_tokens_field = "max_completion_tokens"
            elif self.is_greedy and "temperature" in error.reason.lower():
                del self._sampling_fields["temperature"]
            else:
                raise
            return self._negotiate_fields(request)
        if not self.is_greedy:
            log.warning(
                "%s does not accept temperature=0, so its answers are sampled at the server's default temperature. "
                "The results record this as server_temperature.",
                self._options.model,
            )
        return reply

    def _retry_empty_replies(self, request: _ChatRequest) -> Reply:
        """Return an empty reply only if it persists while the server still answers another request."""
        reply = self._send_request(request)
        for attempt in range(self._options.max_retries if self._last_successful_request else 0):
            if not self._is_empty(request, reply):
                break
            sleep_before_retry(attempt, _EMPTY_REPLY_BACKOFF_SCALE)
            reply = self._send_request(request)
        if self._is_empty(request, reply) and (control_request := self._last_successful_request):
            if self._is_empty(control_request, self._send_request(control_request)):
                reason = "it now returns an empty reply to a request that it answered earlier"
                raise ServerError(self._options.base_url, f"{reason} (max_retries={self._options.max_retries})")
            reply = self._send_request(request)
        return reply

    def _is_empty(self, request: _ChatRequest, reply: Reply) -> bool:
        """Return whether `reply` lacks what `request` asks for, with no stated cause."""
        if reply.is_filtered:
            return False
        if request.logprobs and self.has_returned_logprobs:
            return not reply.logprobs
        return not (reply.text.strip() or reply.logprobs or reply.is_truncated)

    def _create_user_message(self, audio: Sequence[str | None], prompt: str) -> dict[str, Any]:
        # The audio comes first, so that all of a clip's questions hit the server's prefix cache.
        parts = ({"data": self._transport.audio_prefix + data, "format": "wav"} for data in audio if data is not None)
        content = [*({"type": "input_audio", "input_audio": part} for part in parts), {"type": "text", "text": prompt}]
        return {"role": "user", "content": content}

    def _send_request(self, request: _ChatRequest) -> Reply:
        audio, prompt, system_prompt, examples, sampling_fields, logprob_token_ids = request.chat_input
        messages: list[dict[str, Any]] = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        for example in examples:
            messages.append(self._create_user_message(example.audio, example.prompt))
            messages.append({"role": "assistant", "content": example.response})
        messages.append(self._create_user_message(audio, prompt))
        body = {**(self._options.extra_body or {}), "model": self._options.model, "messages": messages}
        body |= {**self._sampling_fields, **(sampling_fields or {})}
        body[self._max_tokens_field] = request.max_tokens
        if request.logprobs and logprob_token_ids:
            # With top_logprobs=0, a replica that ignores the ids returns no tokens, which stops the run.
            body |= {"logprobs": True, "top_logprobs": 0, "logprob_token_ids": logprob_token_ids}
        elif request.logprobs:
            body |= {"logprobs": True, "top_logprobs": self._options.top_logprobs}
        if self._transport.is_streamed:
            body["stream"] = True
        reply = self._client.create_completion(body, request.max_tokens)
        self.has_returned_logprobs |= bool(reply.logprobs)
        if reply.logprobs or (reply.text.strip() and not request.logprobs):
            self._last_successful_request = request
        return reply
