"""`score_response_file` on response files that record their own options, release or response column."""

import json
from pathlib import Path

import pytest
from support import get_scores, run_cli, write_json_lines
from unit_support import read_json_lines

from tad_eval import TadError
from tad_eval.benchmarks.loaders.choices import compute_content_hash
from tad_eval.benchmarks.questions import Question
from tad_eval.commands.score import score_response_file

QUESTIONS = [
    {"id": "x", "audio": "a.wav", "question": "What is it?", "choices": ["owl", "wind", "drum"], "answer": "wind"},
    {"id": "y", "audio": "b.wav", "question": "Where? ", "choices": ["sea", "sea cave", "city"], "answer": "sea"},
]
RELABELED = [QUESTIONS[0] | {"answer": "owl"}, QUESTIONS[1]]
SHUFFLED = [["wind", "drum", "owl"], ["city", "sea cave", "sea"]]


@pytest.fixture(autouse=True)
def task_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json_lines(Path("questions.jsonl"), QUESTIONS)
    releases = {
        compute_content_hash(
            [Question(0, "", row["question"], choices=row["choices"], target=row["answer"]) for row in rows]
        ): name
        for name, rows in {"v1": QUESTIONS, "v2": RELABELED}.items()
    }
    Path("custom.yaml").write_text(
        "include: _choice_base\ntask: custom\ndataset_path: json\n"
        "dataset_kwargs: {data_files: {test: questions.jsonl}}\n"
        f"doc_to_audio: audio\ndoc_to_choice: choices\ndoc_to_target: answer\nword_rule: true\nreleases: {releases}"
    )


def score_rows(rows, **options):
    file = score_response_file(
        write_json_lines(Path("r.jsonl"), rows), "custom", "lab/model", Path("runs"), include_path=".", **options
    )
    return get_scores(json.loads(file.read_text()), "custom")


@pytest.mark.parametrize(
    "record_options",
    [
        lambda options: {"choices": options},
        lambda options: {"options": "|".join(options)},
        lambda options: dict(zip("ABC", options, strict=True)),
        lambda options: {"prompt": "Which?\nA. {}\nB. {}\nC. {}\nAnswer with a letter.".format(*options)},
        lambda options: {"prompt": "Which? (a) {} (b) {} (c) {}".format(*options), "choices": sorted(options)},
    ],
    ids=["list", "text", "columns", "prompt", "prompt before list"],
)
def test_letters_refer_to_the_order_that_the_file_records(record_options):
    rows = zip("xy", SHUFFLED, ["A", "The answer is (C)."], strict=True)
    actual = score_rows(
        [{"id": entry_id, "response": text} | record_options(options) for entry_id, options, text in rows]
    )
    assert (actual["acc_chosen"], actual["acc"]) == (1, 0)


def test_bare_letters_are_not_read_as_options_that_are_musical_notes():
    write_json_lines(
        Path("questions.jsonl"), [QUESTIONS[0], QUESTIONS[1] | {"choices": ["C", "A", "G"], "answer": "A"}]
    )
    rows = [{"id": "x", "choices": SHUFFLED[0], "response": "A"}, {"id": "y", "choices": "G|C|A", "response": "C"}]
    assert score_rows(rows)["acc_chosen"] == 1


def test_a_run_with_translated_letters_verifies():
    rows = zip("xy", SHUFFLED, ["(A) wind", "A city"], strict=True)
    actual = score_rows([{"id": entry_id, "choices": options, "response": text} for entry_id, options, text in rows])
    assert (actual["acc_chosen"], actual["acc"], actual["unanswered"]) == (0.5, 0.5, 0)
    samples = read_json_lines(next(Path("runs").rglob("samples_*")))
    assert [sample["resps"][0][0] for sample in samples] == ["(B) wind", "A city"]
    task_metadata = json.loads(next(Path("runs").rglob("results_*")).read_text())["configs"]["custom"]["metadata"][
        "tad_eval"
    ]
    assert (task_metadata["reordered_questions"], task_metadata["prompt"]) == (2, None)
    assert run_cli("submit", "runs", "--output", "bundle") == run_cli("verify", "bundle", "--include_path", ".") == 0


@pytest.mark.parametrize(
    "recorded", [{"choices": ["owl", "wind", "rain"]}, {"choices": ["owl", "wind"]}, {"prompt": "A. wind\nB. owl"}]
)
def test_different_options_are_rejected_with_the_line_and_the_release(recorded):
    with pytest.raises(TadError, match=r"line 1 has other options than id x.*release v1"):
        score_rows([{"id": "x", "response": "A"} | recorded])


def test_a_file_of_another_release_is_named():
    with pytest.raises(TadError, match=r"belongs to the release v2, but questions.jsonl here is the release v1"):
        score_rows([row | {"response": "A"} for row in RELABELED])


def test_captions_are_scored_against_references_alone():
    write_json_lines(Path("clips.jsonl"), [{"id": "x", "audio": "a.wav", "captions": ["A cat meows.", "Rain falls."]}])
    Path("captions.yaml").write_text(
        "task: captions\nclass: !function tad_eval.harness.task.CaptionTask\ndataset_path: json\ntest_split: train\n"
        "dataset_kwargs: {data_files: clips.jsonl}\ndoc_to_audio: audio\ndoc_to_text: Describe it."
    )
    responses = write_json_lines(Path("r.jsonl"), [{"id": "x", "response": "Rain, and a siren."}])
    actual = get_scores(
        json.loads(score_response_file(responses, "captions", "m", Path("runs"), include_path=".").read_text()),
        "captions",
    )
    assert actual["any_absent"] == 1 and 0 < actual["coverage"] < 1


def test_response_column_selects_the_responses():
    rows = [{"id": "x", "model_output": "owl", "model_prediction": "drum", "answer": "wind \ud83d"}]
    with pytest.raises(TadError, match=r"different responses.*--response_column"):
        score_rows(rows)
    arguments = ["--task", "custom", "--include_path", ".", "--name", "model", "--output", "runs"]
    assert run_cli("score", "r.jsonl", *arguments, "--response_column", "answer") == 0
    assert get_scores(json.loads(next(Path("runs").rglob("results_*")).read_text()), "custom")["acc_chosen"] == 1
