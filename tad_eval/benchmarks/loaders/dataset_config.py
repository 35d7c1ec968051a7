"""The keys of a task's YAML file that describe its data set."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tad_eval.audio.clip import Clip
from tad_eval.benchmarks.loaders.fields import Record
from tad_eval.benchmarks.questions import AnswerFormat
from tad_eval.redaction import get_remote_file_name


@dataclass(frozen=True)
class DatasetConfig:
    """See docs/extending.md for the keys."""

    answer_type: str
    split: str
    doc_to_audio: Any
    doc_to_text: Any
    doc_to_target: Any
    dataset_path: str | None = None
    dataset_name: str | None = None
    dataset_kwargs: Mapping[str, Any] | None = None
    process_docs: Callable[[Any], Any] | None = None
    columns: Mapping[str, str] | None = None
    audio_source: Callable[[Collection[str]], Mapping[str, Clip]] | None = None
    audio_is_named: bool = False
    clip_sounds: Callable[[], Mapping[str, Collection[str]]] | None = None
    paired: bool = False
    read_row: Callable[[Record], Record] | None = None
    doc_to_choice: Any = None
    word_rule: bool = False
    official_rule: str | None = None
    breakdowns: Sequence[str] | None = None
    releases: Mapping[str, str] | None = None
    questions: Sequence[str] | None = None
    answer_format: AnswerFormat | None = None
    # The directory of the YAML file.
    task_directory: Path = Path()

    @property
    def is_published(self) -> bool:
        """Whether published scores include all its rows, so that a defective row is kept and not refused."""
        return bool(self.releases or self.official_rule)

    def list_audio_directories(self) -> list[Path]:
        """Return the possible base directories of a relative audio path."""
        data_dir = Path((self.dataset_kwargs or {}).get("data_dir") or "")
        file_directories = [file.parent for file in self._list_data_files()]
        directories = [Path(str(self.dataset_path)), *file_directories, data_dir, self.task_directory, Path()]
        return list(dict.fromkeys(directory.resolve() for directory in directories if directory.is_dir()))

    def get_local_name(self) -> str:
        """Return the name under which results record a data set that is not on the Hub."""
        data_dir = (self.dataset_kwargs or {}).get("data_dir")
        path = next(iter(self._list_data_files()), Path(data_dir or str(self.dataset_path)).resolve())
        # `Path` has collapsed the "//" of a URL, whose query may contain a signature.
        is_url = path.parts and path.parts[0].endswith(":")
        return get_remote_file_name(path.as_posix().replace(":/", "://", 1)) if is_url else path.name

    def _list_data_files(self) -> list[Path]:
        data_files = (self.dataset_kwargs or {}).get("data_files") or []
        splits = data_files.values() if isinstance(data_files, Mapping) else [data_files]
        return [Path(file) for files in splits for file in ([files] if isinstance(files, str) else files)]
