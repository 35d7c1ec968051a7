"""Splits a task's `metric_list` into the built-in metrics and the custom ones, which lm-eval computes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from lm_eval.api.registry import metric_registry

from tad_eval.errors import TadError, create_unknown_name_error
from tad_eval.metrics.base import is_higher_better

MetricEntry = dict[str, Any]


class MetricList(NamedTuple):
    # By metric name.
    builtin: dict[str, MetricEntry]
    custom: list[MetricEntry]
    # Without a `metric_list`, a task reports every built-in metric and every value of its `process_results`.
    is_explicit: bool = True

    def list_recorded_entries(self) -> list[MetricEntry]:
        """Return the entries with names in place of functions, since W&B looks each metric up in the samples."""
        builtin_entries = (entry | {"metric": name} for name, entry in self.builtin.items())
        return [*builtin_entries, *(entry | {"metric": get_metric_name(entry)} for entry in self.custom)]


def split_metric_list(
    config: Mapping[str, Any],
    available_names: Sequence[str],
    builtin_names: Collection[str],
    mean_names: Collection[str],
) -> MetricList:
    """Of `builtin_names`, the task's data supports `available_names`, and `mean_names` are means over rows."""
    task_name = config["task"]
    entries = config.get("metric_list")
    if not entries:
        return MetricList({name: {} for name in available_names}, [], is_explicit=False)
    if not all(isinstance(entry, Mapping) and "metric" in entry for entry in entries):
        raise TadError(
            f"{task_name}: each entry of metric_list must be like `- metric: acc`, but it is {entries!r:.80}."
        )
    names = list(map(get_metric_name, entries))
    if len(set(names)) < len(names) or "evidence" in names:
        raise TadError(f"{task_name}: the names in metric_list must be distinct and not 'evidence', but are {names}.")

    metric_list = MetricList({}, [])
    has_process_results = bool(config.get("process_results"))
    for name, entry in zip(names, entries, strict=True):
        if callable(entry["metric"]) or (has_process_results and name not in builtin_names):
            metric_list.custom.append({"aggregation": "mean", "higher_is_better": True, **entry})
        elif name not in builtin_names:
            # For an unregistered name lm-eval would fetch code from the Hub, which only `hf_evaluate: true` allows.
            if not entry.get("hf_evaluate") and name not in metric_registry:
                raise create_unknown_name_error(f"metric in {task_name}:", name, available_names)
            metric_list.custom.append(dict(entry))
        elif name not in available_names:
            raise TadError(
                f"{task_name}: its data does not support {name!r}. Choose from: {', '.join(available_names)}."
            )
        else:
            if not has_process_results:
                _validate_builtin_entry(task_name, entry, name in mean_names)
            metric_list.builtin[name] = dict(entry)
    return metric_list


def validate_ranking_metric(config: Mapping[str, Any], metric_list: MetricList, available_names: Sequence[str]) -> None:
    """Check the key `ranked_by`. Ranks need a direction, and a score that can be resampled."""
    name = config["ranked_by"]
    entries = {get_metric_name(entry): entry for entry in metric_list.custom}
    prefix = f"{config['task']}: ranked_by={name!r}"
    if name in entries:
        if entries[name].get("aggregation", "mean") not in ("mean", "nanmean"):
            raise TadError(f"{prefix} needs aggregation: mean or nanmean, since ranks resample the rows' values.")
        if not isinstance(entries[name].get("higher_is_better", True), bool):
            raise TadError(f"{prefix} needs higher_is_better: true or false.")
    elif name not in available_names:
        raise create_unknown_name_error(f"metric in ranked_by of {config['task']}:", name, [*available_names, *entries])
    elif is_higher_better(name) is None:
        raise TadError(f"{prefix} is invalid: neither a higher nor a lower value of it is better.")
    elif name.startswith("auc"):
        raise TadError(f"{prefix} is invalid: AUC has no paired test.")


def _validate_builtin_entry(task_name: str, entry: Mapping[str, Any], is_mean: bool) -> None:
    name = entry["metric"]
    aggregations = (None, name, "mean") if is_mean else (None, name)
    for key, value in entry.items():
        if key not in ("metric", "higher_is_better") and not (key == "aggregation" and value in aggregations):
            raise TadError(f"{task_name}: built-in metric {name!r} does not accept {key}={value!r} in metric_list.")


def get_metric_name(entry: Mapping[str, Any]) -> str:
    return getattr(entry["metric"], "__name__", entry["metric"])
