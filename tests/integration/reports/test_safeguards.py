"""A report never mixes label versions or audio, never overwrites other files, and tolerates damaged runs."""

import numpy as np
import pytest
import soundfile
from simulated_runs import simulate_runs
from support import run_cli

from tad_eval import TadError, compare, load_results, paired_test
from tad_eval.reports.report import Report
from tad_eval.storage.reader import find_runs

CLIP_COUNT = 8


def answer_by_loudness(waveform, sampling_rate, prompt):
    return "Yes" if waveform.std() > 0.01 else "No", 100 * float(waveform.std()), 1.0


def write_clips(directory, amplitude):
    for index in range(CLIP_COUNT):
        noise = np.random.default_rng(index).uniform(-1, 1, 4000)
        soundfile.write(directory / f"{index}.wav", noise * (amplitude if index % 2 else 0.001), 16_000)


def write_labels(file, labels):
    rows = (f"{index}.wav,Is it loud?,{label}\n" for index, label in enumerate(labels))
    file.write_text("audio,question,answer\n" + "".join(rows))


def run_compare(questions_file, methods):
    output_directory = questions_file.parent / "runs"
    (outcome,) = compare([answer_by_loudness], ["audio_yesno"], output_directory, methods, questions=[questions_file])
    assert outcome.error is None
    return Report(find_runs([output_directory]))


@pytest.mark.parametrize("second_name", ["questions.csv", "corrected.csv"])
def test_overall_ranking_uses_only_the_latest_labels(second_name, tmp_path):
    write_clips(tmp_path, 0.5)
    write_labels(tmp_path / "questions.csv", ["yes", "no"] + ["no", "yes"] * 3)
    run_compare(tmp_path / "questions.csv", ["default", "aad:0"])
    write_labels(tmp_path / second_name, ["no", "yes"] * 4)
    report = run_compare(tmp_path / second_name, ["default"])
    assert [row["overall"].value for row in report.overall_table.rows] == [1]
    assert any("other labels or audio" in note for note in report.notes)
    assert len({leaderboard.title for leaderboard in report.leaderboards}) == 2


def test_runs_on_different_audio_are_not_paired(tmp_path):
    write_labels(tmp_path / "questions.csv", ["no", "yes"] * 4)
    write_clips(tmp_path, 0.5)
    run_compare(tmp_path / "questions.csv", ["default", "aad:0"])
    write_clips(tmp_path, 0.002)
    report = run_compare(tmp_path / "questions.csv", ["default", "aad:1"])
    assert sorted(len(leaderboard.entries) for leaderboard in report.leaderboards) == [2, 2]
    assert all(
        pair.difference.estimate.value == 0
        for leaderboard in report.leaderboards
        for pair in leaderboard.default_comparisons
    )
    runs_directory = tmp_path / "runs"
    assert paired_test(f"{runs_directory},method=aad:0", f"{runs_directory},method=default")["difference"].tolist() == [
        0
    ]
    with pytest.raises(TadError, match="same audio"):
        paired_test(f"{runs_directory},method=aad:0", f"{runs_directory},method=aad:1")


@pytest.fixture
def runs_directory(tmp_path):
    simulate_runs(tmp_path / "runs", {"model": 1}, methods=["default", "tad:1"], limit=40, log_samples=True)
    return tmp_path / "runs"


@pytest.mark.parametrize("name", ["tables.tex", "index.html", "tables/overall.tex"])
def test_report_never_overwrites_a_file_that_it_did_not_write(name, runs_directory, tmp_path, capsys):
    file = tmp_path / "paper" / name
    file.parent.mkdir(parents=True)
    file.write_text("my text")
    assert run_cli("report", runs_directory, "--output", tmp_path / "paper") == 1
    assert name in capsys.readouterr().err
    assert [path for path in (tmp_path / "paper").rglob("*") if path.is_file()] == [file]
    assert file.read_text() == "my text"


def test_report_replaces_its_previous_files_unless_they_were_edited(runs_directory, tmp_path):
    assert [run_cli("report", runs_directory, "--output", tmp_path / "report") for _ in range(2)] == [0, 0]
    (tmp_path / "report/tables.tex").write_text("edited")
    assert run_cli("report", runs_directory, "--output", tmp_path / "report") == 1
    assert (tmp_path / "report/tables.tex").read_text() == "edited" and (tmp_path / "report/index.html").exists()


def test_damaged_evidence_file_falls_back_to_the_samples_file(runs_directory):
    expected = load_results(runs_directory).answers
    (file,) = runs_directory.glob("*/tad_1/evidence_*")
    content = bytearray(file.read_bytes())
    content[100:110] = bytes(10)
    file.write_bytes(content)
    assert load_results(runs_directory).answers.equals(expected)


@pytest.mark.parametrize("patterns", [("evidence_*", "samples_*"), ("results_*",)])
def test_damaged_run_is_excluded_with_a_note(patterns, runs_directory, tmp_path, capsys):
    for pattern in patterns:
        next(runs_directory.glob(f"*/tad_1/{pattern}")).write_text("{")
    assert run_cli("report", runs_directory, "--output", tmp_path / "report") == 0
    output = capsys.readouterr().out
    assert "is left out" in output and "damaged" in output and "tad:1" not in output
