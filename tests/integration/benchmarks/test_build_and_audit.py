"""The commands `tad-eval build` and `tad-eval audit`."""

import re

import pytest
from support import run_cli
from unit_support import read_json_lines


def run_audit(task, capsys):
    """Return the printed statistics by their headings."""
    capsys.readouterr()
    assert run_cli("audit", task) == 0
    return dict(re.split(r"\s{2,}", line.strip()) for line in capsys.readouterr().out.splitlines()[2:])


def test_build_writes_balanced_sets_that_pass_the_audit(tmp_path, capsys):
    (tmp_path / "labels.csv").write_text("file,sound\na.wav,dog\nb.wav,siren\n")
    (tmp_path / "a.wav").touch()
    arguments = ("build", tmp_path / "labels.csv", "--output", tmp_path / "sets")
    assert run_cli(*arguments) == 0
    assert capsys.readouterr().out.count("20 questions") == 3
    assert {row["audio"] for row in read_json_lines(tmp_path / "sets/random.jsonl")} == {"../a.wav", "b.wav"}

    statistics = run_audit(tmp_path / "sets/popular.jsonl", capsys)
    assert (statistics["Yes / No"], statistics["Wrong rows"]) == ("10 / 10", "0 (0.0%)")
    assert run_cli(*arguments) != 0
    assert "already exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "heading", "expected"),
    [("tad_demo_choice", "Accuracy by chance", "0.250"), ("tad_demo_captions", "Names of sounds", "8")],
)
def test_audit_prints_the_statistics_of_the_answer_type(task, heading, expected, capsys):
    statistics = run_audit(task, capsys)
    assert (statistics["Clips"], statistics[heading]) == ("24", expected)
