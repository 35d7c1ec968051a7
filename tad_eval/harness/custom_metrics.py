"""Records a task's custom metrics, so that reports can use them without the code that computed them."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from lm_eval.api.metrics import mean, nanmean

from tad_eval import custom_code
from tad_eval.errors import TadError
from tad_eval.harness.audio_task import AudioTask
from tad_eval.harness.metric_list import MetricEntry, get_metric_name
from tad_eval.metrics.task_scorer import get_metric_column
from tad_eval.reports.rendering.glossary import is_reserved_key
from tad_eval.storage.schema import CustomMetricMetadata


class CustomMetricRecorder:
    def __init__(
        self, entries: Sequence[MetricEntry], process_results: Callable[..., Any] | None, builtin_names: Sequence[str]
    ) -> None:
        """Hash the code in `entries` and `process_results` before it runs, which may change its state."""
        self._builtin_names = builtin_names
        self._versions = {
            get_metric_name(entry): custom_code.compute_version([process_results, entry]) for entry in entries
        }
        # For a metric that `entries` does not name, such as a key of the dict that a metric function returns.
        self._default_version = custom_code.compute_version(process_results or entries)

    def record_metrics(self, task: AudioTask, values_by_name: Mapping[str, Sequence[Any]]) -> None:
        """Set `custom_metrics` in the metadata of `task`, and raise if its ranking metric cannot be resampled."""
        metrics = {
            name: CustomMetricMetadata(
                label=f"{name}_custom" if name in self._builtin_names or is_reserved_key(name) else name,
                higher_is_better=task.higher_is_better().get(name, True),
                is_mean=_is_mean_of_evidence(task.aggregation().get(name, mean), values),
                version=self._versions.get(name, self._default_version),
            )
            for name, values in values_by_name.items()
        }
        if metrics:
            task.metadata.custom_metrics = metrics
        ranked_by = task.metadata.ranked_by
        if ranked_by and not (metrics[ranked_by].is_mean if ranked_by in metrics else ranked_by in self._builtin_names):
            raise TadError(
                f"{task.config.task}: ranked_by={ranked_by!r} needs a finite number for every row, and their mean. "
                "To leave a row out, return NaN for it and set aggregation: nanmean."
            )


def create_metric_evidence(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the evidence fields for one row's custom `values`. Only finite numbers are stored."""
    return {
        get_metric_column(name): float(value)
        for name, value in values.items()
        if _is_number(value) and math.isfinite(value)
    }


def _is_mean_of_evidence(aggregation: Callable[..., Any] | None, values: Sequence[Any]) -> bool:
    """Return whether `aggregation` of `values` equals the mean of those that `create_metric_evidence` stores."""
    return aggregation in (mean, nanmean) and all(
        _is_number(value) and (math.isfinite(value) or (aggregation is nanmean and math.isnan(value)))
        for value in values
    )


def _is_number(value: Any) -> bool:
    """A scalar array or tensor has the shape (), and so does a NumPy string."""
    return isinstance(value, Real) or (getattr(value, "shape", None) == () and not isinstance(value, str))
