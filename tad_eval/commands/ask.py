"""Runs several methods on one question about one clip."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tad_eval.audio.clip import Clip
from tad_eval.backends.generation import generate_responses
from tad_eval.backends.registry import create_backend
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.benchmarks.questions import Question, validate_questions
from tad_eval.engine.request import Request, Response, SamplingParams
from tad_eval.errors import TadError
from tad_eval.methods.registry import MethodRegistry, MethodSpec


def ask(
    clip: str | Path,
    question: str,
    methods: Sequence[MethodSpec] | None = None,
    prompt: str = "paper",
    **model_args: Any,
) -> dict[str, Response]:
    """Return each method's response and evidence, by its label. `model_args` are those of `--model_args`."""
    method_registry = MethodRegistry(model_args.pop("method_file", None))
    resolved_methods = method_registry.create_methods(methods)
    audio = Clip.from_file(Path(clip))
    if audio.error:
        raise TadError(f"{clip} is {audio.error}.")
    validate_questions([Question(0, audio.name, question, "yes")], "The command", lambda _: "it")
    sampling_params = SamplingParams(stop_at_answer="base_url" in model_args)
    request = Request(audio, PromptTemplate(prompt).render(question), sampling_params)
    backend = create_backend(model_args, method_registry)
    result = generate_responses(backend, {request: resolved_methods}, {request.prompt: "the question"})
    return {method.label: result.responses[method][request] for method in resolved_methods}
