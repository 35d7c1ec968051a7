"""Creates the backend that a set of model arguments describes."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import BaseModel

from tad_eval.backends.function import FunctionBackend
from tad_eval.backends.local import LocalBackend
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.errors import TadError
from tad_eval.methods.base import Method
from tad_eval.methods.registry import MethodRegistry
from tad_eval.options import validate_option_names
from tad_eval.storage.schema import RunMetadata

AnyBackend = LocalBackend | OpenAIBackend | FunctionBackend
# lm-eval passes these to every model. The engine sizes its batches in tokens instead.
IGNORED_ARGUMENTS = ("batch_size", "max_batch_size")


def get_model_argument(model: Any) -> dict[str, Any]:
    """Return `model` under the name of its argument: `function` or `pretrained`."""
    if isinstance(model, str):
        is_function = model.rpartition(":")[0].endswith(".py")
    else:
        is_function = callable(model) and not (isinstance(model, torch.nn.Module) and hasattr(model, "config"))
    return {"function" if is_function else "pretrained": model}


def get_backend_class(arguments: Mapping[str, Any]) -> type[AnyBackend]:
    return OpenAIBackend if "base_url" in arguments else FunctionBackend if "function" in arguments else LocalBackend


def create_backend(arguments: Mapping[str, Any], method_registry: MethodRegistry | None = None) -> AnyBackend:
    """Raise TadError if one of `arguments` is unknown, or is a parameter of a method in `method_registry`."""
    method_registry = method_registry or MethodRegistry()
    validate_parameter_names(method_registry)
    if misplaced := sorted(arguments.keys() & {"method", *method_registry.list_parameter_names()}):
        raise TadError(f"{misplaced[0]} belongs to a method. Give it in --methods, as in tad:0.5:tau=0.4.")
    backend_class = get_backend_class(arguments)
    validate_option_names("model argument", arguments, *backend_class.OPTIONS)
    return backend_class(arguments)


def validate_parameter_names(method_registry: MethodRegistry) -> None:
    """A method's parameters share one namespace with --model_args, --metadata and the results' metadata."""
    backend_options = (*LocalBackend.OPTIONS, *OpenAIBackend.OPTIONS, *FunctionBackend.OPTIONS)
    models: list[type[BaseModel]] = [RunMetadata, TaskOptions, *backend_options]
    used_names = {"method_file", *IGNORED_ARGUMENTS, *(name for model in models for name in model.model_fields)}
    for method_class in method_registry.method_classes.values():
        if conflicts := sorted(used_names & method_class.model_fields.keys() - Method.model_fields.keys()):
            raise TadError(
                f"{method_class.__name__} cannot have a parameter named {conflicts[0]}, which is an option or a "
                "results key. Rename it, or drop its annotation."
            )
