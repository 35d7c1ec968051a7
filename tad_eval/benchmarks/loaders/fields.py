"""Evaluates a task key such as doc_to_text: a column name, a Jinja template or a function of the row."""

import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tad_eval.benchmarks.loaders.scalars import get_source_text
from tad_eval.benchmarks.loaders.tables import Classes, TableRow
from tad_eval.errors import TadError, create_unknown_name_error

Record = Mapping[str, Any]


class BlankCellError(TadError):
    """A prompt template prints a cell that has no value."""


class _BlankCell(str):
    """A null cell in a template. It tests as none, but no filter or operator turns it into the text "None"."""

    column: str

    def __eq__(self, other: object) -> bool:
        return other is None or other == ""

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _create_blank_cell(column: str) -> _BlankCell:
    cell = _BlankCell()
    cell.column = column
    return cell


def _finalize_prompt(value: Any) -> Any:
    if value is None or isinstance(value, _BlankCell):
        column = getattr(value, "column", "COLUMN")
        raise BlankCellError(f"doc_to_text prints a blank {column} (if it is optional, write {{{{ {column} or '' }}}})")
    return value


def _finalize_value(value: Any) -> Any:
    """Print a list, as in `{{ [A, B] }}`, as JSON strings, so that parsing it again changes no item."""
    if isinstance(value, list | tuple):
        return json.dumps(["" if item is None else str(item) for item in value], ensure_ascii=False)
    return "" if value is None else value


def _create_environment(finalize: Callable[[Any], Any]) -> jinja2.Environment:
    """Create a sandboxed equivalent of lm-eval's environment."""
    environment = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=finalize
    )
    environment.filters["regex_replace"] = lambda text, pattern, new, count=0: re.sub(pattern, new, text, count=count)
    environment.tests["none"] = lambda value: value is None or isinstance(value, _BlankCell)
    return environment


_PROMPT_ENVIRONMENT = _create_environment(_finalize_prompt)
_VALUE_ENVIRONMENT = _create_environment(_finalize_value)


def _get_source(function: Callable[..., Any]) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return getattr(function, "__qualname__", type(function).__name__)


def find_column_names(definition: Any) -> set[str]:
    """Return the names that a column name or a template may refer to. A function's are not known."""
    if not isinstance(definition, str):
        return set()
    with suppress(jinja2.TemplateError):  # `RowAccessor` reports it
        return jinja2.meta.find_undeclared_variables(_VALUE_ENVIRONMENT.parse(definition)) or {definition}
    return set()


class RowAccessor:
    def __init__(self, key: str, definition: Any, columns: Collection[str]) -> None:
        """`key` is the task key, for error messages."""
        self._key = key
        self._get = definition
        # Set if `definition` depends on exactly one column.
        self.column: str | None = None
        self.variables: set[str] = set()
        if callable(definition):
            self.source = _get_source(definition)
        elif not isinstance(definition, str | int):
            raise TadError(f"{key} must be a column, a Jinja template or a !function, not {definition!r}.")
        elif definition in columns:
            self.source = f"{{{{ {definition} }}}}"
            self.column = str(definition)
            self._get = lambda row: row.get(definition)
        else:
            self.source = str(definition)
            self._compile(columns)

    def _compile(self, columns: Collection[str]) -> None:
        environment = _PROMPT_ENVIRONMENT if self._key == "doc_to_text" else _VALUE_ENVIRONMENT
        try:
            template = environment.from_string(self.source)
        except jinja2.TemplateError as error:
            raise TadError(f"{self._key} is not a Jinja template: {error}") from error
        self.variables = variables = jinja2.meta.find_undeclared_variables(environment.parse(self.source))
        # A bare word is a misspelt column far more often than a constant.
        if re.fullmatch(r"\w+", self.source) and self.source.lower() not in ("yes", "no", "true", "false"):
            raise create_unknown_name_error(f"column in {self._key}", self.source, columns)

        def render_row(row: Record) -> str:
            blank_cells = {name: _create_blank_cell(name) for name in variables if row.get(name, "") is None}
            return template.render({**row, **blank_cells})

        self._get = render_row
        if len(variables) == 1:
            self.column = column = min(variables)
            rendered: dict[str, str] = {}

            def render_cached(row: Record) -> str:
                """Thousands of rows have the same few questions."""
                value = row.get(column)
                if not isinstance(value, str):
                    return render_row(row)
                return rendered.get(value) or rendered.setdefault(value, render_row(row))

            self._get = render_cached

    def __call__(self, row: Record) -> Any:
        try:
            return self._get(row)
        except BlankCellError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise TadError(f"{self._key} failed ({reason}). The columns are: {', '.join(row)}.") from error


class TaskTable(NamedTuple):
    """The rows of a task's data set. There is at least one."""

    rows: list[TableRow]
    classes: Classes
    # See `Benchmark.source`.
    source: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.source["name"]

    @property
    def columns(self) -> Collection[str]:
        return self.rows[0].values

    def get_column(self, column: str) -> list[Any]:
        return [row.values[column] for row in self.rows]

    def decode_cell(self, row: TableRow, column: str) -> Any:
        """Return the cell, with a `ClassLabel` index replaced by its name."""
        cell: Any = row.values.get(column)
        return dict(enumerate(self.classes[column])).get(cell) if column in self.classes else cell

    def evaluate_field(self, key: str, definition: Any) -> list[Any]:
        accessor = RowAccessor(key, definition, self.columns)
        results = []
        for location, values in self.rows:
            try:
                results.append(get_source_text(accessor(values)))
            except TadError as error:
                raise TadError(f"{self.name}, {location}: {error}") from error
        return results
