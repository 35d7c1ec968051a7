"""Checks a run's requests against a local model's processor before its weights load, and lists their protocols."""

import math
from collections.abc import Iterable, Mapping
from functools import cache

from tad_eval.audio.references import NO_AUDIO, AudioInput, create_blank_audio
from tad_eval.engine.input_processor import create_turn_request
from tad_eval.engine.request import Context, MethodsByRequest, Request, list_clips, list_methods
from tad_eval.errors import TadError
from tad_eval.models import protocol_checks
from tad_eval.models.prompt_builder import DUMMY_PROMPT, PromptBuilder


def find_protocols(requests: Iterable[Request]) -> dict[str, Request]:
    """Return each protocol that `requests` use, with one request that uses it."""
    protocols = {}
    for request in requests:
        system_prompt, examples = request.context
        if system_prompt is not None:
            protocols[protocol_checks.SYSTEM_PROMPT] = request
        if examples:
            protocols[protocol_checks.EXAMPLES] = request
        if request.further_clips:
            protocols[protocol_checks.SEVERAL_CLIPS] = request
        if request.sampling_params.sampling:
            protocols[protocol_checks.SAMPLING] = request
        if request.continuation is not None:
            protocols[protocol_checks.LOGLIKELIHOOD] = request
    return protocols


def validate_protocols(
    builder: PromptBuilder, requests: MethodsByRequest, locations: Mapping[str, str], model_name: str
) -> None:
    """Raise TadError if the model would lose a part of a request, or would read its text as a special token."""
    contexts = dict.fromkeys(request.context for request in requests)
    examples = dict.fromkeys(example for context in contexts for example in context.examples)
    methods = list_methods(requests)
    turn_methods = [method for method in methods if method.has_earlier_turn]
    protocols = set(find_protocols(requests))
    if any(example.clips[1:] for example in examples):
        protocols.add(protocol_checks.SEVERAL_CLIPS)
    if turn_methods:
        protocols.add(protocol_checks.EARLIER_TURN)
    for protocol in filter(protocols.__contains__, protocol_checks.PROMPT_PROTOCOLS):
        protocol_checks.validate_protocol(builder, protocol, model_name)
    for method in methods if examples else ():
        if any(reference.name == NO_AUDIO.key and not reference.function for reference in method.resolved_references):
            raise TadError(
                f"{method.label} cannot run with few-shot examples: a processor expands every audio placeholder "
                "or none. Use reference=text."
            )

    continuations = {request.continuation: request.prompt for request in requests if request.continuation is not None}
    for continuation, prompt in continuations.items():
        if not builder.tokenize_text(continuation):
            raise TadError(
                f"{locations.get(prompt, repr(prompt))} has an empty continuation, which has no log-likelihood."
            )
    texts = {text: f"an option of {locations.get(prompt, repr(prompt))}" for text, prompt in continuations.items()}
    texts |= {context.system_prompt: "the system instruction" for context in contexts if context.system_prompt}
    texts |= {
        text: f"the example {example.prompt!r}" for example in examples for text in (example.prompt, example.response)
    }
    texts |= {method.branch_text: f"the branch_text of {method.label}" for method in methods if method.branch_text}
    for method in turn_methods:
        turns = map(method.resolve_earlier_turn, {request.prompt for request in requests})
        texts |= {turn.prompt: f"the earlier turn of {method.label}" for turn in turns if turn}
    builder.validate_no_special_tokens(texts | dict(locations))


def create_longest_silence(builder: PromptBuilder, seconds: float) -> AudioInput:
    """Return as much of `seconds` of silence as the model's window takes."""
    seconds = min(seconds, builder.window_seconds or seconds)
    return create_blank_audio(round(seconds * builder.sampling_rate))


def find_long_requests(
    builder: PromptBuilder, requests: MethodsByRequest, max_length: float, count_responses: bool
) -> set[Request]:
    """Return the requests whose prompts, and with `count_responses` their responses, may exceed `max_length` tokens.

    Each further clip or turn is counted with the tokens that the template puts around a whole prompt.
    """
    if math.isinf(max_length):
        return set()

    @cache
    def count_prefix_tokens(seconds: float) -> int:
        inputs = builder.build_inputs(create_longest_silence(builder, seconds), DUMMY_PROMPT)
        return len(builder.split_tokens(inputs).prefix_token_ids)

    @cache
    def count_context_tokens(context: Context) -> int:
        count = len(builder.tokenize_text(context.system_prompt)) if context.system_prompt else 0
        return count + sum(
            len(builder.tokenize_suffix(example.prompt) + builder.tokenize_text(example.response))
            for example in context.examples
        )

    def count_text_tokens(request: Request) -> int:
        count = count_context_tokens(request.context) + len(builder.tokenize_suffix(request.prompt))
        count += len(builder.tokenize_text(request.continuation)) if request.continuation else 0
        turns = [create_turn_request(request, method) for method in requests[request]] if has_turns else []
        count += max(
            (len(builder.tokenize_suffix(turn.prompt)) + turn.sampling_params.max_tokens for turn in turns if turn),
            default=0,
        )
        return count + (request.sampling_params.max_tokens if count_responses and request.continuation is None else 0)

    has_turns = any(method.has_earlier_turn for method in list_methods(requests))
    max_prefix_length = count_prefix_tokens(max(clip.seconds for clip in list_clips(requests)))
    long_requests = set()
    for request in requests:
        free_length = max_length - count_text_tokens(request)
        clips = request.all_clips
        # The longest clip fits nearly every request, which spares the processor a call for each duration.
        if (
            len(clips) * max_prefix_length > free_length
            and sum(count_prefix_tokens(clip.seconds) for clip in clips) > free_length
        ):
            long_requests.add(request)
    return long_requests
