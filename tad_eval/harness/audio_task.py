"""The input half of a task, for every answer type: from its YAML file to lm-eval's instances."""

import copy
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from lm_eval.api.task import ConfigurableTask
from lm_eval.defaults import DEFAULT_OTHER_SEED

from tad_eval import fingerprints
from tad_eval.answers.base import FREE_TEXT, MULTIPLE_CHOICE, YES_NO
from tad_eval.answers.official_rules import LETTER_RULE
from tad_eval.audio.clip import Clip
from tad_eval.audio.conditions import create_condition
from tad_eval.audio.validation import validate_clips
from tad_eval.benchmarks.loaders.fields import RowAccessor
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.benchmarks.questions import Benchmark, Question, TaskOptions, shuffle_clips
from tad_eval.engine.request import Context, Example, Request, Sampling
from tad_eval.errors import TadError, format_first_items
from tad_eval.gc_utils import suspend_full_collections
from tad_eval.harness import patches
from tad_eval.harness.contexts import ExampleBuilder, ExampleFormat, render_system_prompts
from tad_eval.harness.example_pool import load_example_pool
from tad_eval.harness.fewshot import validate_turn_format
from tad_eval.harness.instances import (
    MAX_TOKENS_NAMES,
    AudioInstance,
    create_sampling_params,
    describe_media,
    is_sampling_requested,
)
from tad_eval.harness.task_config import PLUGIN_KEYS, load_benchmark, validate_count, validate_task_config
from tad_eval.harness.task_secrets import filter_metadata, redact_data_source, redact_errors, redact_source
from tad_eval.limits import MAX_NEW_TOKENS
from tad_eval.storage.schema import RESULTS_FORMAT, PerturbationMetadata, ProtocolMetadata, TaskMetadata

log = logging.getLogger(__name__)

Doc = dict[str, Any]
BUILTIN_DOC_FIELDS = {*Question._fields, "clip"}
_ANSWER_TYPE_OPTIONS = {"unanswered", "rotate", "choices_column", "answer_format", "output_type", "judge_unanswered"}


class _DocList(list[Doc]):
    """Plain dicts, which are much faster to iterate than a data set's rows. lm-eval asks for their `features`."""

    @property
    def features(self) -> Doc:
        return self[0]


class AudioTask(ConfigurableTask):
    """A doc is what a sample logs and what reports read. A row, with more columns, is what templates receive."""

    ANSWER_TYPE: ClassVar[str]
    # The answer type by which a model decodes. Free text never stops early.
    DECODED_AS: ClassVar[str] = FREE_TEXT
    DEFAULT_PROMPT: ClassVar[str]
    # Those of `_ANSWER_TYPE_OPTIONS` that apply to it.
    OPTION_NAMES: ClassVar[tuple[str, ...]] = ()

    @suspend_full_collections()
    def __init__(self, config: dict[str, Any]) -> None:
        validate_task_config(config, self.ANSWER_TYPE)
        self._source_config = config
        self._all_options = config.get("metadata") or {}
        # A run gives all its tasks the same options, some of which may be meant for another answer type.
        self.unused_options = self._find_unused_options(TaskOptions.from_arguments(self._all_options), config)
        used_options = {name: value for name, value in self._all_options.items() if name not in self.unused_options}
        self.options = TaskOptions.from_arguments(used_options)
        # False for commands that need only the questions, so that no audio is fetched.
        self.with_audio = used_options.get("with_audio", True)
        self._condition = create_condition(self.options.perturbation)
        with redact_errors(config):
            self.benchmark = load_benchmark(config, self.ANSWER_TYPE, self.options, self.with_audio)
        self._docs, self._rows = self._create_docs(self.benchmark)
        targets = self.benchmark.targets or [doc["label"] for doc in self._docs]
        self._targets = dict(zip(self._rows, targets, strict=True))
        self.ranks_options = (self.options.output_type or config.get("output_type")) == "multiple_choice"
        # The seed of sampling and of the perturbation.
        self.random_seed = patches.get_random_seed()
        self._fewshot_seed: int = DEFAULT_OTHER_SEED
        self.metadata = TaskMetadata(
            format=RESULTS_FORMAT,
            kind=self.ANSWER_TYPE,
            source=redact_source(self.benchmark.source, config),
            questions_fingerprint=self.benchmark.compute_fingerprint(),
            missing=self.options.missing,
        )
        if condition := self._condition:
            self.metadata.perturbation = PerturbationMetadata(label=condition.label, version=condition.version)
            if callable(self.options.perturbation):
                used_options["perturbation"] = condition.label
        if official_rule := config.get("official_rule"):
            self.metadata.official_rule = official_rule
        # The variables of the prompt's template, if they are known.
        self._prompt_variables: set[str] = set()
        self._render_prompt = self._create_renderer(config.get("doc_to_text"), config.get("prompt"))
        # The value of --samples, and the docs that this process evaluates with their positions in that selection.
        self.sample_indices: Sequence[int] | None = None
        self._selected_docs: list[tuple[int, Doc]] = []
        super().__init__(config=self._create_upstream_config(config) | {"metadata": used_options})

    @property
    def task_name(self) -> str:
        """lm-eval's property computes a fallback name on every access, which advances the global `random` state."""
        return self.config.task

    def dump_config(self) -> dict[str, Any]:
        """Return the config that results record, without anything that may be a credential."""
        # Filter first: lm-eval deep-copies the config, and `metadata` may hold a loaded model.
        config = copy.copy(self.config)
        config.metadata = filter_metadata(config.metadata) | {"tad_eval": self.metadata.to_dict()}
        dumped = redact_data_source(config.to_dict())
        if loader := self.config.custom_dataset:
            # lm-eval records the source code, and a loader is where a token would be hard-coded.
            dumped["custom_dataset"] = getattr(loader, "__qualname__", type(loader).__name__)
        return dumped

    def set_prompt(self, template: PromptTemplate | None) -> None:
        """Set the prompt with which imported responses were generated. None means that it is unknown."""
        self.metadata.prompts_fingerprint = None
        self.metadata.model_fields_set.discard("prompts_fingerprint")
        self.metadata.prompt = self.config.doc_to_text = template.source if template else None
        self._render_prompt = lambda doc, row: template.render_doc(doc) if template else doc["question"]

    def set_fewshot_seed(self, seed: int | None = None) -> None:
        """None asks for an unpredictable seed, which is recorded like any other."""
        self._fewshot_seed = secrets.randbits(31) if seed is None else seed

    def get_row(self, doc: Doc) -> Doc:
        return self._rows[doc["id"]]

    def download(self, *args: Any) -> None:
        self.dataset = {"test": self._docs}

    def has_test_docs(self) -> bool:
        return True

    def test_docs(self) -> _DocList:
        return self._docs

    def fewshot_docs(self) -> None:
        return None

    def doc_iterator(self, **kwargs: Any) -> Iterator[tuple[int, Doc]]:
        return iter(self._selected_docs)

    def doc_to_text(self, doc: Doc, doc_to_text: Any = None) -> str:
        text = self._render_prompt(doc, self.get_row(doc))
        if not isinstance(text, str) or not text.strip():
            raise TadError(f"doc_to_text must return a non-empty string, but returns {text!r:.60} for row {doc['id']}.")
        return text

    def doc_to_target(self, doc: Doc, doc_to_target: Any = None) -> Any:
        return self._targets[doc["id"]]

    @suspend_full_collections()
    def build_all_requests(
        self,
        *,
        limit: int | None = None,
        samples: Sequence[int] | None = None,
        rank: int = 0,
        world_size: int = 1,
        system_instruction: str | None = None,
        apply_chat_template: bool = False,
        fewshot_as_multiturn: bool = False,
        **kwargs: Any,
    ) -> None:
        """Ignore --cache_requests: building is faster, and that cache's keys omit the prompt and the audio."""
        num_fewshot = self.config.num_fewshot or 0
        validate_count(self.config.task, "num_fewshot", num_fewshot)
        validate_turn_format(num_fewshot, apply_chat_template, fewshot_as_multiturn)
        if self.options.fewshot_sampler and not num_fewshot:
            self.unused_options.add("fewshot_sampler")
            self.config.metadata.pop("fewshot_sampler", None)
        generation_kwargs = dict(self.config.generation_kwargs or {})
        sampling_params = create_sampling_params(generation_kwargs, self.DECODED_AS, self.random_seed)
        protocol = self._create_protocol(sampling_params.sampling)
        system_prompts = render_system_prompts(self._source_config, system_instruction, self._rows, protocol)
        selected_docs = self._select_docs(limit, samples)
        clips_by_id = {}
        examples_by_id = {}
        if self.with_audio:
            clips_by_id = self._load_clips([doc for _, doc in selected_docs])
            selected_docs = [(index, doc) for index, doc in selected_docs if doc["id"] in clips_by_id]
            examples_by_id = self._build_examples(clips_by_id, num_fewshot, protocol) if num_fewshot else {}
            # This follows the examples, which must exclude a question's original clips and stay unperturbed.
            clips_by_id = self._perturb_clips(clips_by_id)
        elif num_fewshot:
            protocol.num_fewshot = num_fewshot
        self.metadata.protocol = protocol
        if not protocol.model_fields_set:
            self.metadata.model_fields_set.discard("protocol")
        self.metadata.partial = len(selected_docs) < len(self._docs)
        self.sample_indices = samples
        # In the order in which lm-eval gathers its processes' values.
        self.scored_docs = [doc for start in range(world_size) for _, doc in selected_docs[start::world_size]]
        self._selected_docs = selected_docs[rank::world_size]

        instances = []
        # A clip's questions share these objects, unless each has its own examples.
        create_context = cache(Context)
        get_media = cache(describe_media)
        for index, doc in self._selected_docs:
            prompt = self.doc_to_text(doc)
            request = None
            media = {}
            if clips := clips_by_id.get(doc["id"]):
                context = create_context(system_prompts.get(doc["id"]), examples_by_id.get(doc["id"], ()))
                request = Request(clips[0], prompt, sampling_params, doc.get("choices", ()), clips[1:], context)
                if self.metadata.official_rule == LETTER_RULE:
                    request = request._replace(requires_letter=True)
                media = get_media(clips, context)
                doc["clip"] = " + ".join(media["audio"])
            ranked_options = self._list_ranked_options(doc) if self.ranks_options else ()
            parameters = (
                {"continuations": [text for text, _ in ranked_options]} if ranked_options else generation_kwargs
            )
            instance = AudioInstance(
                # Also for ranked options: the model returns the best option as a response.
                request_type="generate_until",
                doc=self.get_row(doc) if self.config.filter_list else doc,  # a filter needs the task's own columns
                arguments=(prompt, parameters, media),
                idx=0,
                metadata=(self.config.task, index, protocol.repeats or 1),
                request=request,
                ranked_options=ranked_options,
                task_options=self._all_options,
                unused_options=self.unused_options,
            )
            instances.append(instance)
        patches.set_instances(self, instances)

    def _create_protocol(self, sampling: Sampling | None) -> ProtocolMetadata:
        """Return the fields that do not depend on the turns before a question."""
        protocol = ProtocolMetadata()
        if self.ranks_options:
            protocol.output_type = "multiple_choice"
        if self._condition and self._condition.is_random:
            protocol.perturbation_seed = self.random_seed
        if sampling:
            protocol.temperature = sampling.temperature
            protocol.top_p = sampling.top_p
            protocol.top_k = sampling.top_k
            protocol.sampling_seed = sampling.seed
        if (repeats := self.config.repeats or 1) > 1:
            prefix = f"{self.config.task}: repeats={repeats} has no effect"
            if not sampling:
                raise TadError(f"{prefix} without sampling. Add do_sample=true to the generation options.")
            if not self.config.filter_list:
                raise TadError(f"{prefix}, since only the first would be scored. Add majority_vote in a filter_list.")
            protocol.repeats = repeats
        return protocol

    def _build_examples(
        self, clips_by_id: Mapping[int, tuple[Clip, ...]], count: int, protocol: ProtocolMetadata
    ) -> dict[int, tuple[Example, ...]]:
        with redact_errors(self._source_config):
            pool = load_example_pool(self._source_config, self.ANSWER_TYPE, self.options, self.benchmark)
            docs, rows = (self._docs, self._rows) if pool is self.benchmark else self._create_docs(pool)
            example_format = ExampleFormat(self._render_prompt, self._format_correct_response)
            builder = ExampleBuilder(self._source_config, self.options, pool, docs, rows, example_format)
            return builder.build_examples(self.benchmark, clips_by_id, count, self._fewshot_seed, protocol)

    def _format_correct_response(self, question: Question) -> str:
        """Return the response of `question` as a few-shot example."""
        raise NotImplementedError

    def _list_ranked_options(self, doc: Doc) -> list[tuple[str, str]]:
        """Return the value of `AudioInstance.ranked_options`."""
        raise NotImplementedError

    def _find_unused_options(self, options: TaskOptions, config: Mapping[str, Any]) -> set[str]:
        unused_options = options.model_fields_set & _ANSWER_TYPE_OPTIONS - set(self.OPTION_NAMES)
        if options.prompt:
            prompt_answer_type = MULTIPLE_CHOICE if PromptTemplate(options.prompt).uses_choices else YES_NO
            if prompt_answer_type != self.ANSWER_TYPE:
                unused_options.add("prompt")
        if not self._needs_judge(options, config):
            unused_options |= {name for name in options.model_fields_set if name.startswith("judge_")}
            if not options.judge_unanswered:  # false is what every task does
                unused_options.discard("judge_unanswered")
        return unused_options

    def _needs_judge(self, options: TaskOptions, config: Mapping[str, Any]) -> bool:
        """Options that are ranked by log-likelihood leave no response unanswered."""
        is_generated = (options.output_type or config.get("output_type")) != "multiple_choice"
        can_be_unanswered = self.ANSWER_TYPE == YES_NO or (self.ANSWER_TYPE == MULTIPLE_CHOICE and is_generated)
        return options.judge_unanswered and can_be_unanswered

    def _create_docs(self, benchmark: Benchmark) -> tuple[_DocList, dict[int, Doc]]:
        """Return the docs of `benchmark`, and its rows by id."""
        questions = benchmark.questions
        docs = [{name: value for name, value in row._asdict().items() if value is not None} for row in questions]
        rows = docs
        if source_rows := benchmark.rows:
            rows = [{**doc, **source_row} for doc, source_row in zip(docs, source_rows, strict=True)]
        rows_by_id = {doc["id"]: self._extend_row(row, doc) for doc, row in zip(docs, rows, strict=True)}
        if source_rows and benchmark.targets:  # the task did not rename its columns, so they are logged too
            names = [
                name for name, value in source_rows[0].items() if name not in BUILTIN_DOC_FIELDS and _is_loggable(value)
            ]
            docs = [{name: row[name] for name in names} | doc for doc, row in zip(docs, source_rows, strict=True)]
        return _DocList(docs), rows_by_id

    def _extend_row(self, row: Doc, doc: Doc) -> Doc:
        """Return `row` with the columns that this answer type's templates also receive."""
        return row

    def _create_renderer(self, doc_to_text: Any, prompt_name: str | None) -> Callable[[Doc, Doc], str]:
        """Return a function from a doc and its row to the prompt."""
        if self.options.prompt or doc_to_text is None:
            template = PromptTemplate(self.options.prompt or prompt_name or self.DEFAULT_PROMPT)
            self.metadata.prompt = template.source
            self._prompt_variables = template.variables
            return lambda doc, row: template.render_doc(doc)
        accessor = RowAccessor("doc_to_text", doc_to_text, self.get_row(self._docs[0]))
        self.metadata.prompt = accessor.source
        self._prompt_variables = accessor.variables
        if accessor.column != "question":  # its source alone does not determine the prompts
            prompts = [str(accessor(row)) for row in self._rows.values()]
            self.metadata.prompts_fingerprint = fingerprints.hash_json(prompts)
        return lambda doc, row: accessor(row)

    def _create_upstream_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return `config` as lm-eval's own task class takes it."""
        upstream_config = {key: value for key, value in config.items() if key not in PLUGIN_KEYS}
        upstream_config["metric_list"] = self._configure_metrics(config)
        do_sample = is_sampling_requested(config.get("generation_kwargs") or {})
        generation_kwargs: dict[str, Any] = {"until": [], "do_sample": do_sample, "max_gen_toks": MAX_NEW_TOKENS}
        if self.DECODED_AS != FREE_TEXT:
            # Custom filters, custom metrics and an official rule must see whole responses.
            has_custom_code = any(map(upstream_config.get, ("filter_list", "process_results", "metric_list")))
            generation_kwargs["stop_at_answer"] = not has_custom_code and not config.get("official_rule")
        for name, value in (config.get("generation_kwargs") or {}).items():
            # Under one name, so that --gen_kwargs replaces the task's limit whichever name either uses.
            generation_kwargs["max_gen_toks" if name in MAX_TOKENS_NAMES else name] = value
        upstream_config["generation_kwargs"] = None if self.ranks_options else generation_kwargs
        upstream_config["output_type"] = "multiple_choice" if self.ranks_options else "generate_until"
        upstream_config["doc_to_audio"] = config.get("doc_to_audio") or "clip"
        if self.options.prompt or not config.get("doc_to_text"):
            upstream_config["doc_to_text"] = self.metadata.prompt
        return upstream_config

    def _configure_metrics(self, config: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Set up the built-in metrics, and return the `metric_list` that is left for lm-eval to compute."""
        raise NotImplementedError

    def _select_docs(self, limit: int | None, sample_indices: Sequence[int] | None) -> list[tuple[int, Doc]]:
        docs = self._docs
        if limit is not None and limit < 1:
            raise TadError(f"--limit must be above 0, but selects {limit} rows.")
        indices = sample_indices or ()
        if len(set(indices)) < len(indices) or not all(type(i) is int and 0 <= i < len(docs) for i in indices):
            raise TadError(f"--samples for {self.config.task} must be distinct row indices from 0 to {len(docs) - 1}.")
        selected_docs = list(enumerate([docs[index] for index in indices] or docs))
        if clip_count := self.options.clips:
            pilot_clips = set(shuffle_clips({doc["audio"] for doc in docs}, self.options.seed)[:clip_count])
            selected_docs = [(index, doc) for index, doc in selected_docs if doc["audio"] in pilot_clips]
            if len(selected_docs) < len(indices):
                raise TadError(f"Some of the selected rows lie outside clips={clip_count}. Remove clips or those rows.")
            self.metadata.pilot = {"clips": len(pilot_clips), "seed": self.options.seed}
        return selected_docs[:limit]

    def _load_clips(self, docs: list[Doc]) -> dict[int, tuple[Clip, ...]]:
        """Return the clips of each doc by its id, without the docs that `missing=skip` omits.

        Otherwise invalid clips are kept, so that the backend reports the errors of all tasks at once.
        """
        names_by_id = {doc["id"]: tuple(doc.get("clip_names") or [doc["audio"]]) for doc in docs}
        name_lists = dict.fromkeys(names_by_id.values())
        clips = self.benchmark.load_clips(dict.fromkeys(chain.from_iterable(name_lists)), self.options.audio_dir)
        skipped = {name: clip.error for name, clip in clips.items() if clip.error and self.options.missing == "skip"}
        clip_lists = {
            names: tuple(map(clips.__getitem__, names)) for names in name_lists if skipped.keys().isdisjoint(names)
        }
        if not clip_lists:
            validate_clips(clips.values(), None, False)
        if skipped:
            log.warning(
                "%s is partial: it omits %d clips (%s).", self.config.task, len(skipped), format_first_items(skipped)
            )
        clips = {name: clip for name, clip in clips.items() if name not in skipped}
        self.metadata.audio_fingerprint = fingerprints.hash_json({name: clip.id for name, clip in clips.items()})
        self.metadata.skipped_clips = skipped
        return {doc_id: clip_lists[names] for doc_id, names in names_by_id.items() if names in clip_lists}

    def _perturb_clips(self, clips_by_id: dict[int, tuple[Clip, ...]]) -> dict[int, tuple[Clip, ...]]:
        """An invalid clip is kept as it is, for the backend to report."""
        if not self._condition or not self.metadata.perturbation:
            return clips_by_id
        clip_lists = dict.fromkeys(clips_by_id.values())
        perturbed = {
            clip: clip if clip.error else self._condition.perturb_clip(clip, self.random_seed)
            for clip in chain.from_iterable(clip_lists)
        }
        self.metadata.perturbation.audio_fingerprint = fingerprints.hash_json([clip.id for clip in perturbed.values()])
        perturbed_lists = {clips: tuple(map(perturbed.__getitem__, clips)) for clips in clip_lists}
        return {doc_id: perturbed_lists[clips] for doc_id, clips in clips_by_id.items()}


def _is_loggable(value: Any) -> bool:
    """Audio is not loggable: the doc names its clip instead."""
    parts = value if isinstance(value, list) else [value]
    return not any(
        isinstance(part, bytes | Path) or (isinstance(part, dict) and part.keys() & {"bytes", "array"})
        for part in parts
    )
