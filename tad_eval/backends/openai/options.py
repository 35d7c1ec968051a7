"""The arguments of `tad-server`, and the redaction of their secrets."""

import os
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from tad_eval.backends.openai.extra_body import iterate_secrets, parse_extra_body
from tad_eval.options import CoercedString, Options
from tad_eval.redaction import REDACTED, redact_url

# A shorter string is not a key, and replacing it would corrupt the message.
_MIN_SECRET_LENGTH = 4


def _normalize_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:  # its message may quote a password
        is_valid = False
    if not is_valid:
        raise ValueError("expected a URL such as http://localhost:8000/v1")
    return parts._replace(path=parts.path.rstrip("/")).geturl()


class ServerOptions(Options):
    API_KEY_VARIABLE: ClassVar[str] = "OPENAI_API_KEY"

    # Any part of it may be a secret: record and print it only through `redact_url`.
    base_url: Annotated[str, AfterValidator(_normalize_url)] = Field(repr=False)
    model: CoercedString
    revision: CoercedString | None = None
    concurrency: int = Field(8, ge=1)
    timeout: float = Field(120, gt=0)
    max_retries: int = Field(5, ge=0)
    top_logprobs: int = Field(20, ge=1)
    unreported: Literal["stop", "unanswered"] = "stop"
    sampling_rate: int = Field(16_000, ge=1)
    window_seconds: float = Field(30, gt=0)
    # Any string in it may be a secret: record it only through `redact_extra_body`.
    extra_body: Annotated[dict[str, Any] | None, BeforeValidator(parse_extra_body)] = Field(None, repr=False)
    # lm-eval gives every model a device.
    device: str | None = None


def redact_message(message: str, options: ServerOptions) -> str:
    """Remove the API key, and the parts of `base_url` and `extra_body` that results omit. Servers quote all three."""
    url = urlsplit(options.base_url)
    safe_segments = redact_url(options.base_url).split("/")
    secrets = {os.environ.get(options.API_KEY_VARIABLE), url.username, url.password, url.query, url.fragment}
    secrets |= {segment for segment in url.path.split("/") if segment not in safe_segments}
    secrets |= {value or name for name, value in parse_qsl(url.query, keep_blank_values=True)}
    secrets |= set(iterate_secrets(options.extra_body))
    variants = {variant for secret in secrets if secret for variant in (secret, unquote(secret))}
    for secret in sorted(variants, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            message = message.replace(secret, REDACTED)
    return message
