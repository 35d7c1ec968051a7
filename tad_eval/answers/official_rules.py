"""The values of the task key `official_rule`: scoring rules of published benchmarks, with their defects."""

from collections.abc import Sequence

from tad_eval.answers.base import MULTIPLE_CHOICE, YES_NO

LETTER_RULE = "letter"
SUBSTRING_RULE = "substring"
RULE_BY_ANSWER_TYPE = {MULTIPLE_CHOICE: LETTER_RULE, YES_NO: SUBSTRING_RULE}

_LETTERS = ("A", "B", "C", "D")


def passes_letter_rule(response: str, answer: str, choices: Sequence[str]) -> bool | None:
    """Apply MMSU's rule: the choice is the first character of `response` if it is A to D, or else the last but one.

    Return None if it is neither, which excludes the row from the denominator. An empty response is wrong.
    """
    text = response.strip().replace("\n", "")
    if text in ("", "None"):
        return False
    letter = next((character for character in (text[0], text[-2:-1]) if character in _LETTERS), None)
    if letter is None:
        return None
    return dict(zip(_LETTERS, choices, strict=False)).get(letter) == answer


def passes_substring_rule(response: str, label: str) -> bool:
    """Apply HalluAudio's rule: `response` contains `label`, "yes" or "no", even as a part of a word such as "noise"."""
    return label in response.lower()
