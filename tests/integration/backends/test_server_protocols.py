"""System prompts, examples, several clips and sampling on a server."""

import pytest
from stub_server import validate_like_openai_reasoning
from support import create_clip, run_methods

from tad_eval import TadError
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.engine.request import Context, Example, Request, Sampling, SamplingParams

REQUEST = Request(create_clip("siren"), "Is it?")
CONTEXT = Context("Be brief.", (Example((create_clip("drum"),), "Drum?", "Yes"),))


def create_sampled_request(**fields):
    return REQUEST._replace(sampling_params=SamplingParams(sampling=Sampling(1, 0.7, **fields)))


def list_audio(message):
    return [part["input_audio"]["data"] for part in message["content"][:-1]]


def test_a_reference_replaces_each_clip_of_the_question_and_no_example(server, skip_server_check):
    request = REQUEST._replace(further_clips=(create_clip("bell"),), context=CONTEXT)
    (response,) = run_methods(OpenAIBackend(server.arguments), [request], ["aad:1"]).values()
    assert (response.evidence["margin_audio"], response.evidence["margin_silent"]) == (1, 3)
    audio, silent = (body["messages"] for body in server.requests if body.get("logprobs"))
    assert [message["role"] for message in audio] == ["system", "user", "assistant", "user"]
    assert (audio[0]["content"], audio[2]["content"], len(list_audio(audio[1]))) == ("Be brief.", "Yes", 1)
    assert audio[:3] == silent[:3] and len(set(list_audio(audio[3]))) == 2
    assert len(list_audio(silent[3])) == 2 and set(list_audio(silent[3])).isdisjoint(list_audio(audio[3]))


def test_replies_are_not_shared_between_contexts(server, skip_server_check):
    run_methods(OpenAIBackend(server.arguments), [REQUEST, REQUEST._replace(context=CONTEXT)], ["aad:1"])
    assert sorted(len(body["messages"]) for body in server.requests if body.get("logprobs")) == [1, 1, 4, 4]


def test_each_repeat_is_one_full_request_with_its_own_seed(server, skip_server_check):
    requests = [create_sampled_request(top_p=0.9)._replace(repeat=repeat) for repeat in range(3)]
    run_methods(OpenAIBackend(server.arguments), requests, ["default"])
    _, *bodies = server.requests
    assert [(body["temperature"], body["top_p"], body["max_tokens"]) for body in bodies] == [(0.7, 0.9, 256)] * 3
    assert len({body["seed"] for body in bodies}) == 3 and "top_k" not in bodies[0]


@pytest.mark.parametrize(("top_k", "expected"), [(0, -1), (5, 5)])
def test_the_default_top_k_of_vllm_is_overridden(top_k, expected, server, skip_server_check):
    server.emulate_vllm()
    run_methods(OpenAIBackend(server.arguments), [create_sampled_request(top_k=top_k)], ["default"])
    assert (server.requests[-1]["top_k"], server.requests[-1]["min_p"]) == (expected, 0)


@pytest.mark.parametrize(
    ("refused_request", "method", "message"),
    [
        (REQUEST._replace(continuation="Yes"), "default", "cannot run with loglikelihood"),
        (create_sampled_request(), "tad:1", "cannot use sampling"),
        (create_sampled_request(top_k=5), "default", "cannot run with top_k"),
        (REQUEST._replace(context=Context("Be brief.")), "default", "cannot run with a system prompt.*No system role"),
    ],
)
def test_an_unsupported_protocol_is_refused_by_name(refused_request, method, message, server, skip_server_check):
    server.validate_request = lambda body: "No system role" if body["messages"][0]["role"] == "system" else None
    with pytest.raises(TadError, match=message):
        run_methods(OpenAIBackend(server.arguments), [refused_request], [method])
    assert not server.accepted_requests


def test_sampling_is_refused_if_the_server_takes_no_temperature(server):
    server.validate_request = validate_like_openai_reasoning
    with pytest.raises(TadError, match="cannot run with sampling"):
        run_methods(OpenAIBackend(server.arguments), [create_sampled_request()], ["default"])
