"""Comparisons across leaderboards: one ranking over several tasks, and differences between prompts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from tad_eval.errors import TadError, create_unknown_name_error
from tad_eval.metrics.statistics.resampling import ClusterBootstrap, run_paired_tests
from tad_eval.reports.leaderboard.entries import Entry, average_samples, get_level_sort_key
from tad_eval.reports.leaderboard.leaderboard import CUSTOM_QUESTION_TASKS, Leaderboard
from tad_eval.reports.leaderboard.ranking import Comparison, Ranking
from tad_eval.reports.rendering.glossary import describe_mean


class OverallRanking:
    """Ranks each model and setting that was run on all the tasks by the mean of the tasks' ranking metrics."""

    def __init__(self, leaderboards: Sequence[Leaderboard], tasks: Sequence[str] = ()) -> None:
        """`tasks` defaults to the yes/no tasks, or to all tasks if there are none."""
        yes_no_tasks = [leaderboard.task for leaderboard in leaderboards if leaderboard.is_yes_no]
        default_tasks = yes_no_tasks or [leaderboard.task for leaderboard in leaderboards]
        selected = select_main_leaderboards(leaderboards, tasks or default_tasks)
        # Scores cannot be averaged if a lower value is better for only some of them.
        self.leaderboards = [other for other in selected if other.ranking.metric.is_higher_better] or selected
        if tasks and (excluded := [other for other in selected if other not in self.leaderboards]):
            raise TadError(
                f"--tasks cannot average {excluded[0].task} with the others, since a lower "
                f"{excluded[0].ranking_metric} is better."
            )
        # For each model and setting, its entry on each leaderboard that has one.
        self.task_entries: dict[tuple[str, str], dict[Leaderboard, Entry]] = defaultdict(dict)
        for leaderboard in self.leaderboards:
            for entry in leaderboard.ranking.ranked_entries:
                self.task_entries[entry.model, entry.setting][leaderboard] = entry
        self.incomplete_entries: list[Entry] = []
        self.ranking = self.leaderboards[0].ranking
        if len(self.leaderboards) > 1:
            bootstrap = ClusterBootstrap([leaderboard.clip_keys for leaderboard in self.leaderboards])
            entries = [self._merge_entries(task_entries, bootstrap) for task_entries in self.task_entries.values()]
            self.incomplete_entries = [entry for entry in entries if not entry.is_ranked]
            metric = describe_mean([leaderboard.ranking.metric for leaderboard in self.leaderboards])
            self.ranking = Ranking((entry for entry in entries if entry.is_ranked), bootstrap.clip_count, metric)

    @property
    def scope(self) -> str:
        """The task's title or the number of tasks, for the end of a phrase that names the metric."""
        if len(self.leaderboards) == 1:
            return f"on {self.leaderboards[0].title}"
        partial_count = sum(leaderboard.run.is_partial for leaderboard in self.leaderboards)
        return f"over {len(self.leaderboards)} tasks" + (f" ({partial_count} partial)" if partial_count else "")

    def _merge_entries(self, task_entries: Mapping[Leaderboard, Entry], bootstrap: ClusterBootstrap) -> Entry:
        entries = list(task_entries.values())
        merged = Entry(entries[0].model, entries[0].setting)
        merged.flags = list(dict.fromkeys(flag for entry in entries for flag in entry.flags))
        merged.verification_level = min((entry.verification_level for entry in entries), key=get_level_sort_key)
        if missing := [leaderboard for leaderboard in self.leaderboards if leaderboard not in task_entries]:
            # Flags are joined with semicolons.
            merged.flags.append(f"missing {', '.join(leaderboard.title for leaderboard in missing)}".replace(";", ","))
            merged.is_ranked = False
        else:
            samples = [leaderboard.resample_entry(entry, bootstrap) for leaderboard, entry in task_entries.items()]
            merged.samples = average_samples(samples)
        return merged


def select_main_leaderboards(leaderboards: Sequence[Leaderboard], tasks: Sequence[str]) -> list[Leaderboard]:
    """Return one leaderboard for each of `tasks` and each question set, so that no question counts twice."""
    available_tasks = {leaderboard.task for leaderboard in leaderboards}
    if unknown_tasks := set(tasks) - available_tasks:
        raise create_unknown_name_error("task among these runs:", min(unknown_tasks), available_tasks)
    groups: list[list[Leaderboard]] = []
    for leaderboard in (leaderboard for leaderboard in leaderboards if leaderboard.task in tasks):
        if group := next((group for group in groups if _is_same_question_set(group[0], leaderboard)), None):
            group.append(leaderboard)
        else:
            groups.append([leaderboard])
    return list(map(_select_main_leaderboard, groups))


def _is_same_question_set(first: Leaderboard, second: Leaderboard) -> bool:
    """Return whether the two leaderboards are on one question set, or on two versions of it."""
    if first.task != second.task:
        return False
    if first.task not in CUSTOM_QUESTION_TASKS or first.source_name == second.source_name:
        return True
    first_keys, second_keys = map(_get_question_keys, (first, second))
    if first.run.task_metadata.source["name"] == second.run.task_metadata.source["name"]:
        return 2 * len(first_keys & second_keys) > min(len(first_keys), len(second_keys))
    return first_keys == second_keys


def _get_question_keys(leaderboard: Leaderboard) -> set[tuple[str, str]]:
    return set(zip(leaderboard.clip_keys[leaderboard.clip_indices], leaderboard.rows["question"], strict=True))


def _select_main_leaderboard(leaderboards: Sequence[Leaderboard]) -> Leaderboard:
    """Prefer the original audio, complete runs, the latest labels, the standard protocol, and then the most entries."""

    def count_ranked_entries(leaderboard: Leaderboard) -> int:
        return len(leaderboard.ranking.ranked_entries)

    def get_recency(leaderboard: Leaderboard) -> tuple[bool, bool, bool, float]:
        run = leaderboard.run
        has_ranks = count_ranked_entries(leaderboard) > 0
        return not run.is_partial, has_ranks, not run.task_metadata.rotated, leaderboard.latest_date

    def get_priority(leaderboard: Leaderboard) -> tuple[bool, bool, int, bool, int, float]:
        is_complete = not leaderboard.run.is_partial
        is_default = leaderboard.id == leaderboard.task
        entry_count = count_ranked_entries(leaderboard)
        is_standard = leaderboard.has_standard_protocol and entry_count > 0
        return is_complete, is_standard, entry_count, is_default, len(leaderboard.rows), leaderboard.latest_date

    leaderboards = [leaderboard for leaderboard in leaderboards if not leaderboard.is_perturbed] or leaderboards
    fingerprint = max(leaderboards, key=get_recency).questions_fingerprint
    return max((other for other in leaderboards if other.questions_fingerprint == fingerprint), key=get_priority)


class PromptDifference(NamedTuple):
    first: Leaderboard
    second: Leaderboard
    comparison: Comparison

    def get_prompt_scores(self) -> dict[str, str | float]:
        metric = self.first.ranking_metric
        return {
            "prompt": self.first.variant_name,
            "score": self.comparison.first.scores[metric].value,
            "minus_prompt": self.second.variant_name,
            "minus_score": self.comparison.second.scores[metric].value,
        }


def compute_prompt_differences(leaderboards: Sequence[Leaderboard]) -> list[list[PromptDifference]]:
    """Return a list for each group of leaderboards that differ only in prompt or protocol, and so share resamples."""
    groups = defaultdict(list)
    for leaderboard in sorted(leaderboards, key=_get_variant_sort_key):
        groups[leaderboard.conditions_key, leaderboard.audio_fingerprint, leaderboard.perturbation_name].append(
            leaderboard
        )
    return list(filter(None, map(_compare_prompts, groups.values())))


def _get_variant_sort_key(leaderboard: Leaderboard) -> tuple[bool, bool, str]:
    """The paper's prompt and the standard protocol come last, so that they are subtracted from the others."""
    return leaderboard.has_standard_protocol, leaderboard.prompt_name == "paper", leaderboard.variant_name


def _compare_prompts(leaderboards: Sequence[Leaderboard]) -> list[PromptDifference]:
    leaderboard_by_entry = {entry: leaderboard for leaderboard in leaderboards for entry in leaderboard.entries}
    entries_by_name = defaultdict(list)
    for entry in leaderboard_by_entry:
        entries_by_name[entry.model, entry.setting].append(entry)
    pairs = [pair for name in sorted(entries_by_name) for pair in combinations(entries_by_name[name], 2)]
    replicates = (first.samples.score - second.samples.score for first, second in pairs)
    differences = run_paired_tests(replicates, leaderboards[0].clip_count)
    return [
        PromptDifference(leaderboard_by_entry[first], leaderboard_by_entry[second], Comparison(first, second, result))
        for (first, second), result in zip(pairs, differences, strict=True)
    ]
