"""Checks that the Hugging Face Hub is reachable, and logs the size of downloads from it."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, get_session, try_to_load_from_cache
from tqdm import tqdm

HUB_ID_PATTERN = re.compile(r"[\w-]+/[\w.-]+")
_REACHABILITY_TTL_SECONDS = 300

log = logging.getLogger(__name__)


@lru_cache(maxsize=1)
def _is_hub_reachable(time_bucket: float) -> bool:
    """`time_bucket` is only the cache key, so the result expires when it changes."""
    try:
        get_session().head(constants.ENDPOINT, timeout=10)
    except Exception as error:  # the HTTP client's exceptions have no common base class
        log.warning("The Hub is unreachable (%s), so only cached files are used.", error)
        return False
    return True


@contextmanager
def use_offline_mode_if_unreachable(repository: str, *config_modules: Any) -> Iterator[None]:
    """Without a network, the Hub's libraries retry each request for 30 seconds before they use their caches.

    `config_modules` are the modules in which other libraries keep a copy of `HF_HUB_OFFLINE`.
    """
    is_remote = HUB_ID_PATTERN.fullmatch(repository) and not Path(repository).is_dir() and not constants.HF_HUB_OFFLINE
    with ExitStack() as stack:
        if is_remote and not _is_hub_reachable(time.monotonic() // _REACHABILITY_TTL_SECONDS):
            for module in (constants, *config_modules):
                stack.enter_context(override_attribute(module, "HF_HUB_OFFLINE", True))
        yield


@contextmanager
def override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)


def is_cached(repository: str, repo_type: str, file_name: str, revision: str | None = None) -> bool:
    return isinstance(try_to_load_from_cache(repository, file_name, revision=revision, repo_type=repo_type), str)


def log_download_size(repository: str, repo_type: str, patterns: Sequence[str], revision: str | None = None) -> None:
    # If this request fails, the download itself reports the cause.
    with suppress(Exception):
        get_info = HfApi().model_info if repo_type == "model" else HfApi().dataset_info
        files = get_info(repository, revision=revision, files_metadata=True).siblings or []
        size = sum(file.size or 0 for file in files if any(fnmatch(file.rfilename, pattern) for pattern in patterns))
        log.info("Downloading %s from %s, once.", tqdm.format_sizeof(size, "B"), repository)
