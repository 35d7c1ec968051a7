import pytest

from tad_eval import TadError, YesNoMetric

QUESTION = "Is there a sound of a bell ringing in the audio?"


def test_compute_returns_scores_and_standard_errors():
    scores = YesNoMetric().compute(
        predictions=["Yes.", "No, none", "Hm", "no"],
        references=["yes", "No", "no", "yes"],
        clips=list("aabb"),
        p_no=[0.1, 0.9, 0.5, 0.6],
    )
    assert (scores["acc"], scores["recall"], scores["auc"], scores["acc_stderr"]) == (0.5, 0.5, 0.75, 0.5)


def test_statements_are_parsed_against_questions():
    arguments = {"predictions": ["There is no speech."], "references": ["no"]}
    assert YesNoMetric().compute(**arguments, questions=["Is there speech?"])["acc"] == 1
    assert YesNoMetric().compute(**arguments, questions=[QUESTION])["unanswered"] == 1


def test_invalid_arguments_are_named_in_the_error():
    with pytest.raises(TadError, match="references must be yes or no, not 'maybe'"):
        YesNoMetric().compute(predictions=["Yes"], references=["maybe"])
    with pytest.raises(TadError, match="unanswered must be wrong or drop, not 'skip'"):
        YesNoMetric().compute(predictions=["Yes"], references=["yes"], unanswered="skip")
