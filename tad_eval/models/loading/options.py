"""The model arguments that select a checkpoint and how it is loaded."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from tad_eval.options import CoercedString, Options, convert_number_to_string
from tad_eval.redaction import URL_SCHEME

INVALID_PRETRAINED_MESSAGE = "pretrained= takes a Hub id, a directory, or a loaded model with its processor=."
DEVICE_MAP_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")

_DTYPE_ALIASES = {"float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16", "bf16": "bfloat16"}


def _normalize_dtype(value: object) -> str:
    """Return the canonical name of a `torch.dtype` or of a common alias."""
    name = str(value).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _normalize_device(value: object) -> object:
    if value is None or isinstance(value, dict):
        return value
    return f"cuda:{value}" if type(value) is int else str(value)


def _validate_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from error
    return pattern


def _validate_not_url(value: object) -> object:
    """Reject a URL, which may contain an API key, since a model's name is logged and stored."""
    if isinstance(value, str) and URL_SCHEME.search(value):
        raise ValueError("it takes a Hub id or a directory, not a URL. Give a server as base_url=URL,model=NAME")
    return value


class ModelOptions(Options):
    pretrained: Annotated[Any, BeforeValidator(convert_number_to_string), AfterValidator(_validate_not_url)]
    processor: Annotated[Any, BeforeValidator(convert_number_to_string), AfterValidator(_validate_not_url)] = None
    revision: CoercedString | None = None
    peft: Annotated[CoercedString | None, AfterValidator(_validate_not_url)] = None
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_normalize_dtype)] = "auto"
    device: Annotated[str | None, BeforeValidator(_normalize_device)] = None
    # One of DEVICE_MAP_STRATEGIES, a single device, or a device for each module.
    device_map: Annotated[str | dict[str, Any] | None, BeforeValidator(_normalize_device)] = None
    offload_folder: CoercedString | None = None
    attn_implementation: str | None = None
    trust_remote_code: bool = False
    # Matches the checkpoint's weights that may be ignored, such as a value head.
    unused_weights: Annotated[str, AfterValidator(_validate_regex)] | None = None
