"""The handler of each command. Imports are local, since importing torch alone takes seconds."""

import json
import logging
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from tad_eval.cli.arguments import create_parser
from tad_eval.errors import TadError
from tad_eval.gc_utils import suspend_full_collections

if TYPE_CHECKING:
    from tad_eval.reports.report import Report


def _parse_options(texts: Sequence[str]) -> dict[str, Any]:
    """Parse and merge `texts`, each `key=value,key=value` or a JSON object, as the `lm_eval` command does."""
    from tad_eval.harness.patches import parse_key_values

    try:
        parts = [json.loads(text) if text.startswith("{") else parse_key_values(text) for text in texts]
    except (ValueError, RecursionError):
        raise TadError(
            "Cannot parse an option as key=value,key=value or as a JSON object. Its text is not shown, since it may "
            "contain a key. Write a comma in a URL as %2C."
        ) from None
    return {key: value for part in parts for key, value in part.items()}


def _get_model_arguments(arguments: Namespace) -> dict[str, Any]:
    from tad_eval.commands.compare import parse_model_arguments

    return parse_model_arguments(arguments.model, _parse_options(arguments.model_args))


@suspend_full_collections()
def run_compare(arguments: Namespace) -> int:
    from tad_eval.backends.distributed import DistributedContext
    from tad_eval.commands.compare import compare

    outcomes = compare(
        arguments.model,
        arguments.tasks or ["audio_yesno" if arguments.questions else "tad_paper"],
        arguments.output,
        arguments.methods,
        _parse_options(arguments.model_args),
        _parse_options(arguments.metadata),
        _parse_options(arguments.gen_kwargs),
        limit=arguments.limit,
        include_path=arguments.include_path,
        prompts=arguments.prompts,
        questions=arguments.questions,
        log_samples=arguments.log_samples,
        system_instruction=arguments.system_instruction,
        num_fewshot=arguments.num_fewshot,
        seeds=arguments.seeds,
        perturbations=arguments.perturbations,
    )
    if DistributedContext.from_environment().rank == 0:
        if any(outcome.results for outcome in outcomes):
            print(_write_report(_create_report_arguments(arguments.output)).render_summary())
            _print_report_path(arguments.output / "report")
        _print_failures(outcomes)
    return int(any(outcome.error for outcome in outcomes))


@suspend_full_collections()
def run_reproduce(arguments: Namespace) -> int:
    from tad_eval.backends.distributed import DistributedContext
    from tad_eval.commands import reproduce
    from tad_eval.commands.compare import compare

    models = arguments.model or reproduce.PAPER_MODELS
    model_args = _parse_options(arguments.model_args)
    metadata = _parse_options(arguments.metadata)
    reproduce.validate_arguments(models, model_args, metadata)
    methods = arguments.methods or reproduce.PAPER_METHODS
    outcomes = compare(models, reproduce.PAPER_TASKS, arguments.output, methods, model_args, metadata)
    if DistributedContext.from_environment().rank == 0:
        if records := reproduce.list_scores(outcomes):
            print(reproduce.format_scores(records))
            print(f"These figures are in {reproduce.write_scores(records, arguments.output)}.")
            _write_report(_create_report_arguments(arguments.output, "--paper"))
            _print_report_path(arguments.output / "report")
        _print_failures(outcomes)
    return int(any(outcome.error for outcome in outcomes))


def _create_report_arguments(output_directory: Path, *options: str) -> Namespace:
    command = ["report", str(output_directory.absolute()), f"--output={output_directory / 'report'}", *options]
    return create_parser().parse_args(command)


def _print_failures(outcomes: Sequence[Any]) -> None:
    for outcome in (outcome for outcome in outcomes if outcome.error):
        print(f"FAILED {outcome.model}: {outcome.error}", file=sys.stderr)


def run_tasks(arguments: Namespace) -> int:
    from tad_eval.commands.tasks import check_tasks, list_builtin_tasks

    if not arguments.names and not arguments.include_path:
        if arguments.metadata:
            raise TadError("--metadata is for checking a task. Name one, or pass --include_path.")
        print(tabulate(list_builtin_tasks(), ["Task", "Class", "Data"], maxcolwidths=[None, None, 70]))
        return 0
    names = [name for text in arguments.names for name in text.split(",")]
    has_failed = False
    for name, is_valid, message in check_tasks(names, _parse_options(arguments.metadata), arguments.include_path):
        print(f"{'ok' if is_valid else 'FAILED':8}{name}: {message.removeprefix(f'{name}: ')}")
        has_failed |= not is_valid
    return int(has_failed)


def run_check(arguments: Namespace) -> None:
    from tad_eval.backends.local import LocalBackend
    from tad_eval.backends.registry import create_backend
    from tad_eval.commands.check import inspect_model

    backend = create_backend(_get_model_arguments(arguments))
    if not isinstance(backend, LocalBackend):
        raise TadError(f"check needs a local model, but {backend.name} is {backend.DESCRIPTION}. Use tad-eval ask.")
    for heading, value in inspect_model(backend).items():
        print(f"{heading:24}{value}")


def run_ask(arguments: Namespace) -> None:
    from tad_eval.benchmarks.prompts import PromptTemplate
    from tad_eval.commands.ask import ask

    responses = ask(
        arguments.clip, arguments.question, arguments.methods, arguments.prompt, **_get_model_arguments(arguments)
    )
    fields = ("answer", "margin_audio", "margin_silent", "delta", "gated", "p_no")
    rows = [[method, *map(evidence.get, fields), repr(text)] for method, (text, evidence) in responses.items()]
    print(f"Prompt: {PromptTemplate(arguments.prompt).render(arguments.question)}\n")
    print(tabulate(rows, ["method", *fields, "response"], floatfmt=".3f", missingval="–"))
    print(
        "\nA margin is the first token's Yes logit minus its No logit, with the audio or with the reference (silence by"
        "\ndefault). delta is their difference. gated is whether TAD penalized Yes, and p_no is the final P(No)."
    )


def run_score(arguments: Namespace) -> None:
    from tad_eval.commands.score import score_response_file
    from tad_eval.harness import patches

    results_file = score_response_file(
        arguments.responses,
        arguments.task,
        arguments.name,
        arguments.output,
        arguments.method,
        _parse_options(arguments.metadata),
        arguments.include_path,
        arguments.method_file,
        arguments.response_column,
    )
    print(patches.make_table(json.loads(results_file.read_text(encoding="utf-8"))))
    logging.getLogger(__name__).info("Wrote %s", results_file)


def run_export(arguments: Namespace) -> None:
    from tad_eval.benchmarks.export import QUESTIONS_FILE_NAME
    from tad_eval.commands.export import export_task

    metadata = _parse_options(arguments.metadata)
    file = arguments.output / QUESTIONS_FILE_NAME
    question_count = export_task(
        arguments.task, arguments.output, metadata, arguments.include_path, arguments.sampling_rate
    )
    command = ["tad-eval", "score", str(file), "--task", arguments.task, "--name", "MODEL", "--output", "results"]
    command += ["--metadata", *arguments.metadata] if arguments.metadata else []
    command += ["--include_path", arguments.include_path] if arguments.include_path else []
    print(f'Wrote {question_count:,} questions to {file}. Add "response" to each line, and then run:')
    print(f"  {shlex.join(command)}")


def run_report(arguments: Namespace) -> None:
    print(_write_report(arguments).render_text())
    _print_report_path(arguments.output)


def _print_report_path(output_directory: Path) -> None:
    print(f"The report is {output_directory / 'index.html'}, with its tables and figures beside it.")


def _write_report(arguments: Namespace) -> "Report":
    from tad_eval.commands.task_source import TaskSource
    from tad_eval.reports.rendering.page import write_report
    from tad_eval.reports.report import Report
    from tad_eval.storage.reader import find_runs
    from tad_eval.submissions.receipts import get_verification_levels

    sources = TaskSource(_parse_options(arguments.metadata), arguments.include_path)
    damage_notes: list[str] = []
    runs = find_runs(arguments.runs, damage_notes)
    levels = get_verification_levels(
        arguments.runs, runs, sources.load_ground_truth, arguments.receipts, arguments.only_verified
    )
    report = Report(runs, levels, arguments.tasks, arguments.paper)
    report.notes += damage_notes
    write_report(report, arguments.output, sources.load_clips if arguments.audio else None, arguments.title)
    return report


def run_test(arguments: Namespace) -> None:
    from tad_eval.reports.paired import create_paired_table, paired_test
    from tad_eval.reports.rendering.text import render_text

    print(render_text(create_paired_table(paired_test(arguments.first, arguments.second, arguments.metric))))


def run_tune(arguments: Namespace) -> None:
    from tad_eval.commands.tune import tune_parameters
    from tad_eval.methods.registry import parse_value

    output_directory = arguments.output or (arguments.run if arguments.run.is_dir() else arguments.run.parent) / "tune"
    assignments = (text.partition("=") for text in arguments.grid)
    grid = {name: list(map(parse_value, values.split(","))) for name, _, values in assignments}
    for summary in tune_parameters(
        arguments.run, output_directory, arguments.seed, arguments.method_file, grid, arguments.tasks
    ):
        print(summary, end="\n\n")


def run_submit(arguments: Namespace) -> None:
    from tad_eval.submissions.submit import write_submission

    output = arguments.output
    runs = write_submission(arguments.run, output, arguments.name, arguments.organization, arguments.benchmark_id)
    print(f"Wrote {len(runs)} runs to {output}. Nothing was uploaded. Check it with: tad-eval verify {output}")
    print(f"Every Eval Ever: add {output / 'data'} to evaleval/EEE_datastore on huggingface.co, by pull request.")
    if arguments.benchmark_id:
        print(f"The Hub: add {output / '.eval_results'} to the model's repository.")
    print("A tad-eval leaderboard: send the whole directory to its maintainer; tad-eval report reads it.")


def run_verify(arguments: Namespace) -> None:
    from tad_eval.commands.task_source import TaskSource
    from tad_eval.submissions.verify import VERIFICATION_LIMITS, describe_rescoring, find_submissions, verify_submission

    if not (submissions := find_submissions([arguments.bundle])):
        raise TadError(f"{arguments.bundle} is not a submission: it has no submission.json. Run tad-eval submit.")
    if not arguments.rerun and (arguments.model or arguments.model_args or arguments.seed is not None):
        raise TadError("--model, --model_args and --seed are for --rerun N.")
    sources = TaskSource(_parse_options(arguments.metadata), arguments.include_path)
    for submission in submissions:
        runs, load_errors = verify_submission(submission, sources.load_ground_truth)
        if load_errors:
            raise TadError(f"The submission {submission} cannot be verified. {next(iter(load_errors.values()))}")
        print(f"{submission}: verified {len(runs)} runs. Rows, answers, evidence and scores agree with the benchmark.")
        for description in filter(None, map(describe_rescoring, runs)):
            print(f"  {description}")
        if arguments.rerun:
            _rerun_submission(submission, runs, arguments)
    if arguments.rerun:
        print("It cannot show that the other rows are the model's, or that it was not trained on these questions.")
    else:
        print(f"{VERIFICATION_LIMITS} --rerun N tests the first two.")


def _rerun_submission(submission: Path, runs: list[Any], arguments: Namespace) -> None:
    from tad_eval.commands.rerun import RerunMismatchError, rerun_submission
    from tad_eval.submissions.receipts import delete_receipt, write_receipt

    model_args = _get_model_arguments(arguments) if arguments.model else _parse_options(arguments.model_args)
    metadata = _parse_options(arguments.metadata)
    try:
        rerun_submission(runs, arguments.rerun, model_args, metadata, arguments.include_path, arguments.seed)
    except RerunMismatchError as error:
        delete_receipt(submission, arguments.receipts)
        raise TadError(f"The submission {submission} fails. {error}") from error
    except TadError as error:
        raise TadError(f"The submission {submission} cannot be run again. {error}") from error
    row_count = min(arguments.rerun, max(run.results["n-samples"][run.task]["effective"] for run in runs))
    receipt = write_receipt(submission, row_count, arguments.receipts)
    summary = f"the model gives the same answers to {row_count:,} random rows of each run"
    print(f"{submission}: {summary}. The receipt is {receipt}.")


def run_host(arguments: Namespace) -> None:
    from tad_eval.submissions.hosting import write_repository

    write_repository(arguments.directory, arguments.install)
    print(f"Wrote {arguments.directory}. Push it to GitHub; its README.md says how to submit to it and maintain it.")


def run_build(arguments: Namespace) -> None:
    from tad_eval.benchmarks.builder import build_question_sets

    question_counts = build_question_sets(arguments.labels, arguments.output, arguments.seed, arguments.audio_dir)
    for file, question_count in question_counts.items():
        print(f"{question_count:,} questions: --tasks audio_yesno --metadata questions={file}")


def run_audit(arguments: Namespace) -> None:
    from tad_eval.benchmarks.audit import audit_questions
    from tad_eval.harness.loading import load_benchmarks

    task_name = arguments.task
    metadata = _parse_options(arguments.metadata)
    if Path(arguments.task).suffix or "/" in arguments.task:  # a question file
        task_name = "audio_yesno"
        metadata["questions"] = arguments.task
    benchmarks = load_benchmarks(task_name, metadata, arguments.include_path)
    audits = [audit_questions(benchmark.questions) for benchmark in benchmarks.values()]
    headings = dict.fromkeys(heading for audit in audits for heading in audit)
    rows = [[heading, *(audit.get(heading, "–") for audit in audits)] for heading in headings]
    print(tabulate(rows, ["", *benchmarks], disable_numparse=True))
