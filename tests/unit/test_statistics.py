"""The cluster bootstrap, the rate-matched baseline, paired tests and per-group rates."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, roc_curve
from unit_support import create_bootstrap, create_clip_names

from tad_eval.metrics.confusion_matrix import compute_balanced_accuracy, count_by_clip
from tad_eval.metrics.statistics.auc import compute_roc_curve
from tad_eval.metrics.statistics.rate_matched import RateMatchedBaseline
from tad_eval.metrics.statistics.rates import QuestionGroups
from tad_eval.metrics.statistics.resampling import (
    ClusterBootstrap,
    apply_holm_correction,
    compute_percentile_interval,
    run_paired_tests,
)


class SimulatedRun(NamedTuple):
    clip_indices: np.ndarray
    is_present: np.ndarray
    default_margins: np.ndarray
    method_margins: np.ndarray  # with less noise than `default_margins`


def simulate_run(rng, clip_count):
    """Simulate 20 questions per clip, which share a bias and a difficulty."""
    clip_indices = np.repeat(np.arange(clip_count), 20)
    is_present = rng.random(len(clip_indices)) < 0.4
    margins = 1 + (2 * is_present - 1) * rng.uniform(0.3, 1.5, clip_count)[clip_indices]
    margins += rng.normal(0, 0.6, clip_count)[clip_indices]
    margins += rng.normal(0, 0.7, len(clip_indices))
    return SimulatedRun(clip_indices, is_present, margins + rng.normal(0, 1.0, len(clip_indices)), margins)


def compute_baseline_replicates(run, predicts_yes):
    clip_count = run.clip_indices.max() + 1
    baseline = RateMatchedBaseline(run.default_margins, run.is_present, run.clip_indices, create_clip_names(clip_count))
    return baseline.compute_balanced_accuracy(predicts_yes, create_bootstrap(clip_count))


def compute_accuracy_replicates(counts):
    clip_count = len(counts)
    return compute_balanced_accuracy(create_bootstrap(clip_count).compute_totals(create_clip_names(clip_count), counts))


def estimate_gain(run, predicts_yes):
    counts = count_by_clip(run.clip_indices, 1 * ~run.is_present, 1 * ~predicts_yes)
    gains = compute_accuracy_replicates(counts) - compute_baseline_replicates(run, predicts_yes)
    return compute_percentile_interval(gains, len(counts))


def compute_expected_baseline(is_present, margins, yes_count):
    """Return the balanced accuracy at the point of scikit-learn's ROC curve that has `yes_count` Yes answers."""
    fpr, tpr, _ = roc_curve(is_present, margins, drop_intermediate=False)
    yes_counts = fpr * (~is_present).sum() + tpr * is_present.sum()
    return (np.interp(yes_count, yes_counts, tpr) + 1 - np.interp(yes_count, yes_counts, fpr)) / 2


@pytest.mark.parametrize("decimals", [9, 0], ids=["distinct margins", "tied margins"])
@pytest.mark.parametrize("threshold", [-99, 0, 1.3, 99])
def test_the_rate_matched_baseline_matches_scikit_learn(threshold, decimals):
    run = simulate_run(np.random.default_rng(0), 60)
    margins = run.default_margins.round(decimals)
    predicts_yes = run.method_margins > threshold
    actual = compute_baseline_replicates(run._replace(default_margins=margins), predicts_yes)[0]
    assert actual == pytest.approx(compute_expected_baseline(run.is_present, margins, predicts_yes.sum()), abs=1e-12)
    if decimals:
        ranks = (-margins).argsort().argsort()
        assert actual == pytest.approx(balanced_accuracy_score(run.is_present, ranks < predicts_yes.sum()))


def test_the_baseline_threshold_is_matched_in_each_resample():
    run = simulate_run(np.random.default_rng(1), 60)
    predicts_yes = run.method_margins > 1
    replicates = compute_baseline_replicates(run, predicts_yes)
    weights = create_bootstrap(60).compute_totals(create_clip_names(60), np.eye(60)).astype(int)
    for index in range(1, 20):
        rows = np.repeat(np.arange(len(predicts_yes)), weights[index, run.clip_indices])
        expected = compute_expected_baseline(run.is_present[rows], run.default_margins[rows], predicts_yes[rows].sum())
        assert replicates[index] == pytest.approx(expected, abs=2e-3)


def test_a_threshold_shift_has_zero_gain():
    run = simulate_run(np.random.default_rng(2), 100)
    assert estimate_gain(run, run.default_margins > 1.2) == pytest.approx((0, 0, 0), abs=1e-12)


@pytest.mark.slow
def test_the_gain_interval_has_power_and_nominal_coverage():
    rng = np.random.default_rng(3)
    population = simulate_run(rng, 20_000)
    predicts_yes = population.method_margins > 1
    baseline = compute_expected_baseline(population.is_present, population.default_margins, predicts_yes.sum())
    true_gain = balanced_accuracy_score(population.is_present, predicts_yes) - baseline
    runs = [simulate_run(rng, 60) for _ in range(150)]
    gains = [estimate_gain(run, run.method_margins > 1) for run in runs]
    assert np.mean([gain.low > 0 for gain in gains]) > 0.95
    assert 0.91 <= np.mean([gain.low <= true_gain <= gain.high for gain in gains]) <= 0.99


def simulate_replicates(rng, clip_count):
    """Return the balanced accuracy replicates of a run with 20 correlated answers per clip. The true value is 0.7."""
    clip_indices = np.repeat(np.arange(clip_count), 20)
    labels = np.tile([0, 1], 10 * clip_count)
    is_correct = rng.random(len(labels)) < rng.beta(1.4, 0.6, clip_count)[clip_indices]
    return compute_accuracy_replicates(count_by_clip(clip_indices, labels, labels ^ ~is_correct))


@pytest.mark.slow
@pytest.mark.parametrize("clip_count", [14, 100])
def test_interval_coverage_and_false_positive_rate_are_nominal(clip_count):
    rng = np.random.default_rng(0)
    pairs = [(simulate_replicates(rng, clip_count), simulate_replicates(rng, clip_count)) for _ in range(500)]
    intervals = [compute_percentile_interval(first, clip_count) for first, _ in pairs]
    assert 0.92 <= np.mean([interval.low <= 0.7 <= interval.high for interval in intervals]) <= 0.98
    differences = run_paired_tests((first - second for first, second in pairs), clip_count)
    assert 0.02 <= np.mean([difference.p < 0.05 for difference in differences]) <= 0.075


def test_holm_correction_is_step_down():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.9])


def test_tasks_that_share_clips_are_resampled_jointly():
    values = np.random.default_rng(0).normal(size=200)
    clips, disjoint_clips = np.split(create_clip_names(400), 2)

    def compute_sum_stderr(other_clips):
        bootstrap = ClusterBootstrap([clips, other_clips])
        return (bootstrap.compute_totals(clips, values) + bootstrap.compute_totals(other_clips, values)).std()

    assert compute_sum_stderr(clips) / compute_sum_stderr(disjoint_clips) == pytest.approx(2**0.5, rel=0.08)


def test_paired_tests_match_scipy_and_agree_with_their_intervals():
    rng = np.random.default_rng(0)
    clip_differences = rng.normal(np.linspace(-0.5, 0.5, 41)[:, None], size=(41, 50))
    replicates = (create_bootstrap(50).compute_totals(create_clip_names(50), row) / 50 for row in clip_differences)
    differences = run_paired_tests(replicates, 50)
    expected = stats.ttest_1samp(clip_differences, 0, axis=1)
    assert [difference.p for difference in differences] == pytest.approx(expected.pvalue, abs=0.02)
    assert [item.estimate.low for item in differences] == pytest.approx(expected.confidence_interval().low, abs=0.02)
    assert all((p < 0.05) == (estimate.low * estimate.high > 0) for estimate, p, _ in differences)
    assert {difference.significant_sign for difference in differences} == {-1, 0, 1}


@pytest.mark.parametrize(
    ("replicates", "clip_count"), [([0, 0, 0], 9), ([1, 1, 1], 1), ([np.nan] * 3, 9), ([1, np.nan, np.nan], 9)]
)
def test_a_difference_without_evidence_has_a_p_value_of_one(replicates, clip_count):
    (difference,) = run_paired_tests([np.array(replicates, float)], clip_count)
    assert (difference.p, difference.significant_sign) == (1, 0)


@pytest.mark.parametrize("clips_per_group", [4, 40])
def test_rate_intervals_have_nominal_coverage_in_small_clustered_groups(clips_per_group):
    rng = np.random.default_rng(0)
    clip_count = 1000 * clips_per_group
    clip_indices = np.repeat(np.arange(clip_count), 5)
    outcomes = rng.random(len(clip_indices)) < rng.beta(0.4, 1.6, clip_count)[clip_indices]
    rates = QuestionGroups(pd.Series(clip_indices // clips_per_group), clip_indices).compute_rates(outcomes).values()
    assert {rate.question_count for rate in rates} == {5 * clips_per_group}
    assert 0.93 <= np.mean([rate.estimate.low <= 0.2 <= rate.estimate.high for rate in rates]) <= 0.995


def test_the_roc_curve_equals_scikit_learns():
    rng = np.random.default_rng(0)
    is_positive = rng.random(300) < 0.4
    scores = rng.normal(is_positive).round(1)
    expected = np.stack(roc_curve(is_positive, scores, drop_intermediate=False)[:2], axis=1)
    assert np.array_equal(compute_roc_curve(scores, is_positive), expected)
