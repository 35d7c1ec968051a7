"""Exports a task's prompts and audio, for a model whose responses `score` imports."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tad_eval.benchmarks.export import ExportedQuestion, write_export
from tad_eval.benchmarks.loaders.responses import index_by_entry_id
from tad_eval.errors import TadError
from tad_eval.harness.loading import build_instances, load_tasks, validate_standard_protocol


def export_task(
    name: str, output_directory: Path, metadata: Mapping[str, Any], include_path: str | None, sampling_rate: int
) -> int:
    """Export the task or group `name`, and return the number of questions."""
    if sampling_rate < 1:
        raise TadError(f"--sampling_rate must be above 0, not {sampling_rate}.")
    task_dict = load_tasks([name], metadata, include_path)
    build_instances(task_dict)
    validate_standard_protocol(task_dict, "export")
    rows = []
    for task_name, task in task_dict["tasks"].items():
        entry_ids = {question.id: entry_id for entry_id, question in index_by_entry_id(task.benchmark).items()}
        for (_, doc), instance in zip(task.doc_iterator(), task.instances, strict=True):
            request = instance.request
            if request.further_clips:
                raise TadError(
                    f"export writes one clip for each question, but {task_name} has several clips in a question."
                )
            rows.append(ExportedQuestion(task_name, entry_ids[doc["id"]], doc["audio"], request.prompt, request.clip))
    write_export(rows, output_directory, sampling_rate)
    return len(rows)
