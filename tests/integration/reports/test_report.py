import re

import numpy as np
import pyarrow as pa
import pytest
from simulated_runs import simulate_runs
from sklearn.metrics import balanced_accuracy_score
from support import get_scores, run_cli
from unit_support import DATA, needs_shared

from tad_eval import TadError, compare, paired_test
from tad_eval.commands.score import score_response_file
from tad_eval.reports.answer_types import REPORT_SPECS
from tad_eval.reports.leaderboard.leaderboard import create_leaderboards
from tad_eval.reports.leaderboard.rankings import create_rate_matched_table
from tad_eval.reports.report import Report
from tad_eval.storage.evidence import EVIDENCE_SCHEMAS
from tad_eval.storage.reader import find_runs


def load_leaderboards(*paths):
    return create_leaderboards(find_runs(paths))[0]


def get_breakdown_rows(leaderboard, entry):
    breakdown = leaderboard.spec.breakdown_builder(leaderboard).create_breakdown(entry)
    return {table.name: table.rows for table in breakdown.tables}


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    simulate_runs(directory, {"lab/strong": 2.5, "lab/weak": 0.3})
    return directory


@pytest.fixture(scope="module")
def leaderboard(runs_directory):
    (leaderboard,) = load_leaderboards(runs_directory)
    return leaderboard


def test_every_stored_answer_type_has_a_report_spec():
    assert REPORT_SPECS.keys() == EVIDENCE_SCHEMAS.keys()


def test_leaderboard_ranks_runs_and_reproduces_their_stored_scores(leaderboard):
    assert list(leaderboard.entries_by_model) == ["lab/strong", "lab/weak"]
    for entry in leaderboard.entries:
        for name, (value, low, high) in entry.scores.items():
            assert value == pytest.approx(get_scores(entry.run.results, "tad_demo")[name])
            assert low <= value <= high
    assert [entry.setting for entry in leaderboard.baselines] == ["always No", "silent branch", "silent branch"]
    assert leaderboard.baselines[0].scores["balanced_acc"].value == 0.5
    assert len(leaderboard.default_comparisons) == 8
    assert [comparison.difference.significant_sign for comparison in leaderboard.model_comparisons] == [1] * 5


@pytest.mark.parametrize(
    ("options", "qualifier"),
    [
        ({"metadata": {"prompt": "aad"}}, "prompt: aad"),
        ({"metadata": {"unanswered": "drop"}}, "unanswered: dropped"),
        ({"limit": 50}, "partial: 50 questions"),
    ],
)
def test_runs_with_different_conditions_get_separate_leaderboards_with_stable_ids(
    options, qualifier, runs_directory, tmp_path
):
    simulate_runs(tmp_path, {"lab/new": 1}, methods=["default"], **options)
    leaderboards = load_leaderboards(runs_directory, tmp_path)
    entries_by_id = {leaderboard.id: leaderboard.entries for leaderboard in leaderboards}
    (alone,) = load_leaderboards(tmp_path)
    assert {name: len(entries) for name, entries in entries_by_id.items()} == {"tad_demo": 10, alone.id: 1}
    assert {leaderboard.id: leaderboard.title for leaderboard in leaderboards}[alone.id] == f"tad_demo ({qualifier})"
    assert (alone.id == "tad_demo-aad") == (options == {"metadata": {"prompt": "aad"}})
    assert sum("partial" in entry.flags for entries in entries_by_id.values() for entry in entries) == (
        "limit" in options
    )


def test_models_with_one_name_are_disambiguated_and_duplicates_are_noted(runs_directory, tmp_path):
    simulate_runs(tmp_path / "half", {"lab/strong": 2.4}, methods=["default"], dtype="bfloat16")
    simulate_runs(tmp_path / "duplicate", {"lab/strong": 2.5}, methods=["default"])
    (leaderboard,), notes = create_leaderboards(find_runs([runs_directory, tmp_path]))
    assert set(leaderboard.entries_by_model) == {
        "lab/strong (dtype float32)",
        "lab/strong (dtype bfloat16)",
        "lab/weak",
    }
    assert len(notes) == 1 and "repeats" in notes[0]


def test_rate_matched_baseline_equals_a_direct_computation(leaderboard):
    default, *entries = leaderboard.entries_by_model["lab/weak"]
    table = create_rate_matched_table(leaderboard.ranking, "on tad_demo", leaderboard)
    rows = {row["method"]: row for row in table.rows if row["model"] == "lab/weak"}
    is_present = default.rows["label"] == "yes"
    for entry in entries:
        is_yes = entry.rows["answer"] == "yes"
        baseline = balanced_accuracy_score(is_present, default.rows["margin"].rank(ascending=False) <= is_yes.sum())
        expected = [is_yes.mean(), baseline, balanced_accuracy_score(is_present, is_yes) - baseline]
        assert [rows[entry.setting][key].value for key in ("yes_rate", "rate_matched", "gain")] == pytest.approx(
            expected
        )


@pytest.mark.parametrize(
    ("bias", "signal", "expected"),
    [
        (-1, 0, "better than .* It answers No more often, and does not differ significantly .* same Yes rate"),
        (-1, 0.25, r"better than .* same Yes rate, but \d+% of its improvement is from answering No more often"),
        (0, 3, "better than .* It is significantly better than default decoding at the same Yes rate"),
        (-1, -2, "worse than .* It is significantly worse than default decoding at the same Yes rate"),
    ],
)
def test_method_summary_distinguishes_bias_from_signal(bias, signal, expected, runs_directory):
    default_run, aad_run = (find_runs([runs_directory / "lab__weak" / name])[0] for name in ("default", "aad_1"))
    rows = default_run.read_table().to_pandas()
    label_signs = np.where(rows["label"] == "yes", 1, -1)
    default_margins = 1 + label_signs + np.random.default_rng(0).normal(size=len(rows))
    for run, margins in {default_run: default_margins, aad_run: default_margins + bias + signal * label_signs}.items():
        run.migrated_table = pa.Table.from_pandas(
            rows.assign(margin=margins, answer=np.where(margins > 0, "yes", "no"))
        )
    (summary,) = Report([default_run, aad_run]).method_summaries
    assert re.fullmatch(f"aad:1 is significantly {expected}.", summary.conclusion)


def test_overall_ranking_excludes_models_with_missing_tasks(in_small_hub, tmp_path):
    simulate_runs(tmp_path, {"first": 1, "second": 1}, "audiocaps_hall", ["tad:1"])
    simulate_runs(tmp_path, {"incomplete": 9}, "audiocaps_hall_random", ["tad:1"])
    simulate_runs(tmp_path, {"pilot": 9}, "audiocaps_hall", ["tad:1"], limit=20)
    report = Report(find_runs([tmp_path]))
    rows = {row["model"]: row for row in report.overall_table.rows}
    assert [row["rank"] for row in rows.values()] == [(1, 1, 2), (2, 1, 2), None]
    assert "missing audiocaps_hall_adversarial" in rows["incomplete"]["flags"]
    assert re.search(r"mean balanced accuracy over 3 tasks: .* \(corrected labels\)", report.headline.conclusion)
    assert "does not differ significantly" in report.headline.details and "2 (1–2)" in report.render_text()
    task_scores = [estimate.value for key, estimate in rows["first"].items() if key.startswith("on ")]
    assert len(task_scores) == 3 and rows["first"]["overall"].value == pytest.approx(np.mean(task_scores))
    assert Report(find_runs([tmp_path]), tasks=["audiocaps_hall_random"]).overall_table.rows[0]["model"] == "incomplete"


def test_paired_test_matches_runs_and_agrees_with_the_leaderboard(runs_directory, leaderboard):
    results = paired_test(f"{runs_directory},method=tad:1", f"{runs_directory},method=aad:1")
    expected = {
        first.model: (*difference.estimate, difference.p)
        for first, _, difference in leaderboard.gate_comparisons
        if first.setting == "tad:1"
    }
    assert {row.model: (row.difference, row.low, row.high, row.p) for row in results.itertuples()} == expected
    results = paired_test(runs_directory / "lab__strong", runs_directory / "lab__weak", "hallucination_rate")
    assert len(results.query("high < 0")) == 5


def test_test_command_compares_prompts(runs_directory, tmp_path, capsys):
    simulate_runs(tmp_path, {"lab/strong": 2.5}, methods=["default"], metadata={"prompt": "aad"})
    assert run_cli("test", tmp_path, runs_directory / "lab__strong/default") == 0
    assert re.search(
        r"balanced accuracy \(dataset labels\)\nprompt aad +prompt paper +0\.\d+ +0\.\d+ +\+0\.000",
        capsys.readouterr().out,
    )


def test_paired_test_rejects_different_questions_and_unknown_conditions(runs_directory, tmp_path):
    simulate_runs(tmp_path, {"lab/strong": 2.5}, methods=["default"], limit=50)
    with pytest.raises(TadError, match="same questions"):
        paired_test(tmp_path, runs_directory)
    with pytest.raises(TadError, match="Did you mean"):
        paired_test(f"{runs_directory},method=tad:2", runs_directory)


def test_gate_flip_rate_equals_the_disagreement_between_tad_and_aad(leaderboard):
    entries = {entry.setting: entry for entry in leaderboard.entries_by_model["lab/weak"]}
    is_flipped = (entries["tad:1"].rows["margin"] > 0) != (entries["aad:1"].rows["margin"] > 0)
    expected = is_flipped.groupby(leaderboard.rows["label"]).mean()
    _, gate_row = get_breakdown_rows(leaderboard, entries["tad:1"])["consistency"]
    assert gate_row["when_absent"].value == pytest.approx(expected["no"]) and expected["no"] > 0
    assert gate_row["when_present"].value == pytest.approx(expected["yes"])


@needs_shared
def test_breakdowns_do_not_depend_on_the_label_distribution(all_questions_hub, tmp_path, monkeypatch):
    """In the Popular set, only the first template has mostly Yes labels, and some sounds are far more frequent."""
    monkeypatch.chdir(all_questions_hub)
    simulate_runs(tmp_path, {"model": 1.2}, "audiocaps_hall_popular", ["default"], limit=8000)
    (leaderboard,) = load_leaderboards(tmp_path)
    (entry,) = leaderboard.entries
    breakdown = get_breakdown_rows(leaderboard, entry)
    rows = entry.rows
    is_correct = rows["answer"].astype(str) == rows["label_corrected"].astype(str)
    assert np.ptp(is_correct.groupby(rows["question"].str[:8]).mean()) > 0.25
    balanced_accuracies = [row["balanced_acc"].value for row in breakdown["by-template"]]
    assert len(balanced_accuracies) == 5 and np.ptp(balanced_accuracies) < 0.04
    (speech_row,) = (row for row in breakdown["by-sound"] if row["sound"] == "speech")
    absent_rows = rows[(rows["object"] == "speech") & (rows["label_corrected"] == "no")]
    assert speech_row["absent"] == len(absent_rows)
    assert speech_row["false_claims"] == (absent_rows["answer"] == "yes").sum()
    assert speech_row["hallucination_rate"].value == pytest.approx((absent_rows["answer"] == "yes").mean())


@needs_shared
@pytest.mark.slow
def test_imported_runs_get_separate_leaderboards_and_published_scores(
    tiny_checkpoint, all_questions_hub, tmp_path, monkeypatch
):
    monkeypatch.chdir(all_questions_hub)
    for suffix, method in {"default": "default", "aad1.0": "aad:1"}.items():
        responses_file = DATA / f"responses/qwen2audio_{suffix}_2871.csv"
        score_response_file(responses_file, "audiocaps_hall", "Qwen/Qwen2-Audio-7B-Instruct", tmp_path, method)
    metadata = {"audio_dir": DATA / "audiocaps_hallucination/audio", "missing": "skip"}
    gen_kwargs = {"max_gen_toks": 2}
    compare([tiny_checkpoint], ["audiocaps_hall_popular"], tmp_path, metadata=metadata, gen_kwargs=gen_kwargs, limit=60)
    report = Report(find_runs([tmp_path]))
    assert all(len(leaderboard.entries_by_model) == 1 and leaderboard.run.is_partial for leaderboard in report.tables)
    assert sum(len(leaderboard.entries) for leaderboard in report.tables) == 11
    published = [table for tables in report.tables.values() for table in tables if table.name == "published"]
    assert len(published) == 3 and {row["method"] for table in published for row in table.rows} == {"default", "aad:1"}
    row = published[-1].rows[0]
    assert (row["acc"].value, row["published_acc"]) == pytest.approx((0.6562, 0.593), abs=1e-4)
    assert "Gemma-3n" in Report(find_runs([tmp_path]), with_published=True).render_text()
