"""Scores responses that already exist, and writes them as lm-eval's results. `compare`, `score` and reruns use it."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from lm_eval.loggers import EvaluationTracker
from lm_eval.utils import handle_non_serializable

from tad_eval import fingerprints
from tad_eval.answers.yes_no.parser import YesNoOptions
from tad_eval.engine.request import Response
from tad_eval.gc_utils import suspend_full_collections
from tad_eval.harness import patches
from tad_eval.harness.instances import AudioInstance, count_requests, create_outputs, create_response_text
from tad_eval.harness.loading import TaskDict
from tad_eval.harness.scored_task import Sample
from tad_eval.locks import lock_file
from tad_eval.storage import writer
from tad_eval.storage.directories import get_run_directory
from tad_eval.storage.evidence import serialize_evidence
from tad_eval.storage.schema import RunMetadata


@suspend_full_collections()
def write_run(
    task_dict: TaskDict,
    responses: Sequence[Response],
    metadata: RunMetadata,
    harness_config: Mapping[str, Any],
    output_directory: Path,
    yes_no_options: YesNoOptions | None = None,
    log_samples: bool = False,
) -> Path:
    """Score `responses`, one for each request of `task_dict` in order, and return the results file.

    `harness_config` has lm-eval's `model` and `model_args`, and perhaps `limit`, `gen_kwargs` and the like.
    The same run is never stored twice. Its stored copy is overwritten if that is damaged, if `log_samples` is set and
    it has no samples, or if a later run with the same inputs gave other outputs. A run that has samples keeps them.
    """
    tasks = task_dict["tasks"]
    sample_indices = {name: task.sample_indices for name, task in tasks.items() if task.sample_indices} or None
    for task in tasks.values():
        task.connect_judge()  # the judge is part of a task's definition
    definitions = [task.definition for task in tasks.values()]
    inputs_id = fingerprints.hash_json([metadata.to_dict(), definitions, sample_indices, harness_config.get("limit")])
    remaining_responses = iter(responses)
    scored_tasks = {
        name: task.score_responses(_take_outputs(task.instances, remaining_responses, yes_no_options))
        for name, task in tasks.items()
    }
    assert next(remaining_responses, None) is None
    values_by_task = {name: scored.metric_values for name, scored in scored_tasks.items()}
    with ThreadPoolExecutor() as executor:  # pyarrow releases the GIL
        contents = executor.map(serialize_evidence, [scored.evidence_table for scored in scored_tasks.values()])
        results = patches.aggregate_results(values_by_task, task_dict)
        evidence_by_task = dict(zip(tasks, contents, strict=True))
    outputs: list[Any] = list(map(fingerprints.hash_bytes, evidence_by_task.values()))
    if any(task.has_custom_scoring for task in tasks.values()):
        # The evidence has only the first filter's output, and a custom metric may read a file.
        outputs += [[response.text for response in responses], results["results"]]
    run_id = f"{inputs_id}-{_hash_outputs(outputs)}"

    # The processes of a user's training job may each be writing this same run.
    with lock_file(output_directory / ".lock"):
        directory = get_run_directory(output_directory, metadata)
        directory.mkdir(parents=True, exist_ok=True)
        stored_run = writer.find_stored_run(directory, inputs_id, run_id)
        stored_file = stored_run.results_file if stored_run else None
        if stored_run:
            log_samples = log_samples or stored_run.has_samples(tasks)
            if stored_run.is_latest and writer.is_intact(stored_run.results_file, tasks, log_samples):
                return stored_run.results_file
        results["config"] = {**harness_config, "tad_eval": metadata.to_dict(), "run_id": run_id}
        samples_by_task = {name: scored.get_samples() for name, scored in scored_tasks.items() if log_samples}
        contents_by_task = {
            name: writer.TaskFiles(evidence, _serialize_samples(samples_by_task[name]) if log_samples else None)
            for name, evidence in evidence_by_task.items()
        }
        write_results = partial(_write_results, results, samples_by_task, metadata, directory.parent.name)
        return writer.write_run_files(directory, contents_by_task, write_results, stored_file)


def _take_outputs(
    instances: Sequence[AudioInstance], responses: Iterator[Response], yes_no_options: YesNoOptions | None
) -> list[list[Any]]:
    """Consume the responses of one task's `instances`, and return each instance's outputs."""
    if not instances[0].ranked_options and instances[0].repeats == 1:  # the common case, in half the time
        return [[create_response_text(response, yes_no_options)] for response in islice(responses, len(instances))]
    return [create_outputs(item, list(islice(responses, count_requests(item))), yes_no_options) for item in instances]


def _hash_outputs(outputs: object) -> str:
    options = orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    return fingerprints.hash_bytes(orjson.dumps(outputs, default=handle_non_serializable, option=options))


def _serialize_samples(samples: Sequence[Sample]) -> Iterator[bytes]:
    """Yield the lines of lm-eval's samples file, in a fifth of the time that its own writer takes."""
    for sample in samples:
        ((prompt, generation_kwargs, media),) = sample["arguments"]
        line = sample | {"arguments": {"gen_args_0": {"arg_0": prompt, "arg_1": generation_kwargs, "arg_2": media}}}
        yield orjson.dumps(line, default=handle_non_serializable, option=orjson.OPT_APPEND_NEWLINE)


def _write_results(
    results: dict[str, Any],
    samples_by_task: Mapping[str, list[Sample]],
    metadata: RunMetadata,
    model_directory_name: str,
    directory: Path,
    checksums: writer.Checksums,
) -> Path:
    config = results["config"]
    config["file_checksums"] = checksums
    results["date"] = time.time()
    for package, version in (metadata.versions or {}).items():
        results[f"{package.replace('-', '_')}_version"] = version
    tracker = EvaluationTracker(output_path=str(directory / "results.json"))
    instruction = config.pop("system_instruction", None)
    tracker.general_config_tracker.log_experiment_args(config["model"], config["model_args"], instruction, None, None)
    tracker.general_config_tracker.model_name = metadata.name
    tracker.general_config_tracker.model_name_sanitized = model_directory_name
    tracker.save_results_aggregated(results, samples_by_task)
    results_file = directory / f"results_{tracker.date_id}.json"
    try:
        json.loads(results_file.read_bytes())  # lm-eval only logs a warning if it cannot write
    except ValueError as error:
        raise OSError(f"{results_file.name} was not written completely. Is the disk full?") from error
    return results_file
