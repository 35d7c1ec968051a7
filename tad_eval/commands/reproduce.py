"""`tad-eval reproduce`: the TAD paper's Tables 1 to 3, with each measured figure beside the published one."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from tabulate import tabulate

from tad_eval.commands.compare import ModelOutcome, parse_model_arguments
from tad_eval.errors import TadError
from tad_eval.reports.leaderboard.published import PUBLISHED_METRICS, load_published_scores
from tad_eval.reports.rendering.tables import render_records_csv
from tad_eval.storage.reader import find_runs, get_stored_scores

PAPER_MODELS = ("Qwen/Qwen2-Audio-7B-Instruct", "google/gemma-3n-E4B-it")
PAPER_METHODS = ("default", "avs", "aad:0.5", "aad:1", "tad:0.5", "tad:1")
PAPER_TASKS = ("audiocaps_hall_random", "audiocaps_hall_adversarial", "audiocaps_hall_popular", "clotho_aqa")
_NOTE = (
    "Each cell is: measured here / published. Both use the released labels, with No as the positive class.\n"
    "The paper's avs rows on Popular and Adversarial fit Yes as the positive class, so only their acc compares.\n"
    "The paper's released code departs from its text, which tad-eval follows; docs/reproducing.md lists how."
)


def get_paper_model_name(name: str) -> str:
    """Return the name under which the paper lists the checkpoint `name`, a Hub id or a directory."""
    names = {PurePath(model).name.lower() for model in PAPER_MODELS}
    if (key := PurePath(name).name.lower()) not in names:
        raise TadError(
            f"{name} is not one of the paper's checkpoints, {' and '.join(PAPER_MODELS)}. "
            f"For a copy in a directory of another name, add its id, as in --model DIR,name={PAPER_MODELS[0]}."
        )
    return key


def validate_arguments(models: Sequence[str], model_args: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    if "perturbation" in metadata:
        raise TadError("The paper's figures are on the original audio. For a perturbation, use tad-eval compare.")
    for arguments in (parse_model_arguments(model, model_args) for model in models):
        get_paper_model_name(str(arguments.get("name") or arguments.get("pretrained") or arguments.get("model")))


def list_scores(outcomes: Sequence[ModelOutcome]) -> list[dict[str, Any]]:
    """Return a record for each model, task and method that ran, with the measured and the published metrics."""
    records = []
    for outcome in (outcome for outcome in outcomes if outcome.results):
        model_name = get_paper_model_name(outcome.model)
        for run in sorted(find_runs(list(outcome.results.values())), key=lambda run: PAPER_TASKS.index(run.task)):
            scores = get_stored_scores(run)
            published_rows = {(row["model"].lower(), row["setting"]): row for row in load_published_scores(run.task)}
            published = published_rows.get((model_name, run.metadata.setting), {})
            record = {"model": run.name, "task": run.task, "method": run.metadata.setting, "partial": run.is_partial}
            for name in PUBLISHED_METRICS:
                record |= {name: scores[name].value, f"{name}_published": published.get(name)}
            records.append(record)
    return records


def write_scores(records: list[dict[str, Any]], output_directory: Path) -> Path:
    file = output_directory / "reproduction.csv"
    file.write_text(render_records_csv(records), encoding="utf-8", newline="")
    return file


def format_scores(records: Sequence[Mapping[str, Any]]) -> str:
    """Return a table for each model."""
    rows_by_model: dict[str, list[list[str]]] = {}
    for record in records:
        cells = [record["task"] + (" (PARTIAL)" if record["partial"] else ""), record["method"]]
        for name in PUBLISHED_METRICS:
            published = record[f"{name}_published"]
            cells.append(f"{record[name]:.3f} / {'–' if published is None else format(published, '.3f')}")
        rows_by_model.setdefault(record["model"], []).append(cells)
    headers = ["Task", "Method", *PUBLISHED_METRICS]
    return "\n\n".join([*(f"{model}\n{tabulate(rows, headers)}" for model, rows in rows_by_model.items()), _NOTE])
