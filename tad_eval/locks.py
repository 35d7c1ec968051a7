"""An exclusive inter-process lock that also works on file systems without advisory locks."""

import errno
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

# NFS without lockd, Lustre without the `flock` option and many FUSE mounts return one of these.
_UNSUPPORTED_ERRNOS = frozenset({errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP})
_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 2.0
# A lock directory whose mtime has not changed for this long belongs to a process that was killed.
_STALE_TIMEOUT_SECONDS = 60.0


@contextmanager
def lock_file(path: str | Path) -> Iterator[None]:
    """Hold an exclusive lock named `path`, blocking until it is free. It is not reentrant."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if _acquire_flock(file):
            yield  # closing the file releases the lock
            return
    with _lock_directory(path.with_name(f"{path.name}.held")):
        yield


def supports_posix_locks(directory: Path) -> bool:
    """Return whether `directory` supports the `fcntl` byte-range locks that SQLite uses."""
    if sys.platform == "win32":
        return True
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error, such as a read-only directory, says nothing about locks
        return error.errno not in _UNSUPPORTED_ERRNOS
    return True


def _acquire_flock(file: IO[bytes]) -> bool:
    """Return False if the platform or the file system has no `flock`."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file.fileno(), fcntl.LOCK_EX)
    except OSError as error:
        if error.errno in _UNSUPPORTED_ERRNOS:
            return False
        raise
    return True


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock by `mkdir`, which is atomic on every file system. The owner updates the mtime as a heartbeat."""
    _acquire_directory(directory)
    released = threading.Event()

    def send_heartbeats() -> None:
        while not released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(directory)

    threading.Thread(target=send_heartbeats, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        with suppress(FileNotFoundError):
            directory.rmdir()


def _acquire_directory(directory: Path) -> None:
    # Staleness is timed by the local clock, since the file server's clock may be skewed.
    last_mtime = None
    observed_at = time.monotonic()
    while True:
        with suppress(FileExistsError):
            directory.mkdir()
            return
        with suppress(FileNotFoundError):
            mtime = directory.stat().st_mtime_ns
            if mtime != last_mtime:
                last_mtime = mtime
                observed_at = time.monotonic()
            elif time.monotonic() - observed_at > _STALE_TIMEOUT_SECONDS:
                directory.rmdir()
        time.sleep(_POLL_SECONDS)
