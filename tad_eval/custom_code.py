"""Imports a file of custom Python code, and computes a version hash of that code."""

import contextlib
import functools
import inspect
import logging
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import xxhash

from tad_eval import fingerprints
from tad_eval.errors import TadError

_LIBRARY_PATHS = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parent))
_SCALAR_TYPES = (str, bytes, int, float, complex, range, PurePath, type(None))
# Maps the version that code has after a run to the version that it had before. See `ignore_side_effects`.
_VERSION_BEFORE_RUN: dict[str, str] = {}


def import_file(path: str, option_name: str) -> ModuleType:
    """Execute the source at `path`, never cached bytecode. It may import the modules in its directory."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise TadError(f"{option_name}={path} is not a file.")
    source = file.read_bytes()
    module = ModuleType(f"_tad_own_{fingerprints.hash_json(str(file))}")
    vars(module).update(__file__=str(file), __source_hash__=fingerprints.hash_bytes(source))
    sys.modules[module.__name__] = module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        location = f"{path}, line {lines[-1]}" if lines else path
        raise TadError(f"{location}: {type(error).__name__}: {error}") from error
    return module


def get_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # an extension function may have no signature
        return {}


def count_required_arguments(function: Callable[..., Any], keyword_names: Collection[str]) -> int:
    """Return the number of positional arguments that `function` requires if it also receives `keyword_names`."""
    return sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for name, parameter in get_parameters(function).items()
        if name not in keyword_names
    )


def compute_version(code: object) -> str:
    """Return a hash of a function, class or object and of the in-memory values that it refers to.

    It distinguishes versions in reports. Equal hashes do not prove equal behaviour, since code can read files, services
    and the environment, so no result may be reused on this hash alone.
    """
    digest = xxhash.xxh3_128()
    visited = {}
    stack = [code]
    while stack:
        value = stack.pop()
        if isinstance(value, _SCALAR_TYPES):
            digest.update(repr(value).encode(errors="backslashreplace"))
        elif id(value) not in visited:
            visited[id(value)] = value  # the reference keeps the id from being reused
            digest.update(type(value).__qualname__.encode())
            stack += _get_children(value)
    return _VERSION_BEFORE_RUN.get(digest.hexdigest(), digest.hexdigest())


@contextlib.contextmanager
def ignore_side_effects(*code: object) -> Iterator[None]:
    """Keep the version of `code` unchanged if it mutates its state in the block, such as a call counter."""
    versions = list(map(compute_version, code))
    try:
        yield
    finally:
        _VERSION_BEFORE_RUN.update(zip(map(compute_version, code), versions, strict=True))


def _is_library(module_name: object) -> bool:
    module = sys.modules.get(str(module_name))
    file = getattr(module, "__file__", None)
    if file is None:  # built in, unless it is a notebook or was run from a string
        return getattr(module, "__spec__", None) is not None
    return file.startswith(_LIBRARY_PATHS) and "__source_hash__" not in vars(module)


def _get_children(value: Any) -> list[Any]:
    if isinstance(value, ModuleType | type):
        if _is_library(value.__module__ if isinstance(value, type) else value.__name__):
            return [getattr(value, "__module__", None), value.__name__]
        # Other dunder entries hold paths and addresses.
        members = {name: item for name, item in vars(value).items() if name[:2] != "__" or name == "__call__"}
        defaults = {name: field.default for name, field in getattr(value, "__pydantic_fields__", {}).items()}
        return [members, defaults, getattr(value, "__bases__", ())]
    if isinstance(value, FunctionType):
        return _get_function_children(value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, BuiltinMethodType):
        return [value.__name__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, dict | MappingProxyType):
        return [len(value), *(item for pair in list(value.items()) for item in pair)]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return [len(value), *value]
    if hasattr(type(value), "__array__") and hasattr(value, "shape"):
        return [tuple(value.shape), _hash_array(value)]
    if isinstance(value, logging.Logger):
        return []
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ()) if isinstance(name, str)]
    if hasattr(value, "__dict__") or slots:
        # Memoized `hash()` values differ between processes.
        state = {name: item for name, item in getattr(value, "__dict__", {}).items() if not str(name).endswith("_hash")}
        return [type(value), state, *slots]
    # An extension type, such as a pattern or a dtype, shows its state in its repr, and perhaps its address.
    return [re.sub("0x[0-9a-f]+", "", repr(value), flags=re.IGNORECASE)]


def _get_function_children(function: FunctionType) -> list[Any]:
    children: list[Any] = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            children.append(cell.cell_contents)
    code = function.__code__
    namespace = function.__globals__
    if _is_library(namespace.get("__name__")):  # a library's decorator may hold the user's function in its closure
        return [function.__module__, function.__qualname__, *children]
    # Unlike the code object, the hash of the source is the same in every Python version.
    source_hash = namespace.get("__source_hash__")
    definition = (source_hash, code.co_qualname, code.co_firstlineno) if source_hash else code
    used_globals = {name: namespace[name] for name in sorted(_get_names(code) & namespace.keys())}
    return [definition, function.__defaults__, function.__kwdefaults__, used_globals, *children]


def _get_names(code: CodeType) -> set[str]:
    names = {name for name in code.co_names if not name.startswith("__")}
    return names.union(*(_get_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _hash_array(array: Any) -> str:
    if hasattr(array, "detach"):  # a tensor
        is_dense = not (array.is_meta or array.is_sparse or array.is_quantized)
        return fingerprints.hash_tensor(array) if is_dense else repr(array)
    values = array.__array__()
    return repr(values.tolist()) if values.dtype.hasobject else fingerprints.hash_bytes(values.tobytes())
