"""Converts lm-eval's instances to requests, and responses to the strings that lm-eval takes."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance

from tad_eval.answers.base import FREE_TEXT
from tad_eval.answers.yes_no.parser import YesNoOptions
from tad_eval.audio.clip import Clip
from tad_eval.benchmarks.loaders.audio_cells import AudioCells
from tad_eval.benchmarks.questions import load_named_clips
from tad_eval.engine.request import Context, Request, Response, Sampling, SamplingParams
from tad_eval.errors import TadError
from tad_eval.limits import MAX_NEW_TOKENS

MAX_TOKENS_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens")
_SAMPLING_NAMES = ("do_sample", "temperature", "top_p", "top_k")
# Options that are accepted only at the value that has no effect.
_NEUTRAL_VALUES = {"num_beams": 1, "repetition_penalty": 1}
_GREEDY_VALUES = {"temperature": 0, "top_p": 1, "top_k": 0}
_OPTION_HINTS = {
    "fewshot_sampler": "It needs --num_fewshot.",
    "judge_unanswered": "It is for generated responses to yes/no and multiple-choice questions.",
    **dict.fromkeys(
        ("judge_url", "judge_model", "judge_revision", "judge_max_tokens", "judge_concurrency"),
        "A judge is for open questions, or with judge_unanswered=true for the responses that have no answer.",
    ),
    "unanswered": "It is for yes/no questions.",
    "prompt": "One that uses `choices`, as options and letters do, is for multiple choice; any other, for yes/no.",
}


@dataclass
class AudioInstance(Instance):
    """An instance of an `AudioTask`. Its `arguments` are logged, so they hold only the hash of its clip."""

    # None if the task was loaded without audio.
    request: Request | None = None
    # If the options are ranked by log-likelihood: each one's continuation, and the response that chooses it.
    ranked_options: Sequence[tuple[str, str]] = ()
    # The task's --metadata, into which lm-eval merges the model's arguments.
    task_options: Mapping[str, Any] = field(default_factory=dict)
    # Those of them that do not apply to the task's answer type.
    unused_options: Set[str] = frozenset()


@dataclass
class PlainInstance(Instance):
    """An instance of a task of lm-eval's own class, with the request that `plain_tasks.py` built for it."""

    request: Request | None = None


class ResponseText(str):
    """A response's text with what its task needs besides, since lm-eval passes only a string from model to task."""

    __slots__ = ("evidence", "yes_no_options")
    evidence: Mapping[str, Any]
    # The model's words for Yes and No. None if the responses are imported.
    yes_no_options: YesNoOptions | None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """A pickle of lm-eval's results must open without tad-eval."""
        return str, (str(self),)


def create_response_text(response: Response, yes_no_options: YesNoOptions | None) -> ResponseText:
    text = ResponseText(response.text)
    text.evidence = response.evidence
    text.yes_no_options = yes_no_options
    return text


def count_requests(instance: AudioInstance) -> int:
    return len(instance.ranked_options) or instance.repeats


def list_requests(instance: Any, seed: int = 0) -> list[Request]:
    """Return a request for each option or repeat of `instance`. For `seed`, see `get_request`."""
    request = get_request(instance, seed)
    if ranked_options := getattr(instance, "ranked_options", ()):
        return [request._replace(continuation=continuation) for continuation, _ in ranked_options]
    if request.sampling_params.sampling:
        return [request._replace(repeat=repeat) for repeat in range(instance.repeats or 1)]
    return [request]


def create_outputs(instance: Any, responses: Sequence[Response], yes_no_options: YesNoOptions | None) -> list[Any]:
    """Return what lm-eval takes for each repeat of `instance`, given the `responses` to its `list_requests`."""
    if instance.request_type == "loglikelihood":
        return [(evidence["loglikelihood"], evidence["is_greedy"]) for _, evidence in responses]
    if ranked_options := getattr(instance, "ranked_options", ()):
        loglikelihoods = [response.evidence["loglikelihood"] for response in responses]
        _, text = ranked_options[loglikelihoods.index(max(loglikelihoods))]
        responses = [Response(text, {"loglikelihoods": loglikelihoods})]
    return [create_response_text(response, yes_no_options) for response in responses]


def describe_media(clips: Sequence[Clip], context: Context) -> dict[str, Any]:
    """Return the last of an instance's `arguments`, which the samples log."""
    media: dict[str, Any] = {"audio": [clip.id for clip in clips]}
    if context.system_prompt is not None:
        media["system_prompt"] = context.system_prompt
    if context.examples:
        media["examples"] = [
            {"audio": [clip.id for clip in example_clips], "prompt": prompt, "response": response}
            for example_clips, prompt, response in context.examples
        ]
    return media


def validate_gen_kwargs_are_used(gen_kwargs: Any, tasks: Iterable[Any]) -> None:
    if gen_kwargs and all(task.get_config("output_type") != "generate_until" for task in tasks):
        raise TadError("None of these tasks takes --gen_kwargs: they score log-likelihoods, and generate no text.")


def validate_options_are_used(unused_by_task: Iterable[Set[str]]) -> None:
    """An option that no task of a run uses would be recorded without taking effect."""
    unused_sets = list(map(set, unused_by_task))
    if unused_sets and (name := min(set.intersection(*unused_sets), default=None)):
        hint = _OPTION_HINTS.get(name, "It is for multiple choice.")
        raise TadError(f"None of these tasks takes this {name}. {hint}")


def create_sampling_params(generation_kwargs: Mapping[str, Any], answer_type: str, seed: int = 0) -> SamplingParams:
    for name, value in generation_kwargs.items():
        is_neutral_value = name in _NEUTRAL_VALUES and value == _NEUTRAL_VALUES[name]
        if name not in (*MAX_TOKENS_NAMES, "until", "stop_at_answer", *_SAMPLING_NAMES) and not is_neutral_value:
            raise TadError(
                f"The generation option {name}={value!r} is not supported. "
                f"The options are max_gen_toks, until, stop_at_answer, {', '.join(_SAMPLING_NAMES)}."
            )
    # The task's own limit comes first, so the last one is the user's.
    max_tokens = [MAX_NEW_TOKENS, *(value for name, value in generation_kwargs.items() if name in MAX_TOKENS_NAMES)][-1]
    until = generation_kwargs.get("until") or []
    until = until if isinstance(until, list | tuple) else [until]
    stop_at_answer = generation_kwargs.get("stop_at_answer", False)
    if type(max_tokens) is not int or max_tokens < 1:
        raise TadError(f"max_gen_toks={max_tokens!r} is invalid: it must be an integer of at least 1.")
    if not all(isinstance(text, str) and text for text in until):
        raise TadError(f"until={until!r} is invalid: it must be a non-empty string or a list of them.")
    if not isinstance(stop_at_answer, bool):
        raise TadError(f"stop_at_answer={stop_at_answer!r} is invalid: it must be true or false.")
    stop_at_answer = stop_at_answer and answer_type != FREE_TEXT
    sampling = _create_sampling(generation_kwargs, seed)
    return SamplingParams(max_tokens, tuple(until), stop_at_answer, answer_type, sampling)


def is_sampling_requested(generation_kwargs: Mapping[str, Any]) -> Any:
    """Return `do_sample`. As in lm-eval, its default is whether the temperature is above 0."""
    return generation_kwargs.get("do_sample", bool(generation_kwargs.get("temperature")))


def _create_sampling(generation_kwargs: Mapping[str, Any], seed: int) -> Sampling | None:
    do_sample = is_sampling_requested(generation_kwargs)
    if not isinstance(do_sample, bool):
        raise TadError(f"do_sample={do_sample!r} is invalid: it must be true or false.")
    if not do_sample:
        for name, greedy_value in _GREEDY_VALUES.items():
            if (value := generation_kwargs.get(name, greedy_value)) != greedy_value:
                raise TadError(
                    f"{name}={value!r} has no effect on greedy decoding. "
                    f"Add do_sample=true, or set {name}={greedy_value}."
                )
        return None
    temperature = generation_kwargs.get("temperature", 1.0)
    top_p = generation_kwargs.get("top_p", 1.0)
    top_k = generation_kwargs.get("top_k", 0)
    if type(temperature) not in (int, float) or not 0 < temperature < math.inf:
        raise TadError(f"temperature={temperature!r} is invalid with do_sample=true: it must be a number above 0.")
    if type(top_p) not in (int, float) or not 0 < top_p <= 1:
        raise TadError(f"top_p={top_p!r} is invalid: it must be above 0 and at most 1.")
    if type(top_k) is not int or top_k < 0:
        raise TadError(f"top_k={top_k!r} is invalid: it must be an integer of at least 0, which keeps all tokens.")
    return Sampling(seed, float(temperature), float(top_p), top_k)


def get_request(instance: Any, seed: int = 0) -> Request:
    """Return the request of `instance`. One that tad-eval did not build is converted, and is sampled with `seed`."""
    if isinstance(instance, AudioInstance | PlainInstance):
        assert instance.request is not None, "its task was loaded without audio"
        return instance.request
    media = instance.args[2] if len(instance.args) > 2 else {}
    cells = AudioCells([media.get("audio")], [Path()])
    (names,) = cells.names
    if not all(names) or "visual" in media:
        raise TadError(f"{_format_location(instance)}: this model needs audio, from doc_to_audio, and takes no images.")
    clips = load_named_clips(names, None, cells.load_clips)
    return create_plain_request(instance, [clips[name] for name in names], Context(), seed)


def create_plain_request(instance: Any, clips: Sequence[Clip], context: Context, seed: int) -> Request:
    """Return the request of an `instance` of one of lm-eval's own task classes."""
    prompt = remove_audio_placeholders(instance.args[0])
    request = Request(clips[0], prompt, further_clips=tuple(clips[1:]), context=context)
    if instance.request_type == "loglikelihood":
        return request._replace(sampling_params=create_sampling_params({}, FREE_TEXT), continuation=instance.args[1])
    return request._replace(sampling_params=create_sampling_params(instance.args[1], FREE_TEXT, seed))


def remove_audio_placeholders(prompt: str) -> str:
    """<audio> is lm-eval's placeholder for a clip, whose position the chat template decides."""
    return prompt.replace("<audio>", "")


def locate_prompts(instances: Sequence[Any], requests_by_instance: Sequence[Sequence[Request]]) -> dict[str, str]:
    """Return the task and document in which each distinct prompt first occurs."""
    locations = {}
    for instance, requests in zip(instances, requests_by_instance, strict=True):
        if requests[0].prompt not in locations:
            locations[requests[0].prompt] = _format_location(instance)
    return locations


def _format_location(instance: Any) -> str:
    return f"{instance.task_name}, document {instance.doc_id}"
