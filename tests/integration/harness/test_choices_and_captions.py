"""Multiple-choice and caption tasks, on every backend and through every command."""

import json
import re

import numpy as np
import pytest
import soundfile
from stub_server import run_stub_server
from support import get_scores, run_cli, run_lm_eval, write_json_lines
from unit_support import read_json_lines

from tad_eval import TadError, compare, load_results
from tad_eval.commands.score import score_response_file
from tad_eval.harness.loading import load_tasks
from tad_eval.reports.report import Report
from tad_eval.storage.reader import find_runs

TASKS = ["mmau_test_mini", "mmar", "sakura", "audiocaps_hall_captions"]
GEN_KWARGS = {"max_gen_toks": 3}


def choose_first_option(waveform, sampling_rate, prompt):
    return "A"


def answer_correctly(waveform, sampling_rate, prompt):
    """In `small_hub`, the wrong options are always rain and wind."""
    if not waveform.any():
        return "rain"
    return re.search("siren|bell|beep|knock|drum|buzzer|$", prompt)[0] or "A man talks, but there is no dog."


def test_every_choice_and_caption_task_runs_through_lm_eval(in_small_hub):
    results = run_lm_eval({"function": answer_correctly, "method": "default"}, TASKS)
    actual = {task: get_scores(results, task) for task in results["results"]}
    assert actual.pop("audiocaps_hall_captions").items() >= {"absent_share": 0, "coverage": 0, "words": 8}.items()
    assert actual.pop("sakura") == {} and len(actual) == 12
    assert {scores["acc"] for scores in actual.values()} == {1}
    assert actual["mmar"].items() >= {"acc_chosen": 1, "acc_sound": 1, "first_option": 2 / 6, "unanswered": 0}.items()
    assert "acc_chosen" not in actual["sakura_animal_multi"]
    prompt = results["samples"]["mmau_test_mini"][0]["arguments"][0][0]
    assert "\nsiren\nrain\nwind\n" in prompt and len(results["samples"]["audiocaps_hall_captions"]) == 30


def test_breakdowns_of_a_single_row_are_json_serializable(in_small_hub):
    results = run_lm_eval({"function": choose_first_option, "method": "default"}, ["mmar"], limit=1)
    breakdowns = json.loads(json.dumps(results["configs"]["mmar"]["metadata"]["tad_eval"]["by_part"]))
    assert breakdowns["modality"] == {"sound": {"questions": 1, "acc": 0, "acc_chosen": 1}}


def test_a_bare_letter_fails_the_word_rule_but_counts_in_acc_chosen(in_small_hub):
    actual = get_scores(
        run_lm_eval({"function": choose_first_option, "method": "default"}, ["mmar"], {"prompt": "letters"}), "mmar"
    )
    assert (actual["acc"], actual["acc_chosen"]) == (0, pytest.approx(1 / 3))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (choose_first_option, [1 / 4, 1 / 4, 0, 3 / 4]),
        (lambda *arguments: min(arguments[2].splitlines()[2:6]), [None, None, None, 0]),
    ],
    ids=["by position", "by text"],
)
def test_rotation_measures_position_bias(function, expected):
    results = run_lm_eval({"function": function, "method": "default"}, ["tad_demo_choice"], {"rotate": True})
    actual = get_scores(results, "tad_demo_choice")
    names = ("acc", "acc_rotated", "all_rotations", "position_bias")
    assert [actual[name] for name in names] == pytest.approx(
        [actual["acc"] if value is None else value for value in expected]
    )
    assert len(results["samples"]["tad_demo_choice"]) == 4 * 48


def test_rotation_needs_a_prompt_that_uses_choices(tmp_path):
    (tmp_path / "custom.yaml").write_text(
        "include: tad_demo_choice.yaml\ntask: custom\ndoc_to_text: '{{ question }}'\n"
    )
    with pytest.raises(TadError, match="rotate needs a prompt"):
        load_tasks(["custom"], {"rotate": True}, str(tmp_path))


def test_a_custom_choice_task_needs_only_a_yaml_file(questions, tmp_path):
    rows = [{"clip": "bell.wav", "ask": "Which?", "options": ["1", "bell", "0"], "truth": index} for index in (1, 2, 1)]
    (tmp_path / "custom.yaml").write_text(
        "task: custom\nclass: !function tad_eval.harness.task.ChoiceTask\ndataset_path: json\ntest_split: train\n"
        f"dataset_kwargs: {{data_files: {write_json_lines(tmp_path / 'rows.jsonl', rows)}}}\ndoc_to_audio: clip\n"
        "doc_to_text: '{{ ask }} {{ choices | join(\" or \") }}'\ndoc_to_choice: options\ndoc_to_target: truth\n"
    )
    results = run_lm_eval({"function": answer_correctly, "method": "default"}, ["custom"], include_path=str(tmp_path))
    assert get_scores(results, "custom")["acc"] == pytest.approx(2 / 3)


@pytest.fixture(scope="module")
def method_runs(tiny_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("method_runs")
    methods = ["default", "aad:1", "tad:1:tau=99", "acd", "calibrate", "avs"]
    models = [f"{tiny_checkpoint},engine={engine},name={engine}" for engine in ("shared", "plain")]
    tasks = ["tad_demo_choice", "tad_demo_captions"]
    outcomes = compare(models, tasks, directory, methods, gen_kwargs=GEN_KWARGS, metadata={"clips": 2})
    assert [outcome.error for outcome in outcomes] == [None, None]
    return directory, load_results(directory).answers.groupby(["model", "method"])["response"].agg(list)


def test_every_method_gives_the_same_responses_on_both_engines(method_runs):
    directory, responses = method_runs
    assert responses["shared"].equals(responses["plain"]) and len(set(map(tuple, responses["shared"]))) >= 5
    assert {(run.name, run.metadata.engine) for run in find_runs([directory])} == {("shared",) * 2, ("plain",) * 2}


def test_tad_equals_aad_on_free_text_and_records_that_its_gate_is_not_applied(method_runs):
    directory, responses = method_runs
    assert responses["shared", "tad:1:tau=99"] == responses["shared", "aad:1"] != responses["shared", "default"]
    notes = {run.metadata.method: run.metadata.gate for run in find_runs([directory])}
    assert "not applied" in notes.pop("tad") and not any(notes.values())


def test_the_report_has_baselines_and_a_method_table(method_runs):
    report = Report(find_runs([method_runs[0]]))
    baselines = {
        leaderboard.task: [entry.setting for entry in leaderboard.baselines] for leaderboard in report.leaderboards
    }
    assert baselines["tad_demo_choice"] == ["chance", "first option", "silence", "silence"]
    assert baselines["tad_demo_captions"][0].startswith("always")
    (method_table,) = report.method_tables
    assert len(method_table.rows) == 10 and len(method_table.columns) == 4 and "no gate" in report.render_text()


def test_the_silence_baseline_equals_default_decoding_on_a_silent_clip(create_tiny_checkpoint, questions, tmp_path):
    soundfile.write(tmp_path / "zeros.wav", np.zeros(8000), 16_000)
    rows = [
        {"audio": name, "question": "Which?", "choices": "a|b", "answer": "a"} for name in ("bell.wav", "zeros.wav")
    ]
    files = [write_json_lines(tmp_path / "choices.jsonl", rows)]
    models = [create_tiny_checkpoint("qwen2_audio")]
    compare(models, ["audio_choice"], tmp_path / "out", ["default"], gen_kwargs=GEN_KWARGS, questions=files)
    responses = load_results(tmp_path / "out").answers.groupby("method")["response"].agg(list)
    assert responses["silence"] == [responses["default"][1]] * 2 != responses["default"]


def answer_with_logits(waveform, sampling_rate, prompt):
    """Prefer the first option, more strongly on silence."""
    if prompt.endswith("C. wind") or "Reply with one letter" in prompt:
        return "A", {"A": 1.0 if waveform.any() else 3.0, "B": 0.5, "C": 0.0}
    return "rain", 1.0, 0.0


def test_compare_skips_the_default_methods_that_a_function_has_no_logits_for(in_small_hub, tmp_path):
    (outcome,) = compare([answer_with_logits], ["mmar", "audiocaps_hall_captions", "clotho_aqa"], tmp_path)
    tasks_by_method = {method: set(json.loads(file.read_text())["results"]) for method, file in outcome.results.items()}
    assert (len(tasks_by_method["default"]), tasks_by_method["tad:1"], tasks_by_method["silence"]) == (
        3,
        {"mmar", "clotho_aqa"},
        {"mmar"},
    )
    answers = load_results(tmp_path).answers.query("task == 'mmar' and method == 'aad:1'")
    assert set(answers["answer"]) == {"B"}
    (failed_outcome,) = compare([answer_with_logits], ["audiocaps_hall_captions"], tmp_path, ["aad:1"])
    assert "aad:1" in failed_outcome.error and "Use method=default" in failed_outcome.error


def test_a_server_makes_a_forced_choice_among_the_letters(in_small_hub):
    pytest.importorskip("openai")
    with run_stub_server() as server:
        server.top_logprobs = {"A": -1.0, "B": -0.5, "C": -3.0, "No": -2.0}
        forced_results = run_lm_eval(server.arguments, ["mmar"], model="tad-server")
        assert "Reply with one letter only" in server.accepted_requests[-1][1]
        server.response_text = "It is the rain."
        default_results = run_lm_eval(server.arguments | {"method": "default"}, ["mmar"], model="tad-server")
    assert {sample["evidence"]["answer"] for sample in forced_results["samples"]["mmar"]} == {"B"}
    assert [sample["evidence"]["answer"] for sample in default_results["samples"]["mmar"]] == list("BAABAA")


def test_an_option_applies_only_to_tasks_of_its_answer_type(in_small_hub, tmp_path):
    tasks = ["clotho_aqa", "mmar", "audiocaps_hall_captions"]
    compare([choose_first_option], tasks, tmp_path, ["default"], prompts=["aad", "one_word", "letters"])
    runs = [run for run in find_runs([tmp_path]) if run.metadata.method == "default"]
    assert sorted((run.task[:4], run.results["configs"][run.task]["metadata"].get("prompt", "")) for run in runs) == [
        *[("audi", ""), ("clot", ""), ("clot", "aad"), ("clot", "one_word")],
        *[("mmar", ""), ("mmar", "letters")],
    ]
    for task, option in [
        ("mmar", {"prompt": "aad"}),
        ("mmar", {"unanswered": "drop"}),
        ("clotho_aqa", {"rotate": True}),
    ]:
        with pytest.raises(TadError, match="None of these tasks takes"):
            run_lm_eval({"function": choose_first_option, "method": "default"}, [task], option)


@pytest.mark.parametrize("task", ["mmau_test_mini", "sakura_single", "audiocaps_hall_captions"])
def test_export_score_submit_verify_and_report_accept_each_others_output(task, in_small_hub, tmp_path, capsys):
    assert run_cli("export", task, "--output", tmp_path / "export") == 0
    file = tmp_path / "export/questions.jsonl"
    write_json_lines(file, [row | {"response": "I hear a siren."} for row in read_json_lines(file)])
    assert run_cli("score", file, "--task", task, "--name", "lab/model", "--output", tmp_path / "runs") == 0
    assert run_cli("submit", tmp_path / "runs", "--output", tmp_path / "bundle", "--benchmark_id", "lab/set") == 0
    assert run_cli("verify", tmp_path / "bundle") == 0
    assert run_cli("report", tmp_path / "bundle", "--output", tmp_path / "page") == 0
    assert "verified" in capsys.readouterr().out.rpartition("Verification")[2]
    actual = load_results(tmp_path / "bundle")
    assert "not recorded" not in set(actual.scores["prompt"])
    assert actual.scores.query("metric in ('acc', 'coverage')")["value"].tolist()[0] == pytest.approx(1 / 6)


def test_captions_are_ranked_by_sound_f1(in_small_hub, tmp_path):
    sounds = ["siren", "bell", "beep", "knock", "drum", "buzzer"]
    models = {
        "correct": lambda sound: f"A {sound}, and no dog.",
        "hallucinating": lambda sound: f"A {sound} and a dog.",
        "all sounds": lambda sound: ", ".join(sounds),
        "no sounds": lambda sound: "It is an audio clip.",
    }
    for name, describe in models.items():
        rows = [{"entry_id": index, "response": describe(sounds[index // 5])} for index in range(30)]
        score_response_file(
            write_json_lines(tmp_path / "r.jsonl", rows), "audiocaps_hall_captions", name, tmp_path / "runs"
        )
    (leaderboard,) = Report(find_runs([tmp_path / "runs"])).leaderboards
    assert list(leaderboard.entries_by_model) == list(models)
    actual = {name: metric.value for name, metric in leaderboard.entries_by_model["hallucinating"][0].scores.items()}
    assert actual == pytest.approx(
        {"sound_f1": 2 / 3, "absent_share": 0.5, "any_absent": 1, "coverage": 1, "no_mention": 0, "words": 5}
    )
    # Of each clip's two human captions, one mentions its sound, and the other a man, whom nothing else mentions.
    human_baseline = leaderboard.baselines[0]
    assert human_baseline.setting == "human captions"
    assert human_baseline.scores["any_absent"].value == human_baseline.scores["coverage"].value == 0.5
    assert leaderboard.run.task_metadata.human["any_absent"] == 0.5
