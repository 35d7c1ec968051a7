"""The yes/no parser and its early-stopping rule."""

import csv
import json
import random

import pytest
from unit_support import DATA, SHARED, needs_shared

from tad_eval import TadError
from tad_eval.answers.yes_no.parser import YesNoAnswerType, YesNoOptions

CHINESE = YesNoOptions.from_arguments({"yes_words": "yes|是|有", "no_words": "no|没有|不是|有没有"})
RELEASED = YesNoOptions(reading="released")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yes, a dog.", "yes"),
        ("**NO**", "no"),
        ("No, only eyes", "no"),
        ("I would say yes; there is no doubt", "yes"),
        ("Nothing, I know", None),
        ("The audio does not contain it", "no"),
        ("It contains a dog, not a cat", "yes"),
        ("I can't hear one", "no"),
        ("A knot, a note", None),
        ("", None),
    ],
)
@pytest.mark.parametrize("options", [None, RELEASED])
def test_the_standard_and_released_rules_agree(text, expected, options):
    assert YesNoAnswerType(options).parse_answer(text) == expected


@pytest.mark.parametrize(
    ("text", "standard", "released"),
    [
        ("<think>Is it yes? There is a hum.</think>\n\nNo, just a hum.", "no", "yes"),
        ("[THINK]no bark so far... wait[/THINK]Yes", "yes", "no"),
        ("Maybe no.\n</think>\n<answer>yes</answer>", "yes", "no"),
        ("<thinking>I lean to yes, but", None, "yes"),
        ("USER: Say yes or no. Is there a cat? ASSISTANT: No", "no", "yes"),
        ("[INST] Answer yes or no: a bell? [/INST] No bell.", "no", "yes"),
        ("Is there no bell? Yes, there is one.", "yes", "no"),
        ("(yes/no): no", "no", "yes"),
        ("user\nAnswer 'Yes' or 'No'. Is there a cat?", None, "yes"),
        ("_No_", "no", None),
        ("回答：Yes。", "yes", "yes"),
        ("我认为No", "no", None),
        ("I didn’t hear any bell.", "no", None),
        ("There isn't a bell.", "no", None),
        ("I am not certain about that.", None, "no"),
        ("Sorry, I'm unable to process audio files.", None, "no"),
        ("I have no way to listen to it.", None, "no"),
        ("I'm not sure, but I would say yes.", "yes", "yes"),
        ("No wonder: it contains a bell.", "yes", "no"),
    ],
)
def test_only_the_standard_rule_ignores_reasoning_echoes_and_refusals(text, standard, released):
    assert YesNoAnswerType().parse_answer(text) == standard
    assert YesNoAnswerType(RELEASED).parse_answer(text) == released


@needs_shared
def test_model_labeled_responses_parse_as_expected():
    with (SHARED / "faults/tables/readings.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            answer = YesNoAnswerType().parse_answer(row["response"]) or "unanswered"
            assert answer in row["right_reading"].split(" or "), row


def test_custom_answer_words_are_parsed():
    texts = ("是的", "没有狗", "这不是狗", "有")
    assert [YesNoAnswerType(CHINESE).parse_answer(text) for text in texts] == ["yes", "no", "no", "yes"]


def test_overlapping_answer_words_are_rejected():
    with pytest.raises(TadError, match="both contain no"):
        YesNoAnswerType(YesNoOptions.from_arguments({"yes_words": "si|No"}))


FRAGMENTS = ["Yes", "no", "No", "thing", " ", ",", "e", "not", "contains", "有", "没", "是", "不", "é", "?", "\n", "_"]
FRAGMENTS += ["/", " or ", " doubt", "-", ":", "1", " there", " sure", "<think>", "</think>", "user", "assistant:"]


@pytest.mark.parametrize("options", [None, CHINESE, RELEASED])
def test_no_continuation_changes_a_final_answer(options):
    rng = random.Random(0)
    answer_type = YesNoAnswerType(options)
    texts = ["".join(rng.choices(FRAGMENTS, k=rng.randint(0, 6))) for _ in range(10_000)]
    final_prefixes = list(filter(answer_type.is_answer_final, texts))
    assert len(final_prefixes) > 200
    for prefix in final_prefixes:
        expected = answer_type.parse_answer(prefix)
        assert expected is not None, prefix
        for continuation in rng.sample(texts, 10):
            assert answer_type.parse_answer(prefix + continuation) == expected, (prefix, continuation)


def test_an_answer_is_final_after_the_delimiter_that_follows_its_word():
    final = ["No,", "**Yes**.", "No there ", "Yes - a", "<think>no</think>Yes."]
    not_final = ["No", "No\ufffd", "Not ", "Yes or", "No dou", "No speech ", "No worries!", "No-", "Yes: 0"]
    not_final += ["<think>No,"]
    assert list(filter(YesNoAnswerType().is_answer_final, final + not_final)) == final


@needs_shared
def test_salmonn_responses_parse_to_their_leading_word():
    rows = json.loads((DATA / "responses/salmonn7b_clotho_aqa_test.json").read_text())
    texts = [text for row in rows if (text := row["model_prediction"]).startswith(("Yes,", "No,"))]
    assert len(texts) > 1000
    assert list(map(YesNoAnswerType().parse_answer, texts)) == [text.split(",")[0].lower() for text in texts]
