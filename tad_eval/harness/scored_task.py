"""The output half of a task, for every answer type: from responses to lm-eval's samples and metrics."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from math import nan
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import pyarrow as pa
from lm_eval.api.metrics import mean
from lm_eval.api.registry import get_aggregation
from lm_eval.utils import handle_non_serializable, hash_string

from tad_eval import custom_code
from tad_eval.errors import TadError
from tad_eval.harness import patches
from tad_eval.harness.audio_task import BUILTIN_DOC_FIELDS, AudioTask, Doc
from tad_eval.harness.custom_metrics import CustomMetricRecorder, create_metric_evidence
from tad_eval.harness.instances import ResponseText
from tad_eval.harness.metric_list import split_metric_list, validate_ranking_metric
from tad_eval.harness.rubrics import ParsingRubric, Rubric
from tad_eval.harness.task_judge import ParsedResponse, TaskJudge
from tad_eval.metrics.base import Scorer, is_higher_better
from tad_eval.metrics.statistics.cluster_sums import Score, format_score
from tad_eval.metrics.task_scorer import GROUP_METRICS, TaskScorer, get_metric_column, list_judge_metrics
from tad_eval.storage.evidence import create_docs_table, create_evidence_schema, create_evidence_table

# What lm-eval aggregates: each sample's value, by metric and filter.
MetricValues = dict[tuple[str, str], list[Any]]
Sample = dict[str, Any]
# The metadata fields that scoring sets.
_SCORING_FIELDS = ("metrics", "custom_metrics", "main_metric", "reading", "by_part", "human")
# lm-eval's name for the filter of a task without `filter_list`.
_DEFAULT_FILTER_NAME = "none"


class ScoredResponses(NamedTuple):
    evidence_table: pa.Table
    metric_values: MetricValues
    # Returns the samples that lm-eval would log. They take several times as long as the other two fields.
    get_samples: Callable[[], list[Sample]]


class ScoredTask(AudioTask):
    # The metrics of this answer type that only some data allows.
    OPTIONAL_METRICS: ClassVar[tuple[str, ...]] = ()

    scorer: Scorer

    def __init__(self, config: dict[str, Any]) -> None:
        patches.patch_scoring(ScoredTask, _has_no_images)
        self._custom_process_results = config.get("process_results")
        self._rubric: Rubric | None = None
        self._judge: TaskJudge | None = None
        super().__init__(config)
        for name, entry in self._metric_list.builtin.items():
            patches.add_metric(self, name, entry.get("higher_is_better", is_higher_better(name)))
        self.config.metric_list = self._metric_list.list_recorded_entries()
        self._builtin_names = tuple(self._metric_list.builtin)
        self._scorer_names = tuple(name for name in self._builtin_names if name not in self._added_names)
        self._custom_metrics = CustomMetricRecorder(
            self._metric_list.custom, self._custom_process_results, self._available_names
        )
        # The built-in metrics for which the custom process_results returns its own value.
        self._overridden_names: set[str] = set()
        self._id_to_responses: dict[int, list[str]] = {}

    @property
    def has_custom_scoring(self) -> bool:
        return bool(self.config.filter_list or self._custom_process_results or self._metric_list.custom or self._rubric)

    @property
    def definition(self) -> list[Any]:
        """All that can change its results besides the responses."""
        metadata = {key: value for key, value in self.metadata.to_dict().items() if key not in _SCORING_FIELDS}
        metrics = self._metric_list
        scoring = [self.config.filter_list, self._custom_process_results, metrics.builtin, metrics.custom]
        return [self.config.task, metadata, self.config.generation_kwargs, custom_code.compute_version(scoring)]

    def connect_judge(self) -> None:
        """Contact the task's judge, if it has one. Calling this before the model runs reports a failure early."""
        if self._rubric and not self._judge and not patches.is_predict_only(self):
            self._judge = TaskJudge(self.config.task, self._rubric, self.options)
            self.metadata.judge = self._judge.metadata

    def apply_filters(self) -> None:
        """Keep the unfiltered responses, which carry the evidence: a custom filter may overwrite `resps` in place."""
        # With several processes, lm-eval repeats a shard's last instance as padding, which then has more responses.
        responses = [instance.resps[: instance.repeats] for instance in self.instances]
        protocol = self.metadata.protocol
        needs_request = protocol.system_prompts_fingerprint or protocol.num_fewshot or protocol.output_type
        if needs_request and not all(isinstance(texts[0], ResponseText) for texts in responses):
            raise TadError(
                f"{self.config.task}: only the models tad and tad-server apply the protocol {protocol.label}."
            )
        self._id_to_responses = dict(zip((doc["id"] for _, doc in self.doc_iterator()), responses, strict=True))
        super().apply_filters()
        self.connect_judge()
        if self._judge:
            self._judge.judge_responses(
                self._parse_filtered_response(doc, filtered_response)
                for (_, doc), instance in zip(self.doc_iterator(), self.instances, strict=True)
                for filtered_response in instance.filtered_resps.values()
            )

    def process_results(self, doc: Doc, results: Sequence[Any]) -> dict[str, Any]:
        response = self._parse_filtered_response(doc, results[0])
        evidence = self._judge.add_judgment(response) if self._judge else response.evidence
        if patches.is_predict_only(self):
            return {"bypass": None, "evidence": evidence}
        values = self.scorer.get_sample_values(self._scorer_names, doc, evidence)
        values = values | {name: evidence.get(name) for name in self._added_names}
        if self._custom_process_results:
            custom_values = self._call_custom_process_results(doc, results)
        elif self._metric_list.custom:
            custom_values = super().process_results(doc, results)
        else:
            return values | {"evidence": evidence}
        return {**values, **custom_values, "evidence": {**evidence, **create_metric_evidence(custom_values)}}

    def score_responses(self, outputs: Sequence[list[ResponseText]]) -> ScoredResponses:
        """Score as lm-eval's `evaluate` would, given the text of each repeat of each instance."""
        if self.config.unsafe_code:
            raise TadError(f"{self.config.task} has unsafe_code: true. Run it with lm_eval --confirm_run_unsafe_code.")
        texts = [repeats[0] for repeats in outputs]
        samples = None
        if self.has_custom_scoring:
            samples, metric_values = self._create_samples(outputs)
        else:
            docs = (doc for _, doc in self.doc_iterator())
            metric_values = {("evidence", _DEFAULT_FILTER_NAME): list(map(self._parse_response, docs, texts, texts))}
        evidence = metric_values["evidence", self._first_filter_name]
        self._record_custom_metrics(metric_values)
        table = create_evidence_table(self._docs_table, texts, evidence, create_evidence_schema(self.metadata))
        return ScoredResponses(table, metric_values, lambda: samples or self._create_samples(outputs)[0])

    @property
    def _first_filter_name(self) -> str:
        """Reports and submissions use the first filter."""
        return self.metadata.filter["name"] if self.metadata.filter else _DEFAULT_FILTER_NAME

    def _create_samples(self, outputs: Sequence[list[ResponseText]]) -> tuple[list[Sample], MetricValues]:
        """Apply the filters and `process_results`, and return the samples with the values that they log."""
        for instance, repeats in zip(self.instances, outputs, strict=True):
            instance.resps = list(repeats)
            instance.filtered_resps = {}
        self.apply_filters()
        samples = []
        metric_values: MetricValues = defaultdict(list)
        has_custom_scoring = self.has_custom_scoring
        for filter_name in self.instances[0].filtered_resps:
            for instance, template in zip(self.instances, self._sample_templates, strict=True):
                filtered_response = instance.filtered_resps[filter_name]
                values = self.process_results(template["doc"], [filtered_response])
                fields = {"resps": [instance.resps], "filtered_resps": [filtered_response], "filter": filter_name}
                samples.append({**template, **fields, "metrics": list(values), **values})
                # The built-in metrics are aggregated from the evidence alone.
                for name in values if has_custom_scoring else ("evidence",):
                    metric_values[name, filter_name].append(values[name])
        return samples, metric_values

    def aggregate_metrics(self, metric_values: MetricValues, aggregate_upstream: Callable[[MetricValues], Any]) -> Any:
        """Compute the built-in metrics, which need each row's clip and labels, and pass all to `aggregate_upstream`."""
        names = [name for name in self._builtin_names if name not in self._overridden_names]
        self.metadata.metrics = names = [] if patches.is_predict_only(self) else names
        self._record_custom_metrics(metric_values)
        mean_names = [name for name, metric in self.metadata.custom_metrics.items() if metric.is_mean]
        task_scorer = TaskScorer(self.scorer, self.metadata.to_dict())
        builtin_values = {}
        standard_errors = {}
        for (key, filter_name), evidence in metric_values.items():
            if key != "evidence" or not (names or mean_names):
                continue
            rows = self._create_scorer_rows(evidence)
            scores = task_scorer.compute_scores(rows)
            if filter_name == self._first_filter_name:
                self.metadata.main_metric = self.metadata.ranked_by or self.scorer.get_ranking_metric(rows)
                self._record_summaries(rows)
            for name in names:
                score = scores.get(name, Score(nan, nan))
                builtin_values[name, filter_name] = [score] * len(evidence)
                standard_errors[f"{name}_stderr,{filter_name}"] = format_score(score.stderr)
            for name in (name for name in mean_names if (name, filter_name) in metric_values):
                stderr = scores[task_scorer.get_label(name)].stderr
                standard_errors[f"{name}_stderr,{filter_name}"] = format_score(stderr)
        for name in names:
            self.aggregation()[name] = lambda scores: format_score(scores[0].value)
        custom_values = {key: values for key, values in metric_values.items() if key[0] not in ("evidence", *names)}
        # lm-eval recognizes `nanmean`, and would resample it 100,000 times for a standard error that is replaced below.
        aggregations = self.aggregation() | {name: partial(self.aggregation().get(name, mean)) for name in mean_names}
        with patches.override_attributes(self, aggregation=lambda: aggregations):
            aggregated, sample_count = aggregate_upstream(builtin_values | custom_values)
        return aggregated | standard_errors, sample_count

    def _record_custom_metrics(self, metric_values: MetricValues) -> None:
        """Record in `metadata` each metric of the first filter that custom code computed."""
        for name in self._overridden_names:
            aggregation = self._metric_list.builtin[name].get("aggregation", mean)
            self.aggregation()[name] = get_aggregation(aggregation) if isinstance(aggregation, str) else aggregation
        excluded_names = {"evidence", "bypass", *self._builtin_names} - self._overridden_names
        values_by_name = {
            name: values
            for (name, filter_name), values in metric_values.items()
            if filter_name == self._first_filter_name and name not in excluded_names
        }
        if self.metadata.ranked_by and patches.is_predict_only(self):
            self.metadata.ranked_by = None
        self._custom_metrics.record_metrics(self, values_by_name)

    def _create_rubric(self, config: Mapping[str, Any]) -> Rubric:
        return ParsingRubric()

    def _list_added_metrics(self, config: Mapping[str, Any]) -> list[str]:
        """Return the metrics of the task's judge and groups, which it reports whether or not it lists them."""
        has_corrected_labels = all(question.label_corrected for question in self.benchmark.questions)
        group_metrics = GROUP_METRICS[: 1 + has_corrected_labels] if config.get("group_by") else ()
        return [*(list_judge_metrics(self.ANSWER_TYPE) if self._rubric else ()), *group_metrics]

    def _create_scorer(self, config: Mapping[str, Any]) -> list[str]:
        """Set `scorer`, record its settings in `metadata`, and return the metrics that this task's data allows."""
        raise NotImplementedError

    def _parse_response(self, doc: Doc, text: str, response: str) -> Mapping[str, Any]:
        """Return the evidence of `response`, of which the task's filter left `text`."""
        evidence = response.evidence if isinstance(response, ResponseText) else {}
        return {**evidence, **self.scorer.parse_response(doc, text, evidence.get("truncated", False))}

    def _record_summaries(self, rows: pd.DataFrame) -> None:
        """Record in `metadata` the results that do not fit lm-eval's table."""

    def _configure_metrics(self, config: Mapping[str, Any]) -> list[dict[str, Any]]:
        if self._needs_judge(self.options, config):
            self._rubric = self._create_rubric(config)
        self._added_names = added_names = self._list_added_metrics(config)
        self._available_names = available = [*self._create_scorer(config), *added_names]
        builtin_names = {*available, *self.OPTIONAL_METRICS}
        mean_names = [*self.scorer.mean_metric_names, *added_names]
        self._metric_list = split_metric_list(config, available, builtin_names, mean_names)
        for name in added_names:
            self._metric_list.builtin.setdefault(name, {})
        self.metadata.metrics = list(self._metric_list.builtin)
        if config.get("group_by"):
            self.metadata.grouped = True
        if config.get("ranked_by"):
            validate_ranking_metric(config, self._metric_list, available)
            self.metadata.ranked_by = config["ranked_by"]
        if filters := config.get("filter_list"):
            fingerprint = custom_code.compute_version(filters[0]["filter"])
            self.metadata.filter = {"name": filters[0]["name"], "fingerprint": fingerprint}
        return self._metric_list.custom

    def _parse_filtered_response(self, doc: Doc, filtered_response: Any) -> ParsedResponse:
        responses = self._id_to_responses.get(doc["id"], [""])
        if not self.config.filter_list:
            text = str(filtered_response)
            return ParsedResponse(doc, text, self._parse_response(doc, text, responses[0]))
        # A filter such as regex returns a list, unless take_first follows it.
        is_list = isinstance(filtered_response, list | tuple)
        text = str(next(iter(filtered_response), "") if is_list else filtered_response)
        # Among repeats, the evidence is that of one that gave `text`, or else of one that is not truncated.
        response = min(responses, key=lambda other: (other != text, "truncated" in getattr(other, "evidence", ())))
        return ParsedResponse(doc, text, {**self._parse_response(doc, text, response), "filtered": text})

    def _call_custom_process_results(self, doc: Doc, results: Sequence[Any]) -> Mapping[str, Any]:
        assert self._custom_process_results is not None
        values = self._custom_process_results(self.get_row(doc), results)
        if not isinstance(values, Mapping):
            raise TadError(f"{self.config.task}: process_results must return a dict, not {values!r:.60}.")
        if missing := [entry["metric"] for entry in self._metric_list.custom if entry["metric"] not in values]:
            raise TadError(f"{self.config.task}: process_results returns no {missing[0]!r}, which metric_list names.")
        if self._metric_list.is_explicit:
            listed_names = (entry["metric"] for entry in self.config.metric_list)
            values = {name: values[name] for name in listed_names if name in values}
        self._overridden_names |= values.keys() & self._metric_list.builtin.keys()
        return values

    def _create_scorer_rows(self, evidence: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
        doc_fields = [*self.scorer.doc_fields, *(("group_id", "group_size") if self.metadata.grouped else ())]
        evidence_fields = [
            *self.scorer.evidence_fields,
            *(list_judge_metrics(self.ANSWER_TYPE) if self._judge else ()),
            *map(get_metric_column, self.metadata.custom_metrics),
        ]
        doc_columns = {name: [doc.get(name) for doc in self.scored_docs] for name in doc_fields}
        evidence_columns = {name: [row.get(name) for row in evidence] for name in evidence_fields}
        return pd.DataFrame(doc_columns | evidence_columns)

    @cached_property
    def _docs_table(self) -> pa.Table:
        return create_docs_table([doc for _, doc in self.doc_iterator()], create_evidence_schema(self.metadata))

    @cached_property
    def _sample_templates(self) -> list[Sample]:
        """The fields of each sample that are the same for every set of responses. They are the slowest to compute."""
        templates = []
        for (index, doc), instance in zip(self.doc_iterator(), self.instances, strict=True):
            target = self.doc_to_target(doc)
            doc_json = json.dumps(instance.doc, indent=2, default=handle_non_serializable, ensure_ascii=False)
            templates.append(
                {
                    "doc_id": self.sample_indices[index] if self.sample_indices else index,
                    "doc": doc,
                    "target": target,
                    "arguments": [instance.args],
                    **dict.fromkeys(("resps", "filtered_resps", "filter", "metrics")),  # keeps lm-eval's order of keys
                    "doc_hash": hash_string(doc_json),
                    "prompt_hash": hash_string(instance.args[0]),
                    "target_hash": hash_string(str(target)),
                }
            )
        return templates


def _has_no_images(sample: Mapping[str, Any]) -> bool:
    return "evidence" in sample and sample["doc"].keys() <= BUILTIN_DOC_FIELDS
