"""The data of a model's yes/no figures: the rate-matched comparison, and the TAD paper's Figures 2 to 4."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tad_eval.metrics.confusion_matrix import count_by_clip, encode_answers
from tad_eval.metrics.statistics.auc import compute_roc_curve
from tad_eval.metrics.statistics.resampling import Estimate
from tad_eval.paths import sanitize_file_name
from tad_eval.reports.leaderboard.entries import Entry
from tad_eval.reports.leaderboard.leaderboard import Leaderboard
from tad_eval.reports.rendering import figures
from tad_eval.reports.rendering.tables import Row, flatten_estimates

_MAX_SCATTER_POINTS = 2000
_MAX_CURVE_POINTS = 400
_HISTOGRAM_BIN_COUNT = 50


class Plot(NamedTuple):
    name: str
    caption: str
    data: list[Row]
    draw: Callable[[], Figure]


def create_plots(leaderboard: Leaderboard, entries: Sequence[Entry]) -> Iterator[Plot]:
    """Yield the plots of one model's `entries`."""
    if not leaderboard.is_yes_no:
        return
    labels_note = f"The figure uses the {leaderboard.get_labels_name(f'acc{leaderboard.metric_suffix}')}."
    has_both_labels = leaderboard.labels.nunique() == 2
    margins = next((values for values in map(leaderboard.get_default_margins, entries) if values is not None), None)
    if has_both_labels and margins is not None:
        caption = (
            "The curve is default decoding at every threshold. A method on the curve has only moved the threshold, and "
            f"one above it discriminates better. Bars are 95% confidence intervals. {labels_note}"
        )
        data = _compute_operating_points(leaderboard, entries, margins)
        yield _create_plot("control", caption, data, figures.draw_operating_points)
    entries_with_margins = [entry for entry in entries if entry.rows["margin"].notna().all()]
    if has_both_labels and entries_with_margins:
        data = _compute_roc_curves(leaderboard, entries_with_margins)
        caption = f"The ROC curve of each method, with No as the positive class. {labels_note}"
        yield _create_plot("roc", caption, data, figures.draw_roc)
    data = _count_answers(leaderboard, entries)
    caption = f"Confusion matrices, normalized by label. {labels_note}"
    yield _create_plot("confusion", caption, data, figures.draw_confusion_matrices)

    entries_by_reference = defaultdict(list)
    for entry in entries_with_margins:
        if entry.run and entry.rows["delta"].notna().all():
            entries_by_reference[entry.run.reference, entry.run.metadata.get_parameter("seed", 0)].append(entry)
    for (reference, seed), group in entries_by_reference.items():
        gated_runs = [entry.run for entry in group if entry.run and entry.run.gamma is not None]
        taus = sorted({run.metadata.get_parameter("tau") for run in gated_runs})
        name = f"evidence-{sanitize_file_name(reference)}{seed or ''}"
        caption = (
            f"A margin is the first token's Yes logit minus its No logit. TAD's gate acts where δ < τ. {labels_note}"
        )
        data = _summarize_margins(group[0].rows, leaderboard.label_column)
        yield _create_plot(name, caption, data, partial(figures.draw_margins, reference=reference, taus=taus))


def _create_plot(name: str, caption: str, data: list[Row], draw: Callable[[pd.DataFrame], Figure]) -> Plot:
    return Plot(name, caption, data, partial(draw, pd.DataFrame(data)))


def _compute_roc_points(scores: np.ndarray, is_positive: pd.Series) -> list[list[float]]:
    points = compute_roc_curve(scores, is_positive.to_numpy(bool))
    return points[np.unique(np.linspace(0, len(points) - 1, _MAX_CURVE_POINTS).astype(int))].round(5).tolist()


def _compute_operating_points(leaderboard: Leaderboard, entries: Sequence[Entry], margins: np.ndarray) -> list[Row]:
    """Return each entry's point, followed by the ROC curve of the default `margins`."""
    rows = []
    for entry in entries:
        fpr, fnr = (entry.scores[name + leaderboard.metric_suffix] for name in ("hallucination_rate", "miss_rate"))
        tpr = Estimate(1 - fnr.value, 1 - fnr.high, 1 - fnr.low)
        rows.append(flatten_estimates({"method": entry.setting, "hallucination_rate": fpr, "hit_rate": tpr}))
    curve = _compute_roc_points(margins, leaderboard.labels == "yes")
    return rows + [{"method": "", "hallucination_rate": x, "hit_rate": y} for x, y in curve]


def _compute_roc_curves(leaderboard: Leaderboard, entries: Sequence[Entry]) -> list[Row]:
    return [
        {"method": entry.setting, "auc": entry.scores[f"auc{leaderboard.metric_suffix}"].value}
        | {"false_positive_rate": fpr, "true_positive_rate": tpr}
        for entry in entries
        for fpr, tpr in _compute_roc_points(-entry.rows["margin"].to_numpy(), leaderboard.labels == "no")
    ]


def _count_answers(leaderboard: Leaderboard, entries: Sequence[Entry]) -> list[Row]:
    label_codes = encode_answers(leaderboard.labels)
    rows = []
    for entry in entries:
        counts = count_by_clip(leaderboard.clip_indices, label_codes, encode_answers(entry.rows["answer"])).sum(axis=0)
        for label, (yes, no, neither) in zip(("yes", "no"), counts.tolist(), strict=False):
            rows.append({"method": entry.setting, "label": label, "yes": yes, "no": no, "neither": neither})
    return rows


def _summarize_margins(rows: pd.DataFrame, label_column: str) -> list[Row]:
    """Return a histogram of `delta` for each label, followed by a random sample of the margins."""
    edges = np.histogram_bin_edges(rows["delta"], _HISTOGRAM_BIN_COUNT)
    data = []
    for label in ("yes", "no"):
        counts = np.histogram(rows["delta"][rows[label_column] == label], edges)[0]
        for start, end, count in zip(edges.tolist(), edges[1:].tolist(), counts.tolist(), strict=False):
            data.append({"label": label, "delta_from": start, "delta_to": end, "count": count})
    sample = rows.sample(min(len(rows), _MAX_SCATTER_POINTS), random_state=0)
    points = sample[[label_column, "margin_silent", "margin_audio"]].rename(columns={label_column: "label"})
    return data + points.to_dict("records")
