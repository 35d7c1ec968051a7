"""System prompts, examples, several clips, sampling and log-likelihood, from task files to results."""

import json
import sys
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import soundfile
import yaml
from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks._index import TaskIndex
from support import create_waveform, get_scores, parse_method, run_cli, run_lm_eval, write_json_lines

from tad_eval import TADLM, TadError, compare, load_results, paired_test
from tad_eval.audio.clip import Clip
from tad_eval.audio.references import encode_wav
from tad_eval.backends.generation import generate_responses
from tad_eval.engine.request import Context, Request, Response, Sampling, SamplingParams
from tad_eval.harness.instances import create_outputs, create_sampling_params, get_request, list_requests
from tad_eval.harness.loading import build_instances, load_tasks
from tad_eval.reports.report import Report
from tad_eval.storage.reader import find_runs

SOUNDS = ("siren", "bell", "beep", "knock")
BASE = {
    "task": "custom",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "test.jsonl", "train": "train.jsonl"}},
    "test_split": "test",
    "doc_to_audio": "file",
    "doc_to_text": "Q: {{question}}",
    "doc_to_target": "label",
}
CHOICE_KEYS = {"doc_to_choice": "options", "doc_to_target": "index", "output_type": "multiple_choice"}
SAMPLING = {"do_sample": True, "temperature": 2.0, "max_gen_toks": 2}
VOTE_FILTER = [{"name": "vote", "filter": [{"function": "majority_vote"}, {"function": "take_first"}]}]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Each clip has two test rows. The training rows are about a copy of the first clip, and about two new clips."""
    monkeypatch.chdir(tmp_path)
    Path("tasks").mkdir()
    for name, sound in {**{sound: sound for sound in (*SOUNDS, "drum", "buzzer")}, "copy": "siren"}.items():
        soundfile.write(f"{name}.wav", create_waveform(sound), 16_000)
    for split, names in {"test": SOUNDS * 2, "train": ("copy", "drum", "buzzer")}.items():
        rows = [
            {"file": f"{name}.wav", "other": f"{SOUNDS[index % 4 ^ 1]}.wav", "question": f"{split} {index}?"}
            | {"label": ("yes", "no")[index % 3 % 2], "options": ["a dog", "rain", "A"], "index": index % 3}
            for index, name in enumerate(names)
        ]
        write_json_lines(Path(f"{split}.jsonl"), rows)


def write_task(class_name="YesNoTask", **keys):
    class_line = f"class: !function tad_eval.harness.task.{class_name}\n" if class_name else ""
    config = BASE | keys
    Path(f"tasks/{config['task']}.yaml").write_text(class_line + yaml.safe_dump(config))


def build_task(name="custom", metadata=None, **options):
    task_dict = load_tasks([name], metadata or {}, "tasks" if Path("tasks").is_dir() else None)
    build_instances(task_dict, **options)
    return task_dict["tasks"][name]


def list_examples(instance):
    return [(example.clips[0].name, example.prompt, example.response) for example in instance.request.context.examples]


def get_protocol(results, task="custom"):
    return results["configs"][task]["metadata"]["tad_eval"].get("protocol")


def echo_inputs(waveform, sampling_rate, prompt, system_prompt=None, examples=(), further_waveforms=()):
    shown = [(len(waveforms), text, response) for waveforms, text, response in examples]
    return "Yes " + json.dumps([system_prompt, shown, len(further_waveforms), prompt])


def copy_first_example(waveform, sampling_rate, prompt, system_prompt=None, examples=()):
    margin = 1 if examples and examples[0][2] == "Yes" else -1
    return "Yes" if margin > 0 else "No", margin + float(waveform.std()), 0.0


def evaluate(model_args=None, **options):
    return run_lm_eval(
        model_args or {"function": echo_inputs, "method": "default"}, ["custom"], include_path="tasks", **options
    )


def get_inputs(results):
    return [json.loads(sample["resps"][0][0].removeprefix("Yes ")) for sample in results["samples"]["custom"]]


@pytest.mark.parametrize("class_name", ["YesNoTask", None])
@pytest.mark.parametrize("apply_chat_template", [False, True])
def test_the_model_receives_every_turn_and_clip(class_name, apply_chat_template):
    write_task(
        class_name,
        description="About {{file}}.",
        doc_to_audio=["file", "other"],
        fewshot_split="train",
        fewshot_config={"sampler": "first_n", "doc_to_target": "It is {{label}}."},
        metric_list=[{"metric": "exact_match"}],
    )
    results = evaluate(system_instruction="Be brief.", num_fewshot=1, apply_chat_template=apply_chat_template)
    inputs = get_inputs(results)
    # Only the third training row has neither the siren nor the bell.
    assert inputs[0] == ["Be brief.\n\nAbout siren.wav.", [[2, "Q: train 2?", "It is yes."]], 1, "Q: test 0?"]
    assert inputs[2][1] == [[2, "Q: train 0?", "It is yes."]]
    assert results["samples"]["custom"][0]["arguments"][0][2]["system_prompt"] == inputs[0][0]


def test_a_standard_run_records_no_protocol():
    write_task(fewshot_split="train")
    results = evaluate(random_seed=3, fewshot_random_seed=3)
    assert get_protocol(results) is None and get_inputs(results)[0] == [None, [], 0, "Q: test 0?"]


def test_examples_equal_those_of_a_plain_task_and_follow_the_seed():
    def draw_examples(class_name, seed):
        write_task(class_name, fewshot_split="train", metric_list=[{"metric": "exact_match"}])
        results = evaluate(num_fewshot=2, fewshot_random_seed=seed)
        return [[text for _, text, _ in examples] for _, examples, *_ in get_inputs(results)]

    assert draw_examples("YesNoTask", 1) == draw_examples(None, 1) != draw_examples("YesNoTask", 2)


def test_examples_do_not_depend_on_the_selected_rows():
    write_task()
    complete = build_task(num_fewshot=2).instances
    selected = build_task(num_fewshot=2, sample_indices={"custom": [6, 3]}).instances
    assert list(map(list_examples, selected)) == [list_examples(complete[6]), list_examples(complete[3])]


def test_fixed_examples_on_popular_are_shared_and_correctly_labelled(in_small_hub):
    task = build_task("audiocaps_hall_popular", {"fewshot_sampler": "fixed"}, num_fewshot=2)
    requests = list(map(get_request, task.instances))
    ((shared, _),) = Counter(request.context for request in requests).most_common(1)
    shared_clips = {example.clips[0] for example in shared.examples}
    assert all((request.context == shared) == (request.clip not in shared_clips) for request in requests)
    assert task.metadata.protocol.full_label == "2-shot:fixed, seed 1234"

    task = build_task("audiocaps_hall_popular", {"fewshot_sampler": "first_n"}, num_fewshot=1)
    assert task.instances[-1].request.context.examples[0].prompt == task.instances[1].request.prompt
    assert task.metadata.protocol.fewshot_seed is None


def test_samples_name_files_or_the_tasks_own_clips():
    clip_name = build_task("tad_demo", limit=1).benchmark.questions[-1].audio
    samples = [
        {"audio": "drum.wav", "question": "Drum?", "label": True},
        {"audio": clip_name, "question": "Bell?", "label": "no"},
    ]
    config = {
        "include": "tad_demo.yaml",
        "task": "custom",
        "fewshot_config": {"sampler": "first_n", "samples": samples},
    }
    Path("tasks/custom.yaml").write_text(yaml.safe_dump(config | {"doc_to_text": "question", "num_fewshot": 2}))
    (instance,) = build_task(limit=1).instances
    assert list_examples(instance) == [("drum.wav", "Drum?", "Yes"), (clip_name, "Bell?", "No")]
    assert not any(clip.error for clip in instance.request.all_clips)


def test_choice_examples_follow_the_prompt_and_are_shared_by_rotations():
    write_task("ChoiceTask", **CHOICE_KEYS | {"output_type": None, "doc_to_text": None}, fewshot_split="train")
    first_n = {"fewshot_sampler": "first_n"}
    assert list_examples(build_task(metadata=first_n, num_fewshot=1).instances[0])[0][2] == "rain"
    assert list_examples(build_task(metadata=first_n | {"prompt": "letters"}, num_fewshot=1).instances[0])[0][2] == "B"
    examples = list(map(list_examples, build_task(metadata={"rotate": True}, num_fewshot=2).instances))
    assert examples[::3] == examples[1::3] == examples[2::3]


@pytest.mark.parametrize("doc_to_audio", [["file", "other"], "{{ [file, other] }}"])
def test_questions_are_clustered_by_their_set_of_clips(doc_to_audio):
    write_task(doc_to_audio=doc_to_audio)
    task = build_task()
    first, second = task.instances[:2]
    assert first.request.clips == second.request.clips[::-1] and first.request.clip.name == "siren.wav"
    assert first.doc["audio"] == second.doc["audio"] == "bell.wav + siren.wav"
    write_task(doc_to_audio=["other", "file"])
    assert build_task().metadata.questions_fingerprint != task.metadata.questions_fingerprint
    Path("bell.wav").unlink()
    assert [item.doc["id"] for item in build_task(metadata={"missing": "skip"}).instances] == [2, 3, 6, 7]


def test_a_column_may_hold_a_list_of_embedded_clips():
    cells = [{"bytes": encode_wav(create_waveform(sound), 16_000), "path": "a.wav"} for sound in SOUNDS[:2]]
    pd.DataFrame([{"file": cells, "question": "Same?", "label": "no"}]).to_parquet("test.parquet")
    write_task(dataset_path="parquet", dataset_kwargs={"data_files": {"test": "test.parquet"}})
    clips = build_task().instances[0].request.clips
    assert len(set(clips)) == 2 and not any(clip.error for clip in clips)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0.7}, Sampling(5, 0.7)),
        ({"do_sample": True, "top_p": 0.9, "top_k": 3}, Sampling(5, 1.0, 0.9, 3)),
        ({"do_sample": False, "temperature": 0.0, "top_p": 1}, None),
    ],
)
def test_sampling_options_are_read_as_in_lm_eval(options, expected):
    assert create_sampling_params(options, "yes_no", 5).sampling == expected


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({}, {"gen_kwargs": "do_sample=true,temperature=0"}, "temperature=0 is invalid"),
        ({}, {"gen_kwargs": "do_sample=true,top_p=2"}, "top_p=2 is invalid"),
        ({}, {"gen_kwargs": "do_sample=true"}, "cannot run with sampling"),
        ({}, {"metadata": {"fewshot_sampler": "fixed"}}, "It needs --num_fewshot"),
        ({}, {"metadata": {"output_type": "multiple_choice"}}, "It is for multiple choice"),
        ({}, {"num_fewshot": 1, "apply_chat_template": True, "fewshot_as_multiturn": False}, "each example is a turn"),
        ({"repeats": 3, "generation_kwargs": SAMPLING}, {}, "Add majority_vote"),
        ({"fewshot_config": {"samplr": "first_n"}}, {}, "Did you mean 'sampler'"),
        ({"fewshot_config": {"fewshot_indices": [8]}}, {"num_fewshot": 1}, "row indices from 0 to 7"),
        ({"class_name": "ChoiceTask", **CHOICE_KEYS}, {}, "cannot run with loglikelihood"),
        ({"class_name": "ChoiceTask", **CHOICE_KEYS}, {"gen_kwargs": "max_gen_toks=3"}, "generate no text"),
        ({"class_name": "ChoiceTask", **CHOICE_KEYS, "metric_list": [{"metric": "acc_norm"}]}, {}, "remove the key"),
        ({"class_name": None, "gen_prefix": "Answer:"}, {}, "gen_prefix is unsupported"),
        ({"class_name": None, "doc_to_audio": None}, {}, "needs audio"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(keys, options, message):
    write_task(**keys)
    with pytest.raises(TadError, match=message):
        evaluate(**options)


def test_a_function_must_declare_the_keyword_of_a_protocol():
    write_task()
    with pytest.raises(TadError, match=r"cannot run with a system prompt.*no parameter system_prompt"):
        evaluate({"function": lambda waveform, rate, prompt, **keywords: "Yes"}, system_instruction="Be brief.")


def test_the_response_of_a_ranked_option_is_parsed_as_that_option():
    write_task("ChoiceTask", **CHOICE_KEYS)
    task = build_task()
    instance = task.instances[0]
    assert [request.continuation for request in list_requests(instance)] == ["a dog", "rain", "A"]
    for best_index, letter in enumerate("ABC"):
        responses = [Response("", {"loglikelihood": -float(index != best_index)}) for index in range(3)]
        (text,) = create_outputs(instance, responses, None)
        assert task.scorer.parse_response(instance.doc, text)["answer"] == letter


@pytest.mark.slow
def test_ranked_options_and_a_plain_task_get_the_backends_loglikelihoods(tiny_checkpoint):
    write_task("ChoiceTask", **CHOICE_KEYS, description="Listen.")
    write_task(None, **CHOICE_KEYS, description="Listen.", task="plain")
    lm = TADLM(tiny_checkpoint, method="aad")
    results = run_lm_eval({}, ["custom", "plain"], model=lm, include_path="tasks", limit=3)
    request = Request(Clip.from_file(Path("siren.wav")), "Q: test 0?", SamplingParams(answer_type="free_text"))
    requests = [request._replace(context=Context("Listen."), continuation=text) for text in ("a dog", "rain", "A")]
    method = parse_method("aad")
    responses = generate_responses(lm.backend, dict.fromkeys(requests, (method,)), {}).responses[method]
    expected = pytest.approx([responses[request].evidence["loglikelihood"] for request in requests], abs=1e-3)
    assert results["samples"]["custom"][0]["evidence"]["loglikelihoods"] == expected
    assert [value for value, _ in results["samples"]["plain"][0]["filtered_resps"]] == expected
    assert get_scores(results, "custom")["acc"] == get_scores(results, "plain")["acc"]
    assert get_protocol(results)["output_type"] == "multiple_choice"


@pytest.mark.slow
def test_lm_eval_and_compare_draw_the_same_repeats(tiny_checkpoint):
    write_task(repeats=3, generation_kwargs=SAMPLING, filter_list=VOTE_FILTER)
    results = evaluate({"pretrained": tiny_checkpoint}, random_seed=4, use_cache="cache")
    samples = results["samples"]["custom"]
    assert any(len(set(sample["resps"][0])) > 1 for sample in samples)
    assert all(sample["filtered_resps"][0] == Counter(sample["resps"][0]).most_common()[0][0] for sample in samples)
    assert get_protocol(results) == {"temperature": 2.0, "top_p": 1.0, "top_k": 0, "sampling_seed": 4, "repeats": 3}

    (outcome,) = compare(
        [tiny_checkpoint], ["custom"], "out", ["tad:1"], None, include_path="tasks", seeds=[4, 5], log_samples=True
    )

    def read_responses(seed):
        file = outcome.results[f"tad:1, seed={seed}"]
        samples_file = file.with_name(file.stem.replace("results", "samples_custom") + ".jsonl")
        return [json.loads(line)["resps"] for line in samples_file.read_text().splitlines()]

    assert read_responses(4) == [sample["resps"] for sample in samples] != read_responses(5)


def test_reports_average_seeds_and_separate_protocols():
    write_task()
    options = {"methods": ["default", "aad:1"], "include_path": "tasks"}
    compare([copy_first_example], ["custom"], "out", **options)
    compare([copy_first_example], ["custom"], "out", num_fewshot=1, seeds=[1, 2, 3], **options)
    report = Report(find_runs([Path("out")]))
    standard, few_shot = report.leaderboards
    assert report.overall.leaderboards == [standard] and "protocol: 1-shot:default" in few_shot.description
    assert len(few_shot.entries) == 2 and not report.notes

    scores = load_results("out").scores.query("method == 'default' and metric == 'balanced_acc' and seed != ''")
    entry = next(entry for entry in few_shot.entries if entry.setting == "default")
    assert sorted(scores["seed"]) == entry.seed_names == ["1", "2", "3"] and "seeds 1, 2, 3" in entry.flags
    assert entry.scores["balanced_acc"].value == pytest.approx(scores["value"].mean())
    assert entry.seed_std == pytest.approx(scores["value"].std()) and entry.seed_std > 0
    assert "SD over seeds" in report.render_markdown() and "1-shot" in report.prompt_tables[0].rows[0]["prompt"]

    (row,) = paired_test("out,method=default,protocol=1-shot:default", "out,method=default,protocol=standard").iloc
    assert (row["seed"], row["score"]) == ("1 2 3", pytest.approx(scores["value"].mean()))
    assert len(paired_test("out,method=default,seed=1", "out,method=default,seed=2")) == 1


def test_runs_that_differ_in_more_than_the_seed_are_not_averaged():
    write_task()
    options = {"methods": ["default"], "include_path": "tasks", "num_fewshot": 1}
    compare([copy_first_example], ["custom"], "out", seeds=[1, 2], gen_kwargs={"until": ["o"]}, **options)
    compare([copy_first_example], ["custom"], "out", seeds=[3], **options)
    report = Report(find_runs([Path("out")]))
    assert sorted(entry.seed_names for entry in report.leaderboards[0].entries) == [["1", "2"], ["3"]]
    assert "different seeds" in report.tables[report.leaderboards[0]][0].note


def test_seeds_without_effect_are_refused():
    write_task()
    with pytest.raises(TadError, match="None of these tasks takes --seeds"):
        compare([echo_inputs], ["custom"], "out", include_path="tasks", seeds=[1, 2])


@pytest.mark.slow
def test_a_submission_with_protocols_verifies_reruns_and_tunes(tiny_checkpoint, capsys):
    write_task(fewshot_split="train", doc_to_audio=["file", "file"])
    write_task("ChoiceTask", **CHOICE_KEYS, task="ranked")
    tasks = ("--include_path", "tasks")
    protocol = (
        "--num_fewshot",
        1,
        "--system_instruction",
        "Be brief.",
        "--seeds",
        "1,2",
        "--gen_kwargs",
        json.dumps(SAMPLING),
    )
    command = (
        "compare",
        "--model",
        tiny_checkpoint,
        "--tasks",
        "custom,ranked",
        "--methods",
        "tad:1",
        "--output",
        "out",
    )
    assert run_cli(*command, *tasks, *protocol) == 0
    assert run_cli("submit", "out", "--output", "bundle", "--benchmark_id", "lab/set") == 0
    assert run_cli("verify", "bundle", *tasks, "--rerun", 4, "--model", tiny_checkpoint) == 0
    assert run_cli("tune", "out") == 0
    assert "--system_instruction 'Be brief.' --num_fewshot 1 --seed 2,1234,1234,2" in capsys.readouterr().out

    write_task(fewshot_split="train", doc_to_audio=["file", "file"], description="Listen.")
    assert run_cli("verify", "bundle", *tasks, "--rerun", 4, "--model", tiny_checkpoint) == 1
    assert "another protocol" in capsys.readouterr().err


def test_export_and_score_refuse_a_protocol(capsys):
    write_task(num_fewshot=1)
    Path("responses.csv").write_text("entry_id,response\n0,Yes\n")
    options = ("--include_path", "tasks", "--output", "out")
    assert run_cli("export", "custom", *options) == 1
    assert run_cli("score", "responses.csv", "--task", "custom", "--name", "model", *options) == 1
    assert capsys.readouterr().err.count("but custom sets num_fewshot") == 2


def test_tasks_command_lists_and_checks_tasks(capsys):
    assert run_cli("tasks") == 0
    assert "kuanhuggingface/AudioHallucination_AudioCaps-Popular" in capsys.readouterr().out
    write_task()
    write_task(None, **CHOICE_KEYS, task="plain")
    assert run_cli("tasks", "--include_path", "tasks") == 0
    assert capsys.readouterr().out.count("8 questions on 4 clips") == 2
    write_task(task="misspelt", doc_to_txt="question")
    write_task(task="lost", doc_to_audio="question")
    Path("tasks/broken.yaml").write_text("task: broken\ndoc_to_text: a: b\n")
    assert run_cli("tasks", "--include_path", "tasks") == 1
    output = capsys.readouterr().out
    assert (
        output.count("FAILED") == 3 and "line 2" in output and "'doc_to_text'" in output and "Invalid clips" in output
    )
    assert run_cli("tasks", "custom", "--include_path", "tasks") == 0
    assert run_cli("tasks", "costum", "--include_path", "tasks") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model tad --model_args pretrained=demo,alpah=1 --tasks custom", "Did you mean 'alpha'"),
        ("--model hf --model_args pretrained=absent --tasks custom", "use --model tad .*method=default"),
        ("--model hf --model_args pretrained=absent --tasks audiocaps_hall", "cannot run audiocaps_hall_"),
        ("--model tad --model_args pretrained=demo --tasks broken", "line 2"),
    ],
)
def test_a_refused_lm_eval_command_exits_with_one_line(arguments, message, monkeypatch):
    write_task()
    Path("tasks/broken.yaml").write_text("task: broken\ndoc_to_text: a: b\n")
    build_index = TaskIndex.build  # lm-eval's own tasks take seconds to index
    own_index = staticmethod(lambda paths: build_index([path for path in paths if path.parent.name != "lm_eval"]))
    monkeypatch.setattr(TaskIndex, "build", own_index)
    monkeypatch.setattr(sys, "argv", ["lm_eval", *arguments.split(), "--include_path", "tasks"])
    with pytest.raises(SystemExit, match=f"^tad-eval: .*{message}.*$"):
        cli_evaluate()
