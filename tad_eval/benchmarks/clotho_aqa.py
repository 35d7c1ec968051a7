"""Aggregates the votes in Zenodo's Clotho-AQA, where three annotators give an answer and a confidence."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from tad_eval.benchmarks.loaders.tables import TableRow
from tad_eval.benchmarks.questions import parse_label
from tad_eval.errors import TadError, format_first_items

log = logging.getLogger(__name__)


def _get_votes(row: TableRow) -> Iterable[tuple[Any, Any]]:
    """Return (answer, confidence) pairs. A row has one vote, or lists with all the votes on its question."""
    answer = row.values["answer"]
    confidence = row.values["confidence"]
    if isinstance(answer, list) and isinstance(confidence, list) and len(answer) == len(confidence):
        return zip(answer, confidence, strict=True)
    return [(answer, confidence)]


def aggregate_votes(rows: list[TableRow], source: str) -> list[TableRow]:
    """Return a row for each question that has at least two confident votes for Yes, or for No."""
    first_rows: dict[tuple[Any, Any], TableRow] = {}
    vote_counts: dict[tuple[Any, Any], Counter[str | None]] = defaultdict(Counter)
    invalid_locations = []
    for row in rows:
        key = row.values["audio"], row.values["question"]
        first_rows.setdefault(key, row)
        for answer, confidence in _get_votes(row):
            if isinstance(answer, list) or not (parse_label(confidence) or str(confidence).lower() == "maybe"):
                invalid_locations.append(row.location)
            vote_counts[key][parse_label(answer)] += parse_label(confidence) == "yes"
    if invalid_locations:
        locations = format_first_items(invalid_locations)
        raise TadError(f"{source}: each answer requires a confidence of yes, no or maybe; see {locations}.")
    agreed_rows = [
        TableRow(row.location, row.values | {"answer": answer})
        for key, row in first_rows.items()
        for answer, count in vote_counts[key].items()
        if answer and count >= 2
    ]
    log.info("%s: %d of %d questions have two equal confident votes.", source, len(agreed_rows), len(first_rows))
    return agreed_rows
