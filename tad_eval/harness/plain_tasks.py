"""Builds the requests of a task of lm-eval's own class, which would join all turns into one text without audio."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from tad_eval.audio.clip import Clip
from tad_eval.benchmarks.loaders.conversion import create_audio_cells
from tad_eval.benchmarks.loaders.dataset import describe_source
from tad_eval.benchmarks.loaders.dataset_config import DatasetConfig
from tad_eval.benchmarks.loaders.fields import Record, TaskTable
from tad_eval.benchmarks.loaders.tables import TableRow
from tad_eval.benchmarks.questions import TaskOptions, load_named_clips
from tad_eval.engine.request import Context, Example
from tad_eval.errors import TadError
from tad_eval.harness import patches
from tad_eval.harness.fewshot import ExampleSampler, select_pool_rows, validate_sampler_name, validate_turn_format
from tad_eval.harness.instances import PlainInstance, create_plain_request, describe_media, remove_audio_placeholders
from tad_eval.harness.task_config import UNSUPPORTED_KEY_HINTS
from tad_eval.harness.task_secrets import redact_errors

Message = dict[str, str]


def is_plain_audio_task(task: Any) -> bool:
    return bool(task.get_config("doc_to_audio")) and not hasattr(task, "ANSWER_TYPE")


def build_plain_requests(
    task: Any,
    seed: int,
    system_instruction: str | None = None,
    apply_chat_template: bool = False,
    fewshot_as_multiturn: bool = False,
    **options: Any,
) -> None:
    """Replace `task.build_all_requests`. `seed` is that of sampling."""
    _validate_config(task)
    count = task.config.num_fewshot or 0
    validate_turn_format(count, apply_chat_template, fewshot_as_multiturn)
    instances = patches.build_zero_shot_instances(task, **options)
    groups = [list(group) for _, group in groupby(instances, lambda instance: instance.doc_id)]
    docs = [group[0].doc for group in groups]
    question_clips = _load_clips(task, docs, "document")
    selections: list[tuple[int, ...]] = [()] * len(docs)
    example_clips: dict[int, tuple[Clip, ...]] = {}
    pool = task.sampler.df if count else []
    if count:
        pool = select_pool_rows(task.config.task, pool, task.fewshot_cfg.fewshot_indices)
        sampler = _create_sampler(task, count, len(pool))
        selections, example_clips = sampler.select_examples(
            [sampler.draw_candidates() for _ in docs],
            question_clips,
            lambda indices: _load_clips(task, [pool[index] for index in indices], "example"),
        )

    plain_instances = []
    for group, doc, clips, selection in zip(groups, docs, question_clips, selections, strict=True):
        messages = patches.build_messages(task, doc, [pool[index] for index in selection], system_instruction)
        context = _create_context(task, messages, [example_clips[index] for index in selection])
        for instance in group:
            arguments = (*instance.args[:2], describe_media(clips, context))
            request = create_plain_request(instance, clips, context, seed)
            plain_instances.append(
                PlainInstance(instance.request_type, doc, arguments, instance.idx, instance.metadata, request=request)
            )
    patches.set_instances(task, plain_instances)


def _validate_config(task: Any) -> None:
    name = task.config.task
    for key in ("gen_prefix", "doc_to_image"):
        if task.get_config(key) or getattr(task.fewshot_cfg, key, None):
            raise TadError(f"{name}: {key} is unsupported; {UNSUPPORTED_KEY_HINTS[key]}.")
    if task.config.output_type == "loglikelihood_rolling":
        raise TadError(f"{name}: output_type=loglikelihood_rolling is unsupported, since it has no prompt.")
    if "acc_mutual_info" in task.aggregation():
        raise TadError(f"{name}: acc_mutual_info is unsupported, since it scores the options without a prompt.")


def _create_sampler(task: Any, count: int, pool_size: int) -> ExampleSampler:
    name = _get_options(task).fewshot_sampler or task.fewshot_cfg.sampler
    validate_sampler_name(task.config.task, name)
    is_test_split = task.fewshot_cfg.split == task.config.test_split
    return ExampleSampler(task.config.task, name, count, pool_size, task.sampler.rnd, is_test_split)


def _get_options(task: Any) -> TaskOptions:
    metadata = task.config.metadata or {}
    return TaskOptions.from_arguments({name: metadata.get(name) for name in ("audio_dir", "fewshot_sampler")})


def _load_clips(task: Any, docs: Sequence[Record], noun: str) -> list[tuple[Clip, ...]]:
    """Resolve `doc_to_audio` as a tad-eval task does. `noun` names one of `docs` in error messages."""
    config = DatasetConfig(
        answer_type="",
        split="",
        doc_to_audio=task.config.doc_to_audio,
        doc_to_text=None,
        doc_to_target=None,
        dataset_path=task.config.dataset_path or task.config.task,
        dataset_kwargs=task.config.dataset_kwargs,
        task_directory=Path((task.config.metadata or {}).get("config_source", "")).parent,
    )
    rows = [TableRow(f"{noun} {index}", dict(doc)) for index, doc in enumerate(docs)]
    with redact_errors(vars(task.config)):
        cells = create_audio_cells(config, TaskTable(rows, {}, describe_source(config)))
        for row, row_names in zip(rows, cells.names, strict=True):
            if not all(row_names):
                raise TadError(f"{task.config.task}, {row.location} has no audio.")
        names = dict.fromkeys(name for row_names in cells.names for name in row_names)
        clips = load_named_clips(names, _get_options(task).audio_dir, cells.load_clips)
    return [tuple(clips[name] for name in row_names) for row_names in cells.names]


def _create_context(task: Any, messages: Sequence[Message], example_clips: Sequence[tuple[Clip, ...]]) -> Context:
    """`messages` end with the question."""
    system_prompt = messages[0]["content"] if messages[0]["role"] == "system" else None
    texts = [message["content"] for message in messages[:-1] if message["role"] != "system"]
    if len(texts) != 2 * len(example_clips):
        raise TadError(f"{task.config.task}: a few-shot example has an empty doc_to_target.")
    prompts = map(remove_audio_placeholders, texts[::2])
    return Context(system_prompt, tuple(map(Example, example_clips, prompts, texts[1::2])))
