"""The official scoring rule of MMAU and MMAR, with its defects, so that published scores can be reproduced."""

import re
from collections.abc import Sequence


def passes_word_rule(response: str, answer: str, choices: Sequence[str]) -> bool:
    """Return whether `response` has all words of `answer` and none unique to other `choices`, in any order.

    Option letters are not recognized.
    """
    response_words = _extract_words(response)
    answer_words = _extract_words(answer)
    distractor_words = {word for choice in choices for word in _extract_words(choice)} - answer_words
    return bool(response_words) and answer_words <= response_words and not response_words & distractor_words


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
