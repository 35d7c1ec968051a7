"""Loads the rows from which a tad-eval task takes its few-shot examples."""

import dataclasses
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from tad_eval.audio.clip import Clip
from tad_eval.benchmarks.loaders.conversion import create_benchmark, prepare_table
from tad_eval.benchmarks.loaders.dataset_config import DatasetConfig
from tad_eval.benchmarks.loaders.tables import TableRow
from tad_eval.benchmarks.questions import Benchmark, TaskOptions
from tad_eval.errors import TadError
from tad_eval.harness.task_config import create_dataset_config, get_evaluated_split, load_benchmark

# The keys of `fewshot_config` that replace the task's own while the pool is loaded.
_LOADING_KEYS = ("process_docs", "doc_to_choice")


def get_fewshot_split(config: Mapping[str, Any]) -> str | None:
    """Return the split that `config` names for examples, if any. As in lm-eval, it takes precedence over `samples`."""
    return (config.get("fewshot_config") or {}).get("split", config.get("fewshot_split"))


def load_example_pool(
    config: Mapping[str, Any], answer_type: str, options: TaskOptions, benchmark: Benchmark
) -> Benchmark:
    """Return the pool, which is the task's own `benchmark` unless `config` names other rows."""
    fewshot_config = config.get("fewshot_config") or {}
    overrides = {key: fewshot_config[key] for key in _LOADING_KEYS if key in fewshot_config}
    pool_config = {**config, **overrides, "group_by": None}
    split = get_fewshot_split(config)
    if split is None and (samples := fewshot_config.get("samples")) is not None:
        dataset_config = create_dataset_config(pool_config, answer_type, options)
        return _convert_samples(config["task"], samples() if callable(samples) else samples, dataset_config, benchmark)
    evaluated_split = get_evaluated_split(config)
    split = split or config.get("training_split") or config.get("validation_split") or evaluated_split
    if split == evaluated_split and not overrides:
        return benchmark
    pool_config |= {"test_split": split, "releases": None} if split != evaluated_split else {}
    pool_options = options.model_copy(update={"rotate": False})
    return load_benchmark(pool_config, answer_type, pool_options, True, needs_splits=split != evaluated_split)


def _convert_samples(task_name: str, samples: Any, config: DatasetConfig, benchmark: Benchmark) -> Benchmark:
    """A sample has the data set's columns, or the names that the key `columns` gives them."""
    name = f"fewshot_config.samples of {task_name}"
    if not isinstance(samples, list) or not samples or not all(isinstance(sample, Mapping) for sample in samples):
        raise TadError(f"{name} must be a non-empty list of rows, not {samples!r:.60}.")
    columns = dict.fromkeys(column for sample in samples for column in sample)
    lists = (cell for sample in samples for cell in sample.values() if isinstance(cell, list))
    if any(isinstance(item, bool) for cell in lists for item in cell):
        raise TadError(f"{name} has a list with a boolean, as which YAML reads yes and no. Put quotes around it.")
    rows = [TableRow(f"sample {index}", {**columns, **sample}) for index, sample in enumerate(samples)]
    classes = {
        column: names
        for column, names in (benchmark.classes or {}).items()
        if all(type(sample.get(column)) is int for sample in samples)
    }
    config = dataclasses.replace(
        config,
        doc_to_audio="audio"
        if config.doc_to_audio in (None, "clip") and "clip" not in columns
        else config.doc_to_audio,
        doc_to_target=config.doc_to_target or ("label" if "label" in columns else None),
        doc_to_choice=config.doc_to_choice or "choices",
        columns={alias: column for alias, column in (config.columns or {}).items() if column in columns},
        questions=None if "question" in columns else config.questions,
        audio_source=None,
        clip_sounds=None,
        breakdowns=None,
        releases=None,
    )
    pool = create_benchmark(config, prepare_table(config, rows, classes, {"name": name}))
    return dataclasses.replace(pool, fetch=partial(_fetch_sample_clips, pool, benchmark))


def _fetch_sample_clips(pool: Benchmark, benchmark: Benchmark, names: Collection[str]) -> dict[str, Clip]:
    """A name that is not a file may be that of one of the task's own clips."""
    clips = {name: clip for name, clip in pool.fetch(names).items() if not clip.error}
    task_names = {name for question in benchmark.questions for name in question.list_clip_names()}
    for source, source_names in ((benchmark, task_names), (pool, set(names) - task_names)):
        if missing_names := [name for name in names if name in source_names and name not in clips]:
            clips |= source.load_clips(missing_names, None)
    return clips
