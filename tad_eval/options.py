"""Validated option sets, whose errors name the option."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tad_eval.errors import TadError, create_unknown_name_error
from tad_eval.redaction import redact_locations


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Validate the `arguments` that are fields of this class, and ignore the others."""
        try:
            return cls(**{name: value for name, value in arguments.items() if name in cls.model_fields})
        except ValidationError as error:
            details = error.errors()[0]
            name = next(iter(details["loc"]), cls.__name__)
            # Credentials cannot be located in extra_body, or in an invalid URL, which may have no scheme.
            is_printable = name in arguments and name not in ("base_url", "judge_url", "extra_body")
            option = f"{name}={redact_locations(arguments[str(name)])!r}" if is_printable else name
            raise TadError(
                f"{option} is invalid: {details['msg'].removeprefix('Value error, ').rstrip('.')}."
            ) from None


def validate_option_names(
    category: str, arguments: Mapping[str, Any], *option_classes: type[Options], also: Iterable[str] = ()
) -> None:
    """Raise on a name in `arguments` that is neither a field of `option_classes` nor in `also`."""
    valid_names = {*also, *(name for option_class in option_classes for name in option_class.model_fields)}
    for name in arguments:
        if name in valid_names:
            continue
        # lm-eval splits at every comma, so this "name" may be the rest of a URL with a password or a key.
        if re.search("[@/?&]", str(name)) or ("base_url" in arguments and not re.fullmatch("[a-z_]{1,24}", str(name))):
            raise TadError(
                f"Unknown {category} at position {list(arguments).index(name) + 1}; it is not shown because it may "
                "be part of a URL. Specify a server as base_url=URL,model=NAME, and encode a comma in the URL as %2C. "
                f"Choose from: {', '.join(sorted(valid_names))}."
            )
        raise create_unknown_name_error(category, name, valid_names)


def convert_none_to_string(value: object) -> object:
    """lm-eval parses `none` on its command line as None."""
    return "none" if value is None else value


def convert_number_to_string(value: object) -> object:
    """lm-eval parses a string of digits, such as a revision or a directory name, as an integer."""
    return str(value) if type(value) is int or hasattr(value, "__fspath__") else value


CoercedString = Annotated[str, BeforeValidator(convert_number_to_string)]


class NameOptions(Options):
    """Every backend accepts `name`, the model's name in output directories and reports."""

    name: Annotated[CoercedString, Field(min_length=1, max_length=120)] | None = None
