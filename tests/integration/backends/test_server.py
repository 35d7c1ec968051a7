import math
import os
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from custom_tasks import get_values, run_models, write_task
from stub_server import API_KEY
from support import create_requests, get_scores, run_command, run_lm_eval, run_methods
from unit_support import SHARED, needs_shared, read_json_lines

from tad_eval import TadError, compare
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.engine.request import SamplingParams
from tad_eval.reports.report import Report
from tad_eval.storage.reader import find_runs

pytest.importorskip("openai", reason="tad-server needs the server extra")
REQUESTS = create_requests(SamplingParams())


def test_forced_choice_follows_the_equations_and_deduplicates_silent_requests(server, skip_server_check):
    responses = run_methods(OpenAIBackend(server.arguments), REQUESTS, ["aad:0.25", "tad:0.25"])
    for (method, _), (text, evidence) in responses.items():
        margin = 1.25 * 1 - 0.25 * 3 - 2.5 * method.startswith("tad")
        assert (text, evidence["delta"]) == ("Yes" if margin > 0 else "No", -2)
        assert evidence["p_no"] == pytest.approx(1 / (1 + math.exp(margin)))
    assert [is_silent for is_silent, _ in server.accepted_requests].count(True) == 8 and len(
        server.accepted_requests
    ) == 20


def test_default_needs_no_logprobs_and_parses_a_late_answer(server, questions):
    server.top_logprobs = {}
    server.response_text = "Having listened to all of it, no."
    results = run_lm_eval(
        server.arguments | {"method": "default"}, model="tad-server", metadata={"questions": questions}
    )
    scores = get_scores(results)
    assert (scores["recall"], scores["unanswered"], scores["auc"]) == (1, 0, "N/A")
    with pytest.raises(TadError, match="no log-probabilities"):
        run_methods(OpenAIBackend(server.arguments), REQUESTS)


def test_answer_missing_from_top_logprobs_is_an_error_or_unanswered(server):
    server.top_logprobs = {"Yes": -0.1, "No": -9999.0}
    with pytest.raises(TadError, match="omit No"):
        run_methods(OpenAIBackend(server.arguments), REQUESTS)
    responses = run_methods(OpenAIBackend(server.arguments | {"unreported": "unanswered"}), REQUESTS)
    assert all(response.evidence == {"answer": None, "failure": "unreported"} for response in responses.values())


def test_transient_errors_are_retried(server):
    server.faults = [429, 500, "slow", 503]
    assert len(run_methods(OpenAIBackend(server.arguments | {"timeout": 0.3}), REQUESTS)) == len(REQUESTS)


@pytest.mark.parametrize(
    "fault", [400, 401, 500, b"", b"<html>", {}, {"choices": []}, {"choices": [{"message": {"content": None}}]}]
)
def test_failed_run_redacts_the_api_key_and_resumes(fault, server, skip_server_check, tmp_path):
    server.faults = [None] * 5 + [fault] * 2
    backend = OpenAIBackend(server.arguments | {"concurrency": 1, "max_retries": 0, "revision": "1"})
    with pytest.raises(TadError, match="same command resumes") as error:
        run_methods(backend, REQUESTS, ["default"], tmp_path)
    assert API_KEY not in str(error.value) and error.value.__suppress_context__
    server.faults.clear()
    server.accepted_requests.clear()
    assert (
        len(run_methods(backend, REQUESTS, ["default"], tmp_path)) == len(REQUESTS) == len(server.accepted_requests) + 5
    )


def test_different_listed_model_invalidates_the_cache(server, skip_server_check, tmp_path):
    for model_id in ("one.gguf", "other.gguf"):
        server.model_id = model_id
        run_methods(OpenAIBackend(server.arguments | {"revision": "1"}), REQUESTS, ["default"], tmp_path)
    assert len(server.accepted_requests) == 2 * len(REQUESTS)


@pytest.mark.parametrize("returns_logprobs", [True, False])
def test_server_that_ignores_audio_is_rejected(returns_logprobs, server):
    server.ignores_audio = True
    server.top_logprobs = server.top_logprobs if returns_logprobs else {}
    with pytest.raises(TadError, match="Audio does not change"):
        run_methods(OpenAIBackend(server.arguments), REQUESTS, ["default"])


def test_reasoning_that_exhausts_max_tokens_is_reported(server):
    server.response_text = "Hm. " * 300 + "No, it is not."
    server.reasoning_word_count = 300
    with pytest.raises(TadError, match=r"are empty.*max_gen_toks"):
        run_methods(OpenAIBackend(server.arguments), REQUESTS, ["default"])
    long_requests = create_requests(SamplingParams(400))
    responses = run_methods(OpenAIBackend(server.arguments), long_requests, ["default"])
    assert {response.evidence["answer"] for response in responses.values()} == {"no"}
    with pytest.raises(TadError, match="starts with a reasoning block"):
        run_methods(OpenAIBackend(server.arguments), long_requests, ["tad"])


@pytest.mark.parametrize("method", ["default", "tad"])
@pytest.mark.parametrize(
    "refusal",
    [
        (400, {"error": {"code": "content_filter", "message": "The prompt was filtered."}}),
        {"choices": [{"finish_reason": "content_filter", "message": {"content": None}}]},
        {"choices": [{"finish_reason": "stop", "message": {"content": None, "refusal": "I can't help."}}]},
    ],
)
def test_filtered_request_is_unanswered_and_counted(refusal, method, server, questions, caplog):
    question = read_json_lines(questions)[0]["question"]
    server.faults_by_prompt[question] = refusal
    count = [row["question"] for row in read_json_lines(questions)].count(question)
    metadata = {"questions": questions, "prompt": "none"}
    results = run_lm_eval(server.arguments | {"method": method}, model="tad-server", metadata=metadata)
    assert get_scores(results)["unanswered"] == pytest.approx(count / 20)
    assert results["config"]["tad_eval"]["failures"] == {"filtered": count}
    assert f"{count} of 20 responses were stopped by the server's content filter" in caplog.text


@pytest.mark.parametrize(
    "models_response",
    [
        (200, {"data": [{"id": "models/stub"}, {"id": "models/other"}]}),
        (200, [{"id": "stub"}]),
        (200, ["stub"]),
        (403, {"error": {"message": "forbidden"}}),
        (404, b"Not found"),
    ],
)
def test_any_models_response_is_accepted(models_response, server):
    server.models_response = models_response
    assert len(run_methods(OpenAIBackend(server.arguments), REQUESTS)) == len(REQUESTS)


def test_other_listed_models_do_not_change_the_fingerprint(server):
    fingerprints = []
    for other_model in ("models/old", "models/new"):
        server.models_response = 200, {"data": [{"id": "models/stub"}, {"id": other_model}]}
        fingerprints.append(OpenAIBackend(server.arguments).get_fingerprint().to_dict())
    assert fingerprints[0] == fingerprints[1]


def test_base_url_keeps_its_query(server):
    arguments = server.arguments | {"base_url": server.arguments["base_url"] + "/?api-version=2025-01-01"}
    run_methods(OpenAIBackend(arguments), REQUESTS)
    assert set(server.paths) == {f"/v1/{path}?api-version=2025-01-01" for path in ("models", "chat/completions")}


def test_streaming_only_server_gives_the_same_responses(server):
    expected = run_methods(OpenAIBackend(server.arguments), REQUESTS, ["default", "tad:1"])
    server.requires_streaming = True
    assert run_methods(OpenAIBackend(server.arguments), REQUESTS, ["default", "tad:1"]) == expected


def test_compare_marks_forced_choices_and_stores_no_api_key(server, questions, tmp_path):
    spec = ",".join(f"{name}={value}" for name, value in server.arguments.items())
    compare([spec], ["audio_yesno"], tmp_path / "out", ["default", "tad:1"], metadata={"questions": questions})
    table = Report(find_runs([tmp_path / "out"])).render_summary()
    assert "tad:1 (forced choice)" in table and "default (forced" not in table
    assert not any(API_KEY.encode() in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "url", ["http://me:{secret}@{host}/v1", "http://{host}/{secret}/v1", "http://{host}/v1?k={secret}"]
)
def test_secret_in_base_url_is_sent_but_redacted(url, server, tmp_path, caplog):
    def create_backend(secret):
        base_url = url.format(secret=secret, host=f"127.0.0.1:{server.server_port}")
        return OpenAIBackend({"base_url": base_url, "model": "stub", "revision": "1"})

    with caplog.at_level("INFO"):
        for secret, text in {"hunter2": "Yes, it is.", "swordfish": "No, it is not."}.items():
            server.response_text = text
            responses = run_methods(create_backend(secret), REQUESTS[:2], ["default"], tmp_path)
            assert all(response.text.startswith(text[:3]) for response in responses.values())
        server.faults = [(404, {"error": {"message": "Cannot POST /hunter2/v1"}})]
        with pytest.raises(TadError, match=r"127\.0\.0\.1.* Cannot POST") as error:
            run_methods(create_backend("hunter2"), REQUESTS[:2], ["default"])
    cache_content = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    fingerprint = create_backend("hunter2").get_fingerprint().to_dict()
    assert "hunter2" not in f"{error.value} {caplog.text} {fingerprint} {cache_content}"


@pytest.fixture(scope="module")
def llama_server_url(listener_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gguf")
    run_command(sys.executable, SHARED / "tools/to_gguf.py", listener_checkpoint, directory)
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = [os.environ["LLAMA_SERVER"], "-m", directory / "model.gguf", "--mmproj", directory / "mmproj.gguf"]
    command += ["--offline", "--host", "127.0.0.1", "--port", str(port), "-np", "1", "-c", "2048"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(300):
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            except OSError:
                time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


needs_llama_server = pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="LLAMA_SERVER names no llama-server")


@needs_shared
@needs_llama_server
def test_llama_server_is_a_judge(llama_server_url, tmp_path):
    """The listener's decoder is too small to judge well, but it answers Yes or No, or else fails to."""
    rubric = "rubric: 'Is there a sound of {{ response }} in the audio?'\nverdicts: {'Yes': 1, 'No': 0}"
    write_task(tmp_path, "OpenTask", [{"sound": sound, "question": sound} for sound in ("bell", "drum")], rubric)
    metadata = {"judge_url": llama_server_url, "judge_max_tokens": 24, "judge_concurrency": 1}
    scores, answers = run_models(tmp_path, {"echo": lambda prompt: f"{prompt}<|im_end|>"}, metadata=metadata)
    assert answers["judge_reply"].str.len().min() > 0 and answers["judge"][0].startswith("model.gguf")
    assert get_values(scores, "judge_unreadable") == {"echo": answers["verdict"].isna().mean()}


@needs_shared
@needs_llama_server
def test_llama_server_is_compatible(llama_server_url, questions):
    arguments = {"base_url": llama_server_url, "model": "any", "concurrency": 1, "top_logprobs": 100}
    options = {"model": "tad-server", "metadata": {"questions": questions}, "limit": 3}
    default, aad = (
        run_lm_eval(arguments | method_arguments, **options)["samples"]["audio_yesno"]
        for method_arguments in ({"method": "default"}, {"method": "aad", "alpha": 0})
    )
    assert [row["evidence"]["answer"] for row in default] == [row["evidence"]["answer"] for row in aad]
    assert all(row["evidence"]["answer"] and row["evidence"]["delta"] != 0 for row in aad)
