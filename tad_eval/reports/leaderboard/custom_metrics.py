"""The custom metrics of one leaderboard's runs."""

from collections import defaultdict
from collections.abc import Sequence
from math import nan
from statistics import fmean

from tad_eval.metrics.statistics.resampling import Estimate
from tad_eval.reports.rendering.glossary import is_reserved_key
from tad_eval.storage.reader import Run, get_stored_scores


class CustomMetrics:
    """If a metric's code differs between the runs, each version has its own label, and so its own column."""

    def __init__(self, runs: Sequence[Run]) -> None:
        versions_by_run = {run: _get_versions(run) for run in runs}
        versions_by_label = defaultdict(set)
        for versions in versions_by_run.values():
            for label, version in versions.items():
                versions_by_label[label].add(version)
        self._labels = {
            (run, label): f"{label} (version {version[:6]})" if len(versions_by_label[label]) > 1 else label
            for run, versions in versions_by_run.items()
            for label, version in versions.items()
        }
        self.labels = list(dict.fromkeys(self._labels.values()))

    def get_label(self, run: Run, label: str) -> str:
        """Return the leaderboard's label for the metric that has `label` in `run`. It may be a built-in one."""
        return self._labels.get((run, label), label)

    def get_stored_estimates(self, runs: Sequence[Run]) -> dict[str, Estimate]:
        """Return the mean over `runs` of each custom metric that all of them store, without an interval."""
        values = defaultdict(list)
        for run in runs:
            for label, value in _get_stored_values(run).items():
                values[self.get_label(run, label)].append(value)
        return {label: Estimate(fmean(items), nan, nan) for label, items in values.items() if len(items) == len(runs)}


def _get_label(run: Run, name: str) -> str:
    """Formats 1 and 2 recorded nothing about a custom metric but its value."""
    if metric := run.task_metadata.custom_metrics.get(name):
        return metric.label
    return f"{name}_custom" if is_reserved_key(name) else name


def _get_stored_values(run: Run) -> dict[str, float]:
    builtin_names = (*run.task_metadata.metrics, "bypass")
    scores = get_stored_scores(run)
    return {_get_label(run, name): score.value for name, score in scores.items() if name not in builtin_names}


def _get_versions(run: Run) -> dict[str, str]:
    versions = {metric.label: metric.version for metric in run.task_metadata.custom_metrics.values()}
    return dict.fromkeys(_get_stored_values(run), "older") | versions
