"""`tad-eval tune`: sweeps a method's parameters over stored logits, and prints a command that confirms the best."""

import json
import shlex
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from tad_eval import custom_code
from tad_eval.answers.base import YES_NO
from tad_eval.audio.references import is_builtin_reference
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.errors import TadError, create_unknown_name_error
from tad_eval.methods.base import Method
from tad_eval.methods.registry import MethodRegistry, is_builtin
from tad_eval.methods.tad import TAD
from tad_eval.metrics.tuning import TAD_GRID, Grid, create_grid, sweep_parameters
from tad_eval.paths import sanitize_file_name
from tad_eval.redaction import redact_url
from tad_eval.reports.leaderboard.selection import get_perturbation_name, get_prompt_name
from tad_eval.reports.rendering import figures
from tad_eval.reports.rendering.tables import format_estimate, remove_control_characters
from tad_eval.storage.migrations import migrate_run
from tad_eval.storage.reader import Run, find_runs, validate_single_model


def tune_parameters(
    path: Path,
    output_directory: Path,
    seed: int = 0,
    method_file: Path | None = None,
    grid: Grid | None = None,
    tasks: Collection[str] = (),
) -> Iterator[str]:
    """Sweep the runs under `path`, write the heat maps to `output_directory`, and yield a summary of each sweep."""
    runs = _find_runs_with_logits(path, tasks)
    registry = MethodRegistry(method_file)
    # Runs with the same references log the same logits, so only the latest complete one is swept.
    sweeps = {}
    for run in sorted(runs, key=lambda run: (not run.is_partial, run.date)):
        if method := _create_initial_method(run, registry):
            inputs = (run.task, run.task_metadata.questions_fingerprint, get_prompt_name(run), run.protocol.label)
            sweeps[inputs, get_perturbation_name(run, runs), method.name, method.resolved_references] = run, method
    if not sweeps:
        raise TadError(f"No run in {path} has the current references of {method_file or 'a built-in method'}.")

    stem_counts = Counter[str]()
    for run, method in sweeps.values():
        stem = sanitize_file_name(f"tune-{run.task}-{run.reference if is_builtin(type(method)) else method.name}")
        stem_counts[stem] += 1
        suffix = f"-{stem_counts[stem]}" if stem_counts[stem] > 1 else ""
        yield _sweep_run(run, method, grid or {}, seed, output_directory / f"{stem}{suffix}", method_file)
    custom_names = ", ".join(sorted({str(run.metadata.method) for run in runs if run.metadata.method_source}))
    if custom_names and not method_file:
        yield f"To sweep the parameters of {remove_control_characters(custom_names)}, add --method_file FILE."


def _find_runs_with_logits(path: Path, tasks: Collection[str]) -> list[Run]:
    runs = [
        run
        for run in validate_single_model(find_runs([path]))
        if run.answer_type == YES_NO and not run.is_imported and (run.is_forced_choice or not run.is_black_box)
    ]
    available_tasks = {run.task for run in runs}
    if unknown_tasks := set(tasks) - available_tasks:
        raise create_unknown_name_error("yes/no task among these runs:", min(unknown_tasks), available_tasks)
    if not runs:
        raise TadError(f"Tuning needs the token logits of a yes/no task, which no run in {path} has.")
    return [run for run in runs if run.task in tasks or not tasks]


def _has_comparable_source(run: Run) -> bool:
    """Up to `answering_version` 2, `method_source` was a hash of bytecode, which can no longer be computed."""
    return run.metadata.answering_version > 2


def _create_initial_method(run: Run, registry: MethodRegistry) -> Method | None:
    """Return the run's custom method if `registry` has any, or else the paper's TAD. None if `run` cannot be swept."""
    if not registry.custom_classes:
        arguments = {"reference": run.reference, "seed": run.metadata.get_parameter("seed", 0)}
        return TAD.from_arguments(arguments) if is_builtin_reference(run.reference) else None
    method_class = registry.method_classes.get(str(run.metadata.method))
    if method_class is None or method_class not in registry.custom_classes:
        return None
    method = method_class.from_arguments(run.metadata.to_dict())
    # An edited formula can be swept over the same logits, but different references cannot.
    if run.metadata.method_source != custom_code.compute_version(method_class):
        if [reference.name for reference in method.resolved_references] != run.metadata.references:
            return None
        if any(reference.function for reference in method.resolved_references) and _has_comparable_source(run):
            return None
    return method


def _sweep_run(run: Run, initial: Method, user_grid: Grid, seed: int, stem: Path, method_file: Path | None) -> str:
    """Sweep the parameters of `initial`, write the heat maps to `stem`.*, and return the summary."""
    grid = create_grid(initial, {**TAD_GRID, **user_grid} if is_builtin(type(initial)) else user_grid)
    sweep = sweep_parameters(migrate_run(run).read_rows(with_logits=True), initial, grid, seed)
    best_values = {name: getattr(sweep.best_method, name) for name in grid}
    stem.parent.mkdir(parents=True, exist_ok=True)
    images = figures.render_figure(partial(figures.draw_heat_maps, sweep.scores, grid, best_values))
    for extension, content in images.items():
        Path(f"{stem}.{extension}").write_bytes(content)
    initial_label = "the paper's setting" if is_builtin(type(initial)) else "the run's setting"
    task_label = f"{run.task} (partial)" if run.is_partial else run.task
    references = " and ".join(reference.name for reference in initial.resolved_references)
    parameters = ", ".join(f"{name}={figures.format_parameter_value(value)}" for name, value in best_values.items())
    protocol = f", protocol {run.protocol.full_label}" if run.protocol.model_fields_set else ""
    if perturbation := run.task_metadata.perturbation:
        protocol += f", perturbation {perturbation.label}"
    lines = [
        f"{run.name} on {task_label}, reference {references}, prompt {get_prompt_name(run)}{protocol}",
        f"  Best on {sweep.clip_counts[0]} clips: {parameters}",
        f"  Balanced accuracy on the other {sweep.clip_counts[1]} clips, with 95% intervals:",
        f"    {'the best setting':32}{format_estimate(sweep.held_out_scores['best'])}",
        f"    {initial_label:32}{format_estimate(sweep.held_out_scores['start'])}",
        f"    {'default decoding':32}{format_estimate(sweep.held_out_scores['default'])}",
        f"    {'gain over ' + initial_label:32}{format_estimate(sweep.gain_over_start, '+')}",
        f"  Heat maps: {stem}.png, .pdf and .svg",
        "  This is the first-step forced choice between Yes and No. Confirm it with a real run:",
        f"    {_format_lm_eval_command(run, sweep.best_method, method_file)}",
    ]
    if any(reference.function for reference in initial.resolved_references) and not _has_comparable_source(run):
        lines.insert(1, "  The run is from an earlier release, so its reference functions are matched by name.")
    return "\n".join(map(remove_control_characters, lines))


def _format_lm_eval_command(run: Run, method: Method, method_file: Path | None) -> str:
    """Return the command that repeats `run` with `method`."""
    stored_args = run.results["config"].get("model_args") or {"pretrained": run.metadata.name}
    if isinstance(stored_args, str):
        stored_args = dict(pair.partition("=")[::2] for pair in stored_args.split(","))
    method_keys = {"method", "method_file", *MethodRegistry().list_parameter_names(), *(run.metadata.parameters or ())}
    model_args = {name: value for name, value in stored_args.items() if name not in method_keys}
    if "base_url" in model_args:  # earlier releases recorded the whole URL
        model_args["base_url"] = redact_url(str(model_args["base_url"]))
    if method_file:
        model_args["method_file"] = method_file
    model_args["method"] = method.label
    harness_seed = run.protocol.sampling_seed or run.protocol.perturbation_seed or 0
    if harness_seed and not method.seed and any(ref.is_random for ref in method.resolved_references):
        model_args["seed"] = 0  # the label omits it, and --seed would replace it
    stored_options = run.results["configs"][run.task]["metadata"]
    task_options = {name: stored_options[name] for name in TaskOptions.model_fields if name in stored_options}
    command = ["lm_eval", "--model", "tad-server" if run.metadata.engine == "server" else "tad", "--tasks", run.task]
    for flag, arguments in {"--model_args": model_args, "--metadata": task_options}.items():
        if arguments:
            command += [flag, ",".join(f"{name}={value}" for name, value in arguments.items())]
    if gen_kwargs := run.results["config"].get("gen_kwargs"):
        # JSON is needed because `until` is a list.
        command += ["--gen_kwargs", gen_kwargs if isinstance(gen_kwargs, str) else json.dumps(gen_kwargs)]
    protocol = run.protocol
    if protocol.system_instruction:
        command += ["--system_instruction", protocol.system_instruction]
    if protocol.num_fewshot:
        command += ["--num_fewshot", str(protocol.num_fewshot)]
    if protocol.seed_label:
        # The seeds of `random`, numpy, torch and the examples. The first is also that of a method without its own.
        command += ["--seed", f"{harness_seed},1234,1234,{protocol.fewshot_seed or 0}"]
    return shlex.join(command)
