"""Runs iterators in daemon threads, so that an interrupt never waits for them."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Event, Thread

_POLL_SECONDS = 0.2


def merge_in_threads[T](tasks: Sequence[Iterator[list[T]]], thread_count: int) -> Generator[list[T], None, None]:
    """Yield the items of all `tasks` as they arrive, and an empty list after each `_POLL_SECONDS` without one.

    After a task's error, the items in flight are still yielded and then the error is raised. After Ctrl-C only those
    that have arrived are: the threads are daemons, where ThreadPoolExecutor would join one that is blocked on a socket.
    """
    pending: SimpleQueue[Iterator[list[T]]] = SimpleQueue()
    # None marks the exit of a thread.
    results: SimpleQueue[list[T] | None] = SimpleQueue()
    stop_event = Event()
    errors: list[BaseException] = []
    for task in tasks:
        pending.put(task)

    def run_tasks() -> None:
        try:
            with suppress(Empty):
                while not stop_event.is_set():
                    task = pending.get_nowait()
                    while not stop_event.is_set() and (items := next(task, None)) is not None:
                        results.put(items)
        except BaseException as error:
            errors.append(error)
            stop_event.set()
        finally:
            results.put(None)

    running_count = min(thread_count, len(tasks))
    try:
        for _ in range(running_count):
            Thread(target=run_tasks, daemon=True).start()
        while running_count:
            try:
                items = results.get(timeout=_POLL_SECONDS)
            except Empty:
                items = []
            if items is None:
                running_count -= 1
            else:
                yield items
    except KeyboardInterrupt:
        stop_event.set()
        while not results.empty():
            yield results.get() or []
        raise
    finally:
        stop_event.set()
    if errors:
        raise errors[0]
