"""The location of a checkpoint, a PEFT adapter or a processor: a directory, or a Hub repository at one commit."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from tad_eval import fingerprints
from tad_eval.downloads import use_offline_mode_if_unreachable
from tad_eval.errors import TadError, is_out_of_memory

_HASHED_SUFFIXES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py"}
# Every supported repository has one of these.
_CONFIG_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json", "preprocessor_config.json")


@contextmanager
def handle_loading_errors(name: str) -> Iterator[None]:
    """Raise TadError if loading `name` fails, and silence warnings about the omitted vision and speech weights."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with use_offline_mode_if_unreachable(name):
            yield
    except TadError:
        raise
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise TadError(f"{name} does not fit in GPU memory. Shard it with device_map=auto.") from error
        advice = "Check the name and the network; for a gated model, accept its terms and run `hf auth login`."
        reason = " ".join(str(error).split())[:500]
        raise TadError(f"Cannot load {name}: {reason} {advice if isinstance(error, OSError) else ''}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _validate_hub_id(name: str, path: Path) -> None:
    """Raise if `name`, which is not a directory, cannot be a Hub id either."""
    if path.exists():
        raise TadError(f"Cannot load {name}: it is a file. Give the directory that contains the checkpoint.")
    if not re.fullmatch(r"(?:\w[\w.-]*/)?\w[\w.-]*", name):
        raise TadError(f"Cannot load {name}: the directory {path.absolute()} does not exist.")


class ModelSource:
    def __init__(self, name: str, revision: str | None = None, subfolder: str = "") -> None:
        self.name = name
        self._revision = revision
        self.subfolder = subfolder
        self.path = os.path.expanduser(name)  # noqa: PTH111 (a Hub id must stay as it is)
        self.is_directory = Path(self.path).is_dir()
        if not self.is_directory:
            _validate_hub_id(name, Path(self.path))
        if self.is_directory and revision:
            raise TadError(f"revision={revision} cannot be applied to the directory {name}.")

    @cached_property
    def commit(self) -> str | None:
        """Every file is read at one commit, which is the one that the results record."""
        if self.is_directory:
            return None
        try:
            path = self._resolve_config_file()
        except TadError as error:
            directory = Path(self.path).absolute()
            reason = f"Cannot load {self.name}: the directory {directory} does not exist"
            if "/" in self.name and directory.parent.is_dir():  # then a path is far more likely than a Hub id
                raise TadError(f"{reason}.") from error
            hub_reason = str(error).removeprefix(f"Cannot load {self.name}: ")
            raise TadError(f"{reason}, and loading that id from the Hub failed. {hub_reason}") from error
        return Path(str(path)).parent.name  # the Hub cache names a snapshot's directory by its commit

    @cached_property
    def version(self) -> str:
        """The commit, or a hash of a directory's model files."""
        if self.commit:
            return self.commit
        directory = Path(self.path)
        files = {file for pattern in ("*", "*-lora/*") for file in directory.glob(pattern)}
        for index_file in directory.glob("*.index.json"):  # it may list shards in a subdirectory
            shards = (self.read_json(index_file.name) or {}).get("weight_map", {}).values()
            files |= {directory / shard for shard in set(shards) if (directory / shard).is_file()}
        hashes = {
            file.relative_to(directory).as_posix(): fingerprints.hash_file(file)
            for file in files
            if file.suffix in _HASHED_SUFFIXES
        }
        return f"xxh128:{fingerprints.hash_json(hashes)}"

    def select_subfolder(self, subfolder: str) -> "ModelSource":
        return ModelSource(self.name, self.commit, subfolder)

    def find_file(self, *names: str) -> Path | None:
        """Return the first of `names` that exists, downloading it if it is not cached."""
        with handle_loading_errors(self.name):
            paths = (self._resolve_file(f"{self.subfolder}/{name}".lstrip("/"), self.commit) for name in names)
            return next((Path(path) for path in paths if path), None)

    def read_json(self, name: str) -> dict[str, Any] | None:
        file = self.find_file(name)
        with handle_loading_errors(self.name):
            return json.loads(file.read_text(encoding="utf-8")) if file else None

    def _resolve_config_file(self) -> str | None:
        with handle_loading_errors(self.name):
            paths = (self._resolve_file(name, self._revision) for name in _CONFIG_FILES)
            # The last call raises an error that states the cause.
            return next(filter(None, paths), None) or transformers.utils.cached_file(
                self.path, _CONFIG_FILES[0], revision=self._revision
            )

    def _resolve_file(self, name: str, revision: str | None) -> str | None:
        return transformers.utils.cached_file(
            self.path,
            name,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
