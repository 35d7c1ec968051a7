"""The backend for a model behind an OpenAI-compatible server."""

import hashlib
import importlib.util
import math
from collections.abc import Generator, Mapping, Sequence
from itertools import chain
from typing import Any

from tad_eval import fingerprints
from tad_eval.answers import preamble
from tad_eval.audio.references import AudioInput
from tad_eval.backends.base import Backend, CachePolicy
from tad_eval.backends.black_box import BlackBoxBackend, Branch
from tad_eval.backends.forced_choice import AnswerLogits, create_forced_choice_prompt, score_outputs
from tad_eval.backends.openai.answer_tokens import create_answer_tokenizer
from tad_eval.backends.openai.chat import (
    DEFAULT_WAV_SUBTYPE,
    SAFE_MIN_TOKENS,
    ChatInput,
    ChatSession,
    LogprobsUnsupportedError,
    get_sampling_overrides,
    get_unlimited_top_k,
    is_vllm,
)
from tad_eval.backends.openai.client import ChatClient, RequestRejectedError, select_served_models
from tad_eval.backends.openai.extra_body import hash_extra_body, redact_extra_body
from tad_eval.backends.openai.options import ServerOptions
from tad_eval.backends.openai.replies import Reply
from tad_eval.backends.openai.server_check import validate_server
from tad_eval.backends.openai.thread_pool import merge_in_threads
from tad_eval.engine.request import (
    MethodsByRequest,
    PartialOutputs,
    Request,
    RequestOutputs,
    Response,
    create_response,
    group_by_clip,
    truncate_at_stop_string,
)
from tad_eval.engine.request_checks import find_protocols
from tad_eval.errors import TadError, create_missing_extra_error
from tad_eval.models.protocol_checks import LOGLIKELIHOOD, SAMPLING
from tad_eval.redaction import redact_url
from tad_eval.storage.response_cache import compute_request_key
from tad_eval.storage.schema import ModelMetadata

# Most answers are final within this many tokens. The other responses are requested again at full length.
_SHORT_REQUEST_TOKEN_COUNT = 4
_SERVER_CHECK_REQUEST_COUNT = 12


class OpenAIBackend(BlackBoxBackend[Reply]):
    OPTIONS = (ServerOptions, *Backend.OPTIONS)
    DESCRIPTION = "a server"
    ORDERS_BY_BRANCH = True

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.options = ServerOptions.from_arguments(arguments)
        if not importlib.util.find_spec("openai"):
            raise create_missing_extra_error("tad-server", "server")
        super().__init__(self.options.model, arguments, is_loaded_by_caller=False)
        self._client = ChatClient(self.options)
        # The client's own logs and errors are redacted, and this hash replaces the URL everywhere else.
        self._url_hash = hashlib.sha256(self.options.base_url.encode(errors="backslashreplace")).hexdigest()
        self._reset_server_state([])

    def get_fingerprint(self) -> ModelMetadata:
        entries = select_served_models(self._client.list_models(), self.name)
        served_models = [(name, entry.get("root"), entry.get("meta")) for name, entry in entries.items()]
        self._reset_server_state(list(entries.values()))
        url = redact_url(self.options.base_url)
        # A server that lists no models is identified only by its address.
        address = url if url == self.options.base_url else self._url_hash
        recorded_options = {"revision", "top_logprobs", "sampling_rate", "window_seconds", "unreported"}
        fingerprint = ModelMetadata(
            engine="server",
            base_url=url,
            served_model=self.name,
            weights=f"served:{fingerprints.hash_json(served_models or address)}",
            **self.options.model_dump(include=recorded_options),
            **self.yes_no_options.model_dump(mode="json"),
        )
        if self._sampling_overrides:
            fingerprint.server_overrides = self._sampling_overrides
        if self._wav_subtype != DEFAULT_WAV_SUBTYPE:
            fingerprint.wav_subtype = self._wav_subtype
        if self._answer_tokenizer:
            fingerprint.logprob_token_ids = True
        if extra_body := self.options.extra_body:
            fingerprint.extra_body = redact_extra_body(extra_body)
            fingerprint.extra_body_hash = hash_extra_body(extra_body)
        return fingerprint

    def get_cache_policy(self) -> CachePolicy:
        return CachePolicy(self.options.revision is not None, {"name": self.display_name, "url": self._url_hash})

    def get_runtime_metadata(self) -> ModelMetadata:
        return ModelMetadata() if self._chat.is_greedy else ModelMetadata(server_temperature="default")

    def generate_outputs(
        self, requests: MethodsByRequest, partial_outputs: PartialOutputs
    ) -> Generator[RequestOutputs, None, None]:
        """Send each clip's prompts in order from one thread, so that they hit the server's prefix cache."""
        self._prepare_model(list(requests))
        tasks = [map(score_outputs, self._generate_clip_outputs(group, requests)) for group in group_by_clip(requests)]
        yield from merge_in_threads(tasks, self.options.concurrency)

    def _reset_server_state(self, model_entries: list[dict[str, Any]]) -> None:
        """Reset the negotiated state, since the server may have been replaced since the last run."""
        self._sampling_overrides = get_sampling_overrides(model_entries)
        self._wav_subtype = "FLOAT" if is_vllm(model_entries) else DEFAULT_WAV_SUBTYPE
        self._chat = ChatSession(self._client, self.options, self._sampling_overrides, self._wav_subtype)
        self._unlimited_top_k = get_unlimited_top_k(model_entries)
        self._answer_tokenizer = create_answer_tokenizer(self._client, self.options) if is_vllm(model_entries) else None
        self._is_checked = False
        self._checked_protocols: set[str] = set()
        self._starts_with_reasoning = False

    def _prepare_model(self, requests: Sequence[Request]) -> None:
        if not self._is_checked:
            sample = list(requests[:: math.ceil(len(requests) / _SERVER_CHECK_REQUEST_COUNT)])
            validate_server(self._chat, sample, lambda request: self._load_audio(request.clip))
            self._is_checked = True
        samplings = {request.sampling_params.sampling for request in requests}
        if self._unlimited_top_k is None and any(sampling and sampling.top_k for sampling in samplings):
            raise TadError(
                f"{self.name} cannot run with top_k: the OpenAI protocol lacks it, and a server may ignore it. "
                "It is sent only to vLLM, SGLang and llama.cpp."
            )
        for protocol, request in find_protocols(requests).items():
            if protocol not in self._checked_protocols:
                self._validate_protocol(protocol, request)
                self._checked_protocols.add(protocol)

    def _validate_protocol(self, protocol: str, request: Request) -> None:
        """Send `request`, which uses `protocol`, and raise TadError if the server rejects it."""
        if protocol == SAMPLING and not self._chat.is_greedy:
            raise TadError(f"{self.name} cannot run with {protocol}: the server does not accept a temperature.")
        audio = [self._encode_audio(self._load_audio(clip)) for clip in request.clips]
        chat_input = self._create_input(audio, request.prompt, request)
        try:
            self._chat.request_completion(chat_input, request.sampling_params.max_tokens)
        except RequestRejectedError as error:
            protocols = " and ".join(find_protocols([request]))
            raise TadError(f"{self.name} cannot run with {protocols}: {error}") from None

    def _find_unsupported_cause(self, protocol: str) -> str | None:
        return "a server's chat API does not score a given response" if protocol == LOGLIKELIHOOD else None

    def _create_input(self, audio: list[str | None], prompt: str, request: Request) -> ChatInput:
        examples = self._encode_examples(request)
        return ChatInput(audio, prompt, request.context.system_prompt, examples, self._create_sampling_fields(request))

    def _create_sampling_fields(self, request: Request) -> dict[str, float] | None:
        if (sampling := request.sampling_params.sampling) is None:
            return None
        # With one seed for all requests, a server would give every question and repeat the same random numbers.
        seed = int(compute_request_key(request), 16) % 2**31
        fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": seed}
        if self._unlimited_top_k is not None:
            fields |= {"top_k": sampling.top_k or self._unlimited_top_k, "min_p": 0}
        return fields

    def _encode_audio(self, audio: AudioInput) -> str | None:
        return self._chat.encode_audio(audio)

    def _generate_response(self, branch: Branch[Reply], request: Request) -> Response:
        params = request.sampling_params
        chat_input = self._create_input(branch.audio, request.prompt, request)
        reply = self._request_short_reply(chat_input, request)
        reply = reply or self._chat.request_completion(chat_input, params.max_tokens)
        if reply.is_filtered:
            return _create_failure("filtered")
        if not reply.text.strip():
            return _create_failure("empty", truncated=True) if reply.is_truncated else _create_failure("empty")
        answer_type = self.answer_types[params.answer_type]
        text = truncate_at_stop_string(reply.text, params.until)
        is_stopped = text != reply.text or (params.stop_at_answer and answer_type.is_answer_final(text))
        return create_response(text, answer_type, is_truncated=bool(reply.is_truncated) and not is_stopped)

    def _request_short_reply(self, chat_input: ChatInput, request: Request) -> Reply | None:
        """Return the reply to a short request, or None if only a request at full length can give the response."""
        params = request.sampling_params
        is_already_short = params.max_tokens <= SAFE_MIN_TOKENS
        if not params.stop_at_answer or params.until or is_already_short or self._starts_with_reasoning:
            return None
        if params.sampling:  # drawing again after a late answer would favor early answers
            return None
        reply = self._chat.request_short_completion(chat_input, _SHORT_REQUEST_TOKEN_COUNT)
        self._starts_with_reasoning |= bool(reply.is_truncated) and not reply.text.strip()
        is_complete = reply.is_truncated is False and (reply.is_filtered or reply.text.strip())
        return reply if is_complete or self.answer_types[params.answer_type].is_answer_final(reply.text) else None

    def _request_first_token(self, audio: list[str | None], prompt: str, request: Request) -> Reply:
        chat_input = self._create_input(audio, prompt, request)
        if self._answer_tokenizer:
            forms = chain.from_iterable(create_forced_choice_prompt(request, self.answer_types).surface_forms.values())
            chat_input = chat_input._replace(logprob_token_ids=self._answer_tokenizer.list_token_ids(forms))
        try:
            return self._chat.request_logprobs(chat_input)
        except LogprobsUnsupportedError as error:
            return Reply(logprobs_rejection=str(error))

    def _is_filtered(self, reply: Reply) -> bool:
        return reply.is_filtered

    def _diagnose_replies(self, request: Request, replies: list[Reply]) -> str | None:
        clip_reply = replies[0]
        if rejection := next(filter(None, (reply.logprobs_rejection for reply in replies)), None):
            return (
                f"the server rejects requests for log-probabilities (top_logprobs={self.options.top_logprobs}): "
                f"{rejection.rstrip('.')}"
            )
        if any(reply.is_filtered for reply in replies):
            return None
        logprobs = clip_reply.logprobs
        top_token = max(logprobs, key=logprobs.__getitem__) if logprobs else clip_reply.text
        if clip_reply.has_reasoning or preamble.starts_with_preamble(top_token):
            return "the model starts with a reasoning block, so its first token is not an answer"
        if all(reply.logprobs for reply in replies):
            return None
        if self._chat.has_returned_logprobs:  # a server error, and not a missing capability
            raise TadError(f"The server omits the log-probabilities for a question about {request.clip.name}.")
        return "the server returns no log-probabilities"

    def _extract_logits(self, request: Request, replies: list[Reply]) -> list[AnswerLogits] | Response:
        """Use log-probabilities as logits: each branch's normalizer cancels."""
        if any(reply.is_filtered for reply in replies):
            return _create_failure("filtered")
        branches = [reply.logprobs for reply in replies if reply.logprobs]
        reported_forms = {
            answer: [form for form in forms if all(form in branch for branch in branches)]
            for answer, forms in create_forced_choice_prompt(request, self.answer_types).surface_forms.items()
        }
        if omitted_answers := [answer.title() for answer, forms in reported_forms.items() if not forms]:
            if self.options.unreported == "unanswered":
                return _create_failure("unreported")
            raise TadError(
                f"The server's top {self.options.top_logprobs} tokens omit {omitted_answers[0]} for a question "
                f"about {request.clip.name}. Raise top_logprobs, or count such questions with unreported=unanswered."
            )
        return [
            {answer: [branch[form] for form in forms] for answer, forms in reported_forms.items()}
            for branch in branches
        ]


def _create_failure(cause: str, **evidence: bool) -> Response:
    return Response("", {"answer": None, "failure": cause, **evidence})
