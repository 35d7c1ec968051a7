"""HalluAudio and MMSU on generated files with their columns, from loading to the report and the bundle."""

import json
import re

import pandas as pd
import pytest
from support import create_waveform, get_scores, run_cli, run_lm_eval

from tad_eval import TadError, compare
from tad_eval.audio.references import encode_wav
from tad_eval.harness.loading import load_tasks
from tad_eval.reports.report import Report
from tad_eval.storage.reader import find_runs

MMSU_FILE = "ddwang2000/MMSU/data/train-00000-of-00001.parquet"
PRESENT_FILE = "zhaozhao09/HalluAudio/sound_subset/present_sound/data.parquet"
ABSENT_FILE = "zhaozhao09/HalluAudio/sound_subset/mismatch_query/data.parquet"
# The category, options, answer and response of each question.
MMSU_ROWS = [
    ("Perception", ["dog", "rain", "bell", "wind"], "rain", "B"),
    ("Perception", ["dog", "rain", "bell", "wind"], "bell", "Answer: C"),
    ("Perception", ["dog", "rain", None, None], "dog", "dog"),
    ("Reasoning", ["dog", "rain", "", ""], "rain", "The answer is B."),
    ("Reasoning", ["dog", "rain", "bell", "wind"], "dog", "I wonder"),
    ("Reasoning", ["dog", "rain", "bell", "wind"], "snow", "A"),
]
# The label and response for each sound.
PRESENCE_ROWS = {
    "dog": ("Yes", "Yes."),
    "rain": ("Yes", "No."),
    "bell": ("No", "Yes, there is a noise."),
    "wind": ("No", "No."),
    "drum": ("No", "Yes, it is, and a piano."),
}


def create_audio_cell(seed, path):
    return {"bytes": encode_wav(create_waveform(seed=seed), 16_000), "path": path}


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    tables = {MMSU_FILE: [], PRESENT_FILE: [], ABSENT_FILE: []}
    for index, (category, options, answer, _) in enumerate(MMSU_ROWS):
        row = {"id": f"q{index}", "audio": create_audio_cell(index, f"q{index}.wav"), "question": f"Which is {index}?"}
        row |= {f"choice_{letter}": option for letter, option in zip("abcd", options, strict=True)}
        row |= {"answer_gt": answer, "task_name": "sounds", "category": category, "sub-category": "Linguistics"}
        tables[MMSU_FILE].append(row)
    for index, (sound, (label, _)) in enumerate(PRESENCE_ROWS.items()):
        row = {"audio": create_audio_cell(index, None), "prompt": f'Does the recording contain a "{sound}" sound?'}
        tables[PRESENT_FILE if label == "Yes" else ABSENT_FILE].append(row | {"reference": label, "subset": label})
    tables["zhaozhao09/HalluAudio/music_subset/other/data.parquet"] = [{"Question": "How many?", "Answer": 2}]
    for path, rows in tables.items():
        (tmp_path / path).parent.mkdir(parents=True)
        pd.DataFrame(rows).to_parquet(tmp_path / path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def answer_from_table(waveform, sampling_rate, prompt):
    if match := re.search(r"Which is (\d)", prompt):
        return MMSU_ROWS[int(match[1])][3]
    return PRESENCE_ROWS[prompt.split('"')[1]][1]


def run_task(task):
    return run_lm_eval({"function": answer_from_table, "method": "default"}, [task])


def test_mmsu_acc_follows_the_letter_rule(hub_directory):
    results = run_task("mmsu")
    expected = {"acc": 2 / 4, "acc_chosen": 4 / 6, "excluded": 2 / 6, "acc_perception": 1 / 2}
    expected |= {"acc_chosen_perception": 1, "acc_chosen_reasoning": 1 / 3}
    assert {name: get_scores(results, "mmsu")[name] for name in expected} == pytest.approx(expected)
    samples = results["samples"]["mmsu"]
    assert [sample["acc"] for sample in samples] == [1, 0, None, 1, None, 0]
    assert samples[2]["arguments"][0][0].endswith("or D.\n\nQuestion: Which is 2?\n\nA. dog\nB. rain")
    by_category = results["configs"]["mmsu"]["metadata"]["tad_eval"]["by_part"]["category"]
    assert by_category["Perception"] == {"questions": 3, "acc": 0.5, "acc_chosen": 1}


def test_halluaudio_acc_follows_the_substring_rule(hub_directory):
    results = run_task("halluaudio_presence")
    expected = {"acc": 4 / 5, "acc_chosen": 2 / 5, "hallucination_rate": 2 / 3, "miss_rate": 1 / 2}
    assert {name: get_scores(results, "halluaudio_presence")[name] for name in expected} == pytest.approx(expected)
    samples = results["samples"]["halluaudio_presence"]
    assert [(sample["acc"], sample["acc_chosen"]) for sample in samples] == [(1, 1), (0, 0), (1, 0), (1, 1), (1, 0)]
    assert [sample["doc"]["object"] for sample in samples] == list(PRESENCE_ROWS)
    prompt, generation_kwargs, _ = samples[0]["arguments"][0]
    assert (prompt, generation_kwargs["stop_at_answer"]) == ('Does the recording contain a "dog" sound?', False)


@pytest.mark.parametrize(
    ("task", "files", "column"),
    [
        ("mmsu", [MMSU_FILE], "choice_c"),
        ("mmsu", [MMSU_FILE], "sub-category"),
        ("halluaudio_presence", [PRESENT_FILE, ABSENT_FILE], "reference"),
        ("halluaudio_presence", [ABSENT_FILE], "reference"),
    ],
)
def test_a_missing_column_is_named(task, files, column, hub_directory):
    for file in files:
        pd.read_parquet(file).rename(columns={column: "renamed"}).to_parquet(file)
    with pytest.raises(TadError, match=column):
        load_tasks([task], {})


def test_a_forced_choice_is_scored_by_its_letter(hub_directory):
    def prefer_second_option(waveform, sampling_rate, prompt):
        return "B", {letter: float(letter == "B") for letter in "ABCD" if f"\n{letter}. " in prompt}

    scores = get_scores(run_lm_eval({"function": prefer_second_option, "method": "aad"}, ["mmsu"]), "mmsu")
    assert (scores["acc"], scores["acc_chosen"], scores["excluded"]) == pytest.approx((2 / 6, 2 / 6, 0))


@pytest.mark.slow
def test_ranked_options_are_scored_by_their_letters(hub_directory, tiny_checkpoint):
    results = run_lm_eval(
        {"pretrained": tiny_checkpoint, "method": "default"}, ["mmsu"], {"output_type": "multiple_choice"}
    )
    scores = get_scores(results, "mmsu")
    assert (scores["acc"], scores["excluded"]) == (scores["acc_chosen"], 0)


@pytest.mark.slow
def test_reports_and_verify_apply_the_official_rules(hub_directory, capsys):
    tasks = ["mmsu", "halluaudio_presence"]
    (outcome,) = compare([{"function": answer_from_table, "name": "model"}], tasks, "results", ["default"])
    assert outcome.error is None
    scores = {
        (leaderboard.task, entry.setting): [entry.scores[name].value for name in ("acc", "acc_chosen")]
        for leaderboard in Report(find_runs([hub_directory / "results"])).leaderboards
        for entry in (*leaderboard.entries, *leaderboard.baselines)
    }
    assert scores["mmsu", "default"] == pytest.approx([2 / 4, 4 / 6])
    assert scores["mmsu", "first option"] == pytest.approx([2 / 6, 2 / 6])
    assert scores["halluaudio_presence", "default"] == pytest.approx([4 / 5, 2 / 5])
    assert scores["halluaudio_presence", "always No"] == pytest.approx([3 / 5, 3 / 5])
    assert run_cli("report", "results", "--output", "report") == 0
    assert run_cli("submit", "results/model", "--name", "lab/model", "--output", "bundle") == 0
    assert run_cli("verify", "bundle") == 0

    for file in (hub_directory / "bundle").glob("results_*.json"):
        results = json.loads(file.read_text())
        for config in results["configs"].values():
            del config["metadata"]["tad_eval"]["official_rule"]
        file.write_text(json.dumps(results))
    assert run_cli("verify", "bundle") != 0
    output = "".join(capsys.readouterr())
    assert all(f"{task}, default: its task metadata is altered: official_rule" in output for task in tasks)


@pytest.mark.slow
def test_a_model_that_never_gives_a_letter_has_no_official_accuracy(hub_directory):
    compare([{"function": lambda *arguments: "dog", "name": "model"}], ["mmsu"], "results", ["default"])
    (file,) = (hub_directory / "results/model/default").glob("results_*.json")
    scores = get_scores(json.loads(file.read_text()), "mmsu")
    assert (scores["acc"], scores["excluded"], scores["acc_chosen"]) == ("N/A", 1, pytest.approx(2 / 6))
    assert run_cli("report", "results", "--output", "report") == 0


@pytest.mark.parametrize(("task", "rule"), [("mmar", "letter"), ("mmsu", "substring"), ("clotho_aqa", "word")])
def test_an_inapplicable_official_rule_is_refused(task, rule, tmp_path):
    (tmp_path / "variant.yaml").write_text(f"include: {task}.yaml\ntask: variant\nofficial_rule: {rule}\n")
    with pytest.raises(TadError, match=f"official_rule='{rule}' is invalid"):
        load_tasks(["variant"], {}, str(tmp_path))
