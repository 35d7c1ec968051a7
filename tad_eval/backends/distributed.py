"""Rendezvous and collectives for the processes that `accelerate launch` or `torchrun` starts."""

import atexit
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any

from torch import distributed

from tad_eval.errors import TadError
from tad_eval.launcher import LaunchEnvironment, find_stray_variables, get_launch_environment, read_integer_variable

log = logging.getLogger(__name__)

_TIMEOUT_VARIABLE = "TAD_EVAL_RENDEZVOUS_TIMEOUT"
# Variables that torchrun did not set are more likely to be left over from another job.
_MANUAL_LAUNCH_TIMEOUT_SECONDS = 60
_TORCHRUN_TIMEOUT_SECONDS = 600
# After the rendezvous, a process may wait hours for the slowest one.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


@cache
def _wait_for_processes(launch: LaunchEnvironment) -> Any:
    """Return the job's key-value store once all its processes have started, or raise after a timeout.

    This runs before any data is loaded, so the processes differ only in their start-up time.
    """
    default_seconds = _TORCHRUN_TIMEOUT_SECONDS if launch.is_torchrun else _MANUAL_LAUNCH_TIMEOUT_SECONDS
    timeout_seconds = read_integer_variable(_TIMEOUT_VARIABLE) or default_seconds
    timeout = timedelta(seconds=timeout_seconds)
    description = f"RANK={launch.rank} and WORLD_SIZE={launch.world_size} are set"
    log.log(
        logging.INFO if launch.is_torchrun else logging.WARNING,
        "%s: waiting up to %d s for the other processes at %s. To run alone, unset WORLD_SIZE.",
        *(description, timeout_seconds, launch.master_address),
    )
    try:
        store, _, _ = next(distributed.rendezvous("env://", timeout=timeout))
        store = distributed.PrefixStore("tad_eval", store)
        store.set(f"started/{launch.rank}", "")
        store.wait([f"started/{rank}" for rank in range(launch.world_size)], timeout)
    except (RuntimeError, ValueError) as error:
        raise TadError(
            f"{description}, but the other processes did not join at {launch.master_address} "
            f"within {timeout_seconds} s ({str(error).splitlines()[0]}). To run alone, unset WORLD_SIZE. "
            f"If they are slow to start, set {_TIMEOUT_VARIABLE}=SECONDS."
        ) from error
    store.set_timeout(_COLLECTIVE_TIMEOUT)
    return store


@cache
def _init_process_group() -> None:
    launch = get_launch_environment()
    assert launch is not None
    # Only small Python objects are exchanged, so gloo is enough.
    distributed.init_process_group(
        "gloo",
        store=_wait_for_processes(launch),
        rank=launch.rank,
        world_size=launch.world_size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    atexit.register(distributed.destroy_process_group)


@cache
def _warn_of_stray_variables(variables: str) -> None:
    log.warning(
        "Ignoring %s and running as a single process: a distributed job sets RANK, WORLD_SIZE above 1, "
        "MASTER_ADDR and MASTER_PORT.",
        variables,
    )


@dataclass(frozen=True)
class DistributedContext:
    """The processes among which one run's requests are sharded."""

    rank: int = 0
    world_size: int = 1
    # Whether this process evaluates alone inside the caller's own distributed job.
    is_in_user_job: bool = field(default=False, compare=False)

    @classmethod
    def from_environment(cls, is_loaded_by_caller: bool = False) -> "DistributedContext":
        """Return the launcher's context, or a single-process context inside the caller's own distributed job.

        `is_loaded_by_caller` (of the model), or a process group that the caller initialized, indicates such a job.
        Its other processes may never call this package, so a collective would hang.
        """
        if distributed.is_initialized() and not _init_process_group.cache_info().currsize:
            return cls(is_in_user_job=True)
        launch = get_launch_environment()
        if launch is None:
            if stray_variables := find_stray_variables():
                _warn_of_stray_variables(", ".join(stray_variables))
            return cls()
        if is_loaded_by_caller:
            return cls(is_in_user_job=True)
        _wait_for_processes(launch)
        return cls(launch.rank, launch.world_size)

    def all_gather[T](self, value: T) -> list[T]:
        """Return every process's `value`, in rank order."""
        if self.world_size == 1:
            return [value]
        _init_process_group()
        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value)
        return values

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise in every process if the block fails in one, so that none blocks in a later collective."""
        if self.world_size > 1:
            _init_process_group()  # before the block, which may take hours longer in one process than in another
        try:
            yield
        except Exception as error:
            self.all_gather(f"Process {self.rank} failed: {error}")
            raise
        for message in self.all_gather(""):
            if message:
                raise TadError(message)
