"""A smoke test of a local model on synthetic clips: its prompt, answer tokens, parity check and speed."""

import time

from tad_eval.backends.local import LocalBackend
from tad_eval.benchmarks import demo
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.engine.request import Request, SamplingParams
from tad_eval.methods.tad import TAD

_QUESTION_COUNT = 40
_SAMPLING_PARAMS = SamplingParams(max_tokens=8)


def inspect_model(backend: LocalBackend) -> dict[str, str]:
    """Return the lines that `tad-eval check` prints, by heading."""
    benchmark = demo.load(TaskOptions(), with_audio=True)
    questions = benchmark.questions[:_QUESTION_COUNT]
    clips = benchmark.load_clips({row.audio for row in questions}, None)
    template = PromptTemplate("paper")
    requests = [Request(clips[row.audio], template.render(row.question), _SAMPLING_PARAMS) for row in questions]
    methods_by_request = dict.fromkeys(requests, (TAD(),))
    fingerprint = backend.get_fingerprint()
    backend.validate_requests(methods_by_request, {})
    runner_selection = backend.select_runner(methods_by_request)
    start_time = time.perf_counter()
    steps = backend.generate_outputs(methods_by_request, {})
    responses = {request: response for outputs in steps for request, _, response in outputs}
    seconds = time.perf_counter() - start_time

    metadata = backend.get_runtime_metadata()
    engine = (
        f"{metadata.engine}, with {metadata.attention_backend} attention"
        if metadata.attention_backend
        else metadata.engine
    )
    builder = backend.prompt_builder
    prompt_token_ids = builder.dummy_prompt_tokens.prefix_token_ids + builder.tokenize_suffix(requests[0].prompt)
    window = f"{builder.window_seconds:g} s" if builder.window_seconds else "no limit"
    answers = [responses[request].evidence["answer"] for request in requests]
    correct_count = sum(answer == row.label for answer, row in zip(answers, questions, strict=True))
    return {
        "Model": f"{backend.name} ({fingerprint.family}, {metadata.dtype}, {metadata.device})",
        "Weights": str(fingerprint.weights),
        "Prompt": repr(builder.format_tokens(prompt_token_ids)),
        "Yes tokens": repr(fingerprint.yes_tokens),
        "No tokens": repr(fingerprint.no_tokens),
        "Audio moves the logits": f"yes, by {runner_selection.audio_effect:.2g} of their spread",
        "Engine": "plain (one full forward pass for each question)"
        if metadata.engine == "plain"
        else f"{engine}; its margins equal the plain engine's within {runner_selection.parity_report.margin_error:.1e}",
        "Audio window": f"{window}, at {builder.sampling_rate:,} Hz",
        "Answers": f"{len(answers) - answers.count(None)} of {len(answers)} say Yes or No; {correct_count} are right",
        "Speed": f"{len(requests) / seconds:.1f} questions a second (TAD, 10 questions on each 4 s clip)",
    }
