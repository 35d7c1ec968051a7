"""Custom metrics, `ranked_by` and `group_by`, from a task file to the report, the paired test and a bundle."""

import json

import numpy as np
import pytest
from custom_tasks import SOUNDS, create_yes_no_rows, get_values, read_leaderboard, run_models, write_task
from lm_eval.loggers import EvaluationTracker
from support import get_scores, run_cli, run_lm_eval

import tad_eval
from tad_eval import TadError

CODE = """
def get_max(values):
    return max(values)

def process_results(doc, results):
    length = len(results[0])
    rain = float(length) if "rain" in doc["question"] else float("nan")
    return {"length": length, "max_length": length, "rain_length": rain, "acc": True}
"""
METRICS = """
doc_to_target: answer
process_results: !function utils.process_results
metric_list:
  - {metric: length, higher_is_better: false}
  - {metric: max_length, aggregation: !function utils.get_max}
  - {metric: rain_length, aggregation: nanmean}
  - {metric: acc}
  - {metric: f1}
"""
MODELS = {"short": lambda prompt: "No.", "long": lambda prompt: "Yes." + "!" * int(prompt[-2])}


def test_a_custom_metric_has_intervals_ranks_and_a_paired_test(tmp_path):
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), METRICS + "ranked_by: length", CODE)
    scores, answers = run_models(tmp_path, MODELS)
    lengths = 4 + np.arange(6)
    assert answers[answers["model"] == "long"]["metric_length"].tolist() == np.repeat(lengths, 2).tolist()
    # A clip's two rows are equal, so there are six observations and not twelve.
    assert get_values(scores, "length", "stderr")["long"] == pytest.approx(lengths.std(ddof=1) / 6**0.5)

    rows = read_leaderboard(tmp_path).set_index("model")
    assert rows.index[:2].tolist() == ["short", "long"]
    assert rows["rank"][:2].tolist() == rows["rank_low"][:2].tolist() == [1, 2]
    assert "short with default has the lowest length on mine" in (tmp_path / "report/index.html").read_text()
    row = rows.loc["long"]
    assert row["length_low"] < row["length"] == row["rain_length"] == 6.5 < row["length_high"] < row["max_length"] == 9
    assert "max_length_low" not in rows and np.isnan(rows.loc["—", "length"])
    assert (row["acc"], row["acc_custom"]) == (0.5, 1)

    sides = f"{tmp_path / 'out'},model=long", f"{tmp_path / 'out'},model=short"
    (result,) = tad_eval.paired_test(*sides).to_dict("records")
    assert (result["metric"], result["difference"]) == ("length", 3.5) and result["p"] < 0.05
    with pytest.raises(TadError, match="max_length on mine has no paired test"):
        tad_eval.paired_test(*sides, "max_length")


def test_versions_of_a_metric_are_never_compared_and_an_added_metric_replaces_the_earlier_run(tmp_path):
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), "doc_to_target: answer\nmetric_list: [{metric: f1}]")
    run_models(tmp_path, {"short": MODELS["short"]})
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), METRICS, CODE)
    run_models(tmp_path, {"short": MODELS["short"]})
    (tmp_path / "edited.py").write_text(CODE.replace("len(results[0])", "2 * len(results[0])"))
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), METRICS.replace("utils.", "edited."))
    run_models(tmp_path, {"long": MODELS["long"]})
    rows = read_leaderboard(tmp_path)
    assert sorted(rows["model"]) == ["long", "short", "—"]
    assert rows.filter(regex=r"^length \(version \w+\)$").count().tolist() == [1, 1]
    with pytest.raises(TadError, match="same version of length"):
        tad_eval.paired_test(f"{tmp_path / 'out'},model=long", f"{tmp_path / 'out'},model=short", "length")


def test_lm_eval_logs_the_values_of_a_metric_function(tmp_path):
    code = "def exclaims(predictions, references):\n    return '!' in predictions[0]\n"
    metrics = "doc_to_target: answer\nmetric_list:\n  - metric: !function utils.exclaims\n"
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), metrics, code)
    (tmp_path / "model.py").write_text(
        "def answer(audio, sampling_rate, prompt):\n    return 'Yes' + '!' * ('clip 0' in prompt)\n"
    )
    tracker = EvaluationTracker(output_path=str(tmp_path / "out"))
    arguments = {"function": f"{tmp_path / 'model.py'}:answer", "method": "default"}
    results = run_lm_eval(arguments, ["mine"], include_path=str(tmp_path), evaluation_tracker=tracker)
    assert get_scores(results, "mine") == pytest.approx({"exclaims": 1 / 6, "exclaims_stderr": 1 / 6})
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    tracker.save_results_samples("mine", samples["mine"])
    assert read_leaderboard(tmp_path).loc[0, ["exclaims", "exclaims_low"]].tolist() == pytest.approx([1 / 6, 0])


def answer_until_clip_3(prompt):
    return "No." if "rain" in prompt and int(prompt[-2]) < 4 else "Yes."


def test_group_accuracy_equals_the_pair_metric_and_is_verified_in_a_bundle(tmp_path):
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), METRICS + "group_by: sound\npaired: true\n", CODE)
    scores, _ = run_models(tmp_path, {"lab/a": answer_until_clip_3, "lab/b": lambda prompt: "Yes."})
    assert get_values(scores, "group_acc") == pytest.approx({"lab/a": 4 / 6, "lab/b": 0})
    row = read_leaderboard(tmp_path).loc[0]
    assert row["group_acc_low"] < row["group_acc"] < row["group_acc_high"]
    assert row.filter(like="group_acc").tolist() == row.filter(like="pair_both_right").tolist()
    sides = f"{tmp_path / 'out'},model=lab/a", f"{tmp_path / 'out'},model=lab/b"
    assert tad_eval.paired_test(*sides, "group_acc")["difference"].tolist() == pytest.approx([4 / 6])

    assert run_cli("submit", tmp_path / "out/lab__a", "--output", tmp_path / "bundle") == 0
    assert run_cli("verify", tmp_path / "bundle", "--include_path", tmp_path) == 0
    (file,) = (tmp_path / "bundle").glob("results_*.json")
    assert "group_acc,none" in json.loads(file.read_text())["results"]["mine"] and "length" not in str(
        json.loads(file.read_text())["results"]
    )


def test_a_group_that_the_limit_cuts_is_left_out(tmp_path):
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), "doc_to_target: answer\ngroup_by: [audio]")
    scores, _ = run_models(tmp_path, {"yes": lambda prompt: "Yes."}, limit=3)
    assert get_values(scores, "group_acc") == {"yes": 0}


def test_groups_of_choices_use_the_original_order_of_the_options(tmp_path):
    rows = [{"sound": sound, "question": "Which?", "answer": "AAAB"[index % 4]} for index, sound in enumerate(SOUNDS)]
    rows = [row | {"family": index // 2} for index, row in enumerate(rows)]
    extra_yaml = "doc_to_target: answer\ndoc_to_choice: [dog, cat]\ngroup_by: family\nranked_by: group_acc\n"
    write_task(tmp_path, "ChoiceTask", rows, extra_yaml)
    scores, _ = run_models(tmp_path, {"first": lambda prompt: "A"}, metadata={"rotate": True, "prompt": "letters"})
    assert get_values(scores, "group_acc") == pytest.approx({"first": 2 / 3})
    assert read_leaderboard(tmp_path).loc[0, "group_acc"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("extra_yaml", "message"),
    [
        ("ranked_by: lenght", "Did you mean 'length'"),
        ("ranked_by: max_length", "needs aggregation: mean or nanmean"),
        ("ranked_by: yes_rate", "neither a higher nor a lower"),
        ("ranked_by: auc", "AUC has no paired test"),
        ("group_by: soud", "Did you mean 'sound'"),
        ("group_by: choices", "group_by must give text or a number"),
        ("rubric: x", "only by the class OpenTask"),
    ],
)
def test_an_invalid_key_is_refused_before_the_model_runs(tmp_path, extra_yaml, message):
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), METRICS + extra_yaml, CODE)
    with pytest.raises(TadError, match=message):
        run_models(tmp_path, MODELS)
