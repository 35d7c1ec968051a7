"""Wall time and peak memory of the commands as users call them, start-up included."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import soundfile

from tad_eval.audio.synthesis import SAMPLING_RATE, synthesize_waveform
from tad_eval.commands.compare import compare

BIN_DIRECTORY = Path(sys.executable).parent


def _get_memory_bytes(pid: int) -> int:
    """Return the memory of process `pid` and its children, with shared pages counted once."""
    try:
        process = psutil.Process(pid)
        return sum(member.memory_full_info().pss for member in (process, *process.children(recursive=True)))
    except psutil.Error:
        return 0


def time_command(title: str, *command: object) -> None:
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        peak_bytes = 0
        while process.poll() is None:
            peak_bytes = max(peak_bytes, _get_memory_bytes(process.pid))
            time.sleep(0.25)
        log.seek(0)
        if process.returncode:
            sys.exit(log.read()[-2000:])
    print(f"{title}: {time.perf_counter() - start_time:.1f} s, peak {peak_bytes / 2**30:.2f} GiB", flush=True)


def _create_lm_eval_command(model: str, task: str, output_directory: str, *flags: object) -> list[object]:
    arguments = ["--model", "tad", "--model_args", f"pretrained={model}", "--tasks", task]
    return [BIN_DIRECTORY / "lm_eval", *arguments, "--log_samples", "--output_path", output_directory, *flags]


def measure_interfaces(model: str, task: str, limit: int | None) -> None:
    for row_count in (10, limit):
        flags = ["--limit", row_count] if row_count else []
        size = f"{row_count or 'all'} rows"
        with tempfile.TemporaryDirectory() as output_directory:
            time_command(f"lm_eval, {size}", *_create_lm_eval_command(model, task, f"{output_directory}/a", *flags))
            command = [BIN_DIRECTORY / "tad-eval", "compare", "--model", model, "--tasks", task]
            command += ["--output", f"{output_directory}/b", *flags]
            time_command(f"tad-eval compare (five settings, report), {size}", *command)
            time_command(f"the same again, from its cache, {size}", *command)
            call = f"tad_eval.compare([{model!r}], [{task!r}], {output_directory + '/c'!r}, limit={row_count})"
            time_command(
                f"tad_eval.compare() (five settings), {size}", sys.executable, "-c", f"import tad_eval; {call}"
            )


def measure_memory(model: str, task: str, row_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        for limit in (row_count // 10, row_count):
            time_command(f"lm_eval, {limit:,} rows", *_create_lm_eval_command(model, task, directory, "--limit", limit))
        waveform = synthesize_waveform(["siren"], 10, np.random.default_rng(0))
        soundfile.write(f"{directory}/clip.wav", waveform, SAMPLING_RATE)
        questions = (
            {"audio": "clip.wav", "question": f"Is sound {index} there?", "answer": "no"} for index in range(5000)
        )
        Path(directory, "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
        flags = ["--metadata", f"questions={directory}/questions.jsonl"]
        time_command("5,000 questions on one clip", *_create_lm_eval_command(model, "audio_yesno", directory, *flags))


def time_compare(arguments: dict[str, Any], task: str, limit: int | None) -> float:
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as output_directory:
        (outcome,) = compare([arguments], [task], output_directory, limit=limit)
        seconds = time.perf_counter() - start_time
    if outcome.error:
        sys.exit(outcome.error)
    print(f"compare, {task}, five settings, from loading the data to the written files: {seconds:.1f} s")
    return seconds
