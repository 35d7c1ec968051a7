"""Reads task files for what lm-eval's YAML loader discards: syntax errors, and the source text of scalars."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from tad_eval.errors import TadError
from tad_eval.paths import TASKS_DIRECTORY

_DECLARED_NAME = re.compile(r"""^(?:task|group)\s*:\s*["']?([^\s"'#]+)""", re.MULTILINE)
_DECLARED_TAGS = re.compile(r"^tag\s*:(.*(?:\n\s*-.*)*)", re.MULTILINE)


def _parse_task_file(file: Path, including_files: Collection[Path] = ()) -> dict[str, Any]:
    """Return the YAML node of each top-level key, with `include` resolved."""
    if file in including_files:
        raise TadError(f"{file} includes itself.")
    try:
        root = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        location = f"{file}, line {mark.line + 1}," if mark else str(file)
        hint = "Put quotes around a value that contains ': ' or starts with '{{'."
        raise TadError(f"{location} is not valid YAML: {error.problem}. {hint}") from error
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise TadError(f"Cannot read the task file {file}: {' '.join(str(error).split())}") from error
    if not isinstance(root, yaml.MappingNode):
        raise TadError(f"{file} is not a YAML mapping.")
    nodes = {str(key.value): value for key, value in root.value}
    inherited_nodes: dict[str, Any] = {}
    if include := nodes.get("include"):
        for node in include.value if isinstance(include, yaml.SequenceNode) else [include]:
            path = file.parent / str(node.value)
            builtin_path = TASKS_DIRECTORY / Path(str(node.value)).name
            path = builtin_path if builtin_path.is_file() and not path.exists() else path
            if not path.is_file():
                raise TadError(f"{file}, line {node.start_mark.line + 1}: the included file {path} does not exist.")
            inherited_nodes |= _parse_task_file(path.resolve(), [*including_files, file])
    return inherited_nodes | nodes


def _validate_values(file: Path) -> None:
    """Construct each value, which fails for valid syntax such as an unquoted `{{ question }}` or an unknown tag."""

    class Constructor(SafeConstructor):
        pass

    Constructor.add_constructor("!function", lambda _, node: node.value)
    for key, node in _parse_task_file(file).items():
        try:
            Constructor().construct_document(node)
        except (yaml.YAMLError, ValueError) as error:
            raise TadError(
                f"{file}, line {node.start_mark.line + 1}: the value of {key} is not valid YAML "
                f"({getattr(error, 'problem', error)}). Put quotes around a template."
            ) from error


def find_invalid_files(directory: Path) -> Iterator[tuple[set[str], TadError]]:
    """For each task file that lm-eval skips, yield its task, group and tag names, and the error."""
    for file in sorted(directory.glob("**/*.yaml")):
        try:
            _validate_values(file)
        except TadError as error:
            text = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
            tags = re.findall(r"[\w.-]+", " ".join(_DECLARED_TAGS.findall(text)))
            yield {*_DECLARED_NAME.findall(text), *tags}, error


def find_member_names(names: Collection[Any], task_index: Mapping[str, Any]) -> set[str]:
    """Return `names` and, recursively, the members of those that are groups or tags."""
    visited: set[str] = set()
    pending: list[Any] = list(names)
    while pending:
        member = pending.pop()
        if isinstance(member, list):
            pending += member
        elif isinstance(member, dict):
            pending += [member.get("task"), member.get("group")]
        elif isinstance(member, str) and member not in visited:
            visited.add(member)
            if entry := task_index.get(member):
                pending.append(entry.cfg or list(entry.tags))
    return visited


def get_task_class_name(entry: Any) -> str | None:
    """Return the tad-eval class, such as YesNoTask, that an `entry` of lm-eval's task index names."""
    module, _, name = str((entry.cfg or {}).get("class")).rpartition(".")
    return name if module.endswith("tad_eval.harness.task") else None


def read_literal(file: Path, key: str, value: Any) -> Any:
    """Return `value`, a list or a boolean under `key`, as its source text: YAML parses yes as True and 010 as 8."""
    items = value if isinstance(value, list) else [value] if isinstance(value, bool) else []
    if all(isinstance(item, str) for item in items):
        return value
    node: Any = _parse_task_file(file).get(key) if file.is_file() else None
    item_nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
    # A group, or a configuration given in Python, may have overridden the file's value.
    is_scalar = all(isinstance(item, yaml.ScalarNode) for item in item_nodes)
    if is_scalar and SafeConstructor().construct_document(node) == value:
        texts = [item.value for item in item_nodes]
        return texts if isinstance(value, list) else texts[0]
    if isinstance(value, bool) or all(isinstance(item, str) or type(item) is int for item in items):
        return value
    raise TadError(f"{key}={value!r} has items that are not strings. Put quotes around each item.")
