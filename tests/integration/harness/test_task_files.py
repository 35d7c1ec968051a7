"""Custom tasks that are defined by a YAML file."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from support import create_waveform, get_scores, run_lm_eval, write_json_lines

from tad_eval import TadError, compare, load_results
from tad_eval.audio.references import encode_wav
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.cli import main
from tad_eval.harness.instances import create_sampling_params
from tad_eval.harness.loading import load_tasks

TASK = """\
task: custom
class: !function tad_eval.harness.task.YesNoTask
dataset_path: my-lab/my-sounds
test_split: test
doc_to_audio: recording
doc_to_text: "Answer yes or no. {{ask}}"
doc_to_target: truth
"""
HELPERS = """
def select_long_clips(dataset):
    return dataset.filter(lambda row: row["seconds"] > 1).map(lambda row: {"ask": row["ask"].upper()})
def add_exclamation(row):
    return row["ask"] + "!"
def list_audio(row):
    return [row["recording"]]
def process_results(row, results):
    return {"length": len(results[0]), "acc": 0.25, "long": row["seconds"] > 1}
def prefix_match(references, predictions):
    return float(predictions[0].startswith(references[0]))
def strip_in_place(resps, docs):
    for responses in resps:
        responses[0] = responses[0].strip(".")
    return resps
def load_rows(size, **metadata):
    import datasets
    return {"test": datasets.load_dataset("my-lab/my-sounds", split=f"test[:{size}]")}
"""
# Durations and labels. The model answers Yes for a clip of over a second, which is correct for five of the six rows.
ROWS = [(2, "Yes"), (2, "Yes"), (1.5, "Yes"), (0.5, "No"), (0.5, "Yes"), (0.7, "No")]


def answer_by_duration(waveform, sampling_rate, prompt):
    return "Yes, though some say no." if len(waveform) > sampling_rate else "No, though some say yes."


def create_table(create_recording):
    return pd.DataFrame(
        {
            "id": f"q{index}",
            "recording": create_recording(seconds),
            "ask": f"Is it {index}?",
            "truth": label,
            "seconds": seconds,
        }
        for index, (seconds, label) in enumerate(ROWS)
    )


def create_audio_cell(seconds):
    return {"bytes": encode_wav(create_waveform(seconds=seconds), 16_000), "path": "audio.wav"}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("my-lab/my-sounds", "tasks", "clips"):
        (tmp_path / directory).mkdir(parents=True)
    rows = datasets.Dataset.from_pandas(create_table(create_audio_cell)).cast_column("recording", datasets.Audio())
    rows.to_parquet("my-lab/my-sounds/test.parquet")
    for seconds, _ in ROWS:
        (tmp_path / f"clips/{seconds}.wav").write_bytes(create_audio_cell(seconds)["bytes"])
    (tmp_path / "tasks/helpers.py").write_text(HELPERS)
    (tmp_path / "tasks/_base").write_text(TASK)
    return tmp_path


def run_task(keys="", base="_base", **options):
    Path("tasks/custom.yaml").write_text(f"include: {base}\ntask: custom\n{keys}")
    return run_lm_eval(
        {"function": answer_by_duration, "method": "default"}, ["custom"], include_path="tasks", **options
    )


def get_prompts(results):
    return [sample["arguments"][0][0] for sample in results["samples"]["custom"]]


def test_only_the_listed_metrics_are_reported_with_errors_clustered_by_clip(workspace):
    results = run_task("metric_list:\n  - {metric: acc, aggregation: mean, higher_is_better: true}")
    # Without each of the four clips in turn, the accuracy is 3/4, 4/5, 1 and 4/5.
    leave_one_out = pd.Series([3 / 4, 4 / 5, 1, 4 / 5])
    assert get_scores(results, "custom") == pytest.approx(
        {"acc": 5 / 6, "acc_stderr": (3 * leave_one_out.var(ddof=0)) ** 0.5}
    )
    sample = results["samples"]["custom"][0]
    assert get_prompts(results)[0] == "Answer yes or no. Is it 0?"
    assert (sample["target"], sample["doc"]["ask"]) == ("Yes", "Is it 0?")
    assert results["configs"]["custom"]["metadata"]["tad_eval"]["prompt"] == "Answer yes or no. {{ask}}"
    assert len(json.dumps(sample)) < 1000


def test_without_metric_list_every_sample_has_every_builtin_metric(workspace):
    results = run_task()
    names = [entry["metric"] for entry in results["configs"]["custom"]["metric_list"]]
    assert {"f1", "auc", "unanswered"} <= set(names)
    assert all(name in sample for sample in results["samples"]["custom"] for name in names)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("doc_to_text: ask", "Is it 0?"),
        ("doc_to_text: !function helpers.add_exclamation", "Is it 0?!"),
        ('doc_to_text: "{{seconds}} s: {{ask}}"', "2.0 s: Is it 0?"),
    ],
)
def test_doc_to_text_is_a_column_a_template_or_a_function(keys, expected, workspace):
    assert get_prompts(run_task(keys))[0] == expected


def test_the_prompt_option_replaces_doc_to_text_and_is_recorded(workspace):
    results = run_task(metadata={"prompt": "aad"})
    config = results["configs"]["custom"]
    assert get_prompts(results)[0] == PromptTemplate("aad").render("Is it 0?")
    assert config["doc_to_text"] == config["metadata"]["tad_eval"]["prompt"] == PromptTemplate("aad").source


@pytest.mark.parametrize(
    "keys",
    [
        "doc_to_audio: !function helpers.list_audio",
        """doc_to_audio: "clips/{{ seconds | string | regex_replace('[.]0', '') }}.wav" """,
        "dataset_path: json\ndataset_kwargs: {data_files: {test: clips/rows.jsonl}}",
        "dataset_path: audiofolder\ndataset_kwargs: {data_dir: clips}\ntest_split: train\ndoc_to_audio: audio",
        "dataset_path: parquet\ndataset_kwargs: {data_files: {test: arrays.parquet}}",
        "dataset_path: null\ncustom_dataset: !function helpers.load_rows\ndataset_kwargs: {size: 6}",
        "test_split: null\nvalidation_split: test",
    ],
)
def test_audio_may_be_embedded_a_path_or_samples(keys, workspace):
    paths = create_table(lambda seconds: f"{seconds}.wav")
    if "audiofolder" in keys:
        paths.rename(columns={"recording": "file_name"}).to_csv("clips/metadata.csv", index=False)
    else:
        write_json_lines(workspace / "clips/rows.jsonl", paths.to_dict("records"))
    arrays = create_table(lambda seconds: {"array": create_waveform(seconds=seconds), "sampling_rate": 16_000})
    arrays.to_parquet("arrays.parquet")
    results = run_task(keys)
    assert get_scores(results, "custom")["acc"] == pytest.approx(5 / 6)
    assert len({sample["doc"]["audio"] for sample in results["samples"]["custom"]}) == 4
    assert str(workspace) not in json.dumps(results["samples"])


@pytest.mark.parametrize("target", ["truth", '"{{truth}}"'])
def test_a_class_label_is_read_by_name(target, workspace):
    rows = datasets.Dataset.from_pandas(create_table(create_audio_cell)).cast_column(
        "truth", datasets.ClassLabel(names=["Yes", "No"])
    )
    rows.to_parquet("my-lab/my-sounds/test.parquet")
    assert get_scores(run_task(f"doc_to_target: {target}"), "custom")["acc"] == pytest.approx(5 / 6)


def test_process_docs_accepts_embedded_audio_and_is_not_cached(workspace):
    assert get_prompts(run_task("process_docs: !function helpers.select_long_clips")) == [
        f"Answer yes or no. IS IT {index}?" for index in range(3)
    ]
    (workspace / "tasks/helpers.py").write_text(HELPERS.replace("> 1)", "< 1)"))
    assert get_scores(run_task("process_docs: !function helpers.select_long_clips"), "custom")["acc"] == pytest.approx(
        2 / 3
    )


FILTERS = """
filter_list:
  - {name: last, filter: [{function: regex, regex_pattern: 'say (\\w+)'}]}
  - {name: whole, filter: [{function: take_first}]}
"""


def test_filters_receive_complete_responses_and_each_has_its_scores(workspace):
    results = run_task(FILTERS)
    actual = results["results"]["custom"]
    assert (actual["acc,last"], actual["acc,whole"]) == pytest.approx((1 / 6, 5 / 6))
    assert not results["configs"]["custom"]["generation_kwargs"]["stop_at_answer"]
    compare([answer_by_duration], ["custom"], "out", ["default"], include_path="tasks")
    assert list(load_results("out").answers["response"]) == ["no"] * 3 + ["yes"] * 3
    assert main(["submit", "out", "--output", "bundle"]) == main(["verify", "bundle", "--include_path", "tasks"]) == 0


def test_a_filter_that_overwrites_responses_keeps_their_evidence(workspace):
    def answer_with_logits(waveform, sampling_rate, prompt):
        return "Yes.", 2.0, 0.5

    Path("tasks/custom.yaml").write_text(
        "include: _base\ntask: custom\n"
        "filter_list: [{name: strip, filter: [{function: custom, filter_fn: !function helpers.strip_in_place}]}]"
    )
    results = run_lm_eval({"function": answer_with_logits, "method": "default"}, ["custom"], include_path="tasks")
    assert results["samples"]["custom"][0]["evidence"].items() >= {"filtered": "Yes", "margin": 1.5}.items()


def test_custom_and_upstream_metrics_are_reported_with_builtin_ones(workspace):
    keys = """
metric_list:
  - metric: f1
  - metric: !function helpers.prefix_match
  - {metric: exact_match, aggregation: mean, higher_is_better: true, regexes_to_ignore: [',.*']}
"""
    actual = get_scores(run_task(keys), "custom")
    assert [actual[name] for name in ("f1", "prefix_match", "exact_match")] == pytest.approx([0.8, 5 / 6, 5 / 6])
    compare([answer_by_duration], ["custom"], "out", ["default"], include_path="tasks")
    assert set(load_results("out").scores["metric"]) == {"f1", "prefix_match", "exact_match"}
    assert main(["submit", "out", "--output", "bundle", "--benchmark_id", "a/b"]) == 0
    assert main(["verify", "bundle", "--include_path", "tasks"]) == 0


def test_process_results_overrides_builtin_metrics(workspace):
    metric_list = (
        "metric_list: [{metric: long, aggregation: mean, higher_is_better: true}, {metric: acc}, {metric: f1}]"
    )
    actual = get_scores(run_task(f"process_results: !function helpers.process_results\n{metric_list}"), "custom")
    assert {name: actual[name] for name in actual if "stderr" not in name} == {"long": 0.5, "acc": 0.25, "f1": 0.8}


def test_generation_kwargs_take_effect(workspace):
    assert run_task("generation_kwargs: {until: [',']}")["samples"]["custom"][0]["filtered_resps"] == ["Yes"]
    results = run_task("generation_kwargs: {max_new_tokens: 9}", gen_kwargs="max_gen_toks=5")
    assert create_sampling_params(results["configs"]["custom"]["generation_kwargs"], "yes_no").max_tokens == 5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("doc_to_txt: ask", "Did you mean 'doc_to_text'"),
        ("doc_to_choice: [a, b]", "doc_to_choice is supported only by the class ChoiceTask"),
        ("gen_prefix: Answer", "gen_prefix is unsupported"),
        ("output_type: loglikelihood", "can only be generate_until"),
        ("repeats: 2", "repeats=2 has no effect without sampling"),
        ("doc_to_text: asks", "Did you mean 'ask'"),
        ('doc_to_text: "{{ asks }}"', "'asks' is undefined"),
        ("doc_to_target: ask", "not yes or no"),
        ("doc_to_audio: seconds", "must return paths or clips"),
        ("doc_to_audio: null", "needs doc_to_audio"),
        ("test_split: dev", "Unknown split"),
        ("metric_list: [{metric: accuracy}]", "Unknown metric"),
        ("metric_list: [{metric: acc_corrected}]", "does not support 'acc_corrected'"),
        ("metric_list: [{metric: f1, aggregation: mean}]", "'f1' does not accept aggregation='mean'"),
        ("generation_kwargs: {num_beams: 2}", "num_beams=2"),
        ("dataset_kwargs: {streaming: true}", "cannot hold streaming"),
    ],
)
def test_an_invalid_key_is_rejected(keys, message, workspace):
    with pytest.raises(TadError, match=message):
        run_task(keys)


def test_builtin_tasks_record_the_papers_prompt(in_small_hub):
    for task in load_tasks(["tad_paper", "tad_demo"], {}, with_audio=False)["tasks"].values():
        assert task.metadata.prompt == PromptTemplate("paper").source
        assert "prompts_fingerprint" not in task.metadata.to_dict()


@pytest.mark.parametrize("base", ["audiocaps_hall_popular.yaml", "tad_demo.yaml"])
def test_a_task_that_includes_a_builtin_one_overrides_single_keys(base, workspace, small_hub):
    (workspace / "kuanhuggingface").symlink_to(small_hub / "kuanhuggingface")
    source = "def select_sirens(rows): return rows.filter(lambda row: row['object'] == 'siren')"
    (workspace / "tasks/variants.py").write_text(source)
    all_samples = run_task(base=base)["samples"]["custom"]
    assert get_prompts(run_task('doc_to_text: "Well? {{question}}"', base)) == [
        f"Well? {sample['doc']['question']}" for sample in all_samples
    ]
    assert get_scores(run_task("metric_list: [{metric: recall}]", base), "custom").keys() == {"recall", "recall_stderr"}
    siren_samples = run_task("process_docs: !function variants.select_sirens", base)["samples"]["custom"]
    assert (
        [sample["doc"] for sample in siren_samples]
        == [sample["doc"] for sample in all_samples if sample["doc"]["object"] == "siren"]
        != []
    )
    if "audiocaps" in base:
        actual = get_scores(run_task("doc_to_target: label_corrected", base), "custom")
        assert actual["acc"] == actual["acc_corrected"]
