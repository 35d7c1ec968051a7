"""Keeps the credentials in a task's config out of results and error messages."""

import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tad_eval.answers.yes_no.parser import YesNoOptions
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.errors import TadError
from tad_eval.redaction import REDACTED, URL_SCHEME, get_remote_file_name, redact_location, redact_locations

# The arguments of `load_dataset` and of its CSV, JSON and Parquet builders that cannot be credentials.
_SAFE_DATASET_KWARGS = frozenset(
    {"name", "revision", "data_dir", "data_files", "cache_dir", "download_mode", "verification_mode", "num_proc"}
    | {"sep", "delimiter", "quotechar", "encoding", "header", "skiprows", "names", "column_names", "usecols"}
    | {"quoting", "escapechar", "field", "columns", "metadata_filenames"}
)
_SAFE_METADATA = frozenset({"version", "config_source", *TaskOptions.model_fields, *YesNoOptions.model_fields})
_URL_IN_TEXT = re.compile(rf"{URL_SCHEME.pattern}[^\s'\"]+", re.IGNORECASE)
# Replacing shorter values would corrupt ordinary words of a message.
_MIN_SECRET_LENGTH = 6


def redact_data_source(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a dumped task config without the credentials in `dataset_path` and `dataset_kwargs`."""
    redacted = dict(config)
    if "dataset_path" in config:
        redacted["dataset_path"] = redact_locations(config["dataset_path"])
    if config.get("dataset_kwargs"):
        redacted["dataset_kwargs"] = {
            name: redact_locations(value) if _is_safe_argument(name, value) else REDACTED
            for name, value in config["dataset_kwargs"].items()
        }
    return redacted


def filter_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the task's own options. lm-eval merges every model argument into `metadata`, an API key included."""
    return {name: redact_locations(value) for name, value in metadata.items() if name in _SAFE_METADATA}


def redact_source(source: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a benchmark's `source`, whose name may be the end of a signed URL."""
    file_names = {Path(url).name: get_remote_file_name(url) for url in _find_urls(config)}
    return {
        key: file_names.get(value, redact_location(value)) if isinstance(value, str) else value
        for key, value in source.items()
    }


@contextmanager
def redact_errors(config: Mapping[str, Any]) -> Iterator[None]:
    """Replace an exception whose message or causes quote a credential in `config` with a redacted TadError."""
    try:
        yield
    except Exception as error:
        replacements = _find_secrets(config)
        if not replacements or _redact_text(text := _format_messages(error), replacements) == text:
            raise
        message = str(error) if isinstance(error, TadError) else f"{config['task']}: {type(error).__name__}: {error}"
        raise TadError(_redact_text(message, replacements)) from None


def _is_safe_argument(name: str, value: Any) -> bool:
    return name in _SAFE_DATASET_KWARGS or value is None or isinstance(value, bool)


def _find_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_strings(item)


def _find_urls(config: Mapping[str, Any]) -> list[str]:
    values = [config.get(key) for key in ("dataset_path", "dataset_kwargs", "metadata")]
    return [text for text in _find_strings(values) if redact_location(text) != text]


def _find_secrets(config: Mapping[str, Any]) -> dict[str, str]:
    """Return each string that may be a credential, with its replacement."""
    replacements: dict[str, str] = {}
    for url in _find_urls(config):
        # Libraries also quote a URL in parts, with or without percent-encoding.
        redacted = redact_location(url)
        for part in re.split("[/:@?&#]", url):
            secret = part.partition("=")[2] or part
            if secret not in redacted:
                replacements |= dict.fromkeys((secret, unquote(secret)), REDACTED)
        replacements |= {Path(url).name: get_remote_file_name(url), url: redacted}
    for name, value in (config.get("dataset_kwargs") or {}).items():
        if not _is_safe_argument(name, value):
            replacements |= dict.fromkeys(_find_strings(value), f"<dataset_kwargs.{name}>")
    return {secret: text for secret, text in replacements.items() if len(secret) >= _MIN_SECRET_LENGTH}


def _redact_text(text: str, replacements: Mapping[str, str]) -> str:
    secrets = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    # The last alternative matches a URL that a library has re-encoded or truncated.
    pattern = re.compile(f"{secrets}|{_URL_IN_TEXT.pattern}")
    return pattern.sub(lambda match: replacements.get(match[0]) or redact_location(match[0]), text)


def _format_messages(error: BaseException) -> str:
    """Return the messages of `error` and its causes, without source lines."""
    return "".join(traceback.format_exception(error, limit=0))
