"""Removes credentials from values before they are recorded or printed. Only what is known to be safe is kept."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

REDACTED = "REDACTED"

# The fixed path segments of OpenAI-compatible APIs. Any other segment may be a key or an account id.
_SAFE_PATH_SEGMENT = re.compile(
    r"v\d{1,2}(?:(?:alpha|beta)\d?)?|api|openai|compatible-mode|compat|deployments|engines|inference|models|chat"
    r"|completions|"
)
URL_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
# The Hub takes its token separately, so an hf:// URL cannot contain one.
_HUB_URL = re.compile(r"hf://(?:datasets/)?[\w.-]+/[^?#:]*")
_DATA_FILE_NAME = re.compile(r"[\w*. -]+\.(?:csv|tsv|jsonl?|parquet|arrow|txt|tar|zip)(?:\.(?:gz|bz2|xz|zst))?")


def redact_url(url: str) -> str:
    """Return the scheme, host, port and known-safe path segments of `url`. Never raises, and is idempotent.

    User information, query and fragment are dropped; every other path segment becomes `REDACTED`.
    """
    try:
        parts = urlsplit(url.strip())
        host = parts.hostname
        port = parts.port
    except ValueError:
        return REDACTED
    if not parts.scheme or not host:
        return REDACTED
    # An unescaped "/", "?" or "#" in a password ends the authority early, so the credentials are parsed as the host.
    if "@" in parts.path + parts.query + parts.fragment or host == REDACTED.lower():
        return f"{parts.scheme}://{REDACTED}"
    authority = (f"[{host}]" if ":" in host else host) + ("" if port is None else f":{port}")
    segments = [part if _SAFE_PATH_SEGMENT.fullmatch(part) else REDACTED for part in parts.path.rstrip("/").split("/")]
    return f"{parts.scheme}://{authority}{'/'.join(segments)}"


def get_remote_file_name(url: str) -> str:
    """Return the last path segment of `url` if it is the name of a data file, or else `REDACTED`."""
    path = re.split("[?#]", url.partition("://")[2], maxsplit=1)[0].partition("/")[2]
    name = path.rpartition("/")[2]
    return name if _DATA_FILE_NAME.fullmatch(name) else REDACTED


def redact_location(location: str) -> str:
    """Return a local path or a Hub id unchanged, and a URL as `redact_url` does but with its data file's name."""
    scheme = URL_SCHEME.search(location)
    if scheme is None or _HUB_URL.fullmatch(location):
        return location
    url = location[scheme.start() :]
    redacted = redact_url(url)
    if redacted.endswith(f"/{REDACTED}") and redacted.count("/") > 2:
        redacted = redacted.removesuffix(REDACTED) + get_remote_file_name(url)
    return location[: scheme.start()] + redacted


def redact_locations(value: Any) -> Any:
    """Apply `redact_location` to every string in a nested value."""
    if isinstance(value, Mapping):
        return {key: redact_locations(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_locations(item) for item in value]
    return redact_location(value) if isinstance(value, str) else value


def redact_model_args(model_args: Mapping[str, Any]) -> dict[str, Any]:
    """Return `model_args` as results record them. The backend has validated the names."""
    return {
        name: redact_url(str(value)) if name == "base_url" else redact_locations(value)
        for name, value in model_args.items()
    } | dict.fromkeys(model_args.keys() & {"extra_body"}, REDACTED)
