"""The backend for a Python function of (waveform, sampling rate, prompt)."""

import inspect
import math
import time
from collections.abc import Callable, Generator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field

from tad_eval import custom_code
from tad_eval.answers.base import YES_NO
from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.audio.references import AudioInput
from tad_eval.backends.base import Backend, CachePolicy, PromptLocations
from tad_eval.backends.black_box import BlackBoxBackend, Branch
from tad_eval.backends.forced_choice import AnswerLogits, UnscoredOutput, score_outputs
from tad_eval.engine.request import (
    MethodsByRequest,
    PartialOutputs,
    Request,
    RequestOutputs,
    Response,
    group_by_clip,
    replace_surrogates,
    truncate_at_stop_string,
)
from tad_eval.errors import TadError
from tad_eval.methods import equations
from tad_eval.models import protocol_checks
from tad_eval.options import CoercedString, Options
from tad_eval.storage.schema import ModelMetadata

# The prefix of a function's `weights`. Results with another prefix were hashed in another way.
VERSION_PREFIX = "code:"
_RETURN_VALUE_HINT = (
    "It must return the response, (response, yes_logit, no_logit), or for a choice (response, {'A': logit, …})."
)
# The keyword by which a function receives each protocol that it supports.
_PROTOCOL_KEYWORDS = {
    protocol_checks.SYSTEM_PROMPT: "system_prompt",
    protocol_checks.EXAMPLES: "examples",
    protocol_checks.SEVERAL_CLIPS: "further_waveforms",
}
# A fast function's replies are scored in batches, since torch takes as long for one as for hundreds.
_SECONDS_PER_BATCH = 0.05


class FunctionOptions(Options):
    # The function, or FILE:NAME.
    function: Any
    # Any text. It states that the function is the same as in earlier runs with this revision, so they may be reused.
    revision: CoercedString | None = None
    sampling_rate: int = Field(16_000, ge=1)
    window_seconds: float | None = Field(None, gt=0)
    # lm-eval gives every model a device.
    device: str | None = None


class FunctionReply(NamedTuple):
    text: str
    logits: AnswerLogits | None


class FunctionBackend(BlackBoxBackend[FunctionReply]):
    OPTIONS = (FunctionOptions, *Backend.OPTIONS)
    DESCRIPTION = "a function"
    ORDERS_BY_BRANCH = False

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.options = FunctionOptions.from_arguments(arguments)
        self._function = _resolve_function(self.options.function)
        name = getattr(self._function, "__name__", type(self._function).__name__).strip("<>")
        super().__init__(name, arguments, is_loaded_by_caller=callable(self.options.function))
        self.custom_callables = (self._function,)

    def validate_requests(self, requests: MethodsByRequest, locations: PromptLocations) -> ModelMetadata:
        return super().validate_requests(requests, locations).merge(ModelMetadata(max_gen_toks="not applied"))

    def get_fingerprint(self) -> ModelMetadata:
        return ModelMetadata(
            engine="function",
            weights=f"{VERSION_PREFIX}{custom_code.compute_version(self._function)}",
            **self.options.model_dump(include={"revision", "sampling_rate", "window_seconds"}),
            **self.yes_no_options.model_dump(mode="json"),
        )

    def get_cache_policy(self) -> CachePolicy:
        return CachePolicy(self.options.revision is not None, {"name": self.display_name})

    def generate_outputs(
        self, requests: MethodsByRequest, partial_outputs: PartialOutputs
    ) -> Generator[RequestOutputs, None, None]:
        steps = chain.from_iterable(self._generate_clip_outputs(group, requests) for group in group_by_clip(requests))
        batch: list[UnscoredOutput] = []
        batch_start = time.monotonic()
        try:
            for unscored_outputs in steps:
                batch += unscored_outputs
                if time.monotonic() - batch_start >= _SECONDS_PER_BATCH:
                    full_batch = batch
                    batch = []
                    yield score_outputs(full_batch)
                    batch_start = time.monotonic()
        except (TadError, KeyboardInterrupt):
            yield score_outputs(batch)  # the replies so far are still stored
            raise
        yield score_outputs(batch)

    def _find_unsupported_cause(self, protocol: str) -> str | None:
        if protocol not in _PROTOCOL_KEYWORDS:
            return "that needs a local model's logits at every step, which a function does not return"
        keyword = _PROTOCOL_KEYWORDS[protocol]
        # The keyword must be declared, since **kwargs would discard it silently.
        function = self._function.forward if isinstance(self._function, torch.nn.Module) else self._function
        is_declared = keyword in list(inspect.signature(function).parameters)[3:]
        return None if is_declared else f"the function has no parameter {keyword} after its first three"

    def _encode_audio(self, audio: AudioInput) -> np.ndarray | None:
        return audio.waveform

    def _generate_response(self, branch: Branch[FunctionReply], request: Request) -> Response:
        call_function = partial(self._call_function, branch.audio, request.prompt, request)
        reply = branch.call_once(request.context, request.prompt, call_function)
        text = truncate_at_stop_string(reply.text, request.sampling_params.until)
        evidence: dict[str, Any] = {"answer": self.answer_types[request.sampling_params.answer_type].parse_answer(text)}
        if reply.logits and request.answer_type == YES_NO:
            margin = reply.logits["yes"][0] - reply.logits["no"][0]
            p_no = float(equations.compute_p_no(torch.tensor(margin)))
            evidence |= {"margin": margin, "margin_audio": margin, "p_no": p_no}
        return Response(text, evidence)

    def _call_function(self, audio: list[np.ndarray | None], prompt: str, request: Request) -> FunctionReply:
        waveform, *further_waveforms = _copy_waveforms(audio)
        keywords: dict[str, Any] = {"further_waveforms": further_waveforms} if further_waveforms else {}
        if request.context.system_prompt is not None:
            keywords["system_prompt"] = request.context.system_prompt
        if examples := self._encode_examples(request):
            keywords["examples"] = [(_copy_waveforms(waveforms), *texts) for waveforms, *texts in examples]
        location = f"The function {self.name}, on {request.clip.name},"
        try:
            return_value = self._function(waveform, self.options.sampling_rate, prompt, **keywords)
        except Exception as error:
            raise TadError(f"{location} raised {type(error).__name__}: {error}") from error
        try:
            return _parse_return_value(return_value, request)
        except (TypeError, ValueError, KeyError, RuntimeError) as error:
            raise TadError(f"{location} returned {return_value!r:.100}. {_RETURN_VALUE_HINT}") from error

    # One call returns both the text and the logits.
    _request_first_token = _call_function

    def _diagnose_replies(self, request: Request, replies: list[FunctionReply]) -> str | None:
        if all(reply.logits for reply in replies):
            return None
        missing = "logits of the options' letters" if request.choices else "Yes and No logits"
        return f"the function {self.name} returns no {missing}"

    def _extract_logits(self, request: Request, replies: list[FunctionReply]) -> list[AnswerLogits]:
        return [reply.logits for reply in replies if reply.logits]


def _copy_waveforms(waveforms: Any) -> list[np.ndarray | None]:
    """The function may modify a waveform, which the next request uses too."""
    return [None if waveform is None else waveform.copy() for waveform in waveforms]


def _resolve_function(spec: Any) -> Callable[..., Any]:
    if callable(spec):
        return spec
    file, _, name = str(spec).rpartition(":")
    function = getattr(custom_code.import_file(file, "function"), name, None) if file else None
    if not callable(function):
        raise TadError(f"function={spec} names no function. Give it as FILE:NAME, as in my_model.py:answer.")
    return function


def _parse_return_value(return_value: Any, request: Request) -> FunctionReply:
    text, *extra_values = [return_value] if isinstance(return_value, str) else return_value
    if not isinstance(text, str):
        raise ValueError(return_value)
    text = replace_surrogates(text)
    logits = extra_values[0] if len(extra_values) == 1 else extra_values
    if request.choices:
        # Only by letter: a function may return its Yes and No logits whatever the question is.
        answers = get_option_letters(len(request.choices))
        if not isinstance(logits, Mapping) or "A" not in logits:
            return FunctionReply(text, None)
    else:
        answers = ("yes", "no")
        if not extra_values or request.answer_type != YES_NO:
            return FunctionReply(text, None)
    values = [float(logits[answer]) for answer in answers] if isinstance(logits, Mapping) else list(map(float, logits))
    if not all(map(math.isfinite, values)):
        raise ValueError(return_value)
    return FunctionReply(text, {answer: [value] for answer, value in zip(answers, values, strict=True)})
