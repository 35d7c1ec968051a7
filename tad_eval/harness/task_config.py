"""Validates a task's config, and loads the benchmark that it describes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets

from tad_eval.answers.base import CAPTION, MULTIPLE_CHOICE, OPEN, YES_NO
from tad_eval.answers.official_rules import RULE_BY_ANSWER_TYPE
from tad_eval.benchmarks.groups import assign_groups
from tad_eval.benchmarks.loaders import dataset
from tad_eval.benchmarks.loaders.choices import rotate_options
from tad_eval.benchmarks.loaders.dataset_config import DatasetConfig
from tad_eval.benchmarks.questions import Benchmark, TaskOptions
from tad_eval.custom_code import count_required_arguments
from tad_eval.errors import TadError, create_unknown_name_error
from tad_eval.harness.fewshot import validate_sampler_name
from tad_eval.harness.task_files import read_literal

# The keys that lm-eval's own task class must not receive.
PLUGIN_KEYS = (
    *("class", "columns", "read_row", "audio_source", "audio_is_named", "prompt", "questions"),
    *("clip_sounds", "paired", "doc_to_choice", "word_rule", "official_rule", "breakdowns", "releases"),
    *("group_by", "ranked_by", "rubric", "verdicts"),
)
_UPSTREAM_KEYS = (
    *("task", "task_alias", "tag", "metadata", "unsafe_code", "custom_dataset", "process_docs"),
    *("dataset_path", "dataset_name", "dataset_kwargs", "test_split", "validation_split"),
    *("doc_to_audio", "doc_to_text", "doc_to_target", "generation_kwargs"),
    *("filter_list", "process_results", "metric_list", "output_type", "repeats", "description"),
    *("num_fewshot", "training_split", "fewshot_split", "fewshot_config", "fewshot_delimiter"),
)
# As under a chat template in lm-eval, no delimiter separates turns.
_IGNORED_KEYS = ("target_delimiter",)
_FEWSHOT_KEYS = (
    *("sampler", "split", "samples", "fewshot_indices", "process_docs"),
    *("doc_to_text", "doc_to_target", "doc_to_choice", "fewshot_delimiter", "target_delimiter"),
)
_MIN_VALUES = {"repeats": 1, "num_fewshot": 0}
UNSUPPORTED_KEY_HINTS = {
    "should_decontaminate": "there is no decontamination",
    "use_prompt": "put the prompt in doc_to_text",
    "gen_prefix": "a response starts where the model's own chat template ends",
    "doc_to_image": "the model receives only audio",
    "doc_to_decontamination_query": "there is no decontamination",
}
_FUNCTION_KEYS = ("custom_dataset", "process_docs", "process_results", "read_row", "audio_source", "clip_sounds")
_KEY_TO_ANSWER_TYPE = {
    **dict.fromkeys(("clip_sounds", "paired"), YES_NO),
    **dict.fromkeys(("doc_to_choice", "word_rule", "breakdowns", "releases"), MULTIPLE_CHOICE),
    **dict.fromkeys(("rubric", "verdicts"), OPEN),
}
_CLASS_NAMES = {YES_NO: "YesNoTask", MULTIPLE_CHOICE: "ChoiceTask", CAPTION: "CaptionTask", OPEN: "OpenTask"}


def validate_task_config(config: Mapping[str, Any], answer_type: str) -> None:
    name = config["task"]
    for key, value in config.items():
        if key not in (*PLUGIN_KEYS, *_UPSTREAM_KEYS, *_IGNORED_KEYS, *UNSUPPORTED_KEY_HINTS):
            raise create_unknown_name_error(f"key in the task {name}:", key, (*PLUGIN_KEYS, *_UPSTREAM_KEYS))
        if key in UNSUPPORTED_KEY_HINTS and value:
            raise TadError(f"{name}: {key} is unsupported; {UNSUPPORTED_KEY_HINTS[key]}.")
        if value and _KEY_TO_ANSWER_TYPE.get(key, answer_type) != answer_type:
            raise TadError(f"{name}: {key} is supported only by the class {_CLASS_NAMES[_KEY_TO_ANSWER_TYPE[key]]}.")
        if key in ("questions", "breakdowns") and value is not None and not isinstance(value, list):
            raise TadError(f"{name}: {key} must be a list, not {value!r:.60}.")
        if key in _MIN_VALUES and value is not None:
            validate_count(name, key, value)
        if key in ("description", "fewshot_delimiter", "ranked_by", "rubric") and not isinstance(value, str | None):
            raise TadError(f"{name}: {key} must be a string, not {value!r:.60}.")
        if key in _FUNCTION_KEYS and value is not None and not callable(value):
            raise TadError(f"{name}: {key} must be a !function, not a {type(value).__name__}.")
    if config.get("group_by") and answer_type == CAPTION:
        raise TadError(f"{name}: group_by needs answers that are right or wrong, which CaptionTask does not have.")
    if (rule := config.get("official_rule")) and (
        rule != RULE_BY_ANSWER_TYPE.get(answer_type) or config.get("word_rule")
    ):
        raise TadError(
            f"{name}: official_rule={rule!r} is invalid. It can be substring in a YesNoTask, or letter in a ChoiceTask "
            "without word_rule."
        )
    if not config.get("dataset_path") and not config.get("custom_dataset"):
        raise TadError(f"{name} needs a dataset_path or a custom_dataset.")
    if config.get("dataset_path") and config.get("custom_dataset"):
        raise TadError(f"{name} has both a dataset_path and a custom_dataset. Set one of them to null.")
    if not config.get("test_split") and not config.get("validation_split"):
        raise TadError(f"{name} needs a test_split.")
    output_types = ("generate_until", "multiple_choice") if answer_type == MULTIPLE_CHOICE else ("generate_until",)
    if config.get("output_type") not in (None, *output_types):
        raise TadError(
            f"{name}: output_type={config['output_type']!r} is unsupported by {_CLASS_NAMES[answer_type]}. "
            f"It can only be {' or '.join(output_types)}."
        )
    _validate_fewshot_config(name, config.get("fewshot_config") or {})


def validate_count(task_name: str, key: str, value: Any) -> None:
    if type(value) is not int or value < _MIN_VALUES[key]:
        raise TadError(f"{task_name}: {key}={value!r} must be an integer of at least {_MIN_VALUES[key]}.")


def _validate_fewshot_config(task_name: str, fewshot_config: Any) -> None:
    if not isinstance(fewshot_config, dict):
        raise TadError(f"{task_name}: fewshot_config must be a mapping, not {fewshot_config!r:.60}.")
    if fewshot_config.get("gen_prefix"):
        raise TadError(f"{task_name}: gen_prefix is unsupported; {UNSUPPORTED_KEY_HINTS['gen_prefix']}.")
    if unknown_keys := fewshot_config.keys() - {*_FEWSHOT_KEYS, "gen_prefix"}:
        raise create_unknown_name_error(f"key in fewshot_config of {task_name}:", unknown_keys.pop(), _FEWSHOT_KEYS)
    validate_sampler_name(task_name, fewshot_config.get("sampler", "default"))


def get_evaluated_split(config: Mapping[str, Any]) -> str:
    return config.get("test_split") or config["validation_split"]


def load_benchmark(
    config: Mapping[str, Any], answer_type: str, options: TaskOptions, with_audio: bool, needs_splits: bool = False
) -> Benchmark:
    """With `needs_splits`, raise if the source ignores the split."""
    name = config["task"]
    dataset_config = create_dataset_config(config, answer_type, options)
    split = dataset_config.split
    if config.get("custom_dataset") is None:
        benchmark = dataset.load_benchmark(dataset_config, needs_audio=with_audio and not options.audio_dir)
    elif isinstance(data := _call_custom_dataset(config, options, with_audio), Benchmark):
        if needs_splits:
            raise TadError(f"{name}: its custom_dataset has no split {split!r}. Use fewshot_config.samples.")
        benchmark = dataset.apply_dataset_config(dataset_config, data)
    elif isinstance(data, Mapping) and isinstance(data.get(split), datasets.Dataset):
        benchmark = dataset.convert_dataset(dataset_config, data[split], {"name": name})
    else:
        raise TadError(f"{name}: custom_dataset must return a Benchmark, or data sets with a {split} split.")
    if other_types := {question.answer_type for question in benchmark.questions} - {answer_type}:
        raise TadError(f"{name} has questions for {_CLASS_NAMES[min(other_types)]}, not {_CLASS_NAMES[answer_type]}.")
    if group_by := config.get("group_by"):
        benchmark = assign_groups(benchmark, group_by)
    return rotate_options(benchmark) if answer_type == MULTIPLE_CHOICE and options.rotate else benchmark


def create_dataset_config(config: Mapping[str, Any], answer_type: str, options: TaskOptions) -> DatasetConfig:
    task_file = Path((config.get("metadata") or {}).get("config_source", ""))
    values: dict[str, Any] = {field.name: config.get(field.name) for field in dataclasses.fields(DatasetConfig)}
    for key in ("doc_to_choice", "doc_to_target", "questions"):
        values[key] = read_literal(task_file, key, values[key])
    split = get_evaluated_split(config)
    values.update(
        answer_type=answer_type, split=split, task_directory=task_file.parent, answer_format=options.answer_format
    )
    return DatasetConfig(**values)


def _call_custom_dataset(config: Mapping[str, Any], options: TaskOptions, with_audio: bool) -> Any:
    """A tad-eval loader takes `options` and `with_audio` by position. An lm-eval loader takes only keywords."""
    loader = config["custom_dataset"]
    metadata = config.get("metadata") or {}
    kwargs = config.get("dataset_kwargs") or {}
    keyword_names = kwargs.keys() | metadata.keys() - {"with_audio"}
    positional_count = count_required_arguments(loader, keyword_names)
    return loader(options, with_audio, **kwargs) if positional_count == 2 else loader(**metadata | kwargs)
