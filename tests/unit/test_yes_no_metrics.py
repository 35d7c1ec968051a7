"""The yes/no metrics and their clustered standard errors."""

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from hypothesis import given, settings
from hypothesis import strategies as st

from tad_eval.metrics.yes_no import COLUMNS, score_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
random_records = st.tuples(
    st.sampled_from("abcd"), st.sampled_from(["yes", "no"]), st.sampled_from(["yes", "no", None]), st.integers(-3, 3)
)


def create_rows(records):
    """Return a data frame with all `COLUMNS`, of which `records` gives the first few."""
    return pd.DataFrame(records, columns=COLUMNS[: len(records[0])]).reindex(columns=COLUMNS)


def create_random_rows():
    rng = np.random.default_rng(0)
    domains = (list("abcdefg"), ["yes", "no"], ["yes", "no", None], range(-5, 5), ["yes", "no"])
    return create_rows([tuple(domain[rng.integers(len(domain))] for domain in domains) for _ in range(200)])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(random_records, min_size=1, max_size=30), st.sampled_from(["wrong", "drop"]))
def test_metrics_match_scikit_learn(records, unanswered):
    rows = create_rows(records)
    actual = {name: score.value for name, score in score_rows(rows, unanswered).items()}
    labels = rows["label"].to_numpy(str)
    answers = rows["answer"].fillna("unanswered").to_numpy(str)
    mask = (answers != "unanswered") | (unanswered == "wrong")
    if mask.any():
        expected = sklearn.metrics.precision_recall_fscore_support(
            labels[mask], answers[mask], labels=["no"], average=None, zero_division=0
        )
        assert [actual["precision"], actual["recall"], actual["f1"]] == pytest.approx(np.ravel(expected[:3]))
    assert actual["acc"] == pytest.approx(sklearn.metrics.accuracy_score(labels, answers))
    assert actual["balanced_acc"] == pytest.approx(sklearn.metrics.balanced_accuracy_score(labels, answers))
    assert actual["yes_rate"] == pytest.approx((answers == "yes").mean())
    assert actual["unanswered"] == pytest.approx((answers == "unanswered").mean())
    if len(set(labels)) == 2:
        is_no = labels == "no"
        assert actual["auc"] == pytest.approx(sklearn.metrics.roc_auc_score(is_no, -rows["margin"].to_numpy()))
        assert actual["hallucination_rate"] == pytest.approx((answers[is_no] == "yes").mean())
        assert actual["miss_rate"] == pytest.approx((answers[~is_no] != "yes").mean())
    else:
        assert np.isnan(actual["auc"])


def test_each_stderr_is_the_jackknife_over_clips():
    rows = create_random_rows()
    replicates = [score_rows(rows[rows["audio"] != clip]) for clip in "abcdefg"]
    for name, score in score_rows(rows).items():
        assert score.stderr == pytest.approx(np.sqrt(6 * np.var([scores[name].value for scores in replicates]))), name


def test_duplicated_questions_do_not_reduce_the_stderr():
    rows = create_random_rows()
    duplicated_rows = pd.concat([rows] * 5, ignore_index=True)
    assert np.allclose(list(score_rows(duplicated_rows).values()), list(score_rows(rows).values()))


@pytest.mark.parametrize(("unanswered", "expected"), [("wrong", [0.4, 0.2, 0.2, 0.2]), ("drop", [0.5, 0.25, 0.25, 0])])
def test_pair_metrics_follow_the_unanswered_policy(unanswered, expected):
    answer_pairs = [("yes", "no"), ("yes", "no"), ("no", "yes"), ("yes", "yes"), (None, "no")]
    records = [
        (f"clip{index}", label, answer, 0, None, index)
        for index, answers in enumerate(answer_pairs)
        for label, answer in zip(("yes", "no"), answers, strict=True)
    ]
    scores = score_rows(create_rows(records), unanswered)
    assert [score.value for name, score in scores.items() if name.startswith("pair")] == expected
