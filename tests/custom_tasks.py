"""Writes task files on six synthetic clips, and runs models that are plain functions on them."""

import pandas as pd
import yaml
from support import run_cli, write_clip

import tad_eval

SOUNDS = ("siren", "bell", "beep", "knock", "drum", "buzzer")


def write_task(directory, class_name, rows, extra_yaml="", code="", name="mine"):
    """`rows` have the column `sound`, which names their clip. `code` becomes utils.py."""
    for sound in SOUNDS:
        write_clip(directory, sound)
    pd.DataFrame([row | {"audio": f"{row['sound']}.wav"} for row in rows]).to_csv(directory / "rows.csv", index=False)
    config = {"task": name, "dataset_path": "csv", "test_split": "test", "doc_to_audio": "audio"}
    config |= {"dataset_kwargs": {"data_files": {"test": str(directory / "rows.csv")}}, "doc_to_text": "question"}
    class_line = f"class: !function tad_eval.harness.task.{class_name}\n"
    (directory / f"{name}.yaml").write_text(class_line + yaml.safe_dump(config) + extra_yaml)
    (directory / "utils.py").write_text(code)


def create_yes_no_rows():
    """Each clip has a question about its own sound, and one about rain."""
    return [
        {"sound": sound, "question": f"Is there {subject} in clip {index}?", "answer": answer}
        for index, sound in enumerate(SOUNDS)
        for subject, answer in ((sound, "yes"), ("rain", "no"))
    ]


def run_models(directory, responders, tasks=("mine",), **options):
    """`responders` has a function from the prompt to the response for each model's name."""

    def create_model(respond):
        return lambda waveform, sampling_rate, prompt: respond(prompt)

    models = [{"function": create_model(respond), "name": name} for name, respond in responders.items()]
    outcomes = tad_eval.compare(models, tasks, directory / "out", ["default"], include_path=str(directory), **options)
    errors = [outcome.error for outcome in outcomes if outcome.error]
    assert not errors, errors
    return tad_eval.load_results(directory / "out")


def get_values(scores, metric, column="value"):
    return scores[scores["metric"] == metric].set_index("model")[column].to_dict()


def read_leaderboard(directory, runs="out"):
    assert run_cli("report", directory / runs, "--output", directory / "report") == 0
    return pd.read_csv(directory / "report/leaderboard.csv")
