"""Draws the figures with matplotlib. Each function takes the table that is stored beside its figure as CSV."""

import io
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, cycle
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from tad_eval.audio.conditions import NO_PERTURBATION

_RC_PARAMS: Any = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.edgecolor": "none",
    "legend.framealpha": 0.9,
    "legend.fontsize": 7.5,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "tad-eval",
    "text.parse_math": False,
    # The colorblind-safe Okabe-Ito palette.
    "axes.prop_cycle": "cycler(color=['#444444', '#56B4E9', '#0072B2', '#E69F00', '#D55E00', '#009E73', '#CC79A7'])",
}
_PRINT_DPI = 300
_MARKERS = "osD^vP*"
_MAX_TICK_COUNT = 6
_LABEL_COLORS = {"Yes": "#0072B2", "No": "#D55E00"}


def _create_subplots(
    count: int, max_columns: int, size: tuple[float, float], gap: float, row_gap: float = 0.72, top_margin: float = 0
) -> tuple[Figure, list[Any]]:
    """Return a figure with `count` axes. `size`, the gaps and `top_margin` are in inches."""
    column_count = min(count, max_columns)
    row_count = math.ceil(count / column_count)
    # Fixed margins are several times faster than matplotlib's layout engines.
    width = 0.55 + column_count * (size[0] + gap) - gap + 0.12
    height = row_count * (size[1] + row_gap) + top_margin
    margins = {
        "left": 0.55 / width,
        "right": 1 - 0.12 / width,
        "bottom": 0.44 / height,
        "top": 1 - (row_gap - 0.44 + top_margin) / height,
    }
    spacing = {"wspace": gap / size[0], "hspace": row_gap / size[1]}
    figure = Figure(figsize=(width, height))
    grid = figure.add_gridspec(row_count, column_count, **margins, **spacing)
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


def _draw_annotated_matrix(axes: Any, values: np.ndarray, vmin: float, vmax: float, **text_style: Any) -> None:
    y_edges, x_edges = (np.arange(length + 1) - 0.5 for length in values.shape)
    axes.pcolormesh(x_edges, y_edges, values, cmap="Blues", vmin=vmin, vmax=vmax)
    for (row, column), value in np.ndenumerate(values):
        color = "white" if value > vmin + 0.6 * (vmax - vmin) else "black"
        axes.text(column, row, f"{value:.3f}", ha="center", va="center", color=color, **text_style)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def draw_confusion_matrices(counts: pd.DataFrame) -> Figure:
    groups = list(counts.groupby("method", sort=False))
    answers = ["yes", "no", "neither"] if counts["neither"].any() else ["yes", "no"]
    line_length = 10 * len(answers)
    title_line_count = max(len(textwrap.wrap(str(setting), line_length)) for setting, _ in groups)
    row_gap = 0.6 + 0.13 * title_line_count
    figure, subplots = _create_subplots(len(groups), 6, (0.55 * len(answers), 1.0), 0.2, row_gap)
    for axes, (setting, rows) in zip(subplots, groups, strict=True):
        matrix = rows[answers].to_numpy()
        _draw_annotated_matrix(axes, matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1), 0, 1)
        axes.set_xticks(range(len(answers)), [answer.title() for answer in answers])
        axes.set(xlabel="Answer", yticks=[], ylim=(1.5, -0.5))
        if axes.get_subplotspec().is_first_col():
            axes.set(ylabel="Label", yticks=(0, 1), yticklabels=("Yes", "No"))
        axes.set_title(textwrap.fill(str(setting), line_length), y=1, fontsize=7.5)
    return figure


def _create_roc_axes(title: str, x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure, (axes,) = _create_subplots(1, 1, (2.6, 2.3), 0)
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.6, linestyle=":")
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    axes.set_title(title, y=1)
    return figure, axes


def draw_roc(curves: pd.DataFrame) -> Figure:
    figure, axes = _create_roc_axes("ROC of the first token's P(No)", "False positive rate", "True positive rate")
    for setting, curve in curves.groupby("method", sort=False):
        label = f"{setting:.28}  AUC {curve['auc'].iloc[0]:.3f}"
        axes.plot(curve["false_positive_rate"], curve["true_positive_rate"], linewidth=1.1, label=label)
    axes.legend(loc="lower right" if curves["auc"].mean() > 0.5 else "upper left")
    return figure


def draw_operating_points(points: pd.DataFrame) -> Figure:
    """The rows of `points` with an empty `method` are the ROC curve of default decoding."""
    figure, axes = _create_roc_axes("Methods on the default ROC curve", "Hallucination rate", "1 − miss rate")
    curve = points[points["method"] == ""]
    axes.plot(
        curve["hallucination_rate"], curve["hit_rate"], color="#999999", linewidth=1.1, label="default, any threshold"
    )
    for point, marker in zip(points[points["method"] != ""].to_dict("records"), cycle(_MARKERS), strict=False):
        x, y = point["hallucination_rate"], point["hit_rate"]
        (line,) = axes.plot(x, y, marker, markersize=4.5, label=f"{point['method']:.28}", zorder=3, clip_on=False)
        error_bar_style = {"color": line.get_color(), "linewidth": 0.7}
        axes.plot([point.get(f"hallucination_rate_{bound}") for bound in ("low", "high")], [y, y], **error_bar_style)
        axes.plot([x, x], [point.get(f"hit_rate_{bound}") for bound in ("low", "high")], **error_bar_style)
    is_above_diagonal = (curve["hit_rate"] - curve["hallucination_rate"]).mean() > 0
    axes.legend(loc="lower right" if is_above_diagonal else "upper left")
    return figure


def draw_margins(margins: pd.DataFrame, reference: str, taus: Sequence[float]) -> Figure:
    """The rows of `margins` with a `count` are histogram bins, and the others a sample of the questions."""
    figure, (histogram, scatter) = _create_subplots(2, 2, (2.6, 2.3), 0.65)
    sample = margins.dropna(subset="margin_audio")
    point_style = {"markersize": 3, "markeredgewidth": 0, "alpha": 0.5, "rasterized": True}
    for label, color in _LABEL_COLORS.items():
        bins = margins[margins["label"] == label.lower()].dropna(subset="count")
        edges = [*bins["delta_from"], bins["delta_to"].iloc[-1]]
        histogram.stairs(bins["count"], edges, fill=True, color=color, alpha=0.55, label=f"Label {label}")
        points = sample[sample["label"] == label.lower()]
        scatter.plot(points["margin_silent"], points["margin_audio"], ".", color=color, **point_style)
    for tau in taus:
        histogram.axvline(tau, color="black", linewidth=0.8, linestyle="--", label=f"τ = {tau:g}")
    scatter.axhline(0, color="#888888", linewidth=0.6)
    histogram.set(xlabel="δ = audio margin − reference margin", ylabel="Questions")
    histogram.set_title(f"Margin gain (reference: {reference})", y=1)
    histogram.set_ylim(top=1.15 * histogram.get_ylim()[1])
    histogram.legend(loc="upper center", ncols=3, framealpha=1, columnspacing=1, handlelength=1.4, borderaxespad=0)
    scatter.set(xlabel="Reference margin", ylabel="Audio margin")
    scatter.set_title(f"Margins of {len(sample):,} questions", y=1)
    return figure


def draw_curves(points: pd.DataFrame, titles: Mapping[str, str], x_label: str, is_descending: bool) -> Figure:
    """Draw a panel for each metric. A point without `x`, such as the original audio, stands before the others."""
    points = points.reindex(columns=[*points.columns.union(["value_low", "value_high"])]).astype({"x": float})
    values = np.sort(points["x"].dropna().unique())[:: -1 if is_descending else 1]
    step = (values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else -1 if is_descending else 1
    names = points["point"][points["x"].isna()].unique().tolist()
    first_value = values[0] if len(values) else 0
    positions = {name: first_value - step * (len(names) - index) for index, name in enumerate(names)}
    points["position"] = points["x"].fillna(points["point"].map(positions).astype(float))
    tick_values = values[:: math.ceil(len(values) / _MAX_TICK_COUNT) or 1]
    name_labels = ["original" if name == NO_PERTURBATION else name for name in names]
    settings = points["method"].unique().tolist()
    metric_groups = list(points.groupby("metric", sort=False))
    labels = [f"{name:.28}" for name in settings]
    width = 2.25 * min(len(metric_groups), 3)
    legend_column_count = max(1, int(width / (0.5 + 0.065 * max(map(len, labels)))))
    legend_height = 0.17 * math.ceil(len(labels) / legend_column_count)
    figure, subplots = _create_subplots(len(metric_groups), 3, (1.75, 1.35), 0.5, 0.85, legend_height)
    lines = {}
    for axes, (metric, metric_points) in zip(subplots, metric_groups, strict=True):
        for setting, rows in metric_points.sort_values("position").groupby("method", sort=False):
            index = settings.index(setting)
            style = {"color": f"C{index}", "linewidth": 1, "marker": _MARKERS[index % len(_MARKERS)], "markersize": 3}
            # A small offset keeps the settings' intervals from hiding each other.
            x = rows["position"] + step * 0.2 * ((index + 0.5) / len(settings) - 0.5)
            axes.vlines(x, rows["value_low"], rows["value_high"], color=style["color"], linewidth=0.7)
            axes.plot(x, rows["value"], linestyle=":" if len(values) else "none", **style)
            (lines[setting],) = axes.plot(x[rows["x"].notna()], rows["value"][rows["x"].notna()], **style)
        axes.set_xticks([*positions.values(), *tick_values], [*name_labels, *(f"{value:g}" for value in tick_values)])
        if len(names) > 3:
            axes.tick_params("x", labelrotation=20)
        axes.xaxis.set_inverted(is_descending)
        axes.set_xlabel(x_label[0].upper() + x_label[1:])
        axes.set_title(titles[str(metric)], y=1)
    handles = [lines[name] for name in settings]
    figure.legend(handles, labels, loc="upper left", ncols=legend_column_count, borderaxespad=0.2)
    return figure


def format_parameter_value(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def draw_heat_maps(scores: np.ndarray, grid: Mapping[str, Sequence[Any]], best: Mapping[str, Any]) -> Figure:
    """Draw a slice of `scores` through the `best` values for each pair of parameters in `grid`."""
    if len(grid) == 1:
        return draw_heat_maps(scores[None], {"": [""], **grid}, {"": "", **best})
    names = list(grid)
    best_indices = [list(values).index(best[name]) for name, values in grid.items()]
    axis_pairs = list(combinations(range(len(names)), 2))
    figure, subplots = _create_subplots(len(axis_pairs), 3, (3.0, 2.4), 0.6)
    for axes, pair in zip(subplots, axis_pairs, strict=True):
        y_axis, x_axis = pair
        values = scores[tuple(slice(None) if axis in pair else index for axis, index in enumerate(best_indices))]
        _draw_annotated_matrix(axes, values, values.min(), values.max() + 1e-9, fontsize=5.5)
        corner = best_indices[x_axis] - 0.5, best_indices[y_axis] - 0.5
        axes.add_patch(matplotlib.patches.Rectangle(corner, 1, 1, fill=False, color="#D55E00", linewidth=1.5))
        for set_ticks, axis in ((axes.set_xticks, x_axis), (axes.set_yticks, y_axis)):
            set_ticks(range(scores.shape[axis]), list(map(format_parameter_value, grid[names[axis]])))
        fixed = [
            f"{name} = {format_parameter_value(best[name])}" for axis, name in enumerate(names) if axis not in pair
        ]
        axes.set(xlabel=names[x_axis], ylabel=names[y_axis], title=", ".join(["Balanced accuracy", *fixed]))
    return figure


def render_figure(draw: Callable[[], Figure]) -> dict[str, bytes]:
    """Call `draw`, and return the figure's file contents by extension."""
    buffers = {extension: io.BytesIO() for extension in ("pdf", "svg", "png")}
    with matplotlib.rc_context(_RC_PARAMS):
        figure = draw()
        figure.savefig(buffers["pdf"], format="pdf", dpi=_PRINT_DPI, metadata={"CreationDate": None})
        figure.savefig(buffers["svg"], format="svg", dpi=_PRINT_DPI / 2, metadata={"Date": None})
        figure.set_dpi(_PRINT_DPI)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    # matplotlib's PNG writer uses a higher compression level, and takes twice as long.
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image.save(buffers["png"], "PNG", dpi=(_PRINT_DPI, _PRINT_DPI), compress_level=2)
    return {extension: buffer.getvalue() for extension, buffer in buffers.items()}
