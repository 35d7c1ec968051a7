"""Recovers the order in which a model was shown a question's options, from a response file."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.benchmarks.loaders.choices import normalize_option, parse_options

# For each position that the model was shown, the index of that option in the benchmark.
OptionOrder = tuple[int, ...]

# "(A) ", "A) ", "A. ", "A: "
_OPTION_MARKER = re.compile(r"\(([A-Za-z]{1,2})\)\s*|(?<![\w'’])([A-Za-z]{1,2})[.):]\s+")
_BRACKETED_LETTER = re.compile(r"(?<=[(\[{])[A-Za-z](?=[)\]}])|(?<=[Oo]ption )[A-Z]\b")
# Also any capital letter, except where it may be the article "A" or the pronoun "I".
_UNAMBIGUOUS_LETTER = re.compile(
    rf"{_BRACKETED_LETTER.pattern}|\A[a-z](?=[.):]|\Z)|(?<![\w'’-])(?:[B-HJ-Z](?![\w'’-])|[AI](?![\w'’-]| \w))"
)
_ANY_LETTER = re.compile(rf"{_UNAMBIGUOUS_LETTER.pattern}|(?<![\w'’-])[AI](?![\w'’-])")
_LETTER_BEFORE_TEXT = re.compile(r"\([A-Za-z]\) +(?=\w)")


def find_listed_order(cell: Any, choices: Sequence[str]) -> OptionOrder:
    """Return the order of the options that `cell` lists. Raises ValueError if they are not `choices`."""
    listed = parse_options(cell, keep_blanks="" in choices)
    # Letters are stripped from both sides, since the options' text may itself start with "A. ", "B. " and so on.
    return _match_options(listed, parse_options(list(choices), keep_blanks=True))


def _match_options(listed: Sequence[str], choices: Sequence[str]) -> OptionOrder:
    unmatched = dict(enumerate(choices))
    order = []
    for option in listed:
        indices = [index for index, choice in unmatched.items() if choice == option] or [
            index for index, choice in unmatched.items() if normalize_option(choice) == normalize_option(option)
        ]
        if not indices:
            raise ValueError(option)
        order.append(indices[0])
        del unmatched[indices[0]]
    if unmatched:
        raise ValueError(listed)
    return tuple(order)


def find_prompt_order(prompt: str, choices: Sequence[str]) -> OptionOrder | None:
    """Return the order of the lettered options in `prompt`, or None if it is consistent with the benchmark's.

    Raises ValueError if it gives some options other letters, but does not letter every option.
    """
    letters = get_option_letters(len(choices))
    longest_first = sorted(filter(None, choices), key=len, reverse=True)
    patterns = {
        choice: re.compile(r"\s+".join(map(re.escape, choice.rstrip(".").split() or ["."])) + r"(?!\w)", re.IGNORECASE)
        for choice in longest_first
    }
    # The last list wins, since the question or an example may come before it.
    displayed: dict[str, str] = {}
    position = 0
    while marker := _OPTION_MARKER.search(prompt, position):
        letter = (marker[1] or marker[2]).upper()
        position = marker.end()
        matches = {choice: match for choice, pattern in patterns.items() if (match := pattern.match(prompt, position))}
        if letter in letters and matches:
            # Options may differ only in letter case.
            displayed[letter] = max(matches, key=lambda choice: (matches[choice].end(), matches[choice][0] == choice))
            position = matches[displayed[letter]].end()
    if len(displayed) == len(choices):
        return _match_options([displayed[letter] for letter in letters], choices)
    if sum(choices[letters.index(letter)] != choice for letter, choice in displayed.items()) > 1:
        raise ValueError(displayed)
    return None


def translate_letters(response: str, order: OptionOrder) -> Iterator[str]:
    """Yield versions of `response` with the benchmark's option letters, from the least changed to the most."""
    letters = get_option_letters(len(order))
    translations = {letters[position]: letters[index] for position, index in enumerate(order)}
    translations |= {displayed.lower(): letter.lower() for displayed, letter in translations.items()}
    yield response
    for pattern in (_BRACKETED_LETTER, _UNAMBIGUOUS_LETTER, _ANY_LETTER):
        yield pattern.sub(lambda match: translations.get(match[0], match[0]), response)
    # The official word rule counts the letter A as the word "a", so a translated letter can change its result.
    yield _LETTER_BEFORE_TEXT.sub("", response)
