"""Parses JSON from a user's file within the limits on nesting depth and value count."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tad_eval import limits
from tad_eval.benchmarks.loaders.scalars import parse_float
from tad_eval.errors import TadError

_NON_WHITESPACE = re.compile(r"\S")
_SURROGATE_ESCAPE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)


class _DuplicateKeyError(ValueError):
    pass


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise _DuplicateKeyError(next(key for key, unique in zip(keys, [*record, None], strict=False) if key != unique))
    return record


# Python and pandas write a missing value as NaN.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_build_object,
    parse_float=parse_float,
    parse_constant=lambda name: None if name == "NaN" else float(name),
)


def parse_json_values(text: str, source: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with the number of its first line. `source` names the text in errors."""
    if sum(map(text.count, ",[{")) > limits.MAX_TABLE_VALUES:
        raise TadError(f"{source} has more than the limit of {limits.MAX_TABLE_VALUES:,} values. Split it.")
    line_number = 1
    start = end = 0
    while match := _NON_WHITESPACE.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
            if text.count("[", start, end) + text.count("{", start, end) > limits.MAX_JSON_DEPTH:
                _validate_depth(value)
        except RecursionError:
            raise TadError(
                f"{source}, line {line_number}, nests JSON deeper than the limit of {limits.MAX_JSON_DEPTH} levels."
            ) from None
        except _DuplicateKeyError as error:
            raise TadError(f"{source}, from line {line_number}: an object has the key {str(error)!r} twice.") from None
        except ValueError as error:
            raise TadError(f"{source}, line {line_number}, is not JSON: {error}.") from error
        yield line_number, replace_surrogates(value) if _SURROGATE_ESCAPE.search(text, start, end) else value


def _validate_depth(value: Any) -> None:
    containers = [value] if isinstance(value, list | dict) else []
    for _ in range(limits.MAX_JSON_DEPTH):
        children = (child for parent in containers for child in (parent.values() if type(parent) is dict else parent))
        containers = [child for child in children if isinstance(child, list | dict)]
    if containers:
        raise RecursionError


def replace_surrogates(value: Any) -> Any:
    """Replace unpaired surrogates with U+FFFD. A response cut inside an emoji has one, and UTF-8 cannot encode it."""
    if isinstance(value, str):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if isinstance(value, list):
        return list(map(replace_surrogates, value))
    if isinstance(value, dict):
        return {replace_surrogates(key): replace_surrogates(item) for key, item in value.items()}
    return value
