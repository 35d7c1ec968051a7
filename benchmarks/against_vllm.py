"""Times the `lm_eval` command and `tad-eval compare` beside vLLM, on the same rows and dtype.

python benchmarks/against_vllm.py MODEL DATA --peer 'VLLM_PYTHON time_vllm.py' --work popular:bfloat16,popular:float32

The peer is run as `PEER MODEL QUESTIONS.jsonl DTYPE [TOKENS]`. It asks each question with its clip and with silence,
for one token or for TOKENS on every fifth row, and ends its output with `(SECONDS s)`, start-up not counted.
The start-up time of a tad-eval command is its time on one row.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from interfaces import BIN_DIRECTORY
from safetensors.torch import load_file, save_file

from tad_eval.backends.local import LocalBackend
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.harness.instances import get_request
from tad_eval.harness.loading import build_instances, load_tasks
from tad_eval.paths import TASKS_DIRECTORY

_LONG_MAX_TOKENS = 256
_FREE_TEXT_TASKS = {"mmau": "mmau_test_mini", "captions": "audiocaps_hall_captions"}
# The peer rounds its logits to the model's dtype.
_MAX_MARGIN_GAPS = {"float32": 0.005, "bfloat16": 0.75}


def run_command(*command: object) -> str:
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr[-2000:])
    return process.stdout


def time_command(*command: object) -> float:
    start_time = time.perf_counter()
    run_command(*command)
    return time.perf_counter() - start_time


def write_json_lines(file: Path, rows: list[dict]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def load_rows(task: str, render_prompts: bool = False) -> list[dict]:
    return [
        {
            "audio": str(get_request(instance).clip.source),
            "question": instance.args[0] if render_prompts else instance.doc["question"],
            "answer": instance.doc["label"],
        }
        for instance in build_instances(load_tasks([task], {}))
    ]


def copy_without_eos(model: Path, directory: Path) -> Path:
    """Copy the checkpoint `model` with neutral weights for its EOS tokens, so that responses reach `max_tokens`."""
    backend = LocalBackend({"pretrained": model})
    weights = load_file(shutil.copytree(model, directory) / "model.safetensors")
    (head,) = (tensor for name, tensor in weights.items() if name.endswith("lm_head.weight"))
    # The mean row gives an average logit in any context.
    head[sorted(backend.prompt_builder.get_eos_token_ids(backend.model))] = head.mean(dim=0)
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


def write_mixed_tasks(rows: list[dict], directory: Path) -> str:
    """Write two tasks and return their names: `long` has every fifth row and never stops early, `short` the rest."""
    directory.mkdir()
    for name, task_rows in {"long": rows[::5], "short": [row for index, row in enumerate(rows) if index % 5]}.items():
        config = {
            "include": str(TASKS_DIRECTORY / "audio_yesno.yaml"),
            "task": name,
            "metadata": {"questions": str(write_json_lines(directory / f"{name}.jsonl", task_rows))},
            "generation_kwargs": {"until": [], "max_gen_toks": _LONG_MAX_TOKENS, "stop_at_answer": name == "short"},
        }
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return "short,long"


def write_instructed_task(task: str, max_tokens: int, directory: Path) -> str:
    """Write `task` with `max_tokens` and the instruction that the peer prepends, and return its new name."""
    directory.mkdir()
    task_prompt = load_tasks([task], {}, with_audio=False)["tasks"][task].metadata.prompt
    config = {"include": f"{task}.yaml", "task": "instructed", "generation_kwargs": {"max_gen_toks": max_tokens}}
    config["doc_to_text"] = PromptTemplate("paper").source.replace("{{ question }}", task_prompt)
    (directory / "instructed.yaml").write_text(yaml.safe_dump(config))
    return "instructed"


def measure_round(options: argparse.Namespace, name: str, dtype: str, length: str, directory: Path) -> dict[str, float]:
    """Return the seconds of `lm_eval`, `compare` and vLLM on the workload `name:dtype:length`."""
    model = options.model
    task_flags = ["--include_path", directory / "tasks"] if length else []
    if name in _FREE_TEXT_TASKS:
        rows = load_rows(_FREE_TEXT_TASKS[name], render_prompts=True)
        max_tokens = int(length)
        tasks = write_instructed_task(_FREE_TEXT_TASKS[name], max_tokens, directory / "tasks")
        # The peer decodes `max_tokens` for every fifth row, and runs a repeated row only once.
        peer_rows = [peer_row for row in rows for peer_row in (row, *[rows[0]] * 4)]
    else:
        peer_rows = rows = load_rows(f"audiocaps_hall_{name}")
        max_tokens = _LONG_MAX_TOKENS if length else 1
        tasks = write_mixed_tasks(rows, directory / "tasks") if length else f"audiocaps_hall_{name}"
    if length:
        model = copy_without_eos(model, directory / "no_eos")
    commands = {
        "lm_eval": [
            *(BIN_DIRECTORY / "lm_eval", "--model", "tad", "--model_args", f"pretrained={model},dtype={dtype}"),
            *("--tasks", tasks, *task_flags, "--log_samples", "--output_path"),
        ],
        "compare": [
            *(BIN_DIRECTORY / "tad-eval", "compare", "--model", f"{model},dtype={dtype}", "--methods", "tad:1"),
            *("--tasks", tasks, *task_flags, "--output"),
        ],
    }
    startup_flags = ["--limit", 1, "--gen_kwargs", "max_gen_toks=1"]
    seconds = {
        interface: time_command(*command, directory / interface)
        - time_command(*command, directory / f"{interface}-start", *startup_flags)
        for interface, command in commands.items()
    }

    if not length:  # the peer reports how far its own margins are from these
        (samples_file,) = (directory / "lm_eval").rglob("samples_*")
        for row, line in zip(rows, samples_file.read_text().splitlines(), strict=True):
            row["margin_audio"] = json.loads(line)["evidence"]["margin_audio"]
    questions = write_json_lines(directory / "questions.jsonl", peer_rows)
    peer_output = run_command(*shlex.split(options.peer), options.model, questions, dtype, max_tokens)
    if not length and not float(re.findall(r"margin gap (\S+)", peer_output)[-1]) <= _MAX_MARGIN_GAPS[dtype]:
        sys.exit(f"The two engines do not give the same answers. vLLM: {peer_output.splitlines()[-2]}")
    seconds["vLLM"] = float(re.findall(r"\(([\d.]+) s\)", peer_output)[-1])
    times = ", ".join(f"{name} {value:.1f} s" for name, value in seconds.items())
    print(f"  {len(rows):,} rows: {times}. vLLM: {peer_output.splitlines()[-2]}", flush=True)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=lambda path: Path(path).resolve())
    parser.add_argument("data", type=Path, help="a directory with local copies of the Hub's data sets")
    parser.add_argument("--peer", required=True)
    parser.add_argument(
        "--work", default="popular:bfloat16", help="SPLIT:DTYPE[:long], or mmau or captions:DTYPE:TOKENS; with commas"
    )
    parser.add_argument("--rounds", type=int, default=3, help="the engines alternate, since a machine's speed drifts")
    options = parser.parse_args()
    os.chdir(options.data)
    for workload in options.work.split(","):
        name, dtype, length = f"{workload}:".split(":")[:3]
        print(workload, flush=True)
        rounds = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as temporary_directory:
                rounds.append(measure_round(options, name, dtype, length, Path(temporary_directory)))
        for interface in ("lm_eval", "compare"):
            speedup = statistics.median(seconds["vLLM"] / seconds[interface] for seconds in rounds)
            print(f"  {interface}: {speedup:.2f} times vLLM")
