"""Groups comparable runs into leaderboards, and scores them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import combinations, repeat
from typing import NamedTuple

import numpy as np
import pandas as pd

from tad_eval import fingerprints
from tad_eval.answers.base import YES_NO
from tad_eval.audio.conditions import NO_PERTURBATION
from tad_eval.errors import TadError, format_first_items
from tad_eval.limits import MAX_NEW_TOKENS
from tad_eval.metrics.statistics.cluster_sums import ClusterSums, Score, factorize_clips
from tad_eval.metrics.statistics.rate_matched import RateMatchedBaseline
from tad_eval.metrics.statistics.resampling import (
    ClusterBootstrap,
    Estimate,
    compute_percentile_interval,
    compute_t_interval,
)
from tad_eval.paths import sanitize_file_name
from tad_eval.reports.answer_types import CHANCE_BASELINE, REPORT_SPECS
from tad_eval.reports.leaderboard.custom_metrics import CustomMetrics
from tad_eval.reports.leaderboard.entries import (
    BootstrapSamples,
    Entry,
    average_samples,
    get_level_sort_key,
    get_setting_sort_key,
    group_by_model,
    pair_tad_with_aad,
    pair_with_default,
)
from tad_eval.reports.leaderboard.ranking import Comparison, Ranking
from tad_eval.reports.leaderboard.selection import (
    LoadedRun,
    get_group_setting,
    get_judge_name,
    get_perturbation_sort_key,
    get_source_name,
    group_by_seed,
    list_seed_names,
    load_distinct_runs,
)
from tad_eval.reports.rendering.glossary import describe_metric, get_labels_name
from tad_eval.storage.reader import Run
from tad_eval.storage.schema import NOT_VERIFIED, STANDARD_PROTOCOL

CUSTOM_QUESTION_TASKS = ("audio_yesno", "audio_choice")
_UNANSWERED_TEXTS = {"wrong": "counted as wrong", "drop": "dropped"}


class _Replicate(NamedTuple):
    """An entry's answers under one seed."""

    rows: pd.DataFrame
    sums: ClusterSums
    rate_matched_baseline: RateMatchedBaseline | None = None


class Leaderboard:
    """Runs on the same questions and audio, with the same perturbation, prompt, protocol and scoring rules."""

    def __init__(
        self, runs: Sequence[LoadedRun], source_name: str, verification_levels: Mapping[Run, str], has_other_audio: bool
    ) -> None:
        """`has_other_audio` is whether another leaderboard has the same questions on other audio."""
        # A bundle anonymizes local clip names, so a run outside a bundle is preferred for display.
        representative = min(runs, key=lambda loaded: loaded.run.is_in_bundle)
        self.run = representative.run
        self.rows = representative.rows
        self.conditions_key = representative.conditions_key
        self.audio_fingerprint = representative.audio_fingerprint
        self.prompt_name = representative.prompt_name
        self.protocol_name = representative.protocol_name
        self.perturbation_name = representative.perturbation_name
        self.source_name = source_name
        self._has_other_audio = has_other_audio
        self.latest_date = max(loaded.run.date for loaded in runs)
        self.task = self.run.task
        # The values of `conditions` that set it apart from the task's other leaderboards. See `_disambiguate_names`.
        self.qualifiers: list[str] = []
        self.scorer = self.run.scorer
        self.spec = REPORT_SPECS[self.run.answer_type]
        # The gate, the rate-matched baseline and the figures need a margin between Yes and No.
        self.is_yes_no = self.run.answer_type == YES_NO
        self.id = self._create_id()

        self.ranking_metric = self.run.task_scorer.get_ranking_metric(self.rows)
        self.custom_metrics = CustomMetrics([loaded.run for loaded in runs])
        self.label_column = self.spec.get_label_column(self.rows)
        self.metric_suffix = "_corrected" if self.label_column == "label_corrected" else ""

        self.clip_indices, clip_names = factorize_clips(self.rows)
        # A clip's key is its name in a bundle, so that every run and task resamples it identically.
        self._key_by_clip_name = dict(zip(clip_names, self.run.get_public_clip_names(clip_names), strict=True))
        self.clip_keys = np.array(list(self._key_by_clip_name.values()))
        self.clip_count = len(clip_names)
        self.bootstrap = ClusterBootstrap([self.clip_keys])

        for loaded in runs:
            loaded.rows["audio"] = self.rows["audio"]
        self._runs = runs
        groups = {self._create_entry(group, verification_levels): group for group in group_by_seed(runs)}
        entries = [entry for entry in groups if entry.setting != "silence"]
        self._replicates = self._create_baseline_replicates()
        self.baselines = [*self._replicates, *(entry for entry in groups if entry.setting == "silence")]
        self._replicates |= {entry: list(map(self._create_replicate, group)) for entry, group in groups.items()}
        self._first_runs = {entry: group[0] for entry, group in groups.items()}
        for entry in self._replicates:
            self._score_entry(entry)
        # It is None for an open task that was not judged, whose only metric is the responses' length.
        is_higher_better = self.run.task_scorer.is_higher_better(self.ranking_metric)
        for entry, group in groups.items():
            entry.scores = self.custom_metrics.get_stored_estimates([loaded.run for loaded in group]) | entry.scores
            entry.is_ranked &= is_higher_better is not None and not np.isnan(entry.samples.score[0])
        metric = describe_metric(self.ranking_metric, bool(self.metric_suffix), is_higher_better)
        self.ranking = Ranking(entries, self.clip_count, metric)
        self.entries = self.ranking.entries

    @property
    def title(self) -> str:
        return self.format_title()

    @property
    def labels(self) -> pd.Series:
        return self.rows[self.label_column]

    @property
    def questions_fingerprint(self) -> str:
        return self.run.task_metadata.questions_fingerprint

    @property
    def has_standard_protocol(self) -> bool:
        return self.protocol_name == STANDARD_PROTOCOL

    @property
    def is_perturbed(self) -> bool:
        return self.perturbation_name != NO_PERTURBATION

    @cached_property
    def shown_metrics(self) -> list[str]:
        """The ranking metric, and then the others that depend on `label_column` or on no label at all."""
        names = [name + self.metric_suffix for name in ("group_acc", *self.spec.headline_metrics)]
        available_names = {name for entry in (*self.entries, *self.baselines) for name in entry.scores}
        names = [self.ranking_metric, *names, *self.custom_metrics.labels]
        return [name for name in dict.fromkeys(names) if name in available_names]

    @property
    def variant_name(self) -> str:
        """The prompt's name, followed by the protocol's unless it is the standard one."""
        return self.prompt_name if self.has_standard_protocol else f"{self.prompt_name}, {self.protocol_name}"

    @cached_property
    def entries_by_model(self) -> dict[str, list[Entry]]:
        """Each model's entries, from the best model to the worst."""
        return group_by_model(self.entries)

    @cached_property
    def default_comparisons(self) -> list[Comparison]:
        return self.ranking.list_comparisons(pair_with_default(self.entries))

    @cached_property
    def gate_comparisons(self) -> list[Comparison]:
        return self.ranking.list_comparisons(pair_tad_with_aad(self.entries) if self.is_yes_no else [])

    @cached_property
    def model_comparisons(self) -> list[Comparison]:
        pairs = [(first, second) for first, second in combinations(self.entries, 2) if first.setting == second.setting]
        return self.ranking.list_comparisons(sorted(pairs, key=lambda pair: get_setting_sort_key(pair[0])))

    @cached_property
    def conditions(self) -> dict[str, str]:
        """The text of each condition that the runs share, by name. Most are omitted if they have their default."""
        metadata = self.run.task_metadata
        values = {"release": metadata.source.get("release"), "prompt": self.prompt_name}
        values |= {"unanswered": _UNANSWERED_TEXTS.get(metadata.unanswered or ""), **self._get_nondefault_conditions()}
        conditions = {name: f"{name}: {value}" for name, value in values.items() if value}
        return {"partial": f"partial: {len(self.rows):,} questions"} | conditions if self.run.is_partial else conditions

    @cached_property
    def description(self) -> str:
        """The size and the conditions of the runs."""
        size = f"{len(self.rows):,} questions on {self.clip_count:,} clips"
        conditions = [text for name, text in self.conditions.items() if name != "partial"]
        return "; ".join([f"PARTIAL: {size}" if self.run.is_partial else size, *conditions])

    def format_title(self, omitted_conditions: Collection[str] = ()) -> str:
        """Return the task's name and `qualifiers`, without those of the keys `omitted_conditions` in `conditions`."""
        omitted = [self.conditions.get(name) for name in omitted_conditions]
        qualifiers = [qualifier for qualifier in self.qualifiers if qualifier not in omitted]
        return f"{self.task} ({'; '.join(qualifiers)})" if qualifiers else self.task

    def get_labels_name(self, metric: str) -> str:
        return get_labels_name(metric, bool(self.metric_suffix))

    def get_default_margins(self, entry: Entry) -> np.ndarray | None:
        """Return `_find_default_margins` for the run that `entry.rows` belongs to."""
        return self._find_default_margins(self._first_runs[entry])

    def resample_entry(self, entry: Entry, bootstrap: ClusterBootstrap) -> BootstrapSamples:
        """Return the samples of `entry` under `bootstrap`, which may also cover other leaderboards' clips."""
        replicates = self._replicates[entry]
        return average_samples(
            [self._compute_samples(item, bootstrap, self._compute_totals(item.sums, bootstrap)) for item in replicates]
        )

    def estimate_metrics(self, rows: pd.DataFrame) -> dict[str, Estimate]:
        """Return each metric with its interval for `rows`, a subset of an entry's."""
        sums = self.scorer.compute_cluster_sums(rows)
        return self._compute_estimates([sums], [self._compute_totals(sums, self.bootstrap)])

    def _find_default_margins(self, loaded: LoadedRun) -> np.ndarray | None:
        """Return the margins of the model's default run on the same inputs, or else `loaded`'s audio margins."""
        key = loaded.model_name, "default", loaded.run.protocol.input_seeds
        defaults = [
            other
            for other in self._runs
            if (other.model_name, other.setting_name, other.run.protocol.input_seeds) == key
        ]
        for margins in (*(default.rows["margin"] for default in defaults), loaded.rows["margin_audio"]):
            if margins.notna().all():
                return margins.to_numpy(float)
        return None

    def _get_nondefault_conditions(self) -> dict[str, str]:
        run = self.run
        values = {
            "questions": self.task in CUSTOM_QUESTION_TASKS and self.source_name,
            "audio": self._has_other_audio and self.audio_fingerprint[:6],
            "perturbation": self.is_perturbed and self.perturbation_name,
            "judge": get_judge_name(run),
            "ranked by": run.task_metadata.ranked_by,
            "protocol": not self.has_standard_protocol and self.protocol_name,
            "options": run.task_metadata.rotated and "rotated",
            "filter": run.filter_name != "none" and run.filter_name,
            "reading": run.reading != "standard" and run.reading,
            "corrected labels": run.task_metadata.format == 1 and "without implied sounds",
        }
        return {name: str(value) for name, value in values.items() if value}

    def _create_id(self) -> str:
        """Return the name in URLs and file paths, which does not depend on the other leaderboards."""
        parts = [self.task]
        if self.prompt_name not in self.spec.default_prompts:
            parts.append(self.prompt_name)
        if self.run.is_partial or self._get_nondefault_conditions() or self.run.task_metadata.unanswered == "drop":
            protocol = () if self.has_standard_protocol else (self.protocol_name,)
            perturbation = (self.perturbation_name,) if self.is_perturbed else ()
            parts += [*perturbation, fingerprints.hash_json((*self.conditions_key, *protocol, *perturbation))[:6]]
        return "-".join(map(sanitize_file_name, parts))

    def _create_entry(self, group: Sequence[LoadedRun], verification_levels: Mapping[Run, str]) -> Entry:
        """The runs of `group` differ only in their seeds."""
        run = group[0].run
        levels = [verification_levels.get(loaded.run, "") for loaded in group]
        entry = Entry(group[0].model_name, get_group_setting(group), group[0].rows, run)
        entry.verification_level = min(levels, key=get_level_sort_key)
        entry.is_ranked = NOT_VERIFIED not in levels
        entry.seed_names = list_seed_names(group)
        kwargs = run.generation_kwargs
        limits = {key: kwargs[key] for key in kwargs if key.startswith("max_") or key == "until"}
        flags = {
            "partial": run.is_partial,
            "forced choice": run.is_forced_choice,
            "imported": run.metadata.engine == "imported",
            "failed parity check": run.metadata.parity_failure,
            "clips truncated": run.metadata.clips_truncated,
            "unreadable judgments": run.task_metadata.judge and group[0].rows["judge_unreadable"].any(),
            "no gate": entry.method == "tad" and not self.is_yes_no,
            "custom length limit": kwargs and limits != {"until": [], "max_gen_toks": MAX_NEW_TOKENS},
            f"{'seeds' if len(group) > 1 else 'seed'} {', '.join(entry.seed_names)}": entry.seed_names,
        }
        entry.flags = [flag for flag, applies in flags.items() if applies]
        return entry

    def _create_baseline_replicates(self) -> dict[Entry, list[_Replicate]]:
        """A model's silent branch depends on the examples, so the baselines are created for each few-shot seed."""
        entries_by_seed = defaultdict(list)
        for loaded in self._runs:
            # A baseline has no judge and no custom metrics.
            columns = loaded.rows.filter(regex="^(?:metric_|judge)").columns
            entry = Entry(loaded.model_name, loaded.setting_name, loaded.rows.drop(columns=columns), loaded.run)
            entries_by_seed[loaded.run.protocol.fewshot_seed].append(entry)
        baselines_by_name = defaultdict(list)
        for entries in entries_by_seed.values():
            for baseline in self.spec.create_baselines(self.scorer, entries):
                baselines_by_name[baseline.model, baseline.setting].append(baseline)
        compute_sums = self.run.task_scorer.compute_cluster_sums
        return {
            baselines[0]: [_Replicate(entry.rows, compute_sums(entry.rows)) for entry in baselines]
            for baselines in baselines_by_name.values()
        }

    def _create_replicate(self, loaded: LoadedRun) -> _Replicate:
        # The rate-matched baseline is greedy, so sampled answers would fall short of it whatever the method does.
        is_balanced = self.ranking_metric == f"balanced_acc{self.metric_suffix}"
        is_comparable = is_balanced and self.labels.nunique() > 1 and not loaded.run.protocol.is_sampled
        has_method = loaded.setting_name not in ("default", "silence")
        baseline = None
        if is_comparable and has_method and (margins := self._find_default_margins(loaded)) is not None:
            is_present = (self.labels == "yes").to_numpy()
            baseline = RateMatchedBaseline(margins, is_present, self.clip_indices, self.clip_keys)
        sums = loaded.run.task_scorer.compute_cluster_sums(loaded.rows)
        metrics = {self.custom_metrics.get_label(loaded.run, name): metric for name, metric in sums.metrics.items()}
        return _Replicate(loaded.rows, sums._replace(metrics=metrics), baseline)

    def _score_entry(self, entry: Entry) -> None:
        """Score the mean over the entry's seeds, on the same resamples of the clips."""
        replicates = self._replicates[entry]
        totals = [self._compute_totals(replicate.sums, self.bootstrap) for replicate in replicates]
        samples = list(map(self._compute_samples, replicates, repeat(self.bootstrap), totals))
        entry.samples = average_samples(samples)
        if entry.run and len(samples) > 1:
            entry.seed_std = float(np.std([seed_samples.score[0] for seed_samples in samples], ddof=1))
        entry.scores = self._compute_estimates([replicate.sums for replicate in replicates], totals)
        extra_scores = [self.spec.compute_extra_scores(replicate.rows) for replicate in replicates]
        for name in extra_scores[0]:
            # The mean of the standard errors is an upper bound on the standard error of the mean.
            score = Score(*np.mean([scores[name] for scores in extra_scores], axis=0).tolist())
            entry.scores[name] = compute_t_interval(score, self.clip_count)
        if entry.setting == CHANCE_BASELINE and not entry.run:
            accuracies = [name for name in ("acc", "acc_chosen", "acc_rotated") if name in entry.scores]
            entry.scores = dict.fromkeys(accuracies, entry.scores["chance"])

    def _compute_totals(self, sums: ClusterSums, bootstrap: ClusterBootstrap) -> np.ndarray:
        return bootstrap.compute_totals([self._key_by_clip_name[name] for name in sums.clip_names], sums.sums)

    def _compute_estimates(self, sums: Sequence[ClusterSums], totals: Sequence[np.ndarray]) -> dict[str, Estimate]:
        """Return each metric's mean over `sums`, which has one item for each of `totals`."""
        return {
            name: compute_percentile_interval(
                np.mean([item.metrics[name](values) for item, values in zip(sums, totals, strict=True)], axis=0),
                self.clip_count,
            )
            for name in sums[0].metrics
            if all(name in item.metrics for item in sums)
        }

    def _compute_samples(
        self, replicate: _Replicate, bootstrap: ClusterBootstrap, totals: np.ndarray
    ) -> BootstrapSamples:
        metrics = replicate.sums.metrics
        # A baseline lacks a custom metric.
        score = metrics[self.ranking_metric](totals) if self.ranking_metric in metrics else np.full(len(totals), np.nan)
        if not self.is_yes_no:
            return BootstrapSamples(score)
        is_yes = (replicate.rows["answer"] == "yes").to_numpy()
        baseline = replicate.rate_matched_baseline
        return BootstrapSamples(
            score=score,
            yes_rate=metrics["yes_rate"](totals),
            rate_matched_score=baseline.compute_balanced_accuracy(is_yes, bootstrap) if baseline else None,
            hallucination_rate=metrics[f"hallucination_rate{self.metric_suffix}"](totals),
            miss_rate=metrics[f"miss_rate{self.metric_suffix}"](totals),
            unanswered=metrics["unanswered"](totals),
        )


def create_leaderboards(
    runs: Sequence[Run], verification_levels: Mapping[Run, str] | None = None
) -> tuple[list[Leaderboard], list[str]]:
    """Return the leaderboards, with the yes/no ones first, and a note for each run that was migrated or excluded."""
    loaded_runs, notes = load_distinct_runs(runs)
    if not loaded_runs:
        raise TadError(f"No run has a readable evidence or samples file. {format_first_items(notes)}")
    # A migrated run is a new object, so its level is looked up by file and task.
    stored_levels = {(run.file, run.task): level for run, level in (verification_levels or {}).items()}
    levels = {loaded.run: stored_levels.get((loaded.run.file, loaded.run.task), "") for loaded in loaded_runs}
    groups = defaultdict(list)
    audio_by_questions = defaultdict(set)
    for loaded in loaded_runs:
        variant = loaded.prompt_name, loaded.protocol_name != STANDARD_PROTOCOL, loaded.protocol_name
        audio = loaded.audio_fingerprint, get_perturbation_sort_key(loaded.perturbation_name)
        key = loaded.run.answer_type != YES_NO, loaded.conditions_key, variant, audio
        groups[key].append(loaded)
        audio_by_questions[loaded.questions_hash].add(loaded.audio_fingerprint)
    leaderboards = []
    for group in (groups[key] for key in sorted(groups)):
        has_other_audio = len(audio_by_questions[group[0].questions_hash]) > 1
        leaderboards.append(Leaderboard(group, get_source_name(group[0].run, runs), levels, has_other_audio))
    _disambiguate_names(leaderboards)
    return leaderboards, notes


def _disambiguate_names(leaderboards: Sequence[Leaderboard]) -> None:
    """Make titles and ids unique. A title always says if the runs are partial, perturbed or under another protocol."""
    for leaderboard in leaderboards:
        peers = [other for other in leaderboards if other.task == leaderboard.task]
        leaderboard.qualifiers = [
            text
            for name, text in leaderboard.conditions.items()
            if name in ("partial", "perturbation", "protocol")
            or any(text != other.conditions.get(name) for other in peers)
        ]
    title_counts = Counter(leaderboard.title for leaderboard in leaderboards)
    id_counts = Counter(leaderboard.id.lower() for leaderboard in leaderboards)
    for leaderboard in leaderboards:
        suffix = fingerprints.hash_json([leaderboard.conditions_key, leaderboard.audio_fingerprint])[-6:]
        if title_counts[leaderboard.title] > 1:  # the questions, labels or scoring code differ
            leaderboard.qualifiers.append(f"version: {suffix}")
        if id_counts[leaderboard.id.lower()] > 1:
            leaderboard.id += f"-{suffix}"
