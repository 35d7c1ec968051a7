"""Renders a table for a terminal."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from tad_eval.reports.rendering.layout import Lines, Medium, Panel, create_panels, get_section, wrap_text
from tad_eval.reports.rendering.tables import Row, Table, remove_control_characters

TERMINAL_WIDTH = 120
COLUMN_GAP = 2


def render_paragraph(text: str, max_width: int = TERMINAL_WIDTH) -> str:
    return "\n".join(wrap_text(remove_control_characters(text), max_width))


def render_text(table: Table, max_width: int = TERMINAL_WIDTH) -> str:
    panels = create_panels(table, Medium(max_width, COLUMN_GAP, len))
    body = "\n\n".join("\n".join(_render_panel(panel, table.rows, max_width)) for panel in panels)
    parts = (render_paragraph(table.title, max_width), body, render_paragraph(table.note, max_width))
    return "\n".join(filter(None, parts))


def _render_panel(panel: Panel, rows: Sequence[Row], max_width: int) -> Iterator[str]:
    def render_row(cells: Sequence[Lines]) -> Iterator[str]:
        for texts in zip_longest(*cells, fillvalue=""):
            padded = (text.ljust(int(column.width)) for text, column in zip(texts, panel, strict=True))
            yield (" " * COLUMN_GAP).join(padded).rstrip()

    yield from render_row([column.header for column in panel])
    yield from render_row([("-" * int(column.width),) for column in panel])
    for index, row in enumerate(rows):
        if get_section(row) != (get_section(rows[index - 1]) if index else ""):
            yield render_paragraph(get_section(row), max_width)
        yield from render_row([column.cells[index] for column in panel])
