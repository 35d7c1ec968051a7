"""Forks worker processes through `DataLoader`, which ends them if the parent fails or is killed."""

import multiprocessing
import os
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset


def can_fork() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def create_data_loader[T](dataset: Dataset[T], worker_count: int, prefetch_count: int, in_order: bool) -> DataLoader[T]:
    """Return a loader of the items of `dataset`, unbatched. Each worker runs up to `prefetch_count` items ahead."""
    # The tokenizer's threads do not survive a fork, and it would log a warning.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_keep_item,
        num_workers=worker_count,
        multiprocessing_context="fork",
        prefetch_factor=prefetch_count,
        in_order=in_order,
        generator=torch.Generator(),  # does not advance the global RNG
    )


def _keep_item(item: Any) -> Any:
    return item
