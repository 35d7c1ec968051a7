"""A table of the report, the text of its cells, and its rendering as Markdown and CSV, with user input escaped."""

import csv
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import isnan
from typing import Any, Literal, NamedTuple

from tabulate import tabulate

from tad_eval.metrics.statistics.resampling import SIGNIFICANCE_LEVEL, Difference, Estimate

Row = dict[str, Any]
# The required values in a breakdown's `question_columns` and `answer_columns`, by column name.
AnswerFilter = Mapping[str, str]


class Column(NamedTuple):
    key: str
    title: str
    # A `score` or a `difference` is a number or an Estimate. A `bar` is an Estimate that the page also plots.
    format: Literal["text", "rank", "count", "score", "bar", "difference", "length", "p"] = "text"
    # The labels against which the column is scored, such as "corrected labels".
    labels_name: str = ""
    # Merged with the row's `where`, the filter that a cell links to. `$key` is replaced by the row's value.
    where: AnswerFilter | None = None


@dataclass
class Table:
    """Besides its columns' keys, a row may have these:

    - `flags`: the text that follows its method.
    - `significant`: the keys of its significant differences.
    - `is_baseline`, or `section`: the heading of adjacent rows in text and LaTeX.
    - `leaderboard_id` and `where`: the run and the answers that the page links to.
    """

    name: str
    title: str
    note: str
    columns: list[Column]
    rows: list[Row] = field(default_factory=list)
    is_expanded: bool = True
    # Whether the page has a search box for the first column.
    is_searchable: bool = False

    def __post_init__(self) -> None:
        """If all columns use the same labels, name them once in the note instead of in each header."""
        labels_names = {column.labels_name for column in self.columns if column.labels_name}
        if len(labels_names) == 1:
            self.note = f"{self.note} Scores use the {labels_names.pop()}.".lstrip()
            self.columns = [column._replace(labels_name="") for column in self.columns]


TEST_COLUMNS = [
    Column("difference", "Difference", "difference"),
    Column("p", "p", "p"),
    Column("p_holm", "p (Holm)", "p"),
]


def get_difference_cells(differences: Mapping[str, Difference]) -> Row:
    """Return the cells KEY and KEY_p_holm for each of `differences`, and the keys of the significant ones."""
    row: Row = {"significant": [key for key, difference in differences.items() if difference.significant_sign]}
    for key, difference in differences.items():
        row |= {key: difference.estimate, f"{key}_p_holm": difference.p_holm}
    return row


def get_test_cells(difference: Difference) -> Row:
    """Return the cells of TEST_COLUMNS."""
    return get_difference_cells({"difference": difference}) | {"p": difference.p, "p_holm": difference.p_holm}


def format_estimate(estimate: Estimate, sign: str = "", digits: int = 3) -> str:
    value, low, high = (_format_number(number, sign, digits) for number in estimate)
    return value if isnan(estimate.low) else f"{value} [{low}, {high}]"


def format_p_value(p_value: float) -> str:
    """A significant value is never rounded up to SIGNIFICANCE_LEVEL."""
    if p_value < 0.001:
        return "<0.001"
    return f"<{SIGNIFICANCE_LEVEL}" if p_value < SIGNIFICANCE_LEVEL <= round(p_value, 3) else _format_number(p_value)


def remove_control_characters(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", " ", str(text))


def _format_number(value: float, sign: str = "", digits: int = 3) -> str:
    # Adding 0.0 turns -0.0 into 0.0.
    return "–" if isnan(value) else f"{round(value, digits) + 0.0:{sign}.{digits}f}"


def format_cell(row: Row, column: Column) -> str:
    value = row.get(column.key)
    if value is None:
        return ""
    if column.format == "text":
        flags = row.get("flags") if column.key == "method" else None
        return remove_control_characters(f"{value} ({flags})" if flags else value)
    if column.format == "rank":
        return f"{value.value} ({value.low}–{value.high})" if value.low < value.high else str(value.value)
    if column.format == "count":
        return f"{value:,}"
    if column.format == "p":
        return format_p_value(value)
    sign = "+" if column.format == "difference" else ""
    digits = 1 if column.format == "length" else 3
    # Only these columns show their intervals, to limit the table's width.
    if isinstance(value, Estimate) and column.format in ("bar", "difference"):
        text = format_estimate(value, sign, digits)
    else:
        text = _format_number(value.value if isinstance(value, Estimate) else value, sign, digits)
    return f"{text}*" if column.key in row.get("significant", ()) else text


def _format_header(column: Column) -> str:
    return f"{column.title} ({column.labels_name})" if column.labels_name else column.title


def _escape_markdown(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&!~$])", r"\\\1", remove_control_characters(text))


def render_markdown(table: Table) -> str:
    rows = [[_escape_markdown(format_cell(row, column)) for column in table.columns] for row in table.rows]
    headers = [_escape_markdown(_format_header(column)) for column in table.columns]
    body = tabulate(rows, headers, "pipe", disable_numparse=True)
    return f"## {_escape_markdown(table.title)}\n\n{_escape_markdown(table.note)}\n\n{body}"


def flatten_estimates(row: Mapping[str, Any]) -> Row:
    """Replace each Estimate by the keys KEY, KEY_low and KEY_high, omitting NaN values."""
    record: Row = {}
    for key, value in row.items():
        if isinstance(value, Estimate):
            numbers = zip((key, f"{key}_low", f"{key}_high"), value, strict=True)
            record |= {name: number for name, number in numbers if not isnan(number)}
        else:
            record[key] = value
    return record


def render_records_csv(records: list[Row]) -> str:
    def escape_formula(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    keys = list(dict.fromkeys(key for record in records for key in record))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(escape_formula, keys))
    writer.writerows([escape_formula(record.get(key)) for key in keys] for record in records)
    return buffer.getvalue()


def render_csv(table: Table) -> str:
    keys = [*(column.key for column in table.columns), "flags"]
    return render_records_csv([flatten_estimates({key: row[key] for key in keys if key in row}) for row in table.rows])
