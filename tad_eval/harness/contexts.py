"""Builds the turns before each question of a tad-eval task: the system prompt and the few-shot examples."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from random import Random
from typing import Any, NamedTuple

from lm_eval.api.utils import maybe_delimit

from tad_eval import fingerprints
from tad_eval.audio.clip import Clip
from tad_eval.benchmarks.loaders.fields import Record, RowAccessor
from tad_eval.benchmarks.questions import Benchmark, Question, TaskOptions
from tad_eval.engine.request import Example
from tad_eval.errors import TadError
from tad_eval.harness.example_pool import get_fewshot_split
from tad_eval.harness.fewshot import ExampleSampler, select_pool_rows
from tad_eval.harness.task_config import get_evaluated_split
from tad_eval.storage.schema import ProtocolMetadata


class ExampleFormat(NamedTuple):
    """How a task writes its questions, which its examples follow unless `fewshot_config` overrides it."""

    # Takes a question's doc and its row.
    render_prompt: Callable[[Any, Any], str]
    # Returns the response that gives a question's correct answer.
    format_response: Callable[[Question], str]


def render_system_prompts(
    config: Mapping[str, Any], instruction: str | None, rows: Mapping[int, Record], protocol: ProtocolMetadata
) -> dict[int, str | None]:
    """Return the system prompt of each of `rows` that has one, joined as in lm-eval, and record it in `protocol`."""
    description = config.get("description") or ""
    if not instruction and not description:
        return {}
    columns = next(iter(rows.values()))
    is_constant = "{" not in description and description not in columns
    get_description = (lambda row: description) if is_constant else RowAccessor("description", description, columns)
    delimiter = config.get("fewshot_delimiter", "\n\n")
    prompts = {
        row_id: maybe_delimit(instruction, str(get_description(row) or ""), delimiter) or None
        for row_id, row in rows.items()
    }
    if instruction:
        protocol.system_instruction = instruction
    if description:
        protocol.description = description
    # A constant prompt has the same fingerprint in every task.
    texts = list(prompts.values())
    protocol.system_prompts_fingerprint = fingerprints.hash_json(texts if len(set(texts)) > 1 else texts[0])
    return prompts


class ExampleBuilder:
    def __init__(
        self,
        config: Mapping[str, Any],
        options: TaskOptions,
        pool: Benchmark,
        docs: Sequence[Record],
        rows: Mapping[int, Record],
        example_format: ExampleFormat,
    ) -> None:
        """`docs` are those of `pool`, in order, and `rows` has each one's row by id."""
        self._config = config
        self._options = options
        self._pool = pool
        self._format = example_format
        self._fewshot_config = config.get("fewshot_config") or {}
        entries = [(row, doc) for row, doc in zip(pool.questions, docs, strict=True) if not row.rotation]
        entries = select_pool_rows(config["task"], entries, self._fewshot_config.get("fewshot_indices"))
        self._entries = [(question, doc, rows[question.id]) for question, doc in entries if _has_valid_answer(question)]
        self._accessors = {
            key: RowAccessor(key, self._fewshot_config[key], next(iter(rows.values())))
            for key in ("doc_to_text", "doc_to_target")
            if self._fewshot_config.get(key) is not None
        }
        self._clips: dict[str, Clip] = {}

    def build_examples(
        self,
        benchmark: Benchmark,
        question_clips: Mapping[int, tuple[Clip, ...]],
        count: int,
        seed: int,
        protocol: ProtocolMetadata,
    ) -> dict[int, tuple[Example, ...]]:
        """Return the examples for each id of `benchmark` in `question_clips`, and record them in `protocol`."""
        sampler_name = self._options.fewshot_sampler or self._fewshot_config.get("sampler", "default")
        is_test_split = get_fewshot_split(self._config) == get_evaluated_split(self._config)
        sampler = ExampleSampler(
            self._config["task"], sampler_name, count, len(self._entries), Random(seed), is_test_split
        )
        # Drawing for every question makes a question's examples independent of --limit and --samples.
        draws: dict[int, tuple[int, ...]] = {}
        for question in benchmark.questions:
            draws[question.id] = draws[question.id - 1] if question.rotation else sampler.draw_candidates()
        selections, clips = sampler.select_examples(
            [draws[question_id] for question_id in question_clips],
            list(question_clips.values()),
            self._load_clips,
            skip_invalid=self._options.missing == "skip",
        )
        examples = {index: Example(example_clips, *self._render_texts(index)) for index, example_clips in clips.items()}

        protocol.num_fewshot = count
        protocol.fewshot_sampler = sampler_name
        if sampler_name != "first_n":
            protocol.fewshot_seed = seed
        if self._pool is not benchmark or self._accessors or self._fewshot_config.get("fewshot_indices"):
            protocol.fewshot_source = self._hash_source()
        clip_ids = [[index, *(clip.id for clip in example_clips)] for index, example_clips in clips.items()]
        protocol.examples_fingerprint = fingerprints.hash_json(clip_ids)
        get_examples = cache(lambda indices: tuple(examples[index] for index in indices))
        return dict(zip(question_clips, map(get_examples, selections), strict=True))

    def _hash_source(self) -> str:
        overrides = [[str(accessor(row)) for _, _, row in self._entries] for accessor in self._accessors.values()]
        return fingerprints.hash_json(
            [[question for question, _, _ in self._entries], list(self._accessors), overrides]
        )

    def _load_clips(self, indices: Sequence[int]) -> list[tuple[Clip, ...]]:
        names = [self._entries[index][0].list_clip_names() for index in indices]
        if new_names := dict.fromkeys(name for row_names in names for name in row_names if name not in self._clips):
            self._clips |= self._pool.load_clips(new_names, self._options.audio_dir)
        return [tuple(self._clips[name] for name in row_names) for row_names in names]

    def _render_texts(self, index: int) -> tuple[str, str]:
        """Return the prompt and the response of the example at `index`."""
        question, doc, row = self._entries[index]
        get_prompt = self._accessors.get("doc_to_text")
        get_response = self._accessors.get("doc_to_target")
        prompt = get_prompt(row) if get_prompt else self._format.render_prompt(doc, row)
        response = get_response(row) if get_response else self._format.format_response(question)
        # In lm-eval an integer target, or the digits that a template renders, is an option's index.
        if get_response and question.choices and str(response).isdecimal() and response not in question.choices:
            response = dict(enumerate(question.choices)).get(int(response))
        for key, text in {"doc_to_text": prompt, "doc_to_target": response}.items():
            if not isinstance(text, str) or not text.strip():
                raise TadError(
                    f"{self._config['task']}: {key} must give a non-empty string for a few-shot example, "
                    f"but gives {text!r:.60} for row {question.id}."
                )
        return prompt, response


def _has_valid_answer(question: Question) -> bool:
    """An example must not show an answer that is known to be wrong."""
    if question.choices is not None:
        return bool(question.label)
    return question.label_corrected in (None, question.label)
