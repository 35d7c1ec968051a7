import numpy as np
import pandas as pd
import pytest

from tad_eval.metrics.groups import sum_strict_scores
from tad_eval.metrics.statistics.cluster_sums import sum_means


def create_rows(*records):
    return pd.DataFrame(records, columns=["audio", "group_id", "group_size", "is_correct"])


def compute_score(rows):
    return sum_strict_scores(rows, {"score": rows["is_correct"]}).compute_scores()["score"]


def test_a_group_counts_only_if_it_is_complete_and_every_row_is_correct():
    rows = create_rows(
        *[("a", 0, 2, True), ("a", 0, 2, True)],
        *[("b", 1, 2, True), ("b", 1, 2, False)],
        ("c", 2, 2, True),
    )
    assert compute_score(rows) == (0.5, 0.5)
    assert np.isnan(compute_score(rows[4:])).all()


def test_groups_on_the_same_two_clips_are_one_cluster_in_either_order():
    rows = create_rows(("b", 0, 2, True), ("a", 0, 2, True), ("a", 1, 2, True), ("b", 1, 2, False))
    assert sum_strict_scores(rows, {"score": rows["is_correct"]}).clip_names.tolist() == ["b"]


def test_merged_sums_give_the_metrics_of_both():
    rows = create_rows(("a", 0, 2, True), ("b", 0, 2, False), ("c", 1, 1, True))
    merged = sum_means(rows, {"mean": [1, np.nan, 4]}).merge(sum_strict_scores(rows, {"strict": rows["is_correct"]}))
    assert {name: score.value for name, score in merged.compute_scores().items()} == pytest.approx(
        {"mean": 2.5, "strict": 0.5}
    )
