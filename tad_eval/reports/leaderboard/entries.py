"""The entries of a leaderboard, and the pairs of them that a report shows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tad_eval.metrics.statistics.resampling import Estimate
from tad_eval.storage.reader import Run
from tad_eval.storage.schema import NOT_VERIFIED

_METHOD_ORDER = ("default", "avs", "aad", "tad")


class BootstrapSamples(NamedTuple):
    """Each metric's value on the data, and then on each resample. All but `score` exist only for yes/no tasks."""

    score: np.ndarray
    yes_rate: np.ndarray | None = None
    rate_matched_score: np.ndarray | None = None
    hallucination_rate: np.ndarray | None = None
    miss_rate: np.ndarray | None = None
    unanswered: np.ndarray | None = None


@dataclass(eq=False)
class Entry:
    """A run, the mean of runs that differ only in their seeds, a baseline, or the mean over several tasks."""

    model: str
    setting: str
    rows: pd.DataFrame = field(default_factory=pd.DataFrame)
    run: Run | None = None
    flags: list[str] = field(default_factory=list)
    # Empty unless the run is in a bundle.
    verification_level: str = ""
    is_ranked: bool = True
    # By metric name.
    scores: dict[str, Estimate] = field(default_factory=dict)
    samples: BootstrapSamples = field(default_factory=lambda: BootstrapSamples(np.empty(0)))
    # The seeds of its runs, if they have any. `rows` and `run` are those of the first.
    seed_names: list[str] = field(default_factory=list)
    # The standard deviation of the ranking metric over several seeds.
    seed_std: float | None = None

    @property
    def method(self) -> str:
        return self.setting.partition(":")[0]


def average_samples(samples: Sequence[BootstrapSamples]) -> BootstrapSamples:
    """Return the mean of each metric that all of `samples` have."""
    metrics: Any = zip(*samples, strict=True)
    means: Any = (None if any(array is None for array in arrays) else np.mean(arrays, axis=0) for arrays in metrics)
    return BootstrapSamples(*means)


def get_setting_sort_key(entry: Entry) -> tuple[int, str]:
    """Order settings as the TAD paper does."""
    return _METHOD_ORDER.index(entry.method) if entry.method in _METHOD_ORDER else len(_METHOD_ORDER), entry.setting


def get_level_sort_key(level: str) -> tuple[bool, bool, int]:
    """Order verification levels from the weakest: not verified, a local run, verified, then reruns by row count."""
    return level != NOT_VERIFIED, level != "", int("".join(filter(str.isdigit, level)) or 0)


def group_by_model(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """Return the models in order of first occurrence, each with its entries sorted by setting."""
    entries_by_model: dict[str, list[Entry]] = {entry.model: [] for entry in entries}
    for entry in sorted(entries, key=get_setting_sort_key):
        entries_by_model[entry.model].append(entry)
    return entries_by_model


def find_default_entry(entries: Iterable[Entry]) -> Entry | None:
    return next((entry for entry in entries if entry.setting == "default"), None)


def pair_with_default(entries: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """Pair each entry with the same model's default decoding."""
    pairs = []
    for model_entries in group_by_model(entries).values():
        if default := find_default_entry(model_entries):
            pairs += [(entry, default) for entry in model_entries if entry.setting != "default"]
    return pairs


def pair_tad_with_aad(entries: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """Pair each TAD entry with the AAD entry that differs from it only by the gate."""
    pairs = []
    for model_entries in group_by_model(entries).values():
        entries_by_setting = {entry.setting: entry for entry in model_entries}
        for entry in (entry for entry in model_entries if entry.method == "tad"):
            parameters = [part for part in entry.setting.split(":")[1:] if not part.startswith(("tau=", "gamma="))]
            if aad_entry := entries_by_setting.get(":".join(["aad", *parameters])):
                pairs.append((entry, aad_entry))
    return pairs
