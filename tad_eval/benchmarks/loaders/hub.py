"""Loads data sets with `datasets`, and caches their embedded audio as files."""

import glob
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.features.features import require_decoding
from datasets.packaged_modules.cache.cache import Cache
from datasets.table import CastError

from tad_eval import fingerprints
from tad_eval.audio.clip import Clip
from tad_eval.audio.references import encode_wav
from tad_eval.benchmarks.loaders.parquet_files import validate_decoded_size
from tad_eval.benchmarks.loaders.tables import validate_columns
from tad_eval.downloads import is_cached, log_download_size, override_attribute, use_offline_mode_if_unreachable
from tad_eval.errors import TadError
from tad_eval.paths import get_cache_directory, write_atomically

# Options of `load_dataset` that are not the builder's. As in lm-eval, `datasets` runs no scripts.
_PREPARE_OPTIONS = ("num_proc", "verification_mode")
_LOAD_OPTIONS = (*_PREPARE_OPTIONS, "keep_in_memory", "trust_remote_code")


class EmbeddedAudio(NamedTuple):
    # The path that the cell records.
    path: str | None
    # The cache file, named by its content hash. None if the cell has no bytes.
    file: Path | None


@contextmanager
def access_repository(repository: str) -> Iterator[None]:
    """Use offline mode if the Hub is unreachable, and convert any exception to a `TadError`."""
    try:
        with use_offline_mode_if_unreachable(repository, datasets.config):
            yield
    except TadError:
        raise
    except Exception as error:  # huggingface_hub, its HTTP client and datasets have unrelated exception types
        if isinstance(cause := error.__cause__, CastError):
            raise TadError(
                f"The files of the data set {repository} have different columns: {cause.requested_column_names} and "
                f"{cause.table_column_names}. Select files with the same columns in dataset_kwargs.data_files."
            ) from error
        raise TadError(
            f"Cannot load the data set {repository}: {' '.join(str(error).split())[:300]} "
            "Check the name and the network; if it is gated, accept its terms and run `hf auth login`."
        ) from error


@contextmanager
def _disable_audio_codec() -> Iterator[None]:
    """Make `datasets.Audio` pass {"bytes", "path"} cells through, so that torchcodec is not required.

    `datasets` has no option for this: `encode_example` imports torchcodec even with `decode=False`, and the builders
    and `process_docs` create their own `Audio` features.
    """

    def encode_example(feature: Any, cell: Any) -> dict[str, Any]:
        if isinstance(cell, str | Path):
            return {"bytes": None, "path": str(cell)}
        if isinstance(cell, bytes):
            return {"bytes": cell, "path": None}
        if "array" in cell:
            return {"bytes": encode_wav(np.asarray(cell["array"]), cell["sampling_rate"], "FLOAT"), "path": None}
        return {"bytes": cell.get("bytes"), "path": cell.get("path")}

    with (
        override_attribute(datasets.Audio, "encode_example", encode_example),
        override_attribute(datasets.Audio, "decode_example", lambda feature, cell, **options: cell),
    ):
        yield


def create_builder(repository: str, options: Mapping[str, Any]) -> Any:
    """`options` are those of `load_dataset`."""
    if unsupported := sorted(options.keys() & {"split", "streaming"}):
        raise TadError(f"dataset_kwargs cannot hold {unsupported[0]}. A task reads the whole of its test_split.")
    builder_options = {name: value for name, value in options.items() if name not in _LOAD_OPTIONS}
    with access_repository(repository), _disable_audio_codec():
        manifest = _get_cache_manifest(repository, options)
        if datasets.config.HF_HUB_OFFLINE and manifest.exists():
            builder = Cache(repo_id=repository, cache_dir=options.get("cache_dir"), **json.loads(manifest.read_bytes()))
            if _is_prepared(builder):
                return builder
        return datasets.load_dataset_builder(repository, **builder_options)


def hash_selection(repository: str, options: Mapping[str, Any]) -> str:
    """Return the key of the rows that `options`, which are those of `load_dataset`, select from `repository`."""
    selection = {name: str(value) for name, value in options.items() if name != "token" and value is not None}
    return fingerprints.hash_json([repository, selection])


def _get_cache_manifest(repository: str, options: Mapping[str, Any]) -> Path:
    """Return the file that locates the Arrow cache of a selection of a Hub repository's `data_files`.

    `datasets` names that cache by the files' URLs, which it cannot resolve offline.
    """
    return get_cache_directory("data_files") / f"1-{hash_selection(repository, options)}.json"


def _is_prepared(builder: Any) -> bool:
    return Path(builder.cache_dir, "dataset_info.json").exists()


def _list_urls(builder: Any) -> list[str]:
    return [str(url) for urls in (builder.config.data_files or {}).values() for url in urls]


def create_download_manager(builder: Any, repository: str, options: Mapping[str, Any]) -> Any:
    """Also log the size of the download, unless it is cached. All of a config's splits are fetched together."""
    # Each URL is hf://datasets/REPOSITORY@COMMIT/PATH.
    files = [url.partition("@")[2].split("/", 1) for url in _list_urls(builder) if url.startswith("hf://")]
    if not all(len(file) < 2 or is_cached(repository, "dataset", file[1], file[0]) for file in files):
        log_download_size(repository, "dataset", [glob.escape(file[-1]) for file in files], options.get("revision"))
    config = datasets.DownloadConfig(token=builder.token, storage_options=builder.storage_options or {})
    return datasets.DownloadManager(download_config=config, base_path=builder.base_path, record_checksums=False)


def prepare_split(builder: Any, repository: str, split: str, options: Mapping[str, Any]) -> Any:
    with access_repository(repository), _disable_audio_codec():
        if not _is_prepared(builder):
            manager = create_download_manager(builder, repository, options)
            is_parquet = builder.info.builder_name == "parquet"
            urls = [url for url in _list_urls(builder) if is_parquet or url.endswith(".parquet")]
            for url, file in zip(urls, manager.download(urls), strict=True):
                validate_decoded_size(Path(file), Path(url).name, getattr(builder.config, "columns", None))
        builder.download_and_prepare(**{name: options[name] for name in _PREPARE_OPTIONS if name in options})
        if builder.repo_id and options.get("data_files") and not isinstance(builder, Cache):
            location = dict(zip(("config_name", "version", "hash"), Path(builder.cache_dir).parts[-3:], strict=True))
            with write_atomically(_get_cache_manifest(repository, options)) as temporary_file:
                temporary_file.write_text(json.dumps(location | {"dataset_name": builder.dataset_name}))
        return builder.as_dataset(split, in_memory=options.get("keep_in_memory", False))


def load_split(repository: str, columns: Sequence[str], split: str = "test", **options: Any) -> Any:
    dataset = prepare_split(create_builder(repository, options), repository, split, options)
    validate_columns(columns, dataset.column_names, repository)
    return dataset


def get_classes(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column."""
    return {name: feature.names for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)}


def apply_process_docs(dataset: Any, process_docs: Callable[[Any], Any]) -> Any:
    """Caching is disabled, since `datasets` fingerprints a function by its name and would ignore an edit."""
    with _disable_audio_codec(), ExitStack() as stack:
        if datasets.is_caching_enabled():
            datasets.disable_caching()
            stack.callback(datasets.enable_caching)
        result = process_docs(dataset)
    if not isinstance(result, datasets.Dataset):
        raise TadError(f"process_docs must return a datasets.Dataset, not {type(result).__name__}.")
    return result


def read_records(dataset: Any, is_unmodified: bool) -> list[dict[str, Any]]:
    """Return the rows. Embedded audio is moved to the cache, and its cell gets the fields of `EmbeddedAudio`.

    `is_unmodified` means that `dataset` has all the rows of its cache files, in order, so `extract_audio` applies.
    """
    directory = get_cache_directory("clips")
    struct_fields = [field for field in dataset.data.schema if pa.types.is_struct(field.type)]
    audio_columns = [field.name for field in struct_fields if "bytes" in field.type.names]
    others = dataset.select_columns([name for name in dataset.column_names if name not in audio_columns])
    rows = others.with_format("arrow")[:].to_pylist() if others.column_names else [{} for _ in range(len(dataset))]
    # Arrow stores a column of mixed types as JSON text.
    for column in [name for name, feature in others.features.items() if require_decoding(feature)]:
        with _disable_audio_codec():
            for row, cell in zip(rows, others.select_columns([column]).with_format(None)[:][column], strict=True):
                row[column] = cell
    for column in audio_columns:
        if is_unmodified and dataset.cache_files:
            cells = extract_audio(dataset, column)
        else:
            batches = dataset.select_columns([column]).with_format("arrow").iter(batch_size=64)
            cells = _cache_batches(batches, column, directory)
        for row, audio in zip(rows, cells, strict=True):
            row[column] = {"bytes": None, **audio._asdict()}
    return rows


def read_records_without_audio(
    repository: str, config_name: str | None, splits: str, revision: str | None
) -> list[dict[str, Any]]:
    """Return a Parquet data set's rows with only the `path` of their audio, or [] if that requires a full load."""
    tables = [_fetch_table(repository, config_name, split, revision) for split in splits.split("+")]
    if any(table is None for table in tables):
        return []
    rows = [row for table in tables if table is not None for row in table.to_pylist()]
    for cell in (cell for row in rows for cell in row.values() if isinstance(cell, dict) and cell.get("path")):
        cell["path"] = PurePosixPath(cell["path"]).name
    return rows


def _fetch_table(repository: str, config_name: str | None, split: str, revision: str | None) -> pa.Table | None:
    """Offline, return the last fetched table, or None if `datasets` may have cached the whole data set."""
    version = f"{repository}@{revision}" if revision else repository
    cache_file = get_cache_directory("columns") / f"1-{fingerprints.hash_json([version, config_name, split])}.parquet"
    try:
        with access_repository(repository):
            # Offline, this returns a cached data set's builder, which lists no files.
            builder = datasets.load_dataset_builder(repository, config_name, revision=revision)
            urls = (builder.config.data_files or {}).get(split, [])
            tables = [_read_without_audio(url) for url in urls if url.endswith(".parquet")]
    except TadError:
        if not cache_file.exists():
            raise
        tables = []
    if not tables:
        return pq.read_table(cache_file) if cache_file.exists() else None
    table = pa.concat_tables(tables)
    if not Path(repository).is_dir():
        with write_atomically(cache_file) as temporary_file:
            pq.write_table(table, temporary_file)
    return table


def _read_without_audio(url: str) -> pa.Table:
    if Path(url).is_file():
        validate_decoded_size(Path(url), Path(url).name)
    with fsspec.open(url) as file:
        reader = pq.ParquetFile(file)
        return reader.read(columns=[column.path for column in reader.schema if not column.path.endswith(".bytes")])


def extract_audio(dataset: Any, column: str) -> list[EmbeddedAudio]:
    """Cache the audio in `column`, unless an index of the same shards shows that it is cached.

    The shards are streamed and not memory-mapped, since Clotho-AQA's are 5 GB.
    """
    directory = get_cache_directory("clips")
    shards = [Path(entry["filename"]) for entry in dataset.cache_files]
    shard_stats = [(str(shard), shard.stat().st_size, shard.stat().st_mtime_ns) for shard in shards]
    index_file = directory / f"index-1-{fingerprints.hash_json([column, shard_stats])}.json"
    if index_file.exists():
        entries = json.loads(index_file.read_text())
        cells = [EmbeddedAudio(path, directory / name if name else None) for path, name in entries]
        if all(file.exists() for _, file in cells if file):
            return cells
    cells = []
    for shard in shards:
        with pa.OSFile(str(shard)) as stream:
            cells += _cache_batches(pa.ipc.open_stream(stream), column, directory)
    with write_atomically(index_file) as temporary_file:
        temporary_file.write_text(json.dumps([(path, file and file.name) for path, file in cells]))
    return cells


def _cache_batches(batches: Iterable[Any], column: str, directory: Path) -> list[EmbeddedAudio]:
    return [cache_audio(cell.as_py() or {}, directory) for batch in batches for cell in batch.column(column)]


def cache_audio(cell: Mapping[str, Any], directory: Path) -> EmbeddedAudio:
    if cell.get("bytes") is None:
        return EmbeddedAudio(cell.get("path"), None)
    file = directory / fingerprints.hash_bytes(cell["bytes"])
    if not file.exists():
        with write_atomically(file) as temporary_file:
            temporary_file.write_bytes(cell["bytes"])
    return EmbeddedAudio(cell.get("path"), file)


def load_cached_clip(file: Path, name: str, is_published: bool) -> Clip:
    status = file.stat()
    return _load_cached_clip(file, name, is_published, (status.st_size, status.st_mtime_ns))


@cache
def _load_cached_clip(file: Path, name: str, is_published: bool, file_version: tuple[int, int]) -> Clip:
    """Tasks that share a clip hash it once for each `file_version`. `Clip.decode` verifies the hash again."""
    clip = Clip.from_file(file, name, is_published)
    if (fingerprints.hash_file(file) if clip.error else clip.id) != file.name:
        file.unlink()
        raise TadError(f"The cache file of clip {name} was corrupt and has been removed. Run again.")
    return clip
