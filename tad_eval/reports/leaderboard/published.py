"""Published scores, and the runs that they can be compared with."""

from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from tad_eval.reports.leaderboard.entries import Entry
from tad_eval.reports.leaderboard.leaderboard import Leaderboard
from tad_eval.reports.leaderboard.rankings import NAME_COLUMNS, get_name_cells
from tad_eval.reports.rendering.glossary import describe_metric
from tad_eval.reports.rendering.tables import Column, Table

PUBLISHED_METRICS = ("acc", "precision", "recall", "f1")


@cache
def load_published_scores(task: str) -> list[dict[str, Any]]:
    scores = pd.read_csv(Path(__file__).with_name("published.csv"), comment="#")
    return scores[scores["task"] == task].to_dict("records")


def create_published_table(leaderboard: Leaderboard, include_unmatched: bool) -> Table:
    """`include_unmatched` adds the published models and settings that have no entry on `leaderboard`."""
    records = load_published_scores(leaderboard.task)
    metrics = [name for name in ("acc", "f1") if any(pd.notna(record[name]) for record in records)]
    rows = []
    for record in records:
        row = {"model": record["model"], "method": record["setting"], "source": record["source"]}
        row |= {f"published_{name}": record[name] for name in metrics}
        entries = [entry for entry in leaderboard.entries if _is_match(entry, record)]
        rows += [row | get_name_cells(entry, leaderboard) | entry.scores for entry in entries]
        if include_unmatched and not entries:
            rows.append(row)
    columns = list(NAME_COLUMNS)
    for name in metrics:
        title = describe_metric(name, has_corrected_labels=False, is_higher_better=True).title
        columns.append(Column(name, f"Measured {title}", "score"))
        columns.append(Column(f"published_{name}", f"Published {title}", "score"))
    note = "Published scores are quoted, and come from their authors' prompts and scorers. All use the released labels."
    return Table("published", "Measured and published scores", note, [*columns, Column("source", "Source")], rows)


def _is_match(entry: Entry, record: dict[str, Any]) -> bool:
    model_name = entry.run.name.rpartition("/")[2].lower().removesuffix("-hf") if entry.run else None
    return model_name == record["model"].lower() and entry.setting == record["setting"]
