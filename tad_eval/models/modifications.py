"""Finds the user's hooks and patches in a model. Only the eager runner is guaranteed to run them."""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tad_eval.errors import TadError, format_first_items

# The location of each modification, such as "model.layers.0.self_attn (forward hook)", and its code.
Modifications = dict[str, Any]

# Code from these packages is part of the model as it is loaded. `transformers_modules` holds remote code.
_UPSTREAM_PACKAGES = sys.stdlib_module_names | {
    *("torch", "transformers", "transformers_modules", "huggingface_hub", "accelerate", "peft", "kernels", "tad_eval"),
    *("bitsandbytes", "torchao", "compressed_tensors", "gptqmodel", "awq", "optimum", "hqq"),
    *("timm", "typing_extensions"),
}
_DEFINITION_PATTERN = re.compile(r"^(?:def|class) (\w+)", re.MULTILINE)
_MAX_WRAPPER_DEPTH = 16


def find_library_patches(config: Any, attn_implementation: str | None = None) -> Modifications:
    """Return the process-wide modifications that affect every model with this `config`. Loads no weights."""
    modifications = dict(_find_custom_hooks("every module", vars(nn.modules.module), prefix="_global"))
    for cls in vars(nn).values():
        if isinstance(cls, type) and issubclass(cls, nn.Module) and is_custom_code(cls.forward):
            modifications[f"torch.nn.{cls.__name__}.forward"] = cls.forward
    configs = list(_list_configs(config))
    # A checkpoint's config gets its implementation only when the weights load.
    for name in sorted({sub_config._attn_implementation or attn_implementation or "sdpa" for sub_config in configs}):
        if name in ALL_ATTENTION_FUNCTIONS and is_custom_code(ALL_ATTENTION_FUNCTIONS[name]):
            modifications[f"attention function {name!r}"] = ALL_ATTENTION_FUNCTIONS[name]
    config_modules = {type(sub_config).__module__ for sub_config in configs}
    for name in sorted(module.replace(".configuration_", ".modeling_") for module in config_modules):
        if ".modeling_" in name and name in sys.modules:  # a module that has not been imported cannot be patched
            modifications.update(_find_module_patches(sys.modules[name]))
    return modifications


def find_model_modifications(model: nn.Module) -> Modifications:
    """Return the hooks, replaced methods and custom layers of `model` itself."""
    modifications: Modifications = {}
    for path, module in model.named_modules():
        modifications.update(_find_instance_modifications(path or "model", module))
    return modifications


def validate_entry_points(outer_model: nn.Module, model: nn.Module) -> None:
    """Reject modifications that cannot run: only the forward of `model`, which `outer_model` contains, is called."""
    model_path = next(path for path, module in outer_model.named_modules() if module is model)
    locations: list[str] = []
    for path, module in outer_model.named_modules():
        is_wrapper = module is not model and (not path or model_path.startswith(f"{path}."))
        name = type(module).__name__
        if is_wrapper:
            locations += dict(_find_custom_hooks(name, vars(module)))
        entry_points = ("generate", "forward") if is_wrapper else ("generate",) if module is model else ()
        locations += [f"{name}.{method}" for method in entry_points if is_custom_code(_get_method(module, method))]
    if locations:
        raise TadError(
            f"These changes to the model would have no effect: {format_first_items(locations)}. tad-eval never calls "
            f"generate() or a wrapper, only the forward of {type(model).__name__}. Apply them to that module or its "
            "layers, or evaluate a Python function that calls your model."
        )


def _list_configs(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _list_configs(value)


def _get_method(module: nn.Module, name: str) -> Any:
    return vars(module).get(name, getattr(type(module), name, None))


def _is_upstream_module(name: object) -> bool:
    return str(name).partition(".")[0] in _UPSTREAM_PACKAGES


def is_custom_code(code: Any, depth: int = 0) -> bool:
    """Return whether a callable is, or wraps, code from outside `_UPSTREAM_PACKAGES`."""
    if code is None or depth > _MAX_WRAPPER_DEPTH:  # `__wrapped__` may form a cycle
        return False
    if isinstance(code, MethodType | staticmethod | classmethod):
        return is_custom_code(code.__func__, depth + 1)
    if isinstance(code, functools.partial | functools.partialmethod):
        is_custom = is_custom_code(code.func, depth + 1)
    elif isinstance(code, FunctionType):  # `functools.wraps` copies `__module__`, but not the globals
        is_custom = not _is_upstream_module(code.__globals__.get("__name__"))
    else:
        is_custom = not _is_upstream_module((code if isinstance(code, type) else type(code)).__module__)
    return is_custom or is_custom_code(getattr(code, "__wrapped__", None), depth + 1)


def _find_custom_hooks(location: str, attributes: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for attribute, hook_type in {"_forward_pre_hooks": "forward pre-hook", "_forward_hooks": "forward hook"}.items():
        if hooks := [hook for hook in attributes.get(prefix + attribute, {}).values() if is_custom_code(hook)]:
            yield f"{location} ({hook_type})", hooks


def _find_custom_methods(cls: type) -> dict[str, Any]:
    return {
        name: member
        for name, member in vars(cls).items()
        if (inspect.isroutine(member) or name == "forward")
        and not name.startswith("__annotate")
        and is_custom_code(member)
    }


@functools.cache
def _list_definitions(file: str) -> list[str]:
    """Return the names that a source file defines, as opposed to those that it imports."""
    return _DEFINITION_PATTERN.findall(Path(file).read_text(encoding="utf-8")) if Path(file).is_file() else []


def _find_module_patches(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name in _list_definitions(str(module.__file__)):
        value = vars(module).get(name)
        if is_custom_code(value):
            yield f"{module.__name__}.{name}", value
        elif isinstance(value, type) and issubclass(value, nn.Module):
            yield from ((f"{name}.{method}", code) for method, code in _find_custom_methods(value).items())


def _find_instance_modifications(path: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from _find_custom_hooks(path, vars(module))
    for cls in type(module).__mro__:
        yield from ((f"{cls.__name__}.{method}", code) for method, code in _find_custom_methods(cls).items())
    for name, value in vars(module).items():
        if name in ("forward", "_old_forward"):
            # Another module's forward is a patch, even if it is upstream code.
            is_patch = is_custom_code(value) or getattr(value, "__self__", module) is not module
        else:
            is_method = inspect.isroutine(value) or isinstance(value, functools.partial)
            is_patch = (is_method and is_custom_code(value)) or (name == "_hf_hook" and _has_custom_hook(value))
        if is_patch:
            yield f"{path}.{name}", value


def _has_custom_hook(accelerate_hook: Any) -> bool:
    return is_custom_code(accelerate_hook) or any(map(_has_custom_hook, getattr(accelerate_hook, "hooks", ())))
