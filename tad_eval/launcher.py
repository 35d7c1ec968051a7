"""Reads the environment variables that `torchrun` and `accelerate launch` set. It does not import torch."""

import os
from typing import NamedTuple

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class LaunchEnvironment(NamedTuple):
    rank: int
    world_size: int
    # MASTER_ADDR:MASTER_PORT
    master_address: str
    # Whether torchrun's agent set the variables. `accelerate launch` runs that agent too.
    is_torchrun: bool


def read_integer_variable(name: str) -> int | None:
    """Return the value of the environment variable `name`, or None unless it is a non-negative integer."""
    value = os.environ.get(name, "").strip()
    return int(value) if value.isdecimal() else None


def get_launch_environment() -> LaunchEnvironment | None:
    """Return None unless the variables completely describe a job of several processes."""
    rank, world_size, port = map(read_integer_variable, ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    host = os.environ.get("MASTER_ADDR")
    if rank is None or world_size is None or port is None or not host or world_size < 2 or rank >= world_size:
        return None
    return LaunchEnvironment(rank, world_size, f"{host}:{port}", "TORCHELASTIC_RUN_ID" in os.environ)


def find_stray_variables() -> list[str]:
    """Return NAME=VALUE for each variable that implies several processes although no such job is described."""
    if get_launch_environment() is not None:
        return []
    single_process_values = {name: "1" if name.endswith("SIZE") else "0" for name in RANK_VARIABLES}
    return [
        f"{name}={os.environ[name]}"
        for name, value in single_process_values.items()
        if os.environ.get(name, value) not in (value, "", "-1")
    ]
