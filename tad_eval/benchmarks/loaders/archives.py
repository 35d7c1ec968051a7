"""Downloads and extracts a tar archive of audio from a data set repository."""

import tarfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from tad_eval import fingerprints
from tad_eval.benchmarks.loaders import hub
from tad_eval.downloads import is_cached, log_download_size
from tad_eval.errors import TadError
from tad_eval.locks import lock_file
from tad_eval.paths import get_cache_directory, write_atomically


def extract_archive(archive: str) -> Path:
    """`archive` is owner/name/file. As in `load_dataset`, a local directory owner/name takes precedence."""
    repository, _, name = archive.rpartition("/")
    with hub.access_repository(repository):
        if not (file := Path(archive)).is_file():
            if not is_cached(repository, "dataset", name):
                log_download_size(repository, "dataset", [name])
            file = Path(hf_hub_download(repository, name, repo_type="dataset"))
    directory = get_cache_directory("archives") / fingerprints.hash_file(file)
    with lock_file(f"{directory}.lock"):
        if not directory.exists():
            try:
                with write_atomically(directory) as temporary_directory, tarfile.open(file) as tar_file:
                    tar_file.extractall(temporary_directory, filter="data")
            except tarfile.TarError as error:
                raise TadError(f"Cannot extract {name}: {error}") from error
    return directory
