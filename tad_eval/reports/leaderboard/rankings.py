"""The tables that rank and compare entries, on one leaderboard or across several."""

from collections.abc import Sequence

from tad_eval.metrics.statistics.resampling import Difference, compute_percentile_interval
from tad_eval.reports.leaderboard.entries import Entry, find_default_entry, group_by_model
from tad_eval.reports.leaderboard.leaderboard import Leaderboard
from tad_eval.reports.leaderboard.overall import OverallRanking, PromptDifference
from tad_eval.reports.leaderboard.ranking import Comparison, Ranking
from tad_eval.reports.rendering.glossary import (
    CORRECTED_LABELS_NOTE,
    DIFFERENCES_NOTE,
    INTERVALS_NOTE,
    RELEASED_LABELS_NOTE,
    TEST_DESCRIPTION,
    describe_mean,
    describe_metric,
    get_metric_title,
)
from tad_eval.reports.rendering.tables import TEST_COLUMNS, Column, Row, Table, get_difference_cells, get_test_cells

NAME_COLUMNS = [Column("model", "Model"), Column("method", "Method")]
RANK_COLUMN = Column("rank", "Rank (range)", "rank")
_RANKS_NOTE = f"Entries whose rank ranges do not overlap differ significantly ({TEST_DESCRIPTION})."
_RATE_METRICS = ("hallucination_rate", "miss_rate")


def get_name_cells(entry: Entry, leaderboard: Leaderboard | None = None) -> Row:
    """Return the cells that identify `entry`. With `leaderboard`, the page links them to the run."""
    row: Row = {"model": entry.model, "method": entry.setting, "flags": "; ".join(entry.flags)}
    return row | {"leaderboard_id": leaderboard.id} if leaderboard else row


def get_seed_cells(entry: Entry) -> Row:
    return {} if entry.seed_std is None else {"seed_std": entry.seed_std}


def _get_rank_cells(entry: Entry, ranking: Ranking) -> Row:
    return {"rank": ranking.ranks.get(entry), "checked": entry.verification_level or "local run"}


def _create_rank_columns(entries: Sequence[Entry]) -> list[Column]:
    has_levels = any(entry.verification_level for entry in entries)
    return [RANK_COLUMN, *NAME_COLUMNS, *([Column("checked", "Verification")] if has_levels else [])]


def _create_metric_column(leaderboard: Leaderboard, metric: str) -> Column:
    title = get_metric_title(metric, leaderboard.shown_metrics)
    return Column(metric, title, "length" if metric == "words" else "score", leaderboard.get_labels_name(metric))


def create_metric_columns(leaderboard: Leaderboard) -> list[Column]:
    """Return a column for each of the leaderboard's `shown_metrics`."""
    return [_create_metric_column(leaderboard, metric) for metric in leaderboard.shown_metrics]


def create_leaderboard_table(leaderboard: Leaderboard) -> Table:
    ranking = leaderboard.ranking
    ranking_column, *other_columns = create_metric_columns(leaderboard)
    columns = [*_create_rank_columns(leaderboard.entries), ranking_column._replace(format="bar")]
    if any(entry.seed_std is not None for entry in leaderboard.entries):
        columns.append(Column("seed_std", "SD over seeds", "score", ranking_column.labels_name))
    metrics = {name for entry in (*leaderboard.entries, *leaderboard.baselines) for name in entry.scores}
    metrics -= set(leaderboard.shown_metrics)
    released_metrics = ("balanced_acc", "acc", "f1", "group_acc") if leaderboard.metric_suffix else ()
    extra_metrics = [name for name in (*released_metrics, *leaderboard.spec.extra_metrics) if name in metrics]
    columns += [*other_columns, *(_create_metric_column(leaderboard, name) for name in extra_metrics)]

    direction = "" if ranking.metric.is_higher_better else " (lower is better)"
    notes = [f"Ranked by {ranking.metric.title}{direction}.", _RANKS_NOTE, INTERVALS_NOTE]
    if leaderboard.metric_suffix:
        notes += [CORRECTED_LABELS_NOTE, RELEASED_LABELS_NOTE]
    notes += ranking.list_caveats() + leaderboard.spec.list_caveats(leaderboard)
    if len({tuple(entry.seed_names) for entry in leaderboard.entries if leaderboard.run.protocol.seed_label}) > 1:
        notes.append("The entries have different seeds, so their differences include the seeds' effect.")

    rows = [
        get_name_cells(entry, leaderboard) | _get_rank_cells(entry, ranking) | entry.scores | get_seed_cells(entry)
        for entry in leaderboard.entries
    ]
    for entry in leaderboard.baselines:
        rows.append(get_name_cells(entry, leaderboard if entry.run else None) | {"is_baseline": True} | entry.scores)
    title = f"{leaderboard.format_title(leaderboard.conditions)}: {leaderboard.description}"
    return Table("leaderboard", title, " ".join(notes), columns, rows)


def create_overall_table(overall: OverallRanking) -> Table:
    leaderboards = overall.leaderboards
    ranking = overall.ranking
    has_one_task = len(leaderboards) == 1
    title = get_metric_title(leaderboards[0].ranking_metric)
    if not has_one_task:
        titles = {leaderboard.ranking.metric.title for leaderboard in leaderboards}
        title = f"Mean {titles.pop() if len(titles) == 1 else 'score'}"
    columns = [
        *_create_rank_columns(ranking.ranked_entries),
        Column("overall", title, "bar", ranking.metric.labels_name),
    ]
    rate_metrics = _RATE_METRICS if all(leaderboard.is_yes_no for leaderboard in leaderboards) else ()
    for name in rate_metrics:
        metrics = [
            describe_metric(name + other.metric_suffix, bool(other.metric_suffix), False) for other in leaderboards
        ]
        columns.append(Column(name, get_metric_title(name), "score", describe_mean(metrics).labels_name))
    for leaderboard in () if has_one_task else leaderboards:
        columns.append(
            Column(f"on {leaderboard.id}", leaderboard.title, "score", leaderboard.ranking.metric.labels_name)
        )

    rows = []
    for entry in (*ranking.ranked_entries, *overall.incomplete_entries):
        task_entries = overall.task_entries[entry.model, entry.setting]
        row = get_name_cells(entry, next(iter(task_entries))) | _get_rank_cells(entry, ranking)
        if entry.is_ranked:
            row["overall"] = ranking.estimate_score(entry)
            for name in rate_metrics:
                row[name] = compute_percentile_interval(getattr(entry.samples, name), ranking.clip_count)
        for leaderboard, task_entry in task_entries.items():
            row[f"on {leaderboard.id}"] = task_entry.scores[leaderboard.ranking_metric]
        rows.append(row)
    direction = "" if ranking.metric.is_higher_better else " (lower is better)"
    notes = [f"Ranked by {ranking.metric.title}{direction} {overall.scope}.", _RANKS_NOTE, INTERVALS_NOTE]
    if any(leaderboard.metric_suffix for leaderboard in leaderboards):
        notes.append(CORRECTED_LABELS_NOTE)
    return Table("overall", "Overall ranking", " ".join(notes), columns, rows)


def create_rate_matched_table(ranking: Ranking, scope: str, leaderboard: Leaderboard) -> Table:
    """Compare each ranked setting with its model's default decoding, and with that default at the same Yes rate."""
    note = (
        f"Scores are {ranking.metric.full_title} {scope}. A method can raise them just by answering No more often. The "
        "rate-matched baseline is default decoding with its threshold moved to give the method's Yes rate, so a gain "
        f"over it means better discrimination of present and absent sounds. {DIFFERENCES_NOTE}"
    )
    columns = [
        *NAME_COLUMNS,
        Column("yes_rate", "Yes rate", "score"),
        Column("score", "Balanced accuracy", "score"),
        Column("change", "Change from default decoding", "difference"),
        Column("change_p_holm", "p (Holm)", "p"),
        Column("rate_matched", "Rate-matched baseline", "score"),
        Column("gain", "Gain over the rate-matched baseline", "difference"),
        Column("gain_p_holm", "p (Holm)", "p"),
    ]
    rows = []
    for model_entries in group_by_model(ranking.ranked_entries).values():
        if not any(entry in ranking.gains for entry in model_entries):
            continue
        default = find_default_entry(model_entries)
        for entry in model_entries:
            samples = entry.samples
            cells = {"yes_rate": samples.yes_rate, "score": samples.score, "rate_matched": samples.rate_matched_score}
            estimates = {
                key: compute_percentile_interval(values, ranking.clip_count)
                for key, values in cells.items()
                if values is not None
            }
            differences = {"gain": ranking.gains[entry]} if entry in ranking.gains else {}
            if default and entry is not default:
                differences["change"] = ranking.get_difference(entry, default)
            rows.append(get_name_cells(entry, leaderboard) | estimates | get_difference_cells(differences))
    return Table("control", "Methods against the rate-matched baseline", note, columns, rows)


def create_side_effects_table(leaderboards: Sequence[Leaderboard]) -> Table:
    """Show each method's difference from default decoding on `leaderboards`, which are not yes/no."""
    columns = list(NAME_COLUMNS)
    name_cells: dict[tuple[str, str], Row] = {}
    differences: dict[tuple[str, str], dict[str, Difference]] = {}
    for leaderboard in (leaderboard for leaderboard in leaderboards if leaderboard.default_comparisons):
        key = f"on {leaderboard.id}"
        metric = leaderboard.ranking.metric
        title = f"{leaderboard.title}: {metric._replace(labels_name='').full_title}"
        columns.append(Column(key, title, "difference", metric.labels_name))
        for entry, _, difference in leaderboard.default_comparisons:
            name_cells.setdefault((entry.model, entry.setting), get_name_cells(entry, leaderboard))
            differences.setdefault((entry.model, entry.setting), {})[key] = difference
    rows = [cells | get_difference_cells(differences[name]) for name, cells in name_cells.items()]
    note = f"Each method's score minus the same model's score with default decoding. {DIFFERENCES_NOTE}"
    return Table("costs", "Side effects on tasks that are not yes/no", note, columns, rows)


def create_difference_tables(leaderboard: Leaderboard) -> list[Table]:
    def create_table(name: str, title: str, varied_key: str, comparisons: Sequence[Comparison]) -> Table:
        rows = [
            get_name_cells(first, leaderboard)
            | {"minus_model": second.model, "minus_method": second.setting}
            | get_test_cells(difference)
            for first, second, difference in comparisons
        ]
        columns = [*NAME_COLUMNS, Column(f"minus_{varied_key}", "Compared with"), *TEST_COLUMNS]
        note = (
            f"Differences in {leaderboard.ranking.metric.full_title}: the first {varied_key} minus the one that it is "
            f"compared with. {DIFFERENCES_NOTE} Holm's correction covers all pairs of entries on the leaderboard."
        )
        return Table(name, title, note, columns, rows, is_expanded=False)

    definitions = [
        ("against-default", "Each method against default decoding", "method", leaderboard.default_comparisons),
        ("tad-against-aad", "TAD against AAD: the effect of the gate", "method", leaderboard.gate_comparisons),
        ("between-models", "Model against model, with the same method", "model", leaderboard.model_comparisons),
    ]
    return [create_table(*definition) for definition in definitions]


def create_prompt_table(differences: Sequence[PromptDifference]) -> Table:
    leaderboard = differences[0].first
    compared = [other for difference in differences for other in (difference.first, difference.second)]
    subject = "Prompt" if all(other.has_standard_protocol for other in compared) else "Prompt and protocol"
    columns = [*NAME_COLUMNS, Column("prompt", f"{subject} A"), Column("minus_prompt", f"{subject} B")]
    columns += [Column("score", "Score with A", "score"), Column("minus_score", "Score with B", "score"), *TEST_COLUMNS]
    rows = [
        get_name_cells(item.comparison.first, item.first)
        | item.get_prompt_scores()
        | get_test_cells(item.comparison.difference)
        for item in differences
    ]
    note = f"Scores are {leaderboard.ranking.metric.full_title}, and differences are A minus B. {DIFFERENCES_NOTE}"
    title = f"Effect of the {subject.lower()} on {leaderboard.format_title(['prompt', 'protocol'])}"
    return Table(f"prompts-{leaderboard.id}", title, note, columns, rows)
