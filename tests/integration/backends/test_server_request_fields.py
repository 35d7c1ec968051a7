"""The request fields beyond OpenAI's protocol: vLLM's `logprob_token_ids`, and the user's `extra_body`."""

import base64
import io
import json
import math

import numpy as np
import pytest
import soundfile
from support import create_clip, create_waveform, run_cli, run_lm_eval, run_methods

from tad_eval import TadError, load_results
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.engine.request import Request, SamplingParams

pytest.importorskip("openai", reason="tad-server needs the server extra")
REQUEST = Request(create_clip(), "Is it?")
EXTRA_BODY = {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}, "api_key": "hunter2"}
RECORDED_EXTRA_BODY = EXTRA_BODY | {"api_key": "REDACTED"}


def get_audio_margin(arguments, cache_directory=None):
    (response,) = run_methods(OpenAIBackend(arguments), [REQUEST], cache=cache_directory).values()
    return response.evidence["margin_audio"]


def test_vllm_reports_answers_that_are_not_among_the_top_tokens(server):
    server.emulate_vllm()
    server.top_logprobs = {"Maybe": -0.1, "Yes": -3.0, "No": -5.0, " no": -5.0}
    arguments = server.arguments | {"top_logprobs": 1}
    assert get_audio_margin(arguments) == pytest.approx(2 - math.log(2), abs=1e-5)
    assert set(server.paths) == {"/v1/models", "/tokenize", "/v1/chat/completions"}
    assert OpenAIBackend(arguments).get_fingerprint().logprob_token_ids is True


@pytest.mark.parametrize("defect", ["ignores the field", "rejects the field", "has no /tokenize"])
def test_vllm_without_token_ids_uses_the_top_tokens_and_another_cache(defect, server, tmp_path, caplog):
    server.emulate_vllm()
    arguments = server.arguments | {"revision": "1"}
    assert get_audio_margin(arguments, tmp_path) == pytest.approx(1)
    server.top_logprobs["No"] = -2.5
    server.applies_token_ids = defect != "ignores the field"
    server.vocabulary = None if defect == "has no /tokenize" else []
    if defect == "rejects the field":
        server.validate_request = lambda request: "Unknown field" if "logprob_token_ids" in request else None
    assert get_audio_margin(arguments, tmp_path) == pytest.approx(2)
    assert "without logprob_token_ids" in caplog.text
    assert "logprob_token_ids" not in OpenAIBackend(arguments).get_fingerprint().to_dict()


def test_a_server_that_stops_applying_token_ids_stops_the_run(server, skip_server_check):
    def ignore_token_ids_after_probe(request):
        server.applies_token_ids = len(server.requests) <= 2

    server.emulate_vllm()
    server.validate_request = ignore_token_ids_after_probe
    with pytest.raises(TadError, match="empty reply to a request that it answered earlier"):
        get_audio_margin(server.arguments)


@pytest.mark.parametrize(("option_count", "expected_id_count"), [(3, 12), (33, 0)])
def test_a_choice_requests_its_letters_by_id_up_to_the_limit(option_count, expected_id_count, server):
    server.emulate_vllm()
    server.top_logprobs = {"A": -1.0, "B": -0.5, "No": -2.0}
    choices = tuple(f"sound {index}" for index in range(option_count))
    request = Request(REQUEST.clip, "Which?", SamplingParams(4, (), False, "free_text"), choices)
    backend = OpenAIBackend(server.arguments | {"unreported": "unanswered"})
    (response,) = run_methods(backend, [request], ["aad:0"]).values()
    assert len(server.requests[-1].get("logprob_token_ids", ())) == expected_id_count
    assert response.text == ("sound 1" if expected_id_count else "")


@pytest.mark.parametrize("is_vllm", [True, False])
def test_only_vllm_receives_unrounded_samples(is_vllm, server):
    if is_vllm:
        server.emulate_vllm()
    run_methods(OpenAIBackend(server.arguments), [REQUEST], ["default"])
    data = server.requests[-1]["messages"][-1]["content"][0]["input_audio"]["data"]
    waveform, _ = soundfile.read(io.BytesIO(base64.b64decode(data)), dtype="float32")
    assert np.array_equal(waveform, create_waveform()) == is_vllm


@pytest.mark.parametrize("extra_body", [EXTRA_BODY, json.dumps(EXTRA_BODY)], ids=["dict", "JSON"])
def test_extra_body_is_sent_and_recorded_without_its_secret(extra_body, server, questions):
    arguments = server.arguments | {"extra_body": extra_body}
    results = run_lm_eval(arguments, model="tad-server", metadata={"questions": questions}, limit=2)
    assert {json.dumps({name: request[name] for name in EXTRA_BODY}) for request in server.requests} == {
        json.dumps(EXTRA_BODY)
    }
    assert results["config"]["tad_eval"]["extra_body"] == RECORDED_EXTRA_BODY
    assert "hunter2" not in str(results)


def test_the_cache_key_includes_redacted_values_but_not_the_order_of_fields(server, skip_server_check, tmp_path):
    request_counts = []
    for extra_body in (None, {}, {"a": "x", "b": 1}, {"b": 1, "a": "x"}, {"a": "y", "b": 1}):
        get_audio_margin(server.arguments | {"revision": "1", "extra_body": extra_body}, tmp_path)
        request_counts.append(len(server.requests))
    assert request_counts == [2, 2, 4, 4, 6]


@pytest.mark.slow
def test_compare_separates_models_by_extra_body(server, questions, tmp_path):
    model = ",".join(f"{name}={value}" for name, value in server.arguments.items())
    models = ["--model", model, "--model", f"{model},extra_body={json.dumps(EXTRA_BODY)},concurrency=2"]
    output = tmp_path / "out"
    assert run_cli("compare", *models, "--questions", questions, "--methods", "default", "--output", output) == 0
    first_name, second_name = sorted(set(load_results(output).scores["model"]))
    assert first_name == "stub" and second_name.startswith("stub (extra_body_hash ")
    assert len(list(output.glob("stub*"))) == 2
    assert not any(b"hunter2" in file.read_bytes() for file in output.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("extra_body", "message"),
    [
        ({"temperature": 1, "messages": [], "key": "hunter2"}, "cannot set messages, temperature"),
        ('{"key": "hunter2"', "expected a JSON object"),
        (["hunter2"], "expected a JSON object"),
        ({"key": "hunter2", "budget": math.nan}, "expected a JSON object"),
    ],
)
def test_invalid_extra_body_is_refused_without_its_values(extra_body, message, server):
    with pytest.raises(TadError, match=f"extra_body is invalid: .*{message}") as error:
        OpenAIBackend(server.arguments | {"extra_body": extra_body})
    assert "hunter2" not in str(error.value)


def test_a_rejection_names_the_fields_of_extra_body_and_redacts_its_secret(server):
    server.validate_request = lambda request: f"Invalid key {request['api_key']}"
    with pytest.raises(TadError, match=r"Invalid key REDACTED.*extra_body: reasoning_effort, chat_template_kwargs"):
        get_audio_margin(server.arguments | {"extra_body": EXTRA_BODY})
