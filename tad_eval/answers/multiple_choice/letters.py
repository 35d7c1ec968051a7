"""The letters that label the options of a question."""

from collections.abc import Sequence
from functools import cache
from itertools import count, islice, product
from string import ascii_uppercase


@cache
def get_option_letters(option_count: int) -> tuple[str, ...]:
    """Return the first `option_count` labels of the sequence A, ..., Z, AA, AB, ..."""
    labels = ("".join(letters) for length in count(1) for letters in product(ascii_uppercase, repeat=length))
    return tuple(islice(labels, option_count))


def format_option(choices: Sequence[str], index: int, with_letter: bool) -> str:
    """Return a response that chooses the option at `index`."""
    return f"{get_option_letters(len(choices))[index]}. {choices[index]}" if with_letter else choices[index]
