"""The table that `lm_eval` and `tad-eval score` print: the method, each metric with its meaning, and how to read it."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tabulate import tabulate

from tad_eval.answers.base import YES_NO
from tad_eval.reports.rendering.tables import remove_control_characters
from tad_eval.storage.schema import TaskMetadata

# In the order in which they are printed.
_MEANINGS = {
    "balanced_acc": "mean accuracy on present and absent sounds",
    "hallucination_rate": "says Yes to an absent sound",
    "miss_rate": "does not say Yes to a present sound",
    "judge_score": "mean score of the judge's verdicts",
    "group_acc": "groups with every answer right",
    "acc_rotated": "accuracy over all rotations of the options",
    "acc_chosen": "accuracy by tad-eval's parser",
    "acc": "accuracy",
    "f1": "F1, with No as the positive class",
    "precision": "No answers that are right",
    "recall": "absent sounds that get a No",
    "auc": "area under the ROC curve of the first token",
    "pair_both_right": "pairs with both answers right",
    "pair_both_wrong": "pairs with both answers wrong",
    "pair_only_yes_right": "pairs with only the Yes question right",
    "pair_only_no_right": "pairs with only the No question right",
    "all_rotations": "questions that are right in every rotation",
    "position_bias": "preference for some positions of an option",
    "chance": "accuracy of a random choice",
    "first_option": "accuracy of always choosing the first option",
    "sound_f1": "F1 of the sounds that are mentioned",
    "absent_share": "mentioned sounds that are absent",
    "any_absent": "responses that mention an absent sound",
    "coverage": "labelled sounds that are mentioned",
    "no_mention": "responses that mention no sound",
    "words": "mean length of a response",
    "yes_rate": "questions that get a Yes",
    "unanswered": "responses with no answer",
    "excluded": "responses that the official rule leaves out",
    "judged": "responses that the judge parsed",
    "judge_unreadable": "the judge's reply had no single verdict",
}
_SORT_INDICES = {name: index for index, name in enumerate(_MEANINGS)}
_ARROWS = {True: "↑", False: "↓", None: ""}
_LINE_WIDTH = 110


class _TaskResults(NamedTuple):
    name: str
    metadata: TaskMetadata
    # By "METRIC,FILTER".
    scores: Mapping[str, Any]
    higher_is_better: Mapping[str, bool | None]
    # The counts `effective` and `original`.
    sample_counts: Mapping[str, int]

    @property
    def is_partial(self) -> bool:
        return self.sample_counts["effective"] < self.sample_counts["original"]


def format_results(results: Mapping[str, Any], make_upstream_table: Callable[[Mapping[str, Any]], str]) -> str:
    """Format lm-eval's `results`. The tasks that do not use a class of tad-eval go to `make_upstream_table`."""
    run_metadata = results.get("config", {}).get("tad_eval", {})
    tasks = [
        _TaskResults(
            name,
            TaskMetadata.model_validate(config["metadata"]["tad_eval"]),
            results["results"][name],
            results["higher_is_better"][name],
            results["n-samples"][name],
        )
        for name, config in results["configs"].items()
        if "tad_eval" in (config.get("metadata") or {})
    ]
    task_names = {task.name for task in tasks}
    other_scores = {name: scores for name, scores in results["results"].items() if name not in task_names}
    parts = []
    if any("," in key for scores in other_scores.values() for key in scores):
        parts.append(make_upstream_table({**results, "results": other_scores}).rstrip())
        if other_setting := run_metadata.get("other_tasks_setting"):
            parts.append(f"The method for these tasks is {other_setting}.")
    if tasks:
        setting = run_metadata.get("setting", "default")
        parts += [_format_table(task, setting) for task in tasks]
        notes = [*_describe_method(run_metadata), *_describe_metrics(tasks)]
        notes += [note for task in tasks for note in _describe_conditions(task)]
        wrapper = textwrap.TextWrapper(_LINE_WIDTH, "- ", "  ", break_long_words=False, break_on_hyphens=False)
        parts.append("\n".join(wrapper.fill(remove_control_characters(note)) for note in notes))
    return "\n\n".join(parts) + "\n"


def _format_table(task: _TaskResults, setting: str) -> str:
    title = f"{task.name} (PARTIAL)" if task.is_partial else task.name
    headers = list(map(remove_control_characters, [title, "", f"Value ({setting})", "Stderr", "Meaning"]))
    return tabulate(_create_rows(task), headers, "github", disable_numparse=True)


def _create_rows(task: _TaskResults) -> Iterator[list[str]]:
    """Yield the main metric first, and the metrics on corrected labels before those on released ones."""

    def get_sort_key(key: str) -> tuple[int, bool, bool, float]:
        name, _, filter_name = key.rpartition(",")
        sort_index = _SORT_INDICES.get(name.removesuffix("_corrected"), _SORT_INDICES["acc"] + 0.5)
        is_main = name == task.metadata.main_metric
        return filter_names.index(filter_name), not is_main, not name.endswith("_corrected"), sort_index

    keys = [key for key in task.scores if "," in key and not key.rpartition(",")[0].endswith("_stderr")]
    filter_names = [key.rpartition(",")[2] for key in keys]
    for key in sorted(keys, key=get_sort_key):
        name, _, filter_name = key.rpartition(",")
        label = name + ("" if filter_name == "none" else f" ({filter_name})")
        label += " *" if name == task.metadata.main_metric else ""
        numbers = task.scores[key], task.scores.get(f"{name}_stderr,{filter_name}", "N/A")
        cells = [label, _ARROWS[task.higher_is_better.get(name)], *map(_format_number, numbers)]
        yield list(map(remove_control_characters, [*cells, _get_meaning(name, task.metadata)]))


def _format_number(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, int | float) else str(value)


def _get_meaning(name: str, metadata: TaskMetadata) -> str:
    if name in metadata.custom_metrics:
        return "custom metric"
    if name == "acc" and "acc_chosen" in metadata.metrics:
        return "accuracy by the benchmark's official rule"
    return _MEANINGS.get(name.removesuffix("_corrected"), "accuracy on one category" if name.startswith("acc_") else "")


def _describe_method(run_metadata: Mapping[str, Any]) -> Iterator[str]:
    setting = run_metadata.get("setting", "default")
    if run_metadata.get("engine") == "imported":
        yield f"The responses were imported, and are recorded under the method {setting}."
    elif setting == "default":
        yield "The method is default: the model's own decoding, with nothing applied."
    else:
        name = "Token-Adaptive Decoding" if run_metadata.get("method") == "tad" else "a decoding method"
        yield f"These scores are with {name} applied ({setting}). For the model's own, use method=default."


def _describe_metrics(tasks: list[_TaskResults]) -> Iterator[str]:
    main_metrics = dict.fromkeys(task.metadata.main_metric for task in tasks if task.metadata.main_metric)
    if main_metrics:
        advice = f"To judge or rank models, use the metric marked *: {', '.join(main_metrics)}."
        is_balanced = any(name.startswith("balanced_acc") for name in main_metrics)
        yield advice + (
            " Guessing, or always giving one answer, has a balanced accuracy of 0.5." if is_balanced else ""
        )
    for task in tasks:
        if (name := task.metadata.main_metric) and not any(key.startswith(f"{name},") for key in task.scores):
            yield f"The metric_list of {task.name} omits {name}, which tad-eval report computes."
    yes_no_metrics = {name for task in tasks if task.metadata.answer_type == YES_NO for name in task.metadata.metrics}
    if yes_no_metrics & {"f1", "f1_corrected", "precision", "recall"}:
        yield (
            "No is the positive class of f1, precision and recall, as in the TAD paper. A model that always says No "
            "therefore has a recall of 1 and a high F1."
        )
    if any(name.endswith("_corrected") for name in yes_no_metrics):
        yield (
            "A metric that ends in _corrected uses labels that follow from each clip's list of sounds. The others use "
            "the labels as released, which may be wrong; they are for comparing with published figures."
        )


def _describe_conditions(task: _TaskResults) -> Iterator[str]:
    metadata = task.metadata
    if task.is_partial:
        counts = f"{task.sample_counts['effective']:,} of its {task.sample_counts['original']:,} questions"
        yield f"{task.name} is PARTIAL: it covers {counts}, so its scores do not compare with a full run's."
    if metadata.perturbation:
        yield f"{task.name} ran on audio with the perturbation {metadata.perturbation.label}."
    if metadata.protocol.model_fields_set - {"perturbation_seed"}:
        yield f"{task.name} ran under the protocol {metadata.protocol.full_label}."
    if metadata.judge:
        yield f"The judge of {task.name} is {metadata.judge.model}."
    yes_rate = task.scores.get("yes_rate,none") if "yes_rate" in metadata.metrics else None
    if yes_rate in (0, 1) and task.sample_counts["effective"] > 1:
        yield f"On {task.name} the model {'always' if yes_rate else 'never'} says Yes."
