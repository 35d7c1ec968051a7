"""`compare` against separate runs of lm-eval, and `score_response_file` on imported responses."""

import json

import pandas as pd
import pytest
from lm_eval.loggers import EvaluationTracker
from support import get_scores, parse_method, run_cli, run_lm_eval, write_json_lines
from unit_support import DATA, needs_shared, read_json_lines

from tad_eval import TadError, compare
from tad_eval.commands.score import score_response_file

GEN_KWARGS = {"max_gen_toks": 4}


@pytest.mark.slow
def test_compare_equals_separate_runs(tiny_checkpoint, in_small_hub, tmp_path):
    tasks = ["audiocaps_hall_popular", "clotho_aqa"]
    (outcome,) = compare(
        [tiny_checkpoint],
        tasks,
        tmp_path,
        ["default", "aad:0.5", "tad:1", "avs"],
        gen_kwargs=GEN_KWARGS,
        log_samples=True,
    )
    for label, file in outcome.results.items():
        actual = json.loads(file.read_text())
        expected = run_lm_eval(
            {"pretrained": tiny_checkpoint} | parse_method(label).settings, tasks, gen_kwargs=GEN_KWARGS
        )
        for task in tasks:
            assert get_scores(actual, task) == pytest.approx(get_scores(expected, task))
            samples = read_json_lines(next(file.parent.glob(f"samples_{task}_*.jsonl")))
            for name in ("doc", "doc_hash", "prompt_hash", "filtered_resps", "acc"):
                assert [sample[name] for sample in samples] == [sample[name] for sample in expected["samples"][task]]
            evidence = pd.read_parquet(next(file.parent.glob(f"evidence_{task}_*.parquet")))
            assert list(evidence["p_no"]) == pytest.approx(
                [sample["evidence"]["p_no"] for sample in expected["samples"][task]], abs=1e-4
            )
    assert compare([tiny_checkpoint], tasks, tmp_path, list(outcome.results), gen_kwargs=GEN_KWARGS) == [outcome]


def test_compare_writes_the_files_that_lm_eval_writes(tiny_checkpoint, questions, tmp_path):
    options = {"metadata": {"questions": questions}, "gen_kwargs": GEN_KWARGS}
    (outcome,) = compare(
        [tiny_checkpoint], ["audio_yesno"], tmp_path, ["aad:3", "default"], log_samples=True, **options
    )
    results = run_lm_eval({"pretrained": tiny_checkpoint, "method": "default"}, **options)
    samples = results.pop("samples")
    tracker = EvaluationTracker(output_path=str(tmp_path / "upstream"))
    tracker.save_results_aggregated(results, samples)
    tracker.save_results_samples("audio_yesno", samples["audio_yesno"])

    results_file = outcome.results["default"]
    for key in ("results", "task_hashes", "n-samples", "higher_is_better", "versions", "n-shot"):
        assert json.loads(results_file.read_text())[key] == results[key]
    lines = (
        read_json_lines(next(directory.rglob("samples_*")))
        for directory in (results_file.parent, tmp_path / "upstream")
    )
    for actual, expected in zip(*lines, strict=True):
        assert actual.pop("evidence")["margin"] == pytest.approx(expected.pop("evidence")["margin"], abs=1e-4)
        assert list(actual.items()) == list(expected.items())


def test_a_failing_model_does_not_stop_the_others(tiny_checkpoint, questions, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    models = ["--model", tmp_path / "empty", "--model", tiny_checkpoint]
    options = ["--questions", questions, "--methods", "tad", "--gen_kwargs", "max_gen_toks=2"]
    assert run_cli("compare", *models, *options, "--output", tmp_path / "out") == 1
    captured = capsys.readouterr()
    assert f"FAILED {tmp_path / 'empty'}" in captured.err and "Traceback" not in captured.err
    assert "tad:1" in captured.out
    assert (tmp_path / "out/report/index.html").exists()


def score_rows(tmp_path, rows, task="audiocaps_hall"):
    return json.loads(
        score_response_file(
            write_json_lines(tmp_path / "responses.jsonl", rows), task, "model", tmp_path / "out"
        ).read_text()
    )


def test_score_takes_labels_from_the_benchmark_and_marks_missing_rows(in_small_hub, tmp_path):
    rows = [
        {"entry_id": entry_id, "label": "No", "response": text, "sampling_method": "Random"}
        for entry_id, text in ((2, "Yes."), (0, "yes"), (1, ""))
    ]
    results = score_rows(tmp_path, rows)
    assert get_scores(results, "audiocaps_hall_random")["acc"] == pytest.approx(2 / 3)
    task_metadata = results["configs"]["audiocaps_hall_random"]["metadata"]["tad_eval"]
    assert task_metadata.items() >= {"partial": True, "prompt": None}.items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"entry_id": 999}, "unknown id"),
        ({"entry_id": 0}, "repeats id 0"),
        ({"audio_index": "Yother"}, "names the clip Yother"),
        ({"sampling_method": "hard"}, "split 'hard'"),
        ({"sampling_method": ""}, "names no split"),
        ({"response": True}, "write Yes or No"),
    ],
)
def test_score_rejects_rows_that_do_not_match_the_benchmark(change, message, in_small_hub, tmp_path):
    row = {"entry_id": 0, "response": "Yes", "sampling_method": "random"}
    with pytest.raises(TadError, match=message):
        score_rows(tmp_path, [row, row | {"entry_id": 1} | change])


@pytest.mark.parametrize("ids", [(3, 2, 1, 0), ("b", "a", "d", "c"), ("010", "007", "1", "2")])
def test_score_matches_rows_by_entry_id(ids, tmp_path):
    labels = dict(zip(ids, ["yes", "no", "yes", "no"], strict=True))
    rows = [
        {"entry_id": entry_id, "audio": "a.wav", "question": f"{entry_id}?", "answer": label}
        for entry_id, label in labels.items()
    ]
    responses = [{"entry_id": entry_id, "response": labels[entry_id]} for entry_id in sorted(ids)]
    metadata = {"questions": write_json_lines(tmp_path / "questions.jsonl", rows)}
    file = score_response_file(
        write_json_lines(tmp_path / "responses.jsonl", responses), "audio_yesno", "m", tmp_path, metadata=metadata
    )
    assert get_scores(json.loads(file.read_text()))["acc"] == 1


def test_score_rejects_an_empty_response_column(in_small_hub, tmp_path):
    with pytest.raises(TadError, match="no responses"):
        score_rows(tmp_path, [{"entry_id": 0, "response": "", "sampling_method": "random"}])


@needs_shared
def test_score_reproduces_the_reference_scores(all_questions_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(all_questions_hub)
    results = json.loads(
        score_response_file(
            DATA / "responses/qwen2audio_default_2871.csv", "audiocaps_hall", "Qwen2", tmp_path
        ).read_text()
    )
    expected_by_split = {
        "random": [0.6562, 0.5450, 0.6594, 0.5472, 0.6576],
        "popular": [0.5632, 0.5609, 0.6186, 0.6920, 0.6582],
        "adversarial": [0.4807, 0.4268, 0.5308, 0.6172, 0.6528],
    }
    for split, expected in expected_by_split.items():
        actual = get_scores(results, f"audiocaps_hall_{split}")
        names = ("acc", "f1", "acc_corrected", "f1_corrected", "balanced_acc_corrected")
        assert [actual[name] for name in names] == pytest.approx(expected, abs=5e-5)
