"""The inputs and outputs of every backend: requests and methods go in, responses come out."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tad_eval.answers.base import MULTIPLE_CHOICE, YES_NO, AnswerType
from tad_eval.audio.clip import Clip
from tad_eval.limits import MAX_NEW_TOKENS
from tad_eval.methods.base import Method


class Sampling(NamedTuple):
    """Random sampling from a method's scores."""

    seed: int
    temperature: float = 1.0
    top_p: float = 1.0
    # 0 keeps all tokens.
    top_k: int = 0


class SamplingParams(NamedTuple):
    """The cache's key holds these fields by position: see `compute_request_key`."""

    max_tokens: int = MAX_NEW_TOKENS
    until: tuple[str, ...] = ()
    stop_at_answer: bool = True
    # Selects the stop rule and the answer tokens. Multiple choice and captions are decoded as free text.
    answer_type: str = YES_NO
    # None decodes greedily.
    sampling: Sampling | None = None


class Example(NamedTuple):
    """A few-shot example: a user's turn with its own audio, and the assistant's response."""

    clips: tuple[Clip, ...]
    prompt: str
    response: str


class Context(NamedTuple):
    """The turns before a question."""

    system_prompt: str | None = None
    examples: tuple[Example, ...] = ()


class Request(NamedTuple):
    clip: Clip
    prompt: str
    sampling_params: SamplingParams = SamplingParams()
    # The options of a multiple-choice question, which `prompt` already lists.
    choices: tuple[str, ...] = ()
    # The question's clips after the first.
    further_clips: tuple[Clip, ...] = ()
    context: Context = Context()
    # Distinguishes the samples of one question.
    repeat: int = 0
    # If set, this response is scored instead of one being generated. Its evidence is `loglikelihood` and `is_greedy`.
    continuation: str | None = None
    # Whether the task scores only a response that starts with an option's letter.
    requires_letter: bool = False

    @property
    def clips(self) -> tuple[Clip, ...]:
        return self.clip, *self.further_clips

    @property
    def all_clips(self) -> list[Clip]:
        """The clips of the examples, and then of the question."""
        return [*(clip for example in self.context.examples for clip in example.clips), *self.clips]

    @property
    def answer_type(self) -> str:
        return MULTIPLE_CHOICE if self.choices else self.sampling_params.answer_type


class Response(NamedTuple):
    text: str
    # `answer`, the first step's values where the model gives logits, and `truncated` if `max_tokens` ended the text.
    evidence: dict[str, Any]


MethodsByRequest = Mapping[Request, Sequence[Method]]
RequestOutputs = list[tuple[Request, Method, Response]]
# The output token ids of unfinished responses.
PartialOutputs = Mapping[tuple[Request, Method], tuple[int, ...]]


def truncate_at_stop_string(text: str, until: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in until if stop in text), default=len(text))]


def replace_surrogates(text: str) -> str:
    """Join surrogate pairs, which a stream may split, and replace lone surrogates, which UTF-8 cannot encode."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def create_response(text: str, answer_type: AnswerType, is_truncated: bool = False) -> Response:
    """Return `text` with its parsed answer. `is_truncated` says that `max_tokens` ended it."""
    evidence = {"answer": answer_type.parse_answer(text, is_truncated=is_truncated)}
    return Response(text, {**evidence, "truncated": True} if is_truncated else evidence)


def list_methods(requests: MethodsByRequest) -> list[Method]:
    """Return the distinct methods of `requests`, in order of first occurrence."""
    # Most requests share one list, and hashing a method is slow.
    method_lists = {id(methods): methods for methods in requests.values()}
    return list(dict.fromkeys(method for methods in method_lists.values() for method in methods))


def list_clips(requests: Iterable[Request]) -> list[Clip]:
    """Return the distinct clips of `requests`, including those of their examples."""
    inputs = dict.fromkeys((request.clip, request.further_clips, request.context.examples) for request in requests)
    clips = (
        clip
        for first_clip, further_clips, examples in inputs
        for clips in (*(example.clips for example in examples), (first_clip, *further_clips))
        for clip in clips
    )
    return list(dict.fromkeys(clips))


def group_by_clip(requests: Iterable[Request]) -> list[list[Request]]:
    """Sort clips by duration, since equal durations share their silence, and each clip's requests by prompt."""
    groups: dict[Clip, list[Request]] = defaultdict(list)
    for request in requests:
        groups[request.clip].append(request)
    clips = sorted(groups, key=lambda clip: (clip.seconds, clip.id))
    return [sorted(groups[clip], key=_get_sort_key) for clip in clips]


def _get_sort_key(request: Request) -> tuple[Any, ...]:
    return request.prompt, request.sampling_params[:4], request.choices
