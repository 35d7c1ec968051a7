"""The files that combine all leaderboards: CSV with every metric, and LaTeX in the layout of the TAD paper's tables."""

from collections.abc import Iterator, Sequence

import pandas as pd

from tad_eval.metrics.statistics.resampling import Difference
from tad_eval.reports.leaderboard.entries import Entry
from tad_eval.reports.leaderboard.leaderboard import Leaderboard
from tad_eval.reports.leaderboard.published import PUBLISHED_METRICS, load_published_scores
from tad_eval.reports.leaderboard.rankings import NAME_COLUMNS, get_name_cells, get_seed_cells
from tad_eval.reports.rendering.glossary import get_metric_title
from tad_eval.reports.rendering.latex import PREAMBLE_COMMENT, render_latex
from tad_eval.reports.rendering.tables import Column, Row, Table, flatten_estimates, render_records_csv
from tad_eval.reports.report import Report


def render_spreadsheets(report: Report) -> dict[str, str]:
    """Return each file's content by name."""
    return {
        "leaderboard.csv": render_records_csv(list(_create_score_rows(report))),
        "differences.csv": render_records_csv(list(_create_difference_rows(report))),
        "prompts.csv": render_records_csv(list(_create_prompt_rows(report))),
        "tables.tex": _render_paper_tables(report),
    }


def _get_leaderboard_cells(leaderboard: Leaderboard) -> Row:
    return {"leaderboard": leaderboard.title, "task": leaderboard.task, "conditions": leaderboard.description}


def _get_test_cells(difference: Difference) -> Row:
    return {**difference.estimate._asdict(), "p": difference.p, "p_holm": difference.p_holm}


def _create_score_rows(report: Report) -> Iterator[Row]:
    for leaderboard in report.leaderboards:
        prefix = _get_leaderboard_cells(leaderboard)
        if any(other.is_perturbed for other in report.leaderboards):
            prefix["perturbation"] = leaderboard.perturbation_name
        for entry in (*leaderboard.entries, *leaderboard.baselines):
            cells = {"rank": leaderboard.ranking.ranks.get(entry), **get_name_cells(entry)}
            cells["checked"] = entry.verification_level
            yield prefix | flatten_estimates(cells | entry.scores) | get_seed_cells(entry)
        for record in (
            load_published_scores(leaderboard.task) if report.with_published and not leaderboard.is_perturbed else ()
        ):
            citation = f"quoted from the {record['source']}"
            cells = {"model": record["model"], "method": record["setting"], "flags": citation}
            yield prefix | cells | {name: record[name] for name in PUBLISHED_METRICS if pd.notna(record[name])}


def _create_difference_rows(report: Report) -> Iterator[Row]:
    for leaderboard in report.leaderboards:
        comparisons = leaderboard.default_comparisons + leaderboard.gate_comparisons + leaderboard.model_comparisons
        for first, second, difference in comparisons:
            yield (
                _get_leaderboard_cells(leaderboard)
                | {"model": first.model, "method": first.setting}
                | {"minus_model": second.model, "minus_method": second.setting}
                | {"metric": leaderboard.ranking_metric, **_get_test_cells(difference)}
            )


def _create_prompt_rows(report: Report) -> Iterator[Row]:
    for item in (item for group in report.prompt_differences for item in group):
        entry, _, difference = item.comparison
        titles = f"{item.first.title} and {item.second.title}"
        names = {"leaderboards": titles, "model": entry.model, "setting": entry.setting}
        yield {**names, **item.get_prompt_scores(), "metric": item.first.ranking_metric, **_get_test_cells(difference)}


def _split_setting(entry: Entry) -> tuple[str, str]:
    """Return the values of the paper's Method and alpha columns."""
    method, *parameters = entry.setting.split(":")
    alpha = parameters.pop(0) if method in ("aad", "tad", "acd") and parameters else "–"
    name = method.title() if method == "default" else method.upper()
    return " ".join([name, *(f"({detail})" for detail in (*parameters, *entry.flags))]), alpha


def _render_paper_tables(report: Report) -> str:
    leaderboards = [leaderboard for leaderboard in report.leaderboards if leaderboard.is_yes_no]
    models = dict.fromkeys(model for leaderboard in leaderboards for model in leaderboard.entries_by_model)
    tables = [_create_model_table(model, leaderboards) for model in models]
    if report.with_published:
        tables += map(_create_quoted_table, dict.fromkeys(leaderboard.task for leaderboard in leaderboards))
    # Without page breaks, the floats of many models would exceed LaTeX's limit.
    return PREAMBLE_COMMENT + "\\clearpage\n".join(render_latex(table) for table in tables if table.rows)


def _create_paper_columns() -> list[Column]:
    return [Column(name, get_metric_title(name), "score") for name in PUBLISHED_METRICS]


def _create_model_table(model: str, leaderboards: Sequence[Leaderboard]) -> Table:
    rows = []
    for leaderboard in leaderboards:
        section = f"{leaderboard.format_title(leaderboard.conditions)}: {leaderboard.description}"
        for entry in leaderboard.entries_by_model.get(model, ()):
            method, alpha = _split_setting(entry)
            cells = {"section": section, "method": method, "alpha": alpha}
            rows.append(entry.scores | cells | {"score": entry.scores[f"balanced_acc{leaderboard.metric_suffix}"]})
    columns = [Column("method", "Method"), Column("alpha", "α"), *_create_paper_columns()]
    columns.append(Column("score", "Balanced accuracy", "score"))
    note = (
        "No is the positive class. Accuracy, precision, recall and F1 use the released labels. Balanced accuracy uses "
        "the corrected labels where a task has them."
    )
    return Table("paper", f"Results of {model}", note, columns, rows)


def _create_quoted_table(task: str) -> Table:
    rows = [record | {"method": record["setting"]} for record in load_published_scores(task)]
    sources = " and the ".join(dict.fromkeys(row["source"] for row in rows))
    note = f"Quoted from the {sources}, and not measured here. They use the released labels."
    return Table("quoted", f"Published scores on {task}", note, NAME_COLUMNS + _create_paper_columns(), rows)
