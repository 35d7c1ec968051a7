"""The base of the backends that return text and at most the answers' first-step logits: servers and functions."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice, product
from typing import Any, ClassVar, NamedTuple

from tad_eval.audio.clip import Clip
from tad_eval.audio.references import AudioInput, Reference
from tad_eval.audio.validation import validate_clip_durations
from tad_eval.backends.base import Backend, Capabilities, PromptLocations
from tad_eval.backends.forced_choice import AnswerLogits, UnscoredOutput, create_forced_choice_prompt
from tad_eval.engine.request import Context, MethodsByRequest, Request, Response, group_by_clip, list_clips
from tad_eval.engine.request_checks import find_protocols
from tad_eval.errors import TadError
from tad_eval.methods.base import Method
from tad_eval.models.protocol_checks import SAMPLING
from tad_eval.storage.schema import ModelMetadata

_MAX_PROBE_COUNT = 100
_MAX_CACHED_EXAMPLE_CLIPS = 64

# Replies by the audio inputs' keys, the context and the prompt. A future lets a thread wait for another thread's call.
type ReplyCache[Reply] = dict[tuple[tuple[str, ...], Context, str], Future[Reply]]


class EncodedExample(NamedTuple):
    # Each clip, in the form that the model takes.
    audio: list[Any]
    prompt: str
    response: str


@dataclass
class Branch[Reply]:
    """A question's clips, or one reference of each."""

    keys: tuple[str, ...]
    # Each clip, in the form that the model takes.
    audio: list[Any]
    reply_cache: ReplyCache[Reply]

    def call_once(self, context: Context, prompt: str, call_model: Callable[[], Reply]) -> Reply:
        """Return the result of `call_model`, which runs only for the first use of this audio with that text."""
        new_future: Future[Reply] = Future()
        future = self.reply_cache.setdefault((self.keys, context, prompt), new_future)
        if future is new_future:
            try:
                future.set_result(call_model())
            except BaseException as error:
                future.set_exception(error)
        return future.result()


class BlackBoxBackend[Reply](Backend):
    """A method that combines branches is a forced choice. Any other method's response is the model's own text."""

    CAPABILITIES = Capabilities(has_engine_features=False, has_vocabulary_logits=False)
    # Whether all prompts of one branch are sent before the next branch's, which keeps it in a server's prefix cache.
    ORDERS_BY_BRANCH: ClassVar[bool]
    # Has `sampling_rate` and `window_seconds`.
    options: Any

    def __init__(self, name: str, arguments: Mapping[str, Any], is_loaded_by_caller: bool) -> None:
        super().__init__(name, arguments, is_loaded_by_caller)
        self._clear_reply_caches()

    def validate_requests(self, requests: MethodsByRequest, locations: PromptLocations) -> ModelMetadata:
        self._clear_reply_caches()  # the model may have changed since the last run
        for protocol in find_protocols(requests):
            if cause := self._find_unsupported_cause(protocol):
                raise TadError(f"{self.name} cannot run with {protocol}: {cause}.")
        return ModelMetadata(
            **validate_clip_durations(list_clips(requests), self.options.window_seconds, self.long_audio)
        )

    def find_missing_logits_cause(self, requests: Sequence[Request]) -> str | None:
        """Call the model with the first of `requests` that it does not filter. The run reuses the replies."""
        if not create_forced_choice_prompt(requests[0], self.answer_types).surface_forms:
            return f"on {self.DESCRIPTION} a method can only choose among answers, which free text does not have"
        if SAMPLING in find_protocols(requests):
            return f"on {self.DESCRIPTION} a method is a forced choice among the answers, which cannot use sampling"
        self._prepare_model(requests)
        for request in islice(chain.from_iterable(group_by_clip(requests)), _MAX_PROBE_COUNT):
            branch = self._create_branch(self._load_audio, self._probe_replies, request.clips, None)
            reply = self._get_first_token(branch, request)
            if not self._is_filtered(reply):
                return self._diagnose_replies(request, [reply])
        return None

    def _generate_clip_outputs(
        self, clip_requests: list[Request], requests: MethodsByRequest
    ) -> Iterator[list[UnscoredOutput]]:
        """Yield the outputs that each call of the model completes, so that the caller can stop between calls."""
        get_branch = cache(partial(self._create_branch, cache(self._load_audio), dict(self._probe_replies)))
        methods = dict.fromkeys(method for request in clip_requests for method in requests[request])
        references = dict.fromkeys([None, *(branch for method in methods for branch in method.required_branches)])
        calls = list(product(clip_requests, references))
        if self.ORDERS_BY_BRANCH:
            calls = [(request, reference) for reference, request in product(references, clip_requests)]

        first_tokens: dict[tuple[Request, Reference | None], Reply] = {}
        for request, reference in calls:
            for method in requests[request]:
                if reference not in method.required_branches:
                    continue
                branch = get_branch(request.clips, reference)
                if not method.combines_branches:
                    yield [UnscoredOutput(request, method, self._generate_response(branch, request))]
                    continue
                if (request, reference) not in first_tokens:
                    first_tokens[request, reference] = self._get_first_token(branch, request)
                keys = [(request, required) for required in method.required_branches]
                is_complete = all(key in first_tokens for key in keys)
                yield [self._create_output(request, method, [first_tokens[key] for key in keys])] if is_complete else []

    def _create_branch(
        self,
        load_audio: Callable[[Clip], AudioInput],
        clip_replies: ReplyCache[Reply],
        clips: tuple[Clip, ...],
        reference: Reference | None,
    ) -> Branch[Reply]:
        inputs = list(map(load_audio, clips))
        if reference:
            inputs = [reference.create_audio_input(audio, self.options.sampling_rate) for audio in inputs]
        is_shared = reference is not None and reference.is_shared_across_clips
        reply_cache = self._shared_replies if is_shared else clip_replies
        return Branch(tuple(audio.key for audio in inputs), list(map(self._encode_audio, inputs)), reply_cache)

    def _encode_examples(self, request: Request) -> list[EncodedExample]:
        return [
            EncodedExample(list(map(self._encode_example_clip, clips)), prompt, response)
            for clips, prompt, response in request.context.examples
        ]

    def _get_first_token(self, branch: Branch[Reply], request: Request) -> Reply:
        prompt = create_forced_choice_prompt(request, self.answer_types).text
        return branch.call_once(
            request.context, prompt, lambda: self._request_first_token(branch.audio, prompt, request)
        )

    def _create_output(self, request: Request, method: Method, replies: list[Reply]) -> UnscoredOutput:
        if cause := self._diagnose_replies(request, replies):
            raise TadError(
                f"{method.label} needs logits for a question about {request.clip.name}, but {cause}. "
                "Use method=default."
            )
        return UnscoredOutput(request, method, self._extract_logits(request, replies))

    def _encode_example_clip(self, clip: Clip) -> Any:
        """Fixed examples are decoded once. Random ones would fill the memory, so the cache stops growing."""
        if (audio := self._example_audio.get(clip)) is None:
            audio = self._encode_audio(self._load_audio(clip))
            if len(self._example_audio) < _MAX_CACHED_EXAMPLE_CLIPS:
                self._example_audio[clip] = audio
        return audio

    def _load_audio(self, clip: Clip) -> AudioInput:
        return AudioInput.from_clip(clip, self.options.sampling_rate, self.options.window_seconds)

    def _clear_reply_caches(self) -> None:
        self._shared_replies: ReplyCache[Reply] = {}
        self._probe_replies: ReplyCache[Reply] = {}
        self._example_audio: dict[Clip, Any] = {}

    def _prepare_model(self, requests: Sequence[Request]) -> None:
        """Run any checks that must precede the first call of the model."""

    def _is_filtered(self, reply: Reply) -> bool:
        return False

    @abstractmethod
    def _find_unsupported_cause(self, protocol: str) -> str | None:
        """Return why the model cannot run with `protocol`, as a clause, or None."""

    @abstractmethod
    def _encode_audio(self, audio: AudioInput) -> Any:
        """Return `audio` in the form that the model takes."""

    @abstractmethod
    def _generate_response(self, branch: Branch[Reply], request: Request) -> Response:
        """Return the model's own text for `request`."""

    @abstractmethod
    def _request_first_token(self, audio: list[Any], prompt: str, request: Request) -> Reply:
        """Call the model for the logits that follow `prompt`."""

    @abstractmethod
    def _diagnose_replies(self, request: Request, replies: list[Reply]) -> str | None:
        """Return why `replies` hold no usable logits, as a clause, or None."""

    @abstractmethod
    def _extract_logits(self, request: Request, replies: list[Reply]) -> list[AnswerLogits] | Response:
        """Return the logits of each of `replies`, or an unanswered response."""
