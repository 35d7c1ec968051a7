"""Decoding continues through a reasoning block to the answer."""

import shutil
from itertools import pairwise

import pytest
import tiny_models
from safetensors.torch import load_file, save_file
from slow_cases import mark_slow_after
from support import create_requests, get_scores, run_lm_eval, run_methods

from tad_eval.backends.local import LocalBackend
from tad_eval.engine.request import SamplingParams

SCRIPTED_TOKENS = ["<think>", " yes", "?", "</think>", "No", ",", " dog", "<|im_end|>"]


@pytest.fixture(scope="module")
def reasoning_checkpoint(tmp_path_factory):
    """A model in which each of SCRIPTED_TOKENS predicts the next, and audio changes the logits only slightly."""
    components = tiny_models.create_qwen2_audio()
    components.tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]}, False)
    components.chat_template = tiny_models.create_template(tiny_models.CHATML, "<|audio_bos|><|AUDIO|><|audio_eos|>")
    directory = tiny_models.save_checkpoint(
        "qwen2_audio", tmp_path_factory.mktemp("reasoning_checkpoint"), components=components
    )
    weights = load_file(directory / "model.safetensors")
    (embedding,) = (weight for name, weight in weights.items() if "embed_tokens" in name)
    (head,) = (weight for name, weight in weights.items() if "lm_head" in name)
    for (token_id,), (next_token_id,) in pairwise(map(components.tokenizer.encode, ["\n", *SCRIPTED_TOKENS])):
        head[next_token_id] = embedding[token_id] / embedding[token_id].norm() * 3
    for name in (name for name in weights if "o_proj" in name or "down_proj" in name):
        weights[name] *= 0.1
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    return directory


def run_task(checkpoint, questions, gen_kwargs=None, **arguments):
    arguments |= {"pretrained": str(checkpoint)}
    results = run_lm_eval(arguments, metadata={"questions": questions}, gen_kwargs=gen_kwargs, limit=4)
    ((text, evidence),) = {
        (sample["filtered_resps"][0], tuple(sample["evidence"].items())) for sample in results["samples"]["audio_yesno"]
    }
    return text, dict(evidence), results


@pytest.mark.parametrize("template_opens_block", mark_slow_after(1, [False, True]))
def test_the_answer_is_parsed_after_the_reasoning_block_and_has_no_first_step_evidence(
    template_opens_block, reasoning_checkpoint, questions, tmp_path
):
    directory = shutil.copytree(reasoning_checkpoint, tmp_path / "copy")
    with (directory / "chat_template.jinja").open("a") as template:
        template.write("<think>" * template_opens_block)
    text, evidence, results = run_task(directory, questions)
    assert (text, evidence, get_scores(results)["auc"]) == ("<think> yes?</think>No,", {"answer": "no"}, "N/A")
    assert results["config"]["tad_eval"]["failures"] == {"past_the_gate": 4}
    assert run_task(directory, questions, "stop_at_answer=false")[:2] == ("<think> yes?</think>No, dog", evidence)


def test_an_unfinished_reasoning_block_is_unanswered_and_counted(reasoning_checkpoint, questions):
    text, evidence, results = run_task(reasoning_checkpoint, questions, "max_gen_toks=3", method="default")
    assert (text, evidence) == ("<think> yes?", {"answer": None, "truncated": True})
    assert results["config"]["tad_eval"]["failures"] == {"unfinished_thought": 4}


@pytest.mark.parametrize(
    ("sampling_params", "is_truncated"),
    [
        (SamplingParams(3), True),
        (SamplingParams(6), False),  # "No," makes the answer final at the limit
        (SamplingParams(7, stop_at_answer=False), True),
        (SamplingParams(8, stop_at_answer=False), False),  # EOS is the last token within max_tokens
        (SamplingParams(3, until=("?",)), False),
    ],
)
def test_only_the_length_limit_marks_a_response_truncated(
    sampling_params, is_truncated, reasoning_checkpoint, tmp_path
):
    backend = LocalBackend({"pretrained": str(reasoning_checkpoint)})
    requests = create_requests(sampling_params)[:1]
    computed, cached = (run_methods(backend, requests, ["default"], tmp_path) for _ in range(2))
    (response,) = cached.values()
    assert computed == cached
    assert ("truncated" in response.evidence) == is_truncated


def test_reading_released_selects_the_released_parser_and_is_recorded(reasoning_checkpoint, questions):
    _, evidence, results = run_task(reasoning_checkpoint, questions, reading="released")
    assert (evidence["answer"], results["config"]["tad_eval"]["reading"]) == ("yes", "released")
