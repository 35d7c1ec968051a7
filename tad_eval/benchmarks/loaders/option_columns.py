"""Finds the columns of a table that has one for each option: A, B, ..., or choice_0, choice_1, ..., or option_a, ..."""

from collections.abc import Collection
from string import ascii_lowercase

from tad_eval import limits
from tad_eval.benchmarks.loaders.tables import Columns
from tad_eval.errors import TadError

_NUMBERS = [str(number) for number in range(limits.MAX_OPTION_COUNT + 2)]
# Each naming scheme's column names, in order.
_SCHEMES = [
    *(
        # The columns `choices` and `options` hold lists.
        [prefix + suffix for suffix in suffixes if prefix + suffix not in ("choices", "options")]
        for prefix in ("choice_", "choice", "option_", "option")
        for suffixes in (_NUMBERS, ascii_lowercase)
    ),
    list(ascii_lowercase),
]
# Optional fields for `read_table`, named like their columns.
OPTION_COLUMNS: Columns = {name: (name,) for scheme in _SCHEMES for name in scheme}


def find_option_fields(fields: Collection[str], source: str) -> list[str]:
    """Return the fields that hold options, in order. Raises on a gap in their names, or on two naming schemes."""
    candidates = []
    for scheme in _SCHEMES if any(field in OPTION_COLUMNS for field in fields) else ():
        names = scheme[1:] if scheme[0].endswith("0") and scheme[0] not in fields else scheme
        count = next((index for index, name in enumerate(names) if name not in fields), len(names))
        # A single letter such as Q or X may name an unrelated column.
        following = names[count : count + 3] if len(names[0]) == 1 else names[count:]
        unreachable = [name for name in following if name in fields and name != "q"]
        if unreachable and (count or len(unreachable) > 1):
            raise TadError(f"{source} has the option column {unreachable[0]!r}, but no column {names[count]!r}.")
        if count > 1:
            candidates.append(names[:count])
    if len(candidates) > 1:
        first, second = (", ".join(names[:2]) for names in candidates[:2])
        raise TadError(f"{source} has two sets of option columns ({first}, ... and {second}, ...). Keep one.")
    return candidates[0] if candidates else []
