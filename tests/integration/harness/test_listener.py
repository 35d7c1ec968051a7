"""Real weights and real audio, against values computed directly from the paper's equations."""

import json
import sys
from pathlib import Path

import pytest
from support import get_scores, run_command, run_lm_eval, write_json_lines
from unit_support import DATA, ROOT, SHARED, needs_shared, read_json_lines

from tad_eval import compare

pytestmark = [needs_shared, pytest.mark.slow]


def assert_margins(samples, expected_rows, method):
    for sample, row in zip(samples, expected_rows, strict=True):
        for name in ("margin_audio", "margin_silent", "delta"):
            assert sample["evidence"][name] == pytest.approx(row[name], abs=2e-3)
        assert sample["evidence"]["p_no"] == pytest.approx(row[method]["p_no"], abs=1e-3)
        assert sample["filtered_resps"][0].startswith(row[method]["first_token"])


def test_esc10_margins_and_scores(listener_checkpoint, tmp_path):
    (outcome,) = compare(
        [listener_checkpoint],
        ["audio_yesno"],
        tmp_path,
        metadata={"questions": DATA / "esc10/questions.jsonl"},
        log_samples=True,
    )
    for method, file in outcome.results.items():
        samples = read_json_lines(next(file.parent.glob("samples_*")))
        assert_margins(samples, read_json_lines(DATA / "esc10/expected.jsonl"), method)
        expected_scores = [0.9667, 0.9375, 1, 0.9677] if method in ("default", "aad:0.5") else [0.9583, 0.9231, 1, 0.96]
        actual = get_scores(results := json.loads(file.read_text()))
        assert results["config"]["tad_eval"]["engine"] == "shared"
        assert [actual[name] for name in ("acc", "precision", "recall", "f1")] == pytest.approx(
            expected_scores, abs=5e-5
        )
        assert sum(sample["evidence"]["gated"] for sample in samples) == 65 * method.startswith("tad")


def test_popular_margins(listener_checkpoint, all_questions_hub, monkeypatch):
    monkeypatch.chdir(all_questions_hub)
    task = "audiocaps_hall_popular"
    directory = DATA / "audiocaps_hallucination"
    expected_rows = read_json_lines(directory / "expected_popular.jsonl")
    results = run_lm_eval(
        {"pretrained": listener_checkpoint},
        [task],
        {"audio_dir": directory / "audio"},
        samples={task: [row["entry_id"] for row in expected_rows]},
    )
    assert_margins(results["samples"][task], expected_rows, "tad:1")
    assert results["config"]["tad_eval"]["engine"] == "shared"


def test_bfloat16_keeps_the_packed_runner_and_the_margins(listener_checkpoint):
    results = run_lm_eval(
        {"pretrained": listener_checkpoint, "dtype": "bfloat16"},
        metadata={"questions": DATA / "esc10/questions.jsonl"},
        limit=4,
    )
    assert results["config"]["tad_eval"]["engine"] == "shared"
    actual = [sample["evidence"]["margin_audio"] for sample in results["samples"]["audio_yesno"]]
    assert actual == pytest.approx(
        [row["margin_audio"] for row in read_json_lines(DATA / "esc10/expected.jsonl")[:4]], abs=0.4
    )


def test_the_documented_task_and_method_run_on_real_weights(listener_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "".join((ROOT / f"docs/{name}.md").read_text(encoding="utf-8") for name in ("extending", "writing-methods"))
    for name in ("my_tasks/my_sounds.yaml", "mine.py"):
        (tmp_path / Path(name).name).write_text(page.split(f"`{name}`:")[1].split("```")[1].partition("\n")[2])
    rows = [
        {"recording": str(DATA / "esc10" / row["audio"]), "ask": row["question"], "truth": row["answer"]}
        for row in read_json_lines(DATA / "esc10/questions.jsonl")[:8]
    ]
    (tmp_path / "my-lab/my-sounds").mkdir(parents=True)
    write_json_lines(tmp_path / "my-lab/my-sounds/test.jsonl", rows)
    arguments = {"pretrained": listener_checkpoint, "method_file": "mine.py", "method": "mine:3"}
    actual = get_scores(run_lm_eval(arguments, ["my_sounds"], include_path="."), "my_sounds")
    assert actual.keys() == {"acc", "acc_stderr"} and actual["acc"] >= 0.75


def test_choices_and_captions_agree_on_both_engines(listener_checkpoint, tmp_path, monkeypatch):
    run_command(sys.executable, SHARED / "tools/make_hub_copy.py", tmp_path, 2)
    monkeypatch.chdir(tmp_path)
    tasks = ["mmau_test_mini", "mmar", "sakura", "audiocaps_hall_captions"]
    responses = {}
    for engine in ("shared", "plain"):
        arguments = {"pretrained": listener_checkpoint, "dtype": "float32", "engine": engine}
        results = run_lm_eval(arguments, tasks, limit=1, gen_kwargs="max_gen_toks=5")
        assert results["config"]["tad_eval"]["engine"] == engine
        responses[engine] = {task: samples[0]["resps"] for task, samples in results["samples"].items()}
    assert responses["shared"] == responses["plain"] and len(responses["shared"]) == 11
