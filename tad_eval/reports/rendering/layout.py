"""Fits a table to a width, by wrapping its text and splitting its columns into panels."""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from tad_eval.reports.rendering.tables import Column, Row, Table, format_cell, remove_control_characters

Lines = tuple[str, ...]

# The line lengths, in characters, that are tried for text cells. The second group is a last resort.
_LINE_LENGTHS = (64, 40, 30, 24, 19)
_SHORT_LINE_LENGTHS = (14, 10, 6)
_MIN_HEADER_LENGTH = 8
_MAX_HEADER_WORD_LENGTH = 16
# The text up to the next position at which a line may break.
_WORD = re.compile(r"[^ /_-]*[/_-]* *")


class Medium(NamedTuple):
    """Widths are in the unit of `measure_text`."""

    max_width: float
    column_gap: float
    measure_text: Callable[[str], float]
    # Replaces the characters that the medium cannot show.
    replace_characters: Callable[[str], str] = remove_control_characters
    minus_sign: str = "-"


class WrappedColumn(NamedTuple):
    column: Column
    header: Lines
    # One for each row.
    cells: list[Lines]
    width: float


Panel = list[WrappedColumn]


@lru_cache(maxsize=2**14)
def wrap_text(text: str, line_length: int) -> Lines:
    """Unlike `textwrap.wrap`, this also breaks after the slashes and underscores of a model's or a task's name."""
    lines = [""]
    for word in _WORD.findall(text):
        for start in range(0, len(word), line_length):
            piece = word[start : start + line_length]
            if piece.strip() and len((lines[-1] + piece).rstrip()) > line_length:
                lines.append("")
            lines[-1] += piece
    return tuple(map(str.rstrip, lines))


def get_section(row: Row) -> str:
    return "Baselines (not ranked)" if row.get("is_baseline") else row.get("section", "")


def list_row_heights(panel: Panel) -> list[int]:
    return [max(map(len, cells)) for cells in zip(*(column.cells for column in panel), strict=True)]


def create_panels(table: Table, medium: Medium) -> list[Panel]:
    """Return the layout with the fewest lines. Each panel repeats the leading columns that identify a row."""
    texts = [[format_cell(row, column) for row in table.rows] for column in table.columns]
    layouts: list[list[Panel]] = []
    for line_length in (*_LINE_LENGTHS, *_SHORT_LINE_LENGTHS):
        columns = [_wrap_column(*pair, line_length, medium) for pair in zip(table.columns, texts, strict=True)]
        panels = _split_columns(columns, medium)
        if all(_measure_panel(panel, medium) <= medium.max_width for panel in panels):
            layouts.append(panels)
        if layouts and (len(panels) == 1 or line_length <= _LINE_LENGTHS[-1]):
            break
    return min(layouts or [panels], key=lambda layout: sum(sum(list_row_heights(panel)) for panel in layout))


def _wrap_column(column: Column, texts: list[str], line_length: int, medium: Medium) -> WrappedColumn:
    if column.format == "text":
        cells = [wrap_text(medium.replace_characters(text), line_length) for text in texts]
    else:
        cells = [(text.replace("-", medium.minus_sign),) for text in texts]
    lines = {line for cell in cells for line in cell}
    title = medium.replace_characters(column.title)
    word_length = max(len(word.rstrip()) for word in _WORD.findall(title))
    header = wrap_text(title, max(min(word_length, _MAX_HEADER_WORD_LENGTH), _MIN_HEADER_LENGTH, *map(len, lines)))
    if column.labels_name:
        header += wrap_text(f"({column.labels_name})", 12)
    return WrappedColumn(column, header, cells, max(map(medium.measure_text, (*header, *lines))))


def _measure_panel(panel: Panel, medium: Medium) -> float:
    return sum(column.width for column in panel) + medium.column_gap * (len(panel) - 1)


def _split_columns(columns: list[WrappedColumn], medium: Medium) -> list[Panel]:
    key_columns = list(takewhile(lambda wrapped: wrapped.column.format in ("rank", "text"), columns))
    name_columns = [wrapped for wrapped in key_columns if wrapped.column.format == "text"]
    panels = [key_columns]
    for index, column in enumerate(columns[len(key_columns) :]):
        if index and _measure_panel([*panels[-1], column], medium) > medium.max_width:
            panels.append(list(name_columns))
        panels[-1].append(column)
    return panels
