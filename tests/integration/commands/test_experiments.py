"""Several prompts and question files in one command, pilots, names, and the results as data frames."""

import json
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from support import run_cli, run_command, run_lm_eval, write_json_lines
from unit_support import read_json_lines

from tad_eval import TadError, compare, load_results
from tad_eval.cli import main
from tad_eval.engine.runners.audio_encoder import AudioEncoder

GEN_KWARGS = {"max_gen_toks": 2}


def answer_by_prompt(waveform, sampling_rate, prompt):
    return "No" if "one word" in prompt else "Yes"


def test_prompts_and_question_files_share_the_encoded_audio_and_one_report(
    tiny_checkpoint, questions, tmp_path, monkeypatch
):
    encoded = []
    encode_prefixes = AudioEncoder.encode_prefixes

    def record_prefixes(self, prefixes, batch_size):
        encoded.extend(prefixes)
        encode_prefixes(self, prefixes, batch_size)

    monkeypatch.setattr(AudioEncoder, "encode_prefixes", record_prefixes)
    other_questions = write_json_lines(
        tmp_path / "other.jsonl", [row | {"question": "Is it?"} for row in read_json_lines(questions)[:9]]
    )
    command = ["compare", "--model", tiny_checkpoint, "--methods", "default,tad", "--gen_kwargs", "max_gen_toks=2"]
    assert main([*command, "--questions", str(questions), "--output", str(tmp_path / "one")]) == 0
    single_run_count = len(encoded)
    command += [
        "--questions",
        f"{questions},{other_questions}",
        "--prompts",
        "paper,one_word",
        "--output",
        str(tmp_path / "out"),
    ]
    assert main(command) == 0
    assert len(encoded) == 2 * single_run_count
    assert len(list(tmp_path.rglob("tables/prompts-*.csv"))) == 2

    answers = load_results(tmp_path / "out").answers
    assert len(answers) == 2 * 2 * (20 + 9) and len(answers.groupby(["method", "prompt", "source"])) == 8
    actual = answers.query("prompt == 'paper' and source == 'questions.jsonl'").sort_values(["method", "id"])
    expected = load_results(tmp_path / "one").answers.sort_values(["method", "id"])
    assert list(actual["margin"]) == pytest.approx(list(expected["margin"]), abs=1e-3)


def test_the_report_has_a_paired_test_between_prompts(questions, tmp_path):
    write_json_lines(questions, [row | {"answer": "no"} for row in read_json_lines(questions)])
    (outcome,) = compare(
        [answer_by_prompt], ["audio_yesno"], tmp_path, ["default"], prompts=["paper", "one_word"], questions=[questions]
    )
    assert list(outcome.results) == ["default, prompt=paper", "default, prompt=one_word"]
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "report")]) == 0
    (row,) = pd.read_csv(tmp_path / "report/prompts.csv").to_dict("records")
    names = ("prompt", "score", "minus_prompt", "minus_score", "value", "p_holm")
    assert [row[name] for name in names] == ["one_word", 1, "paper", 0, 1, 0.03125]
    assert "tables/prompts-audio_yesno" in (tmp_path / "report/index.html").read_text()


def test_runs_with_equal_responses_and_different_gen_kwargs_are_both_stored(questions, tmp_path):
    for until in ([], ["x"], ["x"]):
        compare(
            [answer_by_prompt],
            ["audio_yesno"],
            tmp_path,
            ["default"],
            gen_kwargs={"until": until},
            questions=[questions],
        )
    assert load_results(tmp_path).scores["run"].nunique() == 2


def test_question_files_with_the_same_name_are_distinct_sources(questions, tmp_path):
    (tmp_path / "other").mkdir()
    other_questions = write_json_lines(
        tmp_path / "other" / questions.name, [read_json_lines(questions)[0] | {"audio": "../bell.wav"}]
    )
    compare([answer_by_prompt], ["audio_yesno"], tmp_path / "out", questions=[questions, other_questions])
    assert sorted(load_results(tmp_path / "out").answers["source"].value_counts()) == [1, 20]


def test_a_pilot_samples_whole_clips_and_is_partial():
    def run_pilot(**metadata):
        results = run_lm_eval({"function": answer_by_prompt, "method": "default"}, ["tad_demo"], metadata)
        assert results["configs"]["tad_demo"]["metadata"]["tad_eval"]["partial"]
        assert all(sample["doc_id"] == sample["doc"]["id"] for sample in results["samples"]["tad_demo"])
        return [sample["doc"]["audio"] for sample in results["samples"]["tad_demo"]]

    clips = run_pilot(clips=3)
    assert len(set(clips)) == 3 and clips == run_pilot(clips=3, seed=0) != run_pilot(clips=3, seed=1)
    assert all(clips.count(clip) == 10 * clip.count("-") for clip in clips) and set(clips) < set(run_pilot(clips=5))
    with pytest.raises(TadError, match="seed is an option of the model"):
        run_pilot(seed=1)


@pytest.mark.slow
def test_two_checkpoints_never_share_a_directory_or_a_name(create_tiny_checkpoint, questions, tmp_path):
    for seed in (0, 1, 0):
        shutil.copytree(create_tiny_checkpoint("qwen2_audio", seed), tmp_path / "final", dirs_exist_ok=True)
        models = [f"{tmp_path / 'final'},name=report", f"{tmp_path / 'final'},name=lab/final"]
        compare(models, ["audio_yesno"], tmp_path / "out", ["default"], gen_kwargs=GEN_KWARGS, questions=[questions])
    directories = [file.parents[1].name for file in tmp_path.glob("out/*/default/results*")]
    assert (
        len(directories) == len(set(directories)) == 4 and "lab__final" in directories and "report" not in directories
    )
    assert load_results(tmp_path / "out").scores["model"].nunique() == 4


def test_load_results_returns_data_frames_without_importing_torch(tiny_checkpoint, in_small_hub, tmp_path):
    compare([f"{tiny_checkpoint},name=tiny"], ["audiocaps_hall_popular"], tmp_path, ["tad"], gen_kwargs=GEN_KWARGS)
    scores, answers = load_results(tmp_path)
    assert {"model", "method", "prompt", "task", "sound", "label", "label_corrected", "margin", "p_no"} <= set(answers)
    (accuracy,) = scores.query("model == 'tiny' and method == 'tad:1' and metric == 'acc'")["value"]
    assert accuracy == pytest.approx((answers["answer"] == answers["label"]).mean())
    script = f"import sys, tad_eval; tad_eval.load_results({str(tmp_path)!r}); print('torch' in sys.modules)"
    assert run_command(sys.executable, "-c", script).stdout == "False\n"


def compare_default(questions, output_directory, **options):
    (outcome,) = compare(
        [answer_by_prompt], ["audio_yesno"], output_directory, ["default"], questions=[questions], **options
    )
    return outcome.results["default"]


def list_file_kinds(directory):
    return sorted(file.name.partition("_")[0] for file in directory.iterdir())


@pytest.mark.parametrize("pattern", ["evidence_*", "samples_*"])
@pytest.mark.parametrize("corrupt", [lambda data: data[:-20], lambda data: data.replace(b"Yes", b"No!"), None])
def test_a_run_with_a_corrupt_file_is_overwritten(pattern, corrupt, questions, tmp_path):
    def run_compare():
        return compare_default(questions, tmp_path / "out", log_samples=pattern == "samples_*")

    results_file = run_compare()
    (file,) = results_file.parent.glob(pattern)
    content = file.read_bytes()
    modified_time = results_file.stat().st_mtime_ns
    assert run_compare() == results_file and results_file.stat().st_mtime_ns == modified_time
    if corrupt:
        file.write_bytes(corrupt(content))
    else:
        file.unlink()
    assert run_compare() == results_file and file.read_bytes() == content
    assert len(list(results_file.parent.iterdir())) == (3 if pattern == "samples_*" else 2)


def test_samples_are_written_on_request_and_then_kept(questions, tmp_path):
    results_file = compare_default(questions, tmp_path / "out")
    assert list_file_kinds(results_file.parent) == ["evidence", "results"]
    expected = load_results(tmp_path / "out")

    arguments = ["--questions", questions, "--methods", "default", "--output", tmp_path / "cli"]
    (tmp_path / "model.py").write_text("def answer(waveform, sampling_rate, prompt):\n    return 'Yes'\n")
    assert run_cli("compare", "--model", f"{tmp_path / 'model.py'}:answer", *arguments, "--log_samples") == 0
    assert len(list(tmp_path.glob("cli/*/default/samples_*"))) == 1

    assert compare_default(questions, tmp_path / "out", log_samples=True) == results_file
    assert list_file_kinds(results_file.parent) == ["evidence", "results", "samples"]
    next(results_file.parent.glob("evidence_*")).unlink()
    assert compare_default(questions, tmp_path / "out") == results_file
    assert list_file_kinds(results_file.parent) == ["evidence", "results", "samples"]
    actual = load_results(tmp_path / "out")
    assert actual.scores.equals(expected.scores) and actual.answers.equals(expected.answers)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize(
    ("function_name", "prefix"), [("write_bytes", "evidence"), ("replace", "samples"), ("replace", "results")]
)
def test_an_interrupted_write_leaves_no_files_and_loses_no_response(
    error, function_name, prefix, questions, tmp_path, monkeypatch, caplog
):
    path_function = getattr(Path, function_name)

    def fail_on_prefix(path, argument):
        if path.name.startswith(prefix):
            raise error
        return path_function(path, argument)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Path, function_name, fail_on_prefix)
        compare(
            [answer_by_prompt], ["audio_yesno"], tmp_path / "out", ["default"], questions=[questions], log_samples=True
        )
    (directory,) = tmp_path.glob("out/*/default")
    assert list_file_kinds(directory) == []
    with caplog.at_level("INFO", "tad_eval"):
        compare_default(questions, tmp_path / "out")
    assert re.search(r"(\d+) of \1 answers come from the cache", caplog.text)
    assert list_file_kinds(directory) == ["evidence", "results"]


def test_a_custom_metric_that_reads_a_file_is_recomputed(questions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bonus.py").write_text(
        "def process_results(doc, results):\n"
        "    with open('bonus.txt') as file:\n"
        "        return {'bonus': float(file.read())}\n"
    )
    (tmp_path / "with_bonus.yaml").write_text(
        "include: audio_yesno.yaml\ntask: with_bonus\nprocess_results: !function bonus.process_results\n"
        "metric_list:\n  - {metric: bonus, aggregation: mean, higher_is_better: true}\n"
    )
    options = {"metadata": {"questions": str(questions)}, "include_path": str(tmp_path)}
    for bonus in (0.25, 0.5):
        (tmp_path / "bonus.txt").write_text(str(bonus))
        (outcome,) = compare([answer_by_prompt], ["with_bonus"], "out", ["default"], **options)
        assert json.loads(outcome.results["default"].read_text())["results"]["with_bonus"]["bonus,none"] == bonus
