"""The methods that a run can name: the built-in ones, and the user's."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tad_eval.custom_code import import_file
from tad_eval.errors import TadError, create_unknown_name_error
from tad_eval.methods.aad import AAD
from tad_eval.methods.acd import ACD
from tad_eval.methods.amti import AMTI
from tad_eval.methods.avs import AVS
from tad_eval.methods.base import Default, Method
from tad_eval.methods.calibrate import Calibrate
from tad_eval.methods.dola import DoLa
from tad_eval.methods.mata import MATA
from tad_eval.methods.match import MATCH
from tad_eval.methods.pai import PAI
from tad_eval.methods.silence import Silence
from tad_eval.methods.tad import TAD

BUILTIN_METHODS: dict[str, type[Method]] = {
    method_class.name: method_class
    for method_class in (Default, AAD, TAD, AVS, Calibrate, ACD, DoLa, AMTI, PAI, MATA, MATCH, Silence)
}
PAPER_METHODS = ("default", "aad:0.5", "aad:1", "tad:0.5", "tad:1")
DEFAULT_METHOD = Default()
SILENCE_METHOD = Silence()
# A custom method defines at least one of these.
_EFFECTIVE_FUNCTIONS = "scores", "steering", "edit_attention", "create_earlier_turn"
_REQUIRED_MEMBERS = {
    "select_attention_layers": "edit_attention",
    "needs_branch": "branch_text",
    **dict.fromkeys(("select_logit_layers", "branch_text", "uses_history"), "scores"),
}

# A short form such as `tad:0.5`, a class with its default parameters, or an instance.
MethodSpec = str | Method | type[Method]


def is_builtin(method_class: type[Method]) -> bool:
    """Return whether `method_class` is registered here, so that the package's version identifies its code."""
    return method_class in BUILTIN_METHODS.values()


class MethodRegistry:
    def __init__(self, method_file: object = None) -> None:
        self.method_classes = dict(BUILTIN_METHODS)
        self.custom_classes = [] if method_file is None else _import_method_classes(str(method_file))
        for method_class in self.custom_classes:
            self._register_class(method_class)

    def create_methods(self, specs: Iterable[MethodSpec] | None) -> list[Method]:
        """Return the distinct methods of `specs`. None selects the paper's five and those of `method_file`."""
        if specs is None:
            specs = [*PAPER_METHODS, *self.custom_classes]
        specs = [specs] if isinstance(specs, str) else list(specs)
        # Register classes first, so that a short form can name one that comes later.
        for spec in specs:
            if not isinstance(spec, str):
                self._register_class(type(spec) if isinstance(spec, Method) else spec)
        methods = (
            _validate_declarations(spec) if isinstance(spec, Method) else _create_method(*self._parse_spec(spec))
            for spec in specs
        )
        return list(dict.fromkeys(methods))

    def create_method_from_arguments(self, arguments: Mapping[str, Any]) -> Method:
        """Return the method that a model's `arguments` select.

        A built-in method ignores the other methods' parameters, so that one script can run them all.
        """
        if "method" not in arguments and len(self.custom_classes) > 1:
            names = ", ".join(method_class.name for method_class in self.custom_classes)
            raise TadError(f"method_file defines {names}. Choose with method=.")
        spec = arguments.get("method", self.custom_classes[0] if self.custom_classes else "tad")
        method_class, spec_parameters = self._parse_spec(spec)
        parameter_names = method_class.list_parameter_names()
        other_arguments = {name: value for name, value in arguments.items() if name not in parameter_names}
        unused_names = other_arguments.keys() & self.list_parameter_names()
        if unused_names and not is_builtin(method_class):
            raise TadError(f"The method {method_class.name} has no parameter {min(unused_names)}.")
        for builtin_class in BUILTIN_METHODS.values():
            builtin_class.from_arguments(other_arguments)  # an ignored value must still be valid
        if duplicate_names := spec_parameters.keys() & arguments.keys():
            raise TadError(f"{min(duplicate_names)} is given twice: as an argument, and in method={spec}.")
        parameters = {name: arguments[name] for name in parameter_names if name in arguments}
        return _create_method(method_class, parameters | spec_parameters)

    def list_parameter_names(self) -> set[str]:
        return {name for method_class in self.method_classes.values() for name in method_class.list_parameter_names()}

    def _parse_spec(self, spec: MethodSpec) -> tuple[type[Method], dict[str, Any]]:
        """Return the class of `spec`, which is registered if it is new, and the parameters that `spec` sets."""
        if isinstance(spec, Method):
            return self._register_class(type(spec)), spec.model_dump(exclude_unset=True)
        if not isinstance(spec, str):
            return self._register_class(spec), {}
        # The number in `reference=blur:30` belongs to the reference.
        name, *parts = re.findall(r"reference=\w+:[-+.\d][^:=]*|(?<![^:])[^:]*", spec.strip())
        if name not in self.method_classes:
            hint = "" if self.custom_classes else " For a custom method, add method_file=FILE to --model_args."
            raise TadError(f"{create_unknown_name_error('method', name, self.method_classes)}{hint}")
        method_class = self.method_classes[name]
        parameter_names = method_class.list_parameter_names()
        parameters: dict[str, Any] = {}
        for index, part in enumerate(parts):
            key, _, value = part.rpartition("=")
            if not key and index == 0 and parameter_names:
                key = parameter_names[0]
                if key in Method.model_fields:
                    raise TadError(f"{spec}: {name} takes {' and '.join(parameter_names)} only by name, as in {key}=1.")
            if key not in parameter_names or key in parameters:
                expected = ", ".join(parameter_names) or "no parameters"
                raise TadError(f"{spec}: {name} takes {expected}, each once, and not {part!r}.")
            parameters[key] = value if method_class.model_fields[key].annotation is str else parse_value(value)
        return method_class, parameters

    def _register_class(self, method_class: Any) -> type[Method]:
        if not _is_method_class(method_class):
            raise TadError(f"{method_class!r} is not a method: expected a name such as tad:1, or a subclass of Method.")
        if not is_builtin(method_class):
            _validate_custom_class(method_class)
        if self.method_classes.setdefault(method_class.name, method_class) is not method_class:
            raise TadError(f"Two methods are named {method_class.name!r}. Change {method_class.__name__}.name.")
        return method_class


def parse_value(text: str) -> Any:
    """Return `text` as an int, a float or a bool if it is one, and otherwise unchanged."""
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _is_method_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Method)


def _import_method_classes(method_file: str) -> list[type[Method]]:
    classes = dict.fromkeys(filter(_is_method_class, vars(import_file(method_file, "method_file")).values()))
    # A class that does not define `name` is a base class.
    custom_classes = [value for value in classes if "name" in vars(value) and not is_builtin(value)]
    if not custom_classes:
        raise TadError(f'{method_file} defines no subclass of tad_eval.Method with a name, as in name = "mine".')
    return custom_classes


def _validate_custom_class(method_class: type[Method]) -> None:
    name = getattr(method_class, "name", "")
    if not re.fullmatch(r"\w[\w.+-]*", str(name)):
        raise TadError(f'{method_class.__name__}.name={name!r} must be letters, digits or "_.+-", as in name = "mine".')
    members = *_EFFECTIVE_FUNCTIONS, *_REQUIRED_MEMBERS
    defined_names = {member for member in members if getattr(method_class, member) is not getattr(Method, member)}
    if defined_names.isdisjoint(_EFFECTIVE_FUNCTIONS):
        raise TadError(f"The method {name} defines none of these functions: {', '.join(_EFFECTIVE_FUNCTIONS)}.")
    for member, required_member in _REQUIRED_MEMBERS.items():
        if member in defined_names and required_member not in defined_names:
            raise TadError(f"The method {name} defines {member}, which has no effect without {required_member}.")


def _create_method(method_class: type[Method], parameters: Mapping[str, Any]) -> Method:
    try:
        return _validate_declarations(method_class.from_arguments(parameters))
    except TadError as error:
        raise TadError(f"The method {method_class.name}: {error}") from None


def _validate_declarations(method: Method) -> Method:
    if not isinstance(method.references, tuple | list):
        raise TadError(f'references={method.references!r} must be a tuple, as in references = ("silence",).')
    if method.branch_text is not None and not (isinstance(method.branch_text, str) and method.branch_text):
        raise TadError(f"branch_text={method.branch_text!r} must be a string that is not empty.")
    names = [reference.name for reference in method.resolved_references]
    if len(set(names)) < len(names):
        raise TadError(f"references must have distinct names, but they are {', '.join(names)}.")
    return method
