"""The host's time: wall seconds and bytes written by `compare` and `lm_eval` on the three AudioCaps splits.

python benchmarks/host_time.py --data DIR --model CHECKPOINT

If CHECKPOINT does not exist, a negligible model is written there first. The time is then that of the host alone, which
a GPU cannot shorten. Start-up is included, and the data sets' one-time conversion and validation are not.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_TASK = "audiocaps_hall"
_BIN_DIRECTORY = Path(sys.executable).parent
# Converts the data sets, and caches and validates their clips.
_WARM_UP_CODE = f"from tad_eval.harness import loading; loading.build_instances(loading.load_tasks([{_TASK!r}], {{}}))"


def write_negligible_checkpoint(directory: Path) -> None:
    """Its vocabulary has only the task's words."""
    from random_models import save_negligible_checkpoint, train_tokenizer

    from tad_eval.harness.loading import build_instances, load_tasks

    prompts = {instance.args[0] for instance in build_instances(load_tasks([_TASK], {}, with_audio=False))}
    save_negligible_checkpoint(directory, train_tokenizer(sorted(prompts)))


def create_commands(model: Path) -> dict[str, list[object]]:
    """Return each command by name. Its last argument is the option that takes the output directory."""
    compare = [_BIN_DIRECTORY / "tad-eval", "compare", "--model", model, "--tasks", _TASK]
    lm_eval = [_BIN_DIRECTORY / "lm_eval", "--model", "tad", "--model_args", f"pretrained={model}", "--tasks", _TASK]
    return {
        "compare": [*compare, "--output"],
        "compare_samples": [*compare, "--log_samples", "--output"],
        "lm_eval": [*lm_eval, "--output_path"],
        "lm_eval_samples": [*lm_eval, "--log_samples", "--output_path"],
    }


def measure_command(command: list[object], limit: int | None) -> tuple[float, int]:
    """Return the wall seconds of `command`, and the size in bytes of its output directory."""
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = [*command, output_directory, *(["--limit", limit] if limit else [])]
        start_time = time.perf_counter()
        process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            sys.exit(process.stderr[-2000:])
        return seconds, sum(file.stat().st_size for file in Path(output_directory).rglob("*") if file.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default=".", help="a directory with local copies of the Hub's data sets")
    parser.add_argument("--model", type=lambda path: Path(path).resolve(), required=True, metavar="CHECKPOINT")
    parser.add_argument("--only", default="compare,lm_eval_samples", help="also: compare_samples, lm_eval")
    parser.add_argument("--limit", type=int, help="rows of each task")
    options = parser.parse_args()
    os.chdir(options.data)
    if not options.model.exists():
        write_negligible_checkpoint(options.model)
    commands = create_commands(options.model)
    subprocess.run([sys.executable, "-c", _WARM_UP_CODE], check=True)
    for name in options.only.split(","):
        seconds, byte_count = measure_command(commands[name], options.limit)
        print(f"{name}: {seconds:.1f} s, {byte_count / 1e6:,.0f} MB written", flush=True)


if __name__ == "__main__":
    main()
