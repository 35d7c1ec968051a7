"""Runs of earlier formats are rescored from their responses. Earlier releases wrote these golden files."""

import shutil

import pandas as pd
import pytest
from unit_support import GOLDEN

from tad_eval.cli import main
from tad_eval.commands.score import score_response_file
from tad_eval.reports.leaderboard.leaderboard import create_leaderboards
from tad_eval.storage import migrations
from tad_eval.storage.reader import find_runs, get_stored_scores
from tad_eval.submissions.submit import write_submission

FORMAT_1 = GOLDEN / "format_1" / "audiocaps"


@pytest.fixture(autouse=True)
def in_data_directory(monkeypatch):
    """A crow's clip is labeled No for "animal". The responses are Yes, Yes, Yes and "I'm not sure"."""
    monkeypatch.chdir(FORMAT_1)
    migrations._load_audiocaps_sounds.cache_clear()


def test_format_1_run_shares_a_leaderboard_and_scores_with_a_current_run(tmp_path):
    score_response_file(FORMAT_1 / "whole.csv", "audiocaps_hall", "new", tmp_path)
    leaderboards, notes = create_leaderboards(find_runs([FORMAT_1 / "whole", tmp_path]))
    assert len(leaderboards) == 2 and "scored again" in notes[0]
    for leaderboard in leaderboards:
        first, second = (
            {name: estimate.value for name, estimate in entry.scores.items()} for entry in leaderboard.entries
        )
        assert first == pytest.approx(second, nan_ok=True) and (first["acc_corrected"], first["unanswered"]) == (
            0.75,
            0.25,
        )


def test_format_1_run_is_submitted_with_current_scores(tmp_path):
    write_submission(FORMAT_1 / "whole", tmp_path / "bundle")
    assert main(["verify", str(tmp_path / "bundle")]) == 0
    assert [run.results["results"][run.task]["acc_corrected,none"] for run in find_runs([tmp_path])] == [0.75, 0.75]


def test_partial_format_1_run_keeps_its_labels_if_the_data_set_is_unavailable(tmp_path, monkeypatch):
    (leaderboard,), _ = create_leaderboards(find_runs([FORMAT_1 / "part"]))
    assert leaderboard.entries[0].scores["acc_corrected"].value == 1

    migrations._load_audiocaps_sounds.cache_clear()
    monkeypatch.setattr("tad_eval.benchmarks.audiocaps.RANDOM_SPLIT_REPOSITORY", str(tmp_path / "absent"))
    (leaderboard,), _ = create_leaderboards(find_runs([FORMAT_1 / "part"]))
    assert (
        leaderboard.entries[0].scores["acc_corrected"].value == 0
        and "without implied sounds" in leaderboard.description
    )


FORMAT_2 = GOLDEN / "format_2"
FORMAT_2_METADATA = ["--metadata", f"questions={FORMAT_2 / 'questions.csv'}"]


def test_format_2_bundle_verifies_and_is_reparsed(capsys):
    """Release 0.2.0 wrote this bundle. Every response is correct, but its parser misparsed some in each task."""
    assert main(["verify", str(FORMAT_2 / "bundle"), *FORMAT_2_METADATA]) == 0
    assert "balanced_acc is 0.5000 by the rules of results format 2, and 1.0000 by today's" in capsys.readouterr().out
    runs = find_runs([FORMAT_2 / "bundle"])
    metrics = {"audio_yesno": "acc", "tad_demo_choice": "acc", "tad_demo_captions": "any_absent"}
    stored = {run.task: get_stored_scores(run)[metrics[run.task]].value for run in runs}
    current = {
        leaderboard.task: leaderboard.entries[0].scores[metrics[leaderboard.task]].value
        for leaderboard in create_leaderboards(runs)[0]
    }
    assert stored == {"audio_yesno": 0.5, "tad_demo_choice": 0.5, "tad_demo_captions": 0.75}
    assert current == {"audio_yesno": 1, "tad_demo_choice": 1, "tad_demo_captions": 0}


def test_format_2_bundle_is_resubmitted_in_the_current_format(tmp_path):
    write_submission(FORMAT_2 / "bundle", tmp_path / "bundle")
    assert main(["verify", str(tmp_path / "bundle"), *FORMAT_2_METADATA]) == 0


def test_format_2_bundle_with_an_altered_answer_fails_verification(tmp_path, capsys):
    bundle = shutil.copytree(FORMAT_2 / "bundle", tmp_path / "bundle")
    (file,) = bundle.glob("evidence_audio_yesno_*")
    pd.read_parquet(file).assign(answer="yes").to_parquet(file, index=False)
    assert main(["verify", str(bundle), *FORMAT_2_METADATA]) == 1
    assert "the answer of 2 rows is altered" in capsys.readouterr().err
