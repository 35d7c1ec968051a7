"""The titles of the metrics, and the definitions of the report's terms."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tad_eval.metrics.statistics.resampling import SIGNIFICANCE_LEVEL

_METRIC_TITLES = {
    "balanced_acc": "Balanced accuracy",
    "hallucination_rate": "Hallucination rate",
    "miss_rate": "Miss rate",
    "acc": "Accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "auc": "AUC",
    "pair_both_right": "Pair accuracy",
    "yes_rate": "Yes rate",
    "unanswered": "Unanswered",
    "acc_chosen": "Parsed accuracy",
    "excluded": "Excluded",
    "acc_rotated": "Accuracy over rotations",
    "all_rotations": "Correct in all rotations",
    "position_bias": "Position bias",
    "sound_f1": "Sound F1",
    "absent_share": "Hallucinated mentions",
    "any_absent": "Hallucinating responses",
    "coverage": "Coverage",
    "no_mention": "No sound mentioned",
    "words": "Words",
    "group_acc": "Group accuracy",
    "judge_score": "Judge score",
    "judge_unreadable": "Unreadable judgments",
    "judged": "Sent to the judge",
}
_LABEL_FREE_METRICS = (
    *("yes_rate", "unanswered", "excluded", "position_bias", "no_mention", "words"),
    *("judge_score", "judge_unreadable", "judged"),
)
# The keys of a table's row, and the CSV columns, that hold no metric.
_ROW_KEYS = (
    *("model", "method", "flags", "leaderboard", "leaderboard_id", "where", "conditions", "is_baseline"),
    *("task", "perturbation", "checkpoint", "curve", "section", "significant", "rank_low", "rank_high"),
)

_P_HOLM_DEFINITION = "The p-value after Holm's correction for multiple comparisons."
_COLUMN_DEFINITIONS = {
    "rank": "The position by score, followed by the range of ranks that the paired tests allow. The range excludes "
    "one rank for each entry that is significantly better or worse. Two entries may differ significantly although "
    "their ranges overlap.",
    "overall": "The score by which the entries are ranked. With several tasks, it is their unweighted mean.",
    "seed_std": "The standard deviation of the score over the seeds. The interval does not include this variation.",
    "checked": "Local run: not verified. Verified: a submission whose questions, responses and scores agree with the "
    "benchmark and with each other. Rerun N: the model also reproduced N random answers of each run.",
    "balanced_acc": "The mean of the accuracy on present sounds and that on absent sounds. Guessing scores 0.5.",
    "hallucination_rate": "The fraction of questions about an absent sound that are answered Yes. Lower is better.",
    "miss_rate": "The fraction of questions about a present sound that are not answered Yes. Lower is better.",
    "acc": "The fraction of correct answers. Official accuracy follows the benchmark's own scoring rule.",
    "f1": "F1 with No as the positive class, as in the TAD paper. Always answering No scores well on it.",
    "auc": "The area under the ROC curve of the first token's Yes and No logits. It does not depend on the threshold.",
    "pair_both_right": "The fraction of pairs of a Yes and a No question in which both answers are correct.",
    "yes_rate": "The fraction of all questions that are answered Yes.",
    "unanswered": "The fraction of responses in which the parser finds no answer. By default they count as wrong.",
    "acc_chosen": "The fraction of questions for which the answer that tad-eval parses from the response is correct.",
    "excluded": "The fraction of responses in which the official rule finds no letter. Official accuracy omits them.",
    "acc_rotated": "The accuracy when each question is asked once with each option first.",
    "all_rotations": "The fraction of questions that are answered correctly whichever option is first.",
    "position_bias": "The fraction of answers that would have to change for all positions to be chosen equally often.",
    "sound_f1": "The harmonic mean of coverage and the fraction of mentioned sounds that are present.",
    "absent_share": "The fraction of mentioned sounds that are in neither the clip's labels nor its human captions.",
    "any_absent": "The fraction of responses that mention an absent sound.",
    "coverage": "The fraction of a clip's labelled sounds that the response mentions or implies.",
    "no_mention": "The fraction of responses that mention no sound of the vocabulary.",
    "words": "The mean length of a response.",
    "group_acc": "The fraction of the task's groups of questions in which every answer is correct.",
    "judge_score": "The mean score of the judge's verdicts. Unreadable judgments are excluded.",
    "judge_unreadable": "The fraction of responses for which the judge's reply has no single verdict.",
    "judged": "The fraction of responses in which the parser found no answer, and which the judge then parsed.",
    "change": "The method's score minus the same model's score with default decoding.",
    "rate_matched": "The score of default decoding with its threshold moved to give the method's Yes rate.",
    "gain": "The method's score minus that of the rate-matched baseline. At 0, it has only moved the threshold.",
    "difference": "The first score minus the second, on the same questions.",
    "p": "The p-value of the paired test, without a correction for multiple comparisons.",
    **dict.fromkeys(("p_holm", "change_p_holm", "gain_p_holm"), _P_HOLM_DEFINITION),
    "above_chance": "The accuracy, rescaled so that guessing scores 0 and a perfect model 1.",
    "false_claims": "How many times the model reports the sound although it is absent.",
}

_FLAG_DEFINITIONS = {
    "partial": "Only some of the task's questions were asked.",
    "forced choice": "The answer was chosen from a server's or function's logits, without generating text.",
    "imported": "Another program generated the responses.",
    "failed parity check": "With parity_check=warn, the optimized engine ran although it differed from transformers.",
    "clips truncated": "Some clips were truncated to the model's maximum audio length.",
    "unreadable judgments": "Some of the judge's replies have no single verdict, and are not scored.",
    "no gate": "TAD's gate acts only on yes/no questions, so here TAD equals AAD.",
    "custom length limit": "The token limit or the stop strings differ from the default of 256 tokens and none.",
    "seed": "The seed of sampling, of the few-shot examples or of the perturbation.",
    "seeds": "The mean of runs that differ only in these seeds. Breakdowns, figures and answers show the first.",
    "missing": "It was not run on every task, so it is not ranked.",
}

_BASELINE_DEFINITIONS = {
    "always No": "Answers No to every question.",
    "silent branch": "The model's first-token choice between Yes and No when the audio is replaced by silence.",
    "silence": "The model's response when the audio is replaced by silence.",
    "chance": "Picks an option at random.",
    "first option": "Always picks the first option.",
    "human captions": "Each of a clip's human captions, scored against the others and the labels.",
    "always": "Names the most frequent sound for every clip.",
}

DEFINITIONS = {"columns": _COLUMN_DEFINITIONS, "flags": _FLAG_DEFINITIONS, "baselines": _BASELINE_DEFINITIONS}

CORRECTED_LABELS_NOTE = "Corrected labels are derived from each clip's annotated sounds."
RELEASED_LABELS_NOTE = "Released labels are the benchmark's own, and contain errors."
INTERVALS_NOTE = "Intervals are 95% confidence intervals, clustered by clip."
TEST_DESCRIPTION = f"paired test, Holm-adjusted p < {SIGNIFICANCE_LEVEL}"
DIFFERENCES_NOTE = f"* Significant ({TEST_DESCRIPTION}). The 95% confidence intervals are not adjusted."


class MetricDescription(NamedTuple):
    # For use inside a sentence.
    title: str
    # Empty if the metric uses no labels, or is a custom one.
    labels_name: str
    is_higher_better: bool

    @property
    def qualifiers(self) -> str:
        """The labels and the direction in parentheses, after a space. Empty if there is nothing to say."""
        text = ", ".join(filter(None, [self.labels_name, "" if self.is_higher_better else "lower is better"]))
        return f" ({text})" if text else ""

    @property
    def full_title(self) -> str:
        return self.title + self.qualifiers


def describe_metric(metric: str, has_corrected_labels: bool, is_higher_better: bool | None) -> MetricDescription:
    title = get_metric_title(metric)
    # A custom metric's name and an abbreviation keep their case.
    title = title[0].lower() + title[1:] if title != metric and title[1].islower() else title
    return MetricDescription(title, get_labels_name(metric, has_corrected_labels), is_higher_better is not False)


def describe_mean(metrics: Sequence[MetricDescription]) -> MetricDescription:
    """Describe the mean of `metrics`, which have the same direction."""
    titles = list(dict.fromkeys(metric.title for metric in metrics))
    labels_names = dict.fromkeys(metric.labels_name for metric in metrics if metric.labels_name)
    is_mixed = len(labels_names) > 1 and "corrected labels" in labels_names
    labels_name = "corrected labels where a task has them" if is_mixed else " and ".join(labels_names)
    title = f"mean {titles[0]}" if len(titles) == 1 else f"mean of {', '.join(titles[:-1])} and {titles[-1]}"
    return MetricDescription(title, labels_name, metrics[0].is_higher_better)


def get_labels_name(metric: str, has_corrected_labels: bool) -> str:
    """Return the labels against which `metric` is scored. Empty if it uses none, or is a custom metric."""
    name = metric.removesuffix("_corrected")
    if name not in _METRIC_TITLES or name in _LABEL_FREE_METRICS:
        return ""
    if name != metric:
        return "corrected labels"
    return "released labels" if has_corrected_labels else "dataset labels"


def get_metric_title(metric: str, table_metrics: Collection[str] = ()) -> str:
    """A custom metric keeps its name. Beside `acc_chosen`, `acc` is the benchmark's official rule."""
    if metric == "acc" and "acc_chosen" in table_metrics:
        return "Official accuracy"
    return _METRIC_TITLES.get(metric.removesuffix("_corrected"), metric)


def is_reserved_key(key: str) -> bool:
    """Return whether a custom metric named `key` would be mistaken for something else in a report."""
    return key.removesuffix("_corrected") in (*_METRIC_TITLES, *_COLUMN_DEFINITIONS, *_ROW_KEYS)
