import pytest

from tad_eval.answers.official_rules import passes_letter_rule, passes_substring_rule


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("C", True),
        (" C. bell\n", True),
        ("The answer is C.", True),
        ("It is C\n.", True),
        ("(C)", True),
        ("Cannot tell", True),
        ("Answer: C", False),
        ("D", False),
        ("", False),
        ("None", False),
        ("The answer is C", None),
        ("c", None),
        ("bell", None),
    ],
)
def test_the_letter_rule_reads_the_first_or_the_last_but_one_character(response, expected):
    assert passes_letter_rule(response, "bell", ("dog", "rain", "bell")) is expected


def test_the_letter_rule_compares_option_texts():
    assert passes_letter_rule("B", "dog", ("dog", "dog"))


@pytest.mark.parametrize(
    ("response", "expected_labels"),
    [("YES.", ["yes"]), ("I cannot tell.", ["no"]), ("Yes, a noise.", ["yes", "no"]), ("Maybe.", [])],
)
def test_the_substring_rule_matches_inside_words(response, expected_labels):
    assert [label for label in ("yes", "no") if passes_substring_rule(response, label)] == expected_labels
