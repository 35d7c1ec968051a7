"""The backend for a Python function."""

import functools
import math
import re
import sys

import numpy as np
import pytest
import soundfile
import torch
from support import (
    assert_same_responses,
    create_requests,
    get_scores,
    read_cached_keys,
    read_scores,
    run_lm_eval,
    run_methods,
    write_json_lines,
)
from unit_support import read_json_lines

from tad_eval import TADLM, TadError, compare, load_results
from tad_eval.backends.function import FunctionBackend
from tad_eval.cli import main
from tad_eval.custom_code import compute_version
from tad_eval.engine.request import SamplingParams

REQUESTS = create_requests(SamplingParams())


def predict_yes(waveform, sampling_rate, prompt):
    """Return a Yes margin of 1 for any audio, and of 3 for silence."""
    assert (waveform.dtype, waveform.ndim, sampling_rate) == (np.float32, 1, 16_000)
    return "Yes, it is.", 1.0, 0.0 if waveform.any() else -2.0


def generate(function, methods=("default",), cache_directory=None):
    return list(run_methods(FunctionBackend({"function": function}), REQUESTS, methods, cache_directory).values())


@pytest.mark.parametrize(
    "pack",
    [lambda *values: values, lambda text, yes, no: (text, {"no": no, "yes": yes}), lambda text, *pair: (text, pair)],
)
def test_contrast_is_a_forced_choice_and_silent_calls_are_deduplicated(pack):
    calls = []
    actual = generate(
        lambda *arguments: calls.append(1) or pack(*predict_yes(*arguments)), ["default", "aad:0.25", "tad:0.25"]
    )
    expected = [("Yes, it is.", 1), ("Yes", 0.5), ("No", -2)]
    assert [(text, evidence["margin"]) for text, evidence in actual[::12]] == expected
    assert actual[-1].evidence["p_no"] == pytest.approx(1 / (1 + math.exp(-2))) and len(calls) == 12 + 8


def test_batched_scoring_matches_unbatched(monkeypatch):
    def model(waveform, sampling_rate, prompt):
        return "Yes", float(waveform.std()), sum(prompt.encode()) / 1000

    actual = {}
    for seconds in (0, math.inf):
        monkeypatch.setattr("tad_eval.backends.function._SECONDS_PER_BATCH", seconds)
        actual[seconds] = run_methods(FunctionBackend({"function": model}), REQUESTS, ["aad:0.5", "tad:1"])
    assert_same_responses(actual[math.inf], actual[0], 1e-5)
    assert len({evidence["margin"] for _, evidence in actual[0].values()}) == 2 * len(REQUESTS)


@pytest.mark.parametrize(
    ("raised_type", "expected_type"), [(OSError, TadError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_replies_before_an_error_are_cached(raised_type, expected_type, tmp_path, monkeypatch):
    def model(waveform, sampling_rate, prompt):
        if len(waveform) > sampling_rate / 2:  # the longest clip, which comes last
            raise raised_type
        return predict_yes(waveform, sampling_rate, prompt)

    monkeypatch.setattr("tad_eval.backends.function._SECONDS_PER_BATCH", math.inf)
    with pytest.raises(expected_type):
        generate(model, ["tad:1"], tmp_path)
    (file,) = tmp_path.glob("*.sqlite")
    assert len(read_cached_keys(file)) == 8


@pytest.mark.parametrize(
    ("function", "method", "message"),
    [
        (lambda *_: "Yes", "tad", "returns no Yes and No logits"),
        (lambda *_: True, "default", "returned True. It must return"),
        (lambda *_: ("Yes", math.nan, 0), "default", "returned"),
        (lambda *_: 1 / 0, "default", r"on (siren|bell), raised ZeroDivisionError"),
        (predict_yes, "avs", "needs the model's layers"),
        (predict_yes, "acd", "needs the whole vocabulary"),
    ],
)
def test_error_names_the_invalid_return_value_or_missing_capability(function, method, message):
    with pytest.raises(TadError, match=message):
        generate(function, [method])


def test_cache_with_revision_depends_on_the_closure_but_not_on_side_effects(tmp_path):
    calls = []
    state = {"text": "Yes"}

    def model(waveform, sampling_rate, prompt):
        calls.append(prompt)
        return state["text"]

    def generate_texts(revision):
        responses = run_methods(
            FunctionBackend({"function": model, "revision": revision}), REQUESTS, ["default"], tmp_path
        )
        return {response.text for response in responses.values()}

    assert generate_texts("1") == generate_texts("1") == {"Yes"} and len(calls) == 12
    assert generate_texts("2") == {"Yes"} and len(calls) == 24
    state["text"] = "No"
    assert generate_texts("2") == {"No"}


def test_lone_surrogate_is_replaced(tmp_path):
    responses = generate(lambda *_: "Yes \ud83d, \ud83d\ude00", cache_directory=tmp_path)
    assert responses[0].text == "Yes \ufffd, \U0001f600"


def test_version_depends_on_all_reachable_values():
    class Model:
        def __init__(self, seed):
            torch.manual_seed(seed)
            self.network = torch.nn.Linear(2, 2)

        def __call__(self, waveform, sampling_rate, prompt):
            return "Yes"

    for create_model in (
        Model,
        lambda seed: Model(seed).__call__,
        lambda seed: functools.partial(predict_yes, np.full(3, seed)),
        lambda seed: lambda: {seed},
        lambda seed: re.compile(str(seed)).match,
    ):
        assert compute_version(create_model(1)) == compute_version(create_model(1)) != compute_version(create_model(2))


def test_commands_accept_a_function_and_detect_an_edited_import(questions, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (tmp_path / "my_model.py").write_text("import my_helper\ndef answer(*_): return my_helper.get_text()")
    for text in ("Yes", "No"):
        (tmp_path / "my_helper.py").write_text(f"def get_text(): return {text!r}")
        monkeypatch.delitem(sys.modules, "my_helper", raising=False)
        assert main(["compare", "--model", "my_model.py:answer", "--questions", str(questions), "--output", "out"]) == 0
    actual = load_results("out").scores.query("metric == 'yes_rate'")
    assert sorted(actual["value"]) == [0, 1]
    assert actual["model"].nunique() == len(list(tmp_path.glob("out/answer*"))) == 2
    results = run_lm_eval({"function": "my_model.py:answer", "method": "default"}, metadata={"questions": questions})
    assert get_scores(results)["yes_rate"] == 0


def test_compare_uses_the_display_name_and_marks_forced_choices(questions, tmp_path, capsys):
    (outcome,) = compare(
        [{"function": predict_yes, "name": "lab/model"}], ["audio_yesno"], tmp_path, questions=[questions]
    )
    assert outcome.results["tad:1"].parent == tmp_path / "lab__model/tad_1"
    assert read_scores(tmp_path / "lab__model/default")["auc"] == 0.5
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "report")]) == 0
    assert "lab/model  tad:1 (forced choice)" in capsys.readouterr().out


def test_export_and_score_match_a_direct_run(questions, tmp_path):
    def model(waveform, sampling_rate, prompt):
        return "Yes" if (len(prompt) + int(1e4 * waveform.std())) % 2 else "No"

    rows = read_json_lines(questions)
    write_json_lines(questions, [row | {"entry_id": f"q{index}"} for index, row in enumerate(rows)])
    metadata = ["--metadata", f"questions={questions}"]
    assert main(["export", "audio_yesno", "--output", str(tmp_path / "export"), *metadata, "prompt=one_word"]) == 0
    rows = read_json_lines(tmp_path / "export/questions.jsonl")
    assert not any({"label", "answer"} & row.keys() for row in rows) and "exactly one word" in rows[0]["prompt"]
    for row in rows:
        row["response"] = model(*soundfile.read(tmp_path / "export" / row["audio"], dtype="float32"), row["prompt"])
    responses_file = write_json_lines(tmp_path / "responses.jsonl", rows)
    command = ["score", str(responses_file), "--task", "audio_yesno", "--name", "external"]
    assert main([*command, "--output", str(tmp_path / "out"), *metadata]) == 0
    assert main([*command, "--output", str(tmp_path / "out"), *metadata, "prompt=aad"]) == 1
    compare([model], ["audio_yesno"], tmp_path / "out", ["default"], prompts=["one_word"], questions=[questions])
    imported, computed = (rows for _, rows in load_results(tmp_path / "out").answers.groupby("model"))
    for column in ("answer", "prompt"):
        assert list(imported[column]) == list(computed[column])
    assert set(computed["answer"]) == {"yes", "no"}


def test_compare_queries_the_logits_once_and_repeats_no_call(questions, tmp_path):
    calls = []

    def predict(waveform, sampling_rate, prompt):
        calls.append((waveform.tobytes(), prompt))
        return "Yes"

    (outcome,) = compare([predict], ["audio_yesno"], tmp_path, questions=[questions])
    assert list(outcome.results) == ["default"] and len(calls) == len(set(calls)) == 20


def test_missing_logits_in_mid_run_are_an_error(questions, tmp_path):
    replies = iter([("Yes", 1.0, 0.0)] * 5)
    (outcome,) = compare([lambda *_: next(replies, "Yes")], ["audio_yesno"], tmp_path, questions=[questions])
    assert "returns no Yes and No logits" in outcome.error


def test_task_option_does_not_persist_to_the_next_evaluation(questions):
    model = TADLM(function=lambda *_: "I am unable to say.", method="default")
    for metadata, expected in (({"reading": "released"}, "released"), ({}, "standard")):
        results = run_lm_eval({}, model=model, metadata={"questions": questions} | metadata)
        assert results["config"]["tad_eval"]["reading"] == expected
        assert get_scores(results)["unanswered"] == (expected == "standard")
