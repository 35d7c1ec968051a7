"""Renders a table as LaTeX floats that fit a paper's page without scaling.

`longtable` fails in two-column documents, so a long table is a series of `table*` floats with one number.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tad_eval.reports.rendering.layout import (
    Lines,
    Medium,
    Panel,
    create_panels,
    get_section,
    list_row_heights,
    wrap_text,
)
from tad_eval.reports.rendering.tables import Row, Table, remove_control_characters

PREAMBLE_COMMENT = "% Needs \\usepackage{booktabs} and \\usepackage[T1]{fontenc}.\n"
# Lengths are in points. The page is that of the 10 pt `article` class, which is smaller than most conference styles'.
_TEXT_WIDTH = 345
_FLOAT_HEIGHT = 520
_FONT_SIZE = 8
_LINE_HEIGHT = 9.5
_COLUMN_GAP = 8
# The height of a panel's rules, and of the space after it.
_PANEL_PADDING = 26
_CAPTION_LINE_HEIGHT = 14
_CAPTION_LINE_LENGTH = 58
_SECTION_LINE_LENGTH = 64
# LaTeX fails if more than 52 floats are waiting for a page.
_MAX_PENDING_FLOATS = 12
# Upper bounds, in em, on the widths of Computer Modern's glyphs at `_FONT_SIZE`. Those of Times are smaller.
_GLYPH_WIDTHS = (
    dict.fromkeys("0123456789acegoz/*$–", 0.535)
    | dict.fromkeys("bdhknpquvxyJS?", 0.6)
    | dict.fromkeys(" -frstI()", 0.42)
    | dict.fromkeys("ijl.,:;![]|'", 0.33)
    | dict.fromkeys("ABCDEFGHKLNOPQRTUVXYZw_+−=<>&", 0.84)
)
_MAX_GLYPH_WIDTH = 1.1
_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "–": "--",
    "—": "---",
    "…": r"\ldots{}",
    "’": "'",
    "−": "$-$",
    "α": r"$\alpha$",
}
_TRANSLATIONS = str.maketrans(_ESCAPES)
_UNSUPPORTED_CHARACTER = re.compile(f"[^ -~À-ÖØ-öø-ÿ{re.escape(''.join(_ESCAPES))}]")


class _Block(NamedTuple):
    code: str
    height: float


@lru_cache(maxsize=2**14)
def _replace_characters(text: str) -> str:
    """A character for which pdflatex has no glyph is written as its code point."""
    return _UNSUPPORTED_CHARACTER.sub(lambda match: f"U+{ord(match[0]):04X}", remove_control_characters(text))


@lru_cache(maxsize=2**14)
def _measure_text(text: str) -> float:
    return _FONT_SIZE * sum(_GLYPH_WIDTHS.get(char, _MAX_GLYPH_WIDTH) for char in text)


_MEDIUM = Medium(_TEXT_WIDTH, _COLUMN_GAP, _measure_text, _replace_characters, minus_sign="−")


def render_latex(table: Table) -> str:
    title = f"{table.title}."
    caption = _replace_characters(f"{title} {table.note}".rstrip())
    max_height = _FLOAT_HEIGHT - _CAPTION_LINE_HEIGHT * (1 + len(wrap_text(caption, _CAPTION_LINE_LENGTH)))
    floats: list[list[_Block]] = []
    for panel in create_panels(table, _MEDIUM):
        for block in _create_blocks(panel, table.rows, max_height):
            if not floats or sum(other.height for other in floats[-1]) + block.height > max_height:
                floats.append([])
            floats[-1].append(block)
    lines = []
    for index, blocks in enumerate(floats):
        if index and index % _MAX_PENDING_FLOATS == 0:
            lines.append(r"\clearpage")
        lines.append(r"\begin{table*}[tp]\sloppy")
        if index:
            lines.append(rf"\addtocounter{{table}}{{-1}}\caption[]{{{_escape_paragraph(title)} (Continued.)}}")
        else:
            lines.append(rf"\caption{{{_escape_paragraph(caption)}}}")
        lines.append(rf"\smallskip\centering\fontsize{{{_FONT_SIZE}}}{{{_LINE_HEIGHT}}}\selectfont")
        lines.append(rf"\setlength{{\tabcolsep}}{{{_COLUMN_GAP / 2:g}pt}}")
        lines.append("\n\\par\\medskip\n".join(block.code for block in blocks))
        lines.append(r"\end{table*}")
    return "\n".join(lines) + "\n"


def _escape_text(text: str) -> str:
    """Two hyphens in a name must not become a dash."""
    return "-{}".join(part.translate(_TRANSLATIONS) for part in re.split("-(?=-)", text))


def _escape_paragraph(text: str) -> str:
    """TeX cannot hyphenate a model's or a task's name, so a long word gets breakpoints."""

    def escape_word(word: str) -> str:
        return r"\allowbreak{}".join(map(_escape_text, wrap_text(word, 16)))

    return " ".join(map(escape_word, _replace_characters(text).split()))


@lru_cache(maxsize=2**14)
def _render_cell(lines: Lines, alignment: str, position: str = "t") -> str:
    text = r"\\".join(map(_escape_text, lines))
    return text if len(lines) == 1 else rf"\begin{{tabular}}[{position}]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"


def _create_blocks(panel: Panel, rows: Sequence[Row], max_height: float) -> Iterator[_Block]:
    """Yield `tabular` environments of at most `max_height`, each with the panel's header."""
    alignments = ["l" if wrapped.column.format in ("text", "rank") else "r" for wrapped in panel]
    headers = (_render_cell(wrapped.header, side, "b") for wrapped, side in zip(panel, alignments, strict=True))
    opening = [rf"\begin{{tabular}}{{@{{}}{''.join(alignments)}@{{}}}}", r"\toprule", " & ".join(headers) + r" \\"]
    header_height = _PANEL_PADDING + _LINE_HEIGHT * max(len(wrapped.header) for wrapped in panel)
    lines: list[str] = []
    height = header_height

    def create_block() -> _Block:
        return _Block("\n".join([*opening, *lines, r"\bottomrule", r"\end{tabular}"]), height)

    for index, line_count in enumerate(list_row_heights(panel)):
        section = get_section(rows[index])
        heading = wrap_text(_replace_characters(section), _SECTION_LINE_LENGTH) if section else ()
        if lines and height + _LINE_HEIGHT * (line_count + len(heading) + 1) > max_height:
            yield create_block()
            lines = []
            height = header_height
        if not lines or section != get_section(rows[index - 1]):
            lines.append(r"\midrule")
            for text in heading:
                lines.append(
                    rf"\multicolumn{{{len(panel)}}}{{@{{}}l@{{}}}}{{\itshape {_render_cell((text,), 'l')}}} \\"
                )
            height += _LINE_HEIGHT * (len(heading) + 0.6)
        cells = (_render_cell(wrapped.cells[index], side) for wrapped, side in zip(panel, alignments, strict=True))
        lines.append(" & ".join(cells) + r" \\")
        height += _LINE_HEIGHT * line_count
    yield create_block()
