"""Each metric against a perturbation's value, or against a model's training checkpoints."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePath
from typing import NamedTuple

import pandas as pd

from tad_eval.reports.leaderboard.entries import Entry, get_setting_sort_key
from tad_eval.reports.leaderboard.leaderboard import Leaderboard
from tad_eval.reports.leaderboard.rankings import NAME_COLUMNS, create_metric_columns, get_name_cells
from tad_eval.reports.leaderboard.selection import parse_perturbation_name
from tad_eval.reports.plots import Plot
from tad_eval.reports.rendering import figures
from tad_eval.reports.rendering.glossary import INTERVALS_NOTE
from tad_eval.reports.rendering.output_directory import create_slug
from tad_eval.reports.rendering.tables import Column, Row, Table, flatten_estimates

# The end of a checkpoint's name or revision, as in runs/a/checkpoint-500, my-model-step500 or epoch=3.
_CHECKPOINT_SUFFIX = re.compile(
    r"(?<![a-z])(?:global[-_]?)?(?P<unit>checkpoint|ckpt|step|epoch|iter)[-_= ]?(?P<number>\d{1,12})/?$", re.IGNORECASE
)
_AXIS_TITLES = {
    "snr": "SNR (dB)",
    "blur": "blur window (ms)",
    "diffusion": "diffusion steps",
    "shuffle": "shuffled segments",
}


class Curve(NamedTuple):
    table: Table
    # One plot for each model, or for each series of checkpoints, from the best to the worst.
    plots: dict[str, Plot]
    # The names of the models in each of `plots`.
    models: dict[str, list[str]]


class _Point(NamedTuple):
    # The name of its plot: a model, or a series of checkpoints.
    series: str
    # Its text in the table, and on the axis if it has no `x`.
    label: str
    x: float | None
    leaderboard: Leaderboard
    entry: Entry


def create_curves(leaderboards: Sequence[Leaderboard]) -> list[Curve]:
    groups = defaultdict(list)
    for leaderboard in leaderboards:
        groups[leaderboard.conditions_key, leaderboard.audio_fingerprint, leaderboard.variant_name].append(leaderboard)
    curves = [curve for group in groups.values() for curve in _create_perturbation_curves(group)]
    return curves + [curve for leaderboard in leaderboards for curve in _create_checkpoint_curves(leaderboard)]


def _create_perturbation_curves(leaderboards: Sequence[Leaderboard]) -> Iterator[Curve]:
    """`leaderboards` differ only in their perturbation. Those that take no value share one curve."""
    originals = [leaderboard for leaderboard in leaderboards if not leaderboard.is_perturbed]
    leaderboards_by_family = defaultdict(list)
    for leaderboard in (leaderboard for leaderboard in leaderboards if leaderboard.is_perturbed):
        family, value = parse_perturbation_name(leaderboard.perturbation_name)
        leaderboards_by_family["perturbation" if value is None else family].append(leaderboard)
    for family, perturbed in leaderboards_by_family.items():
        members = [*originals, *perturbed]
        points = [
            _create_perturbation_point(leaderboard, entry) for leaderboard in members for entry in leaderboard.entries
        ]
        axis_title = _AXIS_TITLES.get(family, family)
        title = f"{members[0].format_title(['perturbation'])}: scores by {axis_title}"
        name = f"curve-{members[0].id}-{create_slug(family)}"
        yield from _create_curve(name, title, "perturbation", axis_title, points)


def _create_perturbation_point(leaderboard: Leaderboard, entry: Entry) -> _Point:
    name = leaderboard.perturbation_name
    return _Point(entry.model, name, parse_perturbation_name(name)[1], leaderboard, entry)


def _create_checkpoint_curves(leaderboard: Leaderboard) -> Iterator[Curve]:
    checkpoints = {entry: checkpoint for entry in leaderboard.entries if (checkpoint := _parse_checkpoint(entry))}
    paths = list(dict.fromkeys(path for path, _, _ in checkpoints.values()))
    # A report must not show local directories, so two series may have one name.
    names = [PurePath(path).name or "checkpoints" for path in paths]
    series_by_path = {
        path: f"{name} ({names[: index + 1].count(name)})" if names.count(name) > 1 else name
        for index, (path, name) in enumerate(zip(paths, names, strict=True))
    }
    points_by_unit = defaultdict(list)
    for entry, (path, unit, number) in sorted(checkpoints.items(), key=lambda item: item[1]):
        series = series_by_path[path]
        points_by_unit[unit].append(_Point(series, f"{series}, {unit} {number}", number, leaderboard, entry))
    for unit, points in points_by_unit.items():
        title = f"{leaderboard.title}: scores by training {unit}"
        yield from _create_curve(f"curve-{leaderboard.id}-{unit}", title, "checkpoint", f"training {unit}", points)


def _parse_checkpoint(entry: Entry) -> tuple[str, str, int] | None:
    """Return the series, the unit and the number of a checkpoint, if the model's name or revision ends in one."""
    assert entry.run is not None
    metadata = entry.run.metadata
    for text, series in ((metadata.name, None), (metadata.revision or "", metadata.name)):
        if match := _CHECKPOINT_SUFFIX.search(text):
            unit = "epoch" if match["unit"].lower() == "epoch" else "step"
            return series or text[: match.start()].rstrip("/-_@ "), unit, int(match["number"])
    return None


def _create_curve(name: str, title: str, key: str, axis_title: str, points: Sequence[_Point]) -> Iterator[Curve]:
    """Yield the curve of the series that have at least two points, if any has. `key` is the column of the labels."""
    by_rank = sorted(points, key=lambda point: point.leaderboard.entries.index(point.entry))
    points_by_series: dict[str, list[_Point]] = {point.series: [] for point in by_rank}
    for point in sorted(points, key=lambda point: get_setting_sort_key(point.entry)):
        points_by_series[point.series].append(point)
    all_columns = (column for point in points for column in create_metric_columns(point.leaderboard))
    metric_columns = list({column.key: column for column in all_columns}.values())
    columns = [*NAME_COLUMNS, Column(key, key.capitalize()), metric_columns[0]._replace(format="bar")]
    table = Table(name, title, INTERVALS_NOTE, columns + metric_columns[1:], is_expanded=False)
    metric = points[0].leaderboard.ranking.metric
    caption = table.note + ("" if metric.is_higher_better else f" A lower {metric.title} is better.")
    titles = {column.key: _format_title(column) for column in table.columns}
    plots = {}
    models = {}
    for series, series_points in points_by_series.items():
        if len({point.label for point in series_points}) < 2:
            continue
        for point in series_points:
            table.rows.append(get_name_cells(point.entry, point.leaderboard) | {key: point.label} | point.entry.scores)
        data = [row for column in metric_columns for row in _list_values(series_points, column.key)]
        if data:
            draw = partial(figures.draw_curves, pd.DataFrame(data), titles, axis_title, axis_title.startswith("SNR"))
            plots[series] = Plot(name, f"{series}. {caption}", data, draw)
            models[series] = list(dict.fromkeys(point.entry.model for point in series_points))
    if plots:
        yield Curve(table, plots, models)


def _list_values(points: Sequence[_Point], metric: str) -> list[Row]:
    return [
        {"method": point.entry.setting, "point": point.label, "x": point.x, "metric": metric} | values
        for point in points
        if metric in point.entry.scores and (values := flatten_estimates({"value": point.entry.scores[metric]}))
    ]


def _format_title(column: Column) -> str:
    return f"{column.title}\n({column.labels_name})" if column.labels_name else textwrap.fill(column.title, 28)
