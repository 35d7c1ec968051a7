"""One short table of every leaderboard's best entries, for the end of a run in a terminal."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

from tad_eval.reports.leaderboard.entries import Entry
from tad_eval.reports.leaderboard.leaderboard import Leaderboard
from tad_eval.reports.leaderboard.rankings import NAME_COLUMNS, RANK_COLUMN
from tad_eval.reports.rendering.tables import Column, Row, Table, format_cell
from tad_eval.reports.rendering.text import COLUMN_GAP

MAX_WIDTH = 100
# Rows and section headings, without the header.
_MAX_LINE_COUNT = 26
_MIN_NAME_LENGTH = 12
_VALUE_COLUMNS = [Column("score", "Score [95% CI]", "bar"), Column("change", "vs default", "difference")]


def create_short_table(leaderboards: Sequence[Leaderboard]) -> Table:
    """The leaderboards take turns to add a row, so that each has one before any has two."""
    sections = {leaderboard: _get_section(leaderboard) for leaderboard in leaderboards}
    queues = [[(leaderboard, entry) for entry in _sort_by_priority(leaderboard)] for leaderboard in leaderboards]
    selected: dict[Leaderboard, list[Entry]] = defaultdict(list)
    for row_count, (leaderboard, entry) in enumerate(filter(None, chain(*zip_longest(*queues))), 1):
        if row_count + len({sections[other] for other in (*selected, leaderboard)}) > _MAX_LINE_COUNT:
            break
        selected[leaderboard].append(entry)

    rows_by_section: dict[str, list[Row]] = defaultdict(list)
    for leaderboard, entries in selected.items():
        peers = [other for other in leaderboards if sections[other] == sections[leaderboard]]
        cells = {"section": sections[leaderboard], "condition": _get_condition(leaderboard, peers)}
        rows_by_section[sections[leaderboard]] += [row | cells for row in _create_rows(leaderboard, entries)]
    rows = list(chain(*rows_by_section.values()))
    columns = [Column("condition", "Condition"), RANK_COLUMN._replace(title="Rank"), *NAME_COLUMNS, *_VALUE_COLUMNS]
    columns = [column for column in columns if any(format_cell(row, column) for row in rows)]
    _shorten_names(rows, columns)
    return Table("summary", "", "", columns, rows)


def _get_section(leaderboard: Leaderboard) -> str:
    partial = f", PARTIAL ({len(leaderboard.rows):,} questions)" if leaderboard.run.is_partial else ""
    return f"{leaderboard.task}{partial}: {leaderboard.ranking.metric.full_title}"


def _get_condition(leaderboard: Leaderboard, peers: Sequence[Leaderboard]) -> str:
    """`peers` are the leaderboards in its section. The values of most conditions need no name."""
    qualifiers = [text for text in leaderboard.qualifiers if text != leaderboard.conditions.get("partial")]
    text = ", ".join(text.removeprefix("perturbation: ").removeprefix("protocol: ") for text in qualifiers)
    return text or ("standard" if len(peers) > 1 else "")


def _sort_by_priority(leaderboard: Leaderboard) -> list[Entry]:
    """Each model's best entry comes first, then default decoding, and then the others by rank."""
    best_entries = {entry.model: entry for entry in reversed(leaderboard.entries)}
    return sorted(
        leaderboard.entries, key=lambda entry: (entry is not best_entries[entry.model], entry.setting != "default")
    )


def _create_rows(leaderboard: Leaderboard, entries: Sequence[Entry]) -> list[Row]:
    ranking = leaderboard.ranking
    changes = {entry: difference for entry, _, difference in leaderboard.default_comparisons}
    rows = []
    for entry in sorted(entries, key=leaderboard.entries.index):
        flags = ", ".join(flag for flag in entry.flags if not flag.startswith(("partial", "seed")))
        row: Row = {"model": entry.model, "method": f"{entry.setting} ({flags})" if flags else entry.setting}
        row |= {"rank": ranking.ranks.get(entry), "score": ranking.estimate_score(entry)}
        if change := changes.get(entry):
            row |= {"change": change.estimate.value, "significant": ["change"] if change.significant_sign else []}
        rows.append(row)
    return rows


def _shorten_names(rows: Sequence[Row], columns: Sequence[Column]) -> None:
    """Elide the middle of the longest names to fit MAX_WIDTH. Names that would become equal are kept whole."""
    widths = {
        column.key: max(len(column.title), *(len(format_cell(row, column)) for row in rows)) for column in columns
    }
    name_keys = [column.key for column in columns if column.format == "text"]
    for _ in range(sum(widths.values()) + COLUMN_GAP * (len(columns) - 1) - MAX_WIDTH):
        widths[max(name_keys, key=widths.__getitem__)] -= 1
    for key in name_keys:
        length = max(widths[key], _MIN_NAME_LENGTH)
        short_names = {row[key]: _elide_text(row[key], length) for row in rows}
        if len(set(short_names.values())) == len(short_names):
            for row in rows:
                row[key] = short_names[row[key]]


def _elide_text(text: str, length: int) -> str:
    head_length = length // 2 - 1
    return text if len(text) <= length else f"{text[:head_length]}…{text[head_length + 1 - length :]}"
