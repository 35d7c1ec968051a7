"""Loads stored runs, gives them unique display names, and drops exact duplicates."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import pandas as pd

from tad_eval import fingerprints
from tad_eval.audio.conditions import NO_PERTURBATION
from tad_eval.benchmarks.prompts import BUILTIN_PROMPTS, PromptTemplate
from tad_eval.storage.migrations import migrate_run
from tad_eval.storage.reader import DamagedFileError, Run, get_stored_scores

log = logging.getLogger(__name__)

# The RunMetadata fields that distinguish models with one name, in the order in which they are appended to it.
_MODEL_FIELDS = ("peft", "dtype", "yes_words", "no_words", "revision", "weights", "processor", "extra_body_hash")
# The other RunMetadata fields that can affect the responses.
_OTHER_FIELDS = (
    *("engine", "attn_implementation", "clips_truncated", "sampling_rate", "window_seconds"),
    *("top_logprobs", "logprob_token_ids", "wav_subtype"),
)
# The TaskMetadata fields that all runs on a leaderboard share.
_CONDITION_FIELDS = ("questions_fingerprint", "unanswered", "format", "filter", "word_rule", "vocabulary")
# In a method's label.
_SEED_PARAMETER = re.compile(r":seed=(-?\d+)(?=[: ]|$)")


@dataclass(eq=False)
class LoadedRun:
    run: Run
    rows: pd.DataFrame
    model_name: str
    setting_name: str
    # The hash of the questions and labels in `rows`.
    questions_hash: str
    # Runs share a leaderboard if these five are equal. Prompts and protocols are compared where the other three are.
    conditions_key: tuple[str, ...]
    prompt_name: str
    protocol_name: str
    perturbation_name: str
    audio_fingerprint: str = ""

    @property
    def seedless_setting(self) -> str:
        return _SEED_PARAMETER.sub("", self.setting_name)

    @property
    def seed_name(self) -> str:
        """The seeds of the protocol, followed by the method's if it is another. Empty if the run has none."""
        seed_label = self.run.protocol.seed_label
        method_seeds = [seed for seed in _SEED_PARAMETER.findall(self.setting_name) if seed != seed_label]
        return "/".join(filter(None, [seed_label, *method_seeds]))

    @cached_property
    def options_key(self) -> list[object]:
        """Runs with equal names and conditions differ only in their seeds if this is equal too."""
        run = self.run
        # The protocol has `do_sample`, and `stop_at_answer` changes no answer.
        ignored_names = ("do_sample", "stop_at_answer")
        generation_kwargs = {name: value for name, value in run.generation_kwargs.items() if name not in ignored_names}
        runtime_values = [getattr(run.metadata, name) for name in _OTHER_FIELDS]
        return [generation_kwargs, runtime_values, run.task_metadata.audio_fingerprint]

    @cached_property
    def seeds_key(self) -> tuple[object, ...]:
        return self.setting_name, self.run.protocol.sampling_seed, self.run.protocol.input_seeds

    def is_repeated_by(self, other: "LoadedRun") -> bool:
        """Return whether `other`, which has the same names and conditions, has this run's outputs and scores."""
        if (self.options_key, self.seeds_key) != (other.options_key, other.seeds_key):
            return False
        column = self.run.evidence_schema.output_column
        has_same_outputs = self.rows[column].tolist() == other.rows[column].tolist()
        return has_same_outputs and self._get_score_keys() <= other._get_score_keys()

    def _get_score_keys(self) -> set[tuple[str, str | None]]:
        """The values of built-in metrics follow from the outputs, unless a judge gave them."""
        metadata = self.run.task_metadata
        return {
            (name, None if name in metadata.metrics and not metadata.judge else repr(score.value))
            for name, score in get_stored_scores(self.run).items()
        }

    @property
    def entry_key(self) -> tuple[object, ...]:
        """After `load_distinct_runs`, runs with equal keys differ only in their seeds."""
        names = (self.prompt_name, self.protocol_name, self.model_name, self.seedless_setting)
        return self.conditions_key, self.audio_fingerprint, self.perturbation_name, names


@cache
def _get_prompt_names_by_source() -> dict[str | None, str]:
    return {None: "not recorded", **{PromptTemplate(name).source: name for name in BUILTIN_PROMPTS}}


def get_prompt_name(run: Run) -> str:
    source = run.task_metadata.prompt
    fingerprint = run.task_metadata.prompts_fingerprint
    prompt_hash = fingerprints.hash_json([source, fingerprint] if fingerprint else source)
    return _get_prompt_names_by_source().get(source) or f"custom ({prompt_hash[:6]})"


def get_protocol_name(run: Run, all_runs: Sequence[Run]) -> str:
    """Return the protocol's label, followed by the examples' hash if the same options gave other examples elsewhere."""

    def get_inputs(other: Run) -> tuple[object, ...]:
        hashes = other.task_metadata.questions_fingerprint, other.task_metadata.audio_fingerprint
        return other.task, other.row_count, hashes, other.protocol.label, other.protocol.fewshot_seed

    if not (fingerprint := run.protocol.examples_fingerprint):
        return run.protocol.label
    same_inputs = (other for other in all_runs if get_inputs(other) == get_inputs(run))
    is_unique = all(other.protocol.examples_fingerprint == fingerprint for other in same_inputs)
    return run.protocol.label if is_unique else f"{run.protocol.label} (examples {fingerprint[:6]})"


def get_perturbation_name(run: Run, all_runs: Sequence[Run]) -> str:
    """Return the perturbation's label, followed by a hash if that label stands for other code or audio elsewhere."""

    def get_inputs(other: Run) -> tuple[object, ...]:
        return other.task, other.row_count, other.task_metadata.audio_fingerprint, other.protocol.perturbation_seed

    if not (perturbation := run.task_metadata.perturbation):
        return NO_PERTURBATION
    same_label = [
        (other, other.task_metadata.perturbation)
        for other in all_runs
        if other.task_metadata.perturbation and other.task_metadata.perturbation.label == perturbation.label
    ]
    details = []
    if any(other.version != perturbation.version for _, other in same_label):
        details.append(f"source {str(perturbation.version)[:6]}")
    audio_fingerprints = {
        other.audio_fingerprint
        for other_run, other in same_label
        if other.version == perturbation.version and get_inputs(other_run) == get_inputs(run)
    }
    if len(audio_fingerprints) > 1:  # a custom function may read files
        details.append(f"audio {str(perturbation.audio_fingerprint)[:6]}")
    return f"{perturbation.label} ({' '.join(details)})" if details else perturbation.label


def parse_perturbation_name(name: str) -> tuple[str, float | None]:
    """Split a result of `get_perturbation_name` into the rest of it and its value, if it has one."""
    match = re.search(r":(\S+)", name)
    return (name.replace(match[0], "", 1), float(match[1])) if match else (name, None)


def get_perturbation_sort_key(name: str) -> tuple[bool, str, float]:
    """The original audio comes first, and a high SNR before a low one."""
    family, value = parse_perturbation_name(name)
    return name != NO_PERTURBATION, family, (value or 0) * (-1 if family == "snr" else 1)


def get_judge_name(run: Run) -> str:
    """Return the judge's model and the start of its fingerprint, or an empty string if the run has no judge."""
    judge = run.task_metadata.judge
    return f"{judge.model} ({judge.fingerprint[:6]})" if judge else ""


def get_model_name(run: Run, all_runs: Sequence[Run]) -> str:
    """Return the model's name, followed by the fields that differ among the models with that name."""
    same_name = [other.metadata for other in all_runs if other.name == run.name]
    details = []
    for field in _MODEL_FIELDS:
        value = getattr(run.metadata, field)
        if value and any(getattr(other, field) != value for other in same_name):
            details.append("|".join(value) if isinstance(value, list) else f"{field} {value.rpartition(':')[2][:8]}")
    return f"{run.name} ({', '.join(details)})" if details else run.name


def get_setting_name(run: Run, all_runs: Sequence[Run]) -> str:
    """Return the setting, followed by a hash of its code if a custom method was edited between runs."""
    setting = run.metadata.setting
    source_hash = run.metadata.method_source
    source_hashes = {other.metadata.method_source for other in all_runs if other.metadata.setting == setting}
    return f"{setting} (source {source_hash[:6]})" if source_hash and len(source_hashes) > 1 else setting


def get_source_name(run: Run, all_runs: Sequence[Run]) -> str:
    """Return the data source's name, followed by its fingerprint if different questions have that name."""
    name = run.task_metadata.source["name"]
    fingerprint = run.task_metadata.questions_fingerprint
    same_name = [other for other in all_runs if other.task == run.task and other.task_metadata.source["name"] == name]
    is_unique = all(other.task_metadata.questions_fingerprint == fingerprint for other in same_name)
    return name if is_unique else f"{name} ({fingerprint[:6]})"


def load_distinct_runs(runs: Sequence[Run]) -> tuple[list[LoadedRun], list[str]]:
    """Return the runs that have rows, newest first, and a note for each that was migrated or excluded."""
    notes = [_describe_exclusion(run, "it was run without --log_samples") for run in runs if not run.data_files]
    runs = sorted((run for run in runs if run.data_files), key=lambda run: -run.date)
    loaded_runs = []
    for run in runs:
        try:
            loaded_runs.append(_load_run(migrate_run(run), runs))
        except DamagedFileError as error:
            log.warning("Excluding %s. %s", run.file.name, error)
            notes.append(_describe_exclusion(run, "its evidence or samples file is damaged"))
    if migrated_count := sum(loaded.run.migrated_table is not None for loaded in loaded_runs):
        notes.append(
            f"Runs of an earlier release ({migrated_count}) are scored again, with the current labels and parser."
        )
    _assign_audio_fingerprints(loaded_runs)
    groups: dict[tuple[object, ...], list[LoadedRun]] = defaultdict(list)
    for loaded in loaded_runs:
        group = groups[loaded.entry_key]
        if any(map(loaded.is_repeated_by, group)):
            notes.append(_describe_exclusion(loaded.run, f"it repeats {loaded.model_name}, {loaded.setting_name}"))
            continue
        same_name = [other for other in group if other.model_name == loaded.model_name]
        if any(other.options_key != loaded.options_key or other.seeds_key == loaded.seeds_key for other in same_name):
            # A different run has the same names, and both must be shown.
            loaded.model_name = _find_other_model_name(loaded, group)
        group.append(loaded)
    return [loaded for group in groups.values() for loaded in group], notes


def _find_other_model_name(loaded: LoadedRun, group: Sequence[LoadedRun]) -> str:
    """Return the name of runs in `group` that differ from `loaded` only in their seeds, or else a new name."""
    used_names = {other.model_name for other in group if other.seeds_key == loaded.seeds_key}
    names = (other.model_name for other in group if other.options_key == loaded.options_key)
    return next((name for name in names if name not in used_names), f"{loaded.model_name} ({loaded.run.timestamp})")


def group_by_seed(loaded_runs: Sequence[LoadedRun]) -> list[list[LoadedRun]]:
    """Return the groups of runs that differ only in their seeds."""
    groups = defaultdict(list)
    for loaded in loaded_runs:
        groups[loaded.entry_key].append(loaded)
    return [sorted(group, key=lambda loaded: (len(loaded.seed_name), loaded.seed_name)) for group in groups.values()]


def get_group_setting(group: Sequence[LoadedRun]) -> str:
    """Return the setting of one of the results of `group_by_seed`."""
    return group[0].seedless_setting if len(group) > 1 else group[0].setting_name


def list_seed_names(group: Sequence[LoadedRun]) -> list[str]:
    """Return the seeds of one of the results of `group_by_seed`. A method's label omits its default seed, 0."""
    if len(group) == 1 and not group[0].run.protocol.seed_label:
        return []
    return [loaded.seed_name or "0" for loaded in group]


def _describe_exclusion(run: Run, reason: str) -> str:
    return f"{run.file.name} ({run.task}) is left out: {reason}."


def _load_run(run: Run, all_runs: Sequence[Run]) -> LoadedRun:
    rows = run.read_rows()
    metadata = run.task_metadata
    row_hashes = pd.util.hash_pandas_object(rows.filter(["id", "question", "label", "label_corrected"]), index=False)
    rows_hash = fingerprints.hash_bytes(row_hashes.to_numpy().tobytes())
    release = metadata.source.get("release")
    questions_hash = fingerprints.hash_json([run.task, metadata.questions_fingerprint, release, rows_hash])
    conditions = [str(getattr(metadata, name)) for name in _CONDITION_FIELDS]
    conditions += filter(None, [metadata.official_rule])  # only if set, since leaderboard ids hash this key
    conditions_key = (run.task, str(run.is_partial), *conditions, run.reading, questions_hash)
    if metadata.judge:
        conditions_key += (metadata.judge.fingerprint,)
    if name := metadata.ranked_by:
        conditions_key += (name, metadata.custom_metrics[name].version if name in metadata.custom_metrics else "")
    model_name = get_model_name(run, all_runs)
    setting_name = get_setting_name(run, all_runs)
    variant_names = get_prompt_name(run), get_protocol_name(run, all_runs), get_perturbation_name(run, all_runs)
    return LoadedRun(run, rows, model_name, setting_name, questions_hash, conditions_key, *variant_names)


def _assign_audio_fingerprints(loaded_runs: Sequence[LoadedRun]) -> None:
    """An imported run records no fingerprint, so it gets the most common one among runs on the same questions."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for loaded in loaded_runs:
        if fingerprint := loaded.run.task_metadata.audio_fingerprint:
            loaded.audio_fingerprint = fingerprint
            counts[loaded.questions_hash][fingerprint] += 1
    for loaded in loaded_runs:
        if not loaded.audio_fingerprint and counts[loaded.questions_hash]:
            loaded.audio_fingerprint = counts[loaded.questions_hash].most_common(1)[0][0]
