"""One SQLite file of the response cache: checksummed rows, repair, and locking that works on every mount."""

import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import batched, chain
from pathlib import Path

import xxhash

from tad_eval.errors import TadError
from tad_eval.locks import lock_file, supports_posix_locks

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# The tables' and columns' names are part of the format.
RESPONSES, PARTIAL_OUTPUTS, METADATA = _TABLES = ("responses", "begun", "facts")
_COLUMNS = "(job TEXT, method TEXT, content BLOB, checksum TEXT, PRIMARY KEY (job, method))"
# SQLITE_ERROR indicates a corrupt schema ("no such column"), since the statements themselves are fixed.
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
# Within the 999 parameters that every build of SQLite allows in a statement.
_ROWS_PER_INSERT = 240
# Large enough that a transaction's pages of the index are not written more than once.
_PAGE_CACHE_KIB = 2**16

# A request's key, a method's key, and JSON.
Row = tuple[str, str, bytes]
Tables = dict[str, list[Row]]


class CorruptCacheError(Exception):
    """SQLite cannot parse the file."""


@contextmanager
def _lock_cache(file: Path) -> Iterator[None]:
    """Serialize access to the cache directory, and translate I/O errors into TadError."""
    try:
        with ExitStack() as stack:
            if os.access(file.parent, os.W_OK):
                stack.enter_context(lock_file(file.parent / ".lock"))
            yield
    except (sqlite3.DatabaseError, OSError) as error:
        raise TadError(
            f"Cannot access the response cache {file}: {error}. Check the free space, quota and permissions of that "
            "file system, then repeat the command: it resumes from the answers that are already stored."
        ) from error


@contextmanager
def _connect(file: Path) -> Iterator[sqlite3.Connection]:
    """Open `file`. The caller holds `_lock_cache`, which replaces SQLite's locks on a mount that has none."""
    uri = file.absolute().as_uri() + ("" if supports_posix_locks(file.parent) else "?nolock=1")
    try:
        with closing(sqlite3.connect(uri, timeout=60, uri=True)) as database:
            database.text_factory = bytes
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise TadError(f"{file} was written by a newer tad-eval (format {version}). Upgrade to use it.")
            yield database
    except UnicodeDecodeError as error:  # SQLite's message quotes the corrupt schema
        raise CorruptCacheError from error
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPTION_CODES:
            raise CorruptCacheError from error
        raise


def _select_rows(file: Path, tables: Iterable[str]) -> tuple[dict[str, list[tuple[bytes, ...]]], bool]:
    """Return every readable row of `tables`, and whether the file is corrupt."""
    rows: dict[str, list[tuple[bytes, ...]]] = {table: [] for table in tables}
    if not file.exists():  # a concurrent run has finished and removed it
        return rows, False
    try:
        with _connect(file) as database:
            existing_tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            for table in (table for table in rows if table.encode() in existing_tables):
                rows[table].extend(database.execute(f"SELECT * FROM {table}"))
    except CorruptCacheError:
        return rows, True
    return rows, False


def read_raw_rows(file: Path, tables: Iterable[str]) -> dict[str, list[tuple[bytes, ...]]]:
    """Return the readable rows of a file of any format, without changing it."""
    with _lock_cache(file):
        return _select_rows(file, tables)[0]


def read_tables(file: Path) -> Tables:
    """Return the rows whose checksums match. A file with any other row is rewritten without it."""
    with _lock_cache(file):
        tables, is_corrupt = _read_valid_rows(file)
        if is_corrupt:
            _rewrite_file(file, tables)
    return tables


def write_tables(file: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    """Insert or replace rows in one transaction. A response removes its request's partial output."""
    with _lock_cache(file):
        try:
            _insert_rows(file, tables)
        except CorruptCacheError:
            _rewrite_file(file, _read_valid_rows(file)[0])
            _insert_rows(file, tables)


def delete_file(file: Path) -> None:
    with _lock_cache(file):
        _unlink_database(file)


def _unlink_database(file: Path) -> None:
    file.with_name(f"{file.name}-journal").unlink(missing_ok=True)
    file.unlink(missing_ok=True)


def _compute_checksum(request_key: bytes, method_key: bytes, content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(b"\0".join((request_key, method_key, content)))


def _is_valid_row(row: tuple[bytes, ...]) -> bool:
    try:
        request_key, method_key, content, checksum = row
        return _compute_checksum(request_key, method_key, content).encode() == checksum
    except (ValueError, TypeError):  # a column is missing, or a cell is NULL or a number
        return False


def _read_valid_rows(file: Path) -> tuple[Tables, bool]:
    raw_tables, is_corrupt = _select_rows(file, _TABLES)
    tables = {
        table: [(row[0].decode(), row[1].decode(), row[2]) for row in rows if _is_valid_row(row)]
        for table, rows in raw_tables.items()
    }
    return tables, is_corrupt or any(len(tables[table]) < len(raw_tables[table]) for table in tables)


def _rewrite_file(file: Path, tables: Tables) -> None:
    log.warning(
        "The response cache %s is corrupt. Its %s valid responses are kept, and the others are recomputed.",
        file,
        f"{len(tables[RESPONSES]):,}",
    )
    if os.access(file.parent, os.W_OK):
        repaired_file = file.with_suffix(".repairing")
        _unlink_database(repaired_file)
        _insert_rows(repaired_file, tables)
        _unlink_database(file)
        repaired_file.replace(file)


def _insert_rows(file: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    with _connect(file) as database, database:
        database.execute(f"PRAGMA cache_size = -{_PAGE_CACHE_KIB}")
        database.execute("BEGIN IMMEDIATE")
        for table in _TABLES:
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} {_COLUMNS}")
            rows = (
                (*row, _compute_checksum(row[0].encode(), row[1].encode(), row[2])) for row in tables.get(table, ())
            )
            for batch in batched(rows, _ROWS_PER_INSERT):
                placeholders = ", ".join(["(?, ?, ?, ?)"] * len(batch))
                database.execute(f"INSERT OR REPLACE INTO {table} VALUES {placeholders}", list(chain(*batch)))
        database.execute(
            f"DELETE FROM {PARTIAL_OUTPUTS} WHERE EXISTS (SELECT 1 FROM {RESPONSES} AS finished "
            f"WHERE finished.job = {PARTIAL_OUTPUTS}.job AND finished.method = {PARTIAL_OUTPUTS}.method)"
        )
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
