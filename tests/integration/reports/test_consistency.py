"""Ranks, sentences, marked cells and p-values all follow from one test, and the terminal output fits its width."""

import re
from itertools import permutations

import numpy as np
import pytest
from simulated_runs import simulate_runs

from tad_eval.metrics.statistics.resampling import Estimate
from tad_eval.reports.leaderboard.entries import BootstrapSamples, Entry
from tad_eval.reports.leaderboard.ranking import Ranking
from tad_eval.reports.leaderboard.summaries import MethodSummarizer
from tad_eval.reports.rendering.glossary import MetricDescription
from tad_eval.reports.rendering.tables import format_p_value
from tad_eval.reports.report import Report
from tad_eval.storage.reader import find_runs

LONG_NAME = "a-research-lab/an-audio-language-model-finetuned-with-lora"
# These are close, so that many tests are near the significance level.
SIGNALS = {f"{LONG_NAME}-v1": 1.5, f"{LONG_NAME}-v2": 1.4, "c": 1.1, "d": 0.7, "e": 0.2}


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    simulate_runs(directory, SIGNALS)
    return directory


@pytest.fixture(scope="module")
def report(runs_directory):
    return Report(find_runs([runs_directory]))


@pytest.fixture(scope="module")
def tables(report):
    (tables,) = report.tables.values()
    return {table.name: table.rows for table in tables}


def get_name(row):
    return row["model"], row["method"]


@pytest.mark.slow
def test_ranks_follow_the_scores_and_their_ranges_follow_the_tests(report, tables):
    rows = [row for row in tables["leaderboard"] if not row.get("is_baseline")]
    scores = [round(row["balanced_acc"].value, 9) for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert [row["rank"].value for row in rows] == [1 + scores.index(score) for score in scores]
    assert all(row["rank"].low <= row["rank"].value <= row["rank"].high for row in rows)
    assert [(get_name(row), row["rank"]) for row in report.overall_table.rows] == [
        (get_name(row), row["rank"]) for row in rows
    ]
    ranking = report.leaderboards[0].ranking
    separated_pairs = [
        (first, second)
        for first, second in permutations(ranking.entries, 2)
        if ranking.ranks[first].high < ranking.ranks[second].low
    ]
    assert separated_pairs and all(ranking.get_difference(*pair).p_holm < 0.05 for pair in separated_pairs)
    win_count = int(re.search(r"better than (\d+) of the 24", report.headline.details)[1])
    assert rows[0]["rank"].high == 25 - win_count


@pytest.mark.slow
def test_a_cell_is_marked_exactly_if_its_p_value_is_significant(tables):
    cells = [
        (row[key], row[f"{key}_p_holm"], key in row["significant"])
        for rows in tables.values()
        for row in rows
        for key in ("difference", "change", "gain")
        if key in row
    ]
    assert all(is_marked == (p_holm < 0.05) for _, p_holm, is_marked in cells)
    assert all(estimate.low * estimate.high > 0 for estimate, _, is_marked in cells if is_marked)
    # The correction decides some of these tests.
    assert {is_marked for estimate, _, is_marked in cells if estimate.low > 0} == {True, False}


@pytest.mark.slow
def test_sentences_agree_with_the_tables(report, tables):
    default_rows = {get_name(row): row for row in tables["against-default"]}
    baseline_rows = {get_name(row): row for row in report.method_tables[0].rows}
    summaries = MethodSummarizer(report.leaderboards[0].ranking).summarize_entries()
    assert len(summaries) == 20
    for summary in summaries:
        row = baseline_rows[summary.model, summary.method]
        p_holm = default_rows[summary.model, summary.method]["p_holm"]
        assert row["change_p_holm"] == p_holm and format_p_value(p_holm).lstrip("<") in summary.details
        is_better = ["is significantly better" in sentence for sentence in summary.conclusion.split(". It ")]
        assert is_better == [key in row["significant"] and row[key].value > 0 for key in ("change", "gain")]
    win_counts = []
    for summary in report.method_summaries:
        rows = [row for row in tables["against-default"] if row["method"] == summary.method]
        win_counts.append(sum(row["p_holm"] < 0.05 and row["difference"].value > 0 for row in rows))
        expected = f"{win_counts[-1]} of 5" if win_counts[-1] else "any of the 5"
        assert f"in balanced accuracy for {expected} models" in summary.conclusion
    assert any(0 < count < 5 for count in win_counts)


@pytest.mark.parametrize(("is_higher_better", "word"), [(True, "better"), (False, "worse")])
def test_a_rise_is_an_improvement_only_if_higher_is_better(is_higher_better, word):
    noise = np.random.default_rng(0).normal(0, 0.01, (2, 2001))
    default = Entry("model", "default", samples=BootstrapSamples(1 + noise[0]))
    method = Entry("model", "aad:1", samples=BootstrapSamples(2 + noise[1]))
    ranking = Ranking([default, method], 50, MetricDescription("length", "", is_higher_better))
    (summary,) = MethodSummarizer(ranking).summarize_methods()
    assert summary.conclusion == f"aad:1 is significantly {word} than default decoding in length."
    assert ranking.ranks[method if is_higher_better else default] == Estimate(1, 1, 1)


def test_a_significant_p_value_is_not_rounded_up_to_the_level():
    assert list(map(format_p_value, (0.0004, 0.0494, 0.0499, 0.05))) == ["<0.001", "0.049", "<0.05", "0.050"]


@pytest.mark.slow
def test_terminal_output_fits_and_shows_every_leaderboard(runs_directory, tmp_path):
    simulate_runs(tmp_path, {"c": 1.1}, methods=["default"], metadata={"prompt": "aad"})
    simulate_runs(tmp_path, {"pilot": 1}, methods=["default"], limit=40)
    report = Report(find_runs([runs_directory, tmp_path]))
    assert max(map(len, report.render_text().splitlines())) <= 120
    summary = report.render_summary()
    lines = summary.splitlines()
    assert max(map(len, lines)) <= 100 and len(lines) <= 31
    shown_count = len(re.findall(r"0\.\d+ \[0\.\d+, [01]\.\d+\]", summary))
    assert lines[-1] == f"The report has {27 - shown_count} more rows."
    for text in ("balanced accuracy (dataset labels)", "PARTIAL (40 questions)", "prompt: aad", "lora-v1", "lora-v2"):
        assert text in summary
