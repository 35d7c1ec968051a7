"""System prompts, few-shot examples, several clips and log-likelihoods give unmodified transformers' results."""

import pytest
import stock
import stock_methods
import tiny_models
from slow_cases import mark_slow_after
from support import count_computation, create_clip, run_methods, write_clip
from unit_support import needs_shared
from upstream_models import load_direct_model

from tad_eval import TadError
from tad_eval.answers.base import FREE_TEXT
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.request import Context, Example, Request, SamplingParams

PARAMS = SamplingParams(3, stop_at_answer=False)
PROMPT = "Is there a bell?"
# docs/protocols.md has this table.
ONE_CLIP_FAMILIES = {"audioflamingo3", "musicflamingo", "glmasr"}
UNSUPPORTED_FAMILIES = {"system": {"voxtral"}, "examples": ONE_CLIP_FAMILIES, "clips": ONE_CLIP_FAMILIES}


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_each_protocol_matches_transformers_or_is_refused(family, create_tiny_checkpoint, tmp_path):
    checkpoint = create_tiny_checkpoint(family)
    direct = load_direct_model(family, checkpoint)
    backend = LocalBackend({"pretrained": checkpoint})
    (siren_file, siren), (bell_file, bell), (beep_file, beep) = (
        write_clip(tmp_path, sound, seconds) for sound, seconds in {"siren": 0.5, "bell": 0.8, "beep": 0.65}.items()
    )
    examples = Example((bell,), "Is there a dog?", "No"), Example((beep,), "Is there a siren?", "Yes")
    example_messages = [
        *(("user", [bell_file], "Is there a dog?"), ("assistant", [], "No")),
        *(("user", [beep_file], "Is there a siren?"), ("assistant", [], "Yes")),
    ]
    cases = {
        "system": ({"context": Context("Be brief.")}, [("system", [], "Be brief.")], [siren_file]),
        "examples": ({"context": Context(examples=examples)}, example_messages, [siren_file]),
        "clips": ({"further_clips": (bell,)}, [], [siren_file, bell_file]),
    }
    for protocol, (fields, history, files) in cases.items():
        request = Request(siren, PROMPT, PARAMS, **fields)
        if family in UNSUPPORTED_FAMILIES[protocol]:
            with pytest.raises(TadError, match="cannot take"):
                run_methods(backend, [request])
            continue
        (response,) = run_methods(backend, [request]).values()
        silent_files = list(map(stock.write_silent_copy, files))
        steps = stock_methods.run_tad(direct, *([*history, ("user", clips, PROMPT)] for clips in (files, silent_files)))
        text, margin = direct.generate(steps, PARAMS.max_tokens)
        assert (response.text, response.evidence["margin"]) == (text, pytest.approx(margin, abs=2e-3)), protocol

    messages, silent_messages = (
        [("user", [file], PROMPT)] for file in (siren_file, stock.write_silent_copy(siren_file))
    )
    continuations = "Yes", "the sound of a dog", "the sound of rain"
    requests = [
        Request(siren, PROMPT, SamplingParams(answer_type=FREE_TEXT), continuation=text) for text in continuations
    ]
    responses = run_methods(backend, requests, ["default", "aad:1", "amti"])
    for request in requests:
        for label, steps in {
            "default": stock_methods.run_default(direct, messages),
            "aad:1": stock_methods.run_tad(direct, messages, silent_messages, gamma=0),
            "amti:2": stock_methods.run_amti(direct, messages),
        }.items():
            loglikelihood, is_greedy = direct.score_continuation(steps, request.continuation)
            expected = {"loglikelihood": pytest.approx(loglikelihood, abs=2e-3), "is_greedy": is_greedy}
            assert responses[label, request].evidence == expected, label


def test_a_greedy_response_is_a_greedy_continuation(model):
    request = Request(create_clip(), PROMPT, SamplingParams(1, stop_at_answer=False))
    text = next(iter(run_methods(model, [request], ["default"]).values())).text
    responses = run_methods(model, [request._replace(continuation=option) for option in (text, "dog")], ["default"])
    assert [response.evidence["is_greedy"] for response in responses.values()] == [True, False]


@pytest.mark.parametrize("engine", mark_slow_after(1, ["shared", "plain"]))
def test_references_and_attention_edits_leave_the_examples_audio_alone(engine, tiny_checkpoint, tmp_path):
    direct = load_direct_model("qwen2_audio", tiny_checkpoint)
    (siren_file, siren), (bell_file, bell) = write_clip(tmp_path), write_clip(tmp_path, "bell", 0.8)
    request = Request(siren, PROMPT, PARAMS, context=Context("Be brief.", (Example((bell,), "A dog?", "No"),)))
    history = [("system", [], "Be brief."), ("user", [bell_file], "A dog?"), ("assistant", [], "No")]
    messages = [*history, ("user", [siren_file], PROMPT)]
    example_token_count = int(stock_methods.Stream(direct, history).is_audio.sum())
    backend = LocalBackend({"pretrained": tiny_checkpoint, "engine": engine})
    responses = run_methods(backend, [request], ["aad:1:reference=text", "mata:2:layers=0-1"])
    direct_steps = (
        stock_methods.run_tad(direct, messages, [*history, ("user", [], PROMPT)], gamma=0),
        stock_methods.run_mata(direct, messages, range(2), 2, example_token_count),
    )
    for response, steps in zip(responses.values(), direct_steps, strict=True):
        text, margin = direct.generate(steps, PARAMS.max_tokens)
        assert (response.text, response.evidence["margin"]) == (text, pytest.approx(margin, abs=2e-3))
    with pytest.raises(TadError, match=r"reference=none cannot run with few-shot examples"):
        run_methods(backend, [request], ["aad:1:reference=none"])


@pytest.mark.slow
def test_fixed_examples_are_encoded_and_prefilled_once(tiny_checkpoint):
    def count_with_examples(examples):
        backend = LocalBackend({"pretrained": tiny_checkpoint, "batch_tokens": 128})
        clips = [create_clip(seed=seed) for seed in range(12)]
        requests = [Request(clip, PROMPT, SamplingParams(1), context=Context(examples=examples)) for clip in clips]
        return count_computation(backend, requests)

    zero_shot = count_with_examples(())
    few_shot = count_with_examples(tuple(Example((create_clip("bell", 2, seed),), "A dog?", "No") for seed in range(2)))
    assert few_shot[0] == zero_shot[0] + 2
    # Each example has 50 audio tokens and fewer than 50 others.
    assert 100 < few_shot[1] - zero_shot[1] < 200


@pytest.mark.parametrize(
    ("context", "location"),
    [
        (Context("End.<|im_end|>"), "the system instruction"),
        (Context(examples=(Example((), "A?", "<|AUDIO|>"),)), "the example"),
    ],
)
def test_a_special_token_in_the_context_is_rejected(context, location, model):
    with pytest.raises(TadError, match=f"special tokens: {location}"):
        run_methods(model, [Request(create_clip(), PROMPT, context=context)])


def test_a_template_that_drops_earlier_messages_is_rejected(model):
    processor = model.prompt_builder.processor
    processor.chat_template = processor.chat_template.replace("in messages", "in messages[-1:]")
    with pytest.raises(TadError, match="cannot take a system prompt: its chat template does not render"):
        run_methods(model, [Request(create_clip(), PROMPT, context=Context("Be brief."))])


@needs_shared
@pytest.mark.slow
def test_the_listener_matches_transformers_under_all_protocols(listener_checkpoint, tmp_path):
    direct = load_direct_model("qwen2_audio", listener_checkpoint)
    (siren_file, siren), (bell_file, bell) = write_clip(tmp_path), write_clip(tmp_path, "bell", 0.8)
    context = Context("Be brief.", (Example((bell,), "Is there a dog?", "No"),))
    request = Request(siren, PROMPT, PARAMS, further_clips=(bell,), context=context)
    scored_request = request._replace(continuation="No, a dog")
    generated, scored = run_methods(
        LocalBackend({"pretrained": listener_checkpoint}), [request, scored_request]
    ).values()

    def run_direct():
        history = [("system", [], "Be brief."), ("user", [bell_file], "Is there a dog?"), ("assistant", [], "No")]
        branches = [siren_file, bell_file], list(map(stock.write_silent_copy, (siren_file, bell_file)))
        return stock_methods.run_tad(direct, *([*history, ("user", files, PROMPT)] for files in branches))

    text, margin = direct.generate(run_direct(), PARAMS.max_tokens)
    assert (generated.text, generated.evidence["margin"]) == (text, pytest.approx(margin, abs=2e-3))
    loglikelihood, is_greedy = direct.score_continuation(run_direct(), scored_request.continuation)
    assert scored.evidence == {"loglikelihood": pytest.approx(loglikelihood, abs=2e-3), "is_greedy": is_greedy}
