"""Incomplete, empty and unusual replies, and the requests that particular hosts reject."""

import json
import signal
import threading
import time

import pytest
from stub_server import (
    create_completion,
    encode_events,
    validate_like_dashscope,
    validate_like_gemini,
    validate_like_openai_reasoning,
)
from support import create_clip, create_requests, parse_method, read_cached_keys, read_scores, run_methods

from tad_eval import TadError, compare
from tad_eval.answers.base import FREE_TEXT
from tad_eval.backends.generation import generate_responses
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.engine.request import Request, SamplingParams

REQUESTS = create_requests(SamplingParams())
DEFAULT = parse_method("default")
PARTIAL_DELTA = {"delta": {"content": "There is no"}}
EMPTY_REPLY = create_completion("")


def create_backend(server, **arguments):
    return OpenAIBackend(server.arguments | {"concurrency": 1, "max_retries": 2, "revision": "1"} | arguments)


def generate_answers(backend, requests=REQUESTS, cache_directory=None):
    return [
        response.evidence["answer"]
        for response in run_methods(backend, requests, ["default"], cache_directory).values()
    ]


def count_cached_rows(directory):
    return sum(len(read_cached_keys(file)) for file in directory.glob("*.sqlite"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (create_completion("There is no", "abort"), "finish_reason='abort'"),
        (create_completion("There is no", "error"), "finish_reason='error'"),
        (create_completion("No,", "insufficient_system_resource"), "insufficient_system_resource"),
        (create_completion("There is no", None) | {"error": {"message": "overloaded"}}, "overloaded"),
        (EMPTY_REPLY, "empty reply to a request that it answered earlier"),
    ],
)
def test_incomplete_reply_is_retried_and_never_cached(fault, message, server, skip_server_check, tmp_path):
    server.faults = [None, fault, fault]
    assert generate_answers(create_backend(server)) == ["yes"] * len(REQUESTS)
    server.faults = [None] * 3 + [fault] * 20
    with pytest.raises(TadError, match=message):
        generate_answers(create_backend(server), cache_directory=tmp_path)
    assert count_cached_rows(tmp_path) == 3
    server.faults = []
    assert generate_answers(create_backend(server), cache_directory=tmp_path) == ["yes"] * len(REQUESTS)


@pytest.mark.parametrize(
    "fault",
    [
        encode_events(PARTIAL_DELTA),
        encode_events(PARTIAL_DELTA | {"finish_reason": "null"}) + b"data: [DONE]\n\n",
        encode_events(PARTIAL_DELTA, {"delta": {}, "finish_reason": "abort"}),
        encode_events(PARTIAL_DELTA) + b'data: {"error": {"message": "overloaded"}}\n\n',
        encode_events(PARTIAL_DELTA) + b'data: {"choi\n\n',
        "disconnect",
    ],
)
def test_interrupted_stream_is_retried(fault, server):
    server.requires_streaming = True
    server.faults = [None] * 6 + [fault, fault]
    assert generate_answers(create_backend(server)) == ["yes"] * len(REQUESTS) and not server.faults
    server.faults = [None] * 6 + [fault] * 20
    with pytest.raises(TadError, match="max_retries=2"):
        generate_answers(create_backend(server))


def test_short_reply_without_finish_reason_is_requested_at_full_length(server, skip_server_check):
    server.faults = [create_completion("There is no speech", None)]
    assert generate_answers(create_backend(server), REQUESTS[:1]) == ["yes"]


@pytest.mark.parametrize(
    ("text", "model_request", "expected_answer", "expected_failures"),
    [
        ("Okay, let me think. There is no speech, and the", REQUESTS[0], None, {"truncated": 1}),
        ("I listened. <answer>No</answer> since the clip holds only a", REQUESTS[0], "no", None),
        (
            "Okay, let me think. It could be rain, but the",
            Request(REQUESTS[0].clip, "Which?", SamplingParams(64, (), False, FREE_TEXT), ("rain", "wind")),
            None,
            {"truncated": 1},
        ),
    ],
)
def test_truncated_reply_is_marked_and_counted(
    text, model_request, expected_answer, expected_failures, server, skip_server_check, tmp_path
):
    server.faults_by_prompt[model_request.prompt] = create_completion(text, "length")
    for _ in ("computed", "cached"):
        server.accepted_requests.clear()
        result = generate_responses(create_backend(server), {model_request: [DEFAULT]}, {}, tmp_path)
        assert result.responses[DEFAULT][model_request] == (text, {"answer": expected_answer, "truncated": True})
        assert result.get_run_metadata(DEFAULT).failures == expected_failures
    assert not server.accepted_requests


def test_persistently_empty_reply_is_counted_and_not_cached(server, tmp_path):
    requests = [*REQUESTS, REQUESTS[0]._replace(prompt="Empty?")]
    server.faults_by_prompt["Empty?"] = EMPTY_REPLY
    result = generate_responses(create_backend(server), dict.fromkeys(requests, (DEFAULT,)), {}, tmp_path)
    assert result.get_run_metadata(DEFAULT).failures == {"empty": 1} and count_cached_rows(tmp_path) == len(REQUESTS)


def test_empty_replies_stop_the_run_early(server, skip_server_check):
    server.response_text = "Hm. " * 300 + "No."
    server.reasoning_word_count = 300
    clips = [create_clip(seconds=0.2, seed=seed) for seed in range(100)]
    with pytest.raises(TadError, match=r"are empty.*max_gen_toks"):
        generate_answers(
            create_backend(server), [Request(clip, f"Is {index} there?") for clip in clips for index in range(4)]
        )
    assert len(server.accepted_requests) < 25


def test_missing_logprobs_in_mid_run_are_retried_and_cause_no_fallback(server):
    expected = run_methods(create_backend(server), REQUESTS)
    server.faults = [None] * 6 + [create_completion("Yes", "length")]
    assert run_methods(create_backend(server), REQUESTS) == expected
    server.faults = [None] * 6 + [create_completion("Yes", "length")] * 20
    with pytest.raises(TadError, match="empty reply"):
        run_methods(create_backend(server), REQUESTS)


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ([{"type": "thinking", "thinking": "no"}, {"type": "text", "text": "Yes,"}, " it is."], "Yes, it is."),
        ("Yes \ud83d", "Yes \ufffd"),
    ],
)
def test_content_parts_and_surrogates_are_parsed_and_cached(
    content, expected_text, server, skip_server_check, tmp_path
):
    server.faults = [create_completion(content)]
    for _ in ("computed", "cached"):
        (response,) = run_methods(create_backend(server), REQUESTS[:1], ["default"], tmp_path).values()
        assert response == (expected_text, {"answer": "yes"})


def test_dashscope_max_tokens_range_is_respected(server):
    server.requires_streaming = True
    server.validate_request = validate_like_dashscope
    responses = run_methods(create_backend(server), REQUESTS, ["default", "aad:0"])
    assert {response.evidence["answer"] for response in responses.values()} == {"yes"}
    assert generate_answers(create_backend(server), create_requests(SamplingParams(12))[:1]) == ["yes"]
    with pytest.raises(TadError, match=r"\[10, 2048\].*max_gen_toks=4096"):
        generate_answers(create_backend(server), create_requests(SamplingParams(4096)))


@pytest.mark.parametrize("validate_request", [validate_like_gemini, validate_like_openai_reasoning])
def test_compare_runs_default_on_a_server_that_rejects_logprobs(validate_request, server, questions, tmp_path):
    server.validate_request = validate_request
    server.response_text = "Hm. " * 40 + "Yes, it is."
    server.reasoning_word_count = 40
    (outcome,) = compare([server.arguments], ["audio_yesno"], tmp_path / "out", questions=[questions])
    assert list(outcome.results) == ["default"] and read_scores(tmp_path / "out")["yes_rate"] == 1
    metadata = json.loads(outcome.results["default"].read_text())["config"]["tad_eval"]
    assert ("server_temperature" in metadata) == (validate_request is validate_like_openai_reasoning)
    with pytest.raises(TadError, match="rejects requests for log-probabilities"):
        run_methods(create_backend(server), REQUESTS, ["tad"])


def test_error_that_quotes_the_request_keeps_temperature_0(server):
    server.validate_request = lambda request: None if request.get("stream") else f"Bad request: {list(request)}"
    backend = create_backend(server)
    generate_answers(backend, REQUESTS[:1])
    assert server.requests[-1]["temperature"] == 0 and not backend.get_runtime_metadata().to_dict()


@pytest.mark.parametrize(("owner", "expected_penalty"), [("vllm", 1.0), ("openai", None)])
def test_repetition_penalty_is_disabled_on_vllm(owner, expected_penalty, server):
    server.models_response = 200, {"data": [{"id": "stub", "owned_by": owner}]}
    generate_answers(create_backend(server), REQUESTS[:1])
    assert {request.get("repetition_penalty") for request in server.requests} == {expected_penalty}


def test_sigint_does_not_wait_for_a_hung_server_and_caches_finished_responses(server, skip_server_check, tmp_path):
    def interrupt_when_hung():
        while server.faults and not server.closed.wait(0.01):
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    server.faults = [None] * 5 + ["hang"]
    start_time = time.monotonic()
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt_when_hung, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            generate_answers(create_backend(server, max_retries=0), cache_directory=tmp_path)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert time.monotonic() - start_time < 20 and count_cached_rows(tmp_path) == 5
