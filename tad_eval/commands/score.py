"""Scores imported responses, and writes them as ordinary lm-eval output."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tad_eval import fingerprints
from tad_eval.answers.yes_no.parser import YesNoOptions
from tad_eval.backends.registry import validate_parameter_names
from tad_eval.benchmarks.loaders.responses import ImportedResponse, read_responses
from tad_eval.benchmarks.prompts import BUILTIN_PROMPTS, PromptTemplate
from tad_eval.engine.request import Response
from tad_eval.errors import TadError
from tad_eval.gc_utils import suspend_full_collections
from tad_eval.harness.loading import build_instances, load_tasks, select_tasks, validate_standard_protocol
from tad_eval.harness.option_translation import translate_responses
from tad_eval.harness.results import write_run
from tad_eval.harness.scored_task import ScoredTask
from tad_eval.methods.registry import MethodRegistry
from tad_eval.storage.schema import ModelMetadata
from tad_eval.storage.writer import create_run_metadata

log = logging.getLogger(__name__)


@suspend_full_collections()
def score_response_file(
    file: Path,
    task_name: str,
    model_name: str,
    output_directory: Path,
    setting: str = "default",
    metadata: Mapping[str, Any] | None = None,
    include_path: str | None = None,
    method_file: Path | None = None,
    response_column: str | None = None,
) -> Path:
    """Score the responses in `file`, which were decoded with `setting`, and return the results file."""
    method_registry = MethodRegistry(method_file)
    validate_parameter_names(method_registry)
    (method,) = method_registry.create_methods([setting])
    task_dict = load_tasks([task_name], metadata or {}, include_path, with_audio=False)
    benchmarks = {name: task.benchmark for name, task in task_dict["tasks"].items()}
    rows_by_task = read_responses(file, benchmarks, response_column)
    if missing_names := [name for name in benchmarks if name not in rows_by_task]:
        log.warning("%s has no rows for %s.", file.name, ", ".join(missing_names))
        task_dict = select_tasks(task_dict, rows_by_task)

    sample_indices = {}
    responses = []
    for name, task in task_dict["tasks"].items():
        questions = task.benchmark.questions
        id_to_row = rows_by_task[name]
        _record_prompt(task, id_to_row, file)
        texts = translate_responses(task, id_to_row, file)
        sample_indices[name] = [index for index, question in enumerate(questions) if question.id in id_to_row]
        responses += [Response(texts[questions[index].id], {}) for index in sample_indices[name]]
        if len(id_to_row) < len(questions):
            log.warning("%s is partial: %d of its %d questions have a response.", name, len(id_to_row), len(questions))
    build_instances(task_dict, sample_indices=sample_indices)
    validate_standard_protocol(task_dict, "score")

    yes_no_options = YesNoOptions.from_arguments(metadata or {}).model_dump(mode="json")
    model_metadata = ModelMetadata(engine="imported", responses=fingerprints.hash_file(file), **yes_no_options)
    run_metadata = create_run_metadata(model_name, method, model_metadata)
    harness_config = {"model": "imported", "model_args": {"pretrained": model_name}}
    return write_run(task_dict, responses, run_metadata, harness_config, output_directory, log_samples=True)


def _record_prompt(task: ScoredTask, id_to_row: Mapping[int, ImportedResponse], file: Path) -> None:
    """Record the user's `prompt` option, or else the template that matches the prompts in `file`, or else None."""
    docs = [doc for doc in task.eval_docs if doc["id"] in id_to_row and id_to_row[doc["id"]].prompt]
    has_all_prompts = len(docs) == len(id_to_row)

    def matches_prompts(render: Callable[[Any], str]) -> bool:
        return all(render(doc).split() == str(id_to_row[doc["id"]].prompt).split() for doc in docs)

    if reordered_count := sum(row.option_order is not None for row in id_to_row.values()):
        # The order of the options changes a model's accuracy, so the run is not comparable under any prompt.
        task.set_prompt(None)
        task.metadata.reordered_questions = reordered_count
        log.info("%s reorders the options of %d rows. Their letters are translated.", file.name, reordered_count)
    elif task.options.prompt:
        if not matches_prompts(task.doc_to_text):
            raise TadError(f"The prompts in {file.name} do not match prompt={task.options.prompt}.")
    elif not has_all_prompts:
        task.set_prompt(None)
    elif not matches_prompts(task.doc_to_text):
        templates = map(PromptTemplate, BUILTIN_PROMPTS)
        task.set_prompt(next((template for template in templates if matches_prompts(template.render_doc)), None))
