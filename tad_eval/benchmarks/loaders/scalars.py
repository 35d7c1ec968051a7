"""Numbers and booleans from a text table. They compare as values, and print as their source text ("007", "1.50")."""

import re
from collections.abc import Sequence
from typing import Any

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


class _Scalar:
    source_text: str

    def __repr__(self) -> str:
        return self.source_text

    __str__ = __repr__


class _Integer(_Scalar, int):
    pass


class _Float(_Scalar, float):
    pass


class _Boolean(_Scalar, int):
    """`bool` cannot be subclassed."""


def _attach_source_text[T: _Scalar](scalar: T, text: str) -> T:
    scalar.source_text = text
    return scalar


def parse_float(text: str) -> float:
    value = float(text)
    return value if repr(value) == text else _attach_source_text(_Float(value), text)


def _parse_number(text: str) -> float:
    return _attach_source_text(_Integer(text), text) if _INTEGER.fullmatch(text) else parse_float(text)


def _parse_boolean(text: str) -> int:
    value = text.lower() == "true"
    return value if str(value) == text else _attach_source_text(_Boolean(value), text)


def parse_column(cells: Sequence[str | None]) -> list[Any]:
    """Parse a CSV column for templates and `process_docs`, if all cells are numbers or all booleans. Blank is None."""
    texts = set(filter(None, cells))
    if all(map(_NUMBER.fullmatch, texts)):
        return [_parse_number(cell) if cell else None for cell in cells]
    if all(text.lower() in ("true", "false") for text in texts):
        return [_parse_boolean(cell) if cell else None for cell in cells]
    return [cell or None for cell in cells]


def get_source_text(cell: Any) -> Any:
    """Return the text from which a scalar was parsed, and any other cell unchanged."""
    return cell.source_text if isinstance(cell, _Scalar) else cell


def convert_to_arrow_value(cell: Any) -> Any:
    return bool(cell) if isinstance(cell, _Boolean) else cell
