"""Times the commands and Python calls at the size of one AudioCaps split, and at ten times that.

python benchmarks/scale.py [TIMES ...]

The model is tiny and the clips are short, so that the time is the overhead of tad-eval, start-up included.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from interfaces import BIN_DIRECTORY, time_command
from random_models import save_negligible_checkpoint

from tad_eval.audio.synthesis import SAMPLING_RATE

_BASE_CLIP_COUNT = 957
_QUESTIONS_PER_CLIP = 32
_SOUND_COUNT = 300
_FUNCTION_SOURCE = """
def answer(waveform, sampling_rate, prompt):
    return "Yes", float(waveform[0]), 0.0
"""


def write_questions(directory: Path, clip_count: int) -> Path:
    rng = np.random.default_rng(0)
    lines = []
    for clip in range(clip_count):
        soundfile.write(directory / f"{clip}.wav", rng.normal(0, 0.1, SAMPLING_RATE), SAMPLING_RATE)
        for index, sound in enumerate(rng.choice(_SOUND_COUNT, _QUESTIONS_PER_CLIP, replace=False)):
            row = {"audio": f"{clip}.wav", "question": f"Is sound {sound} there?", "object": f"sound {sound}"}
            lines.append(json.dumps(row | {"answer": "no" if index % 2 else "yes"}))
    (directory / "questions.jsonl").write_text("\n".join(lines))
    return directory / "questions.jsonl"


def measure_commands(directory: Path, clip_count: int) -> None:
    checkpoint = directory / "checkpoint"
    run_directory = directory / "runs"
    function_file = directory / "function.py"
    save_negligible_checkpoint(checkpoint)
    function_file.write_text(_FUNCTION_SOURCE)
    questions = write_questions(directory, clip_count)
    task = ["--tasks", "audio_yesno", "--metadata", f"questions={questions}", "--gen_kwargs", "max_gen_toks=1"]

    lm_eval = [BIN_DIRECTORY / "lm_eval", "--model", "tad", "--model_args", f"pretrained={checkpoint}", *task]
    time_command("lm_eval --log_samples", *lm_eval, "--log_samples", "--output_path", directory / "lm_eval")
    compare = [BIN_DIRECTORY / "tad-eval", "compare", "--model", checkpoint, *task, "--output", run_directory]
    time_command("compare, five settings and the report", *compare)
    time_command("the same again, from its cache", *compare)
    time_command("tune", BIN_DIRECTORY / "tad-eval", "tune", run_directory, "--output", directory / "tune")
    calls = {
        "compare() of a function": f"compare(['{function_file}:answer'], ['audio_yesno'], '{directory}/function', "
        f"['tad:1'], questions=['{questions}'])",
        "load_results()": f"load_results('{run_directory}')",
        "paired_test()": f"paired_test('{run_directory},method=tad:1', '{run_directory},method=default')",
    }
    for title, call in calls.items():
        time_command(title, sys.executable, "-c", f"import tad_eval; tad_eval.{call}")


if __name__ == "__main__":
    for factor in map(int, sys.argv[1:] or (1, 10)):
        clip_count = factor * _BASE_CLIP_COUNT
        print(f"{clip_count * _QUESTIONS_PER_CLIP:,} questions on {clip_count:,} clips", flush=True)
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_commands(Path(temporary_directory), clip_count)
