"""The classes that a task's YAML file names: one for each answer type."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import pandas as pd

from tad_eval.answers.base import CAPTION, MULTIPLE_CHOICE, OPEN, YES_NO
from tad_eval.answers.multiple_choice.letters import format_option, get_option_letters
from tad_eval.answers.official_rules import passes_substring_rule
from tad_eval.answers.yes_no.parser import YesNoAnswerType, YesNoOptions
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.benchmarks.questions import Question, TaskOptions
from tad_eval.errors import TadError
from tad_eval.harness.audio_task import Doc
from tad_eval.harness.instances import ResponseText
from tad_eval.harness.metric_list import get_metric_name
from tad_eval.harness.rubrics import ScoringRubric
from tad_eval.harness.scored_task import ScoredTask
from tad_eval.metrics.captions import CaptionScorer
from tad_eval.metrics.multiple_choice import ChoiceScorer, is_correct
from tad_eval.metrics.open_answers import OpenScorer
from tad_eval.metrics.statistics.cluster_sums import format_score
from tad_eval.metrics.task_scorer import SCORING_JUDGE_METRICS
from tad_eval.metrics.yes_no import SubstringRuleScorer, YesNoScorer, list_metric_names
from tad_eval.storage.schema import CORRECTED_LABELS, GIVEN_LABELS

_get_yes_no_parser = cache(YesNoAnswerType)


class YesNoTask(ScoredTask):
    ANSWER_TYPE = DECODED_AS = YES_NO
    DEFAULT_PROMPT = "paper"
    OPTION_NAMES = ("unanswered", "judge_unanswered")
    OPTIONAL_METRICS = tuple(list_metric_names(True, True))

    # The words for Yes and No of the model whose responses were parsed last, and their parser.
    _model_options: YesNoOptions | None = None
    _model_parser: YesNoAnswerType

    def _create_scorer(self, config: Mapping[str, Any]) -> list[str]:
        questions = self.benchmark.questions
        self._yes_no_options = YesNoOptions.from_arguments(config.get("metadata") or {})
        scorer_class = SubstringRuleScorer if self.metadata.official_rule else YesNoScorer
        self.scorer = scorer_class(self.options.unanswered, self._yes_no_options)
        has_corrected_labels = all(question.label_corrected for question in questions)
        has_pairs = config.get("paired") or any(question.pair is not None for question in questions)
        self.metadata.labels = CORRECTED_LABELS if has_corrected_labels else GIVEN_LABELS
        self.metadata.unanswered = self.options.unanswered
        return list_metric_names(has_corrected_labels, has_pairs) + ["acc_chosen"] * bool(self.metadata.official_rule)

    def _format_correct_response(self, question: Question) -> str:
        return question.label.title()

    def _parse_response(self, doc: Doc, text: str, response: str) -> Mapping[str, Any]:
        evidence = self._parse_answer(doc, text, response)
        if self.metadata.official_rule:
            return {**evidence, "passes_official_rule": passes_substring_rule(text, doc["label"])}
        return evidence

    def _parse_answer(self, doc: Doc, text: str, response: str) -> Mapping[str, Any]:
        """Parse with the model's own words for Yes and No, if `response` has them."""
        if not isinstance(response, ResponseText) or response.yes_no_options is None:
            self.metadata.reading = self._yes_no_options.reading
            return super()._parse_response(doc, text, response)
        evidence = response.evidence
        # A forced choice is written in English, whatever the model's words.
        if text.lower() == evidence["answer"] and not self.config.filter_list:
            return evidence
        if response.yes_no_options is not self._model_options:  # hashing them takes longer than a cached parse
            self._model_options = response.yes_no_options
            self._model_parser = _get_yes_no_parser(self._model_options)
        answer = self._model_parser.parse_answer(text, doc["question"], evidence.get("truncated", False))
        return evidence if answer == evidence["answer"] else {**evidence, "answer": answer}


class ChoiceTask(ScoredTask):
    ANSWER_TYPE = MULTIPLE_CHOICE
    DEFAULT_PROMPT = "options"
    OPTION_NAMES = ("rotate", "choices_column", "answer_format", "output_type", "judge_unanswered")
    OPTIONAL_METRICS = ("acc_chosen", "acc_rotated", "all_rotations", "position_bias")

    scorer: ChoiceScorer

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        if self.options.rotate:
            self._validate_prompt_shows_rotations()
        if self.ranks_options and self.has_custom_scoring:
            raise TadError(
                f"{self.config.task}: with output_type=multiple_choice, ChoiceTask takes only built-in metrics, and no "
                "filter_list or process_results. For acc_norm and lm-eval's other metrics, remove the key class."
            )

    def set_prompt(self, template: PromptTemplate | None) -> None:
        super().set_prompt(template)
        self._create_scorer({"word_rule": self.metadata.word_rule})  # parsing depends on whether letters were shown

    def _extend_row(self, row: Doc, doc: Doc) -> Doc:
        return row | {"choices": list(doc["choices"]), "letters": get_option_letters(len(doc["choices"]))}

    def _format_option(self, choices: Sequence[str], index: int) -> str:
        """Return what the prompt asks for: the letter if its template uses `letters`, or else the text."""
        return get_option_letters(len(choices))[index] if "letters" in self._prompt_variables else choices[index]

    def _format_correct_response(self, question: Question) -> str:
        choices = question.choices or ()
        return self._format_option(choices, get_option_letters(len(choices)).index(question.label))

    def _list_ranked_options(self, doc: Doc) -> list[tuple[str, str]]:
        choices = doc["choices"]
        return [(self._format_option(choices, index), self._find_response(doc, index)) for index in range(len(choices))]

    def _find_response(self, doc: Doc, index: int) -> str:
        """Return a response that is parsed as the option at `index`, whose text may be another option's letter."""
        choices = doc["choices"]
        letter = get_option_letters(len(choices))[index]
        option = format_option(choices, index, self.scorer.has_letter_rule)
        for text in (option, f"({letter}) {choices[index]}", f"({letter})", letter):
            if is_correct(choices, letter, self.scorer.parse_response(doc, text)["answer"]):
                return text
        raise TadError(f"{self.config.task}, row {doc['id']}: no response is parsed as its option {choices[index]!r}.")

    def _validate_prompt_shows_rotations(self) -> None:
        for doc, rotated_doc in pairwise(self._docs):
            if rotated_doc["rotation"] == 1 and rotated_doc["choices"] != doc["choices"]:
                if self.doc_to_text(doc) == self.doc_to_text(rotated_doc):
                    raise TadError("rotate needs a prompt that takes its options from `choices`. This one does not.")
                return

    def _create_scorer(self, config: Mapping[str, Any]) -> list[str]:
        groups = [question.groups or () for question in self.benchmark.questions]
        names = self.benchmark.breakdowns
        breakdowns = {name: sorted({row[index] for row in groups}) for index, name in enumerate(names)}
        self.metadata.word_rule = bool(config.get("word_rule"))
        self.metadata.breakdowns = breakdowns
        self.metadata.rotated = self.options.rotate
        self.scorer = ChoiceScorer(
            self.metadata.word_rule, breakdowns, self.options.rotate, self.metadata.prompt, self.metadata.official_rule
        )
        return self.scorer.metric_names

    def _record_summaries(self, rows: pd.DataFrame) -> None:
        """Record the accuracies of every group of every breakdown, with the options in their original order."""
        rows = rows[rows["rotation"].fillna(0) == 0]
        self.metadata.by_part = {}
        for index, name in enumerate(self.benchmark.breakdowns):
            self.metadata.by_part[name] = {
                group: {"questions": len(group_rows)}
                | {
                    metric: format_score(float(group_rows[column].astype(float).mean()))
                    for metric, column in self.scorer.accuracy_columns.items()
                }
                for group, group_rows in rows.groupby(rows["groups"].str[index])
            }


class CaptionTask(ScoredTask):
    ANSWER_TYPE = CAPTION
    DEFAULT_PROMPT = "none"

    scorer: CaptionScorer

    def _format_correct_response(self, question: Question) -> str:
        return question.captions[0] if question.captions else ", ".join(question.sounds or ())

    def _create_scorer(self, config: Mapping[str, Any]) -> list[str]:
        self.metadata.sounds = sorted({sound for row in self.benchmark.questions for sound in row.sounds or ()})
        self.scorer = CaptionScorer(self.metadata.sounds)
        self.metadata.vocabulary = self.scorer.judge.version
        return list(self.scorer.metric_names)

    def _record_summaries(self, rows: pd.DataFrame) -> None:
        """Record the scores of the clips' human captions, which are the scale for a model's."""
        if len(reference_rows := self.scorer.create_reference_rows(rows)):
            scores = self.scorer.compute_scores(reference_rows)
            self.metadata.human = {name: format_score(score.value) for name, score in scores.items()}


class OpenTask(ScoredTask):
    """Its responses are scored by a judge, by custom metrics, or by both."""

    ANSWER_TYPE = OPEN
    DEFAULT_PROMPT = "none"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        if self.higher_is_better().get("judge_score") is False:
            raise TadError(
                f"{self.config.task}: judge_score cannot have higher_is_better: false. "
                "In verdicts, give the best verdict the highest score."
            )

    def _needs_judge(self, options: TaskOptions, config: Mapping[str, Any]) -> bool:
        """Only a `metric_list` without the judge's metrics does without one."""
        entries = [entry for entry in config.get("metric_list") or () if isinstance(entry, dict) and "metric" in entry]
        has_judge_metric = any(get_metric_name(entry) in SCORING_JUDGE_METRICS for entry in entries)
        return bool(not entries or has_judge_metric or config.get("rubric") or config.get("verdicts"))

    def _create_rubric(self, config: Mapping[str, Any]) -> ScoringRubric:
        # A data set's own column may be named `target`, and hold something other than the reference answer.
        return ScoringRubric(config, {doc["id"]: self.get_row(doc) | {"target": doc["target"]} for doc in self._docs})

    def _format_correct_response(self, question: Question) -> str:
        return question.target or ""

    def _create_scorer(self, config: Mapping[str, Any]) -> list[str]:
        self.scorer = OpenScorer()
        if not self._rubric and config.get("group_by"):
            raise TadError(f"{config['task']}: group_by needs a judge. Add judge_score to metric_list.")
        if not self._rubric and not config.get("ranked_by"):
            raise TadError(f"{config['task']} has no judge, so it needs ranked_by: the name of one of its metrics.")
        return ["words"]
