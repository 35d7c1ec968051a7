import json
import shutil

import jsonschema
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from huggingface_hub import parse_eval_result_entries
from simulated_runs import simulate_runs
from support import run_cli, write_json_lines
from unit_support import DATA, GOLDEN, needs_shared, read_json_lines

from tad_eval import TadError, compare
from tad_eval.commands.rerun import rerun_submission
from tad_eval.metrics.statistics.cluster_sums import format_score
from tad_eval.reports.leaderboard.leaderboard import create_leaderboards
from tad_eval.storage.evidence import write_evidence
from tad_eval.storage.reader import find_runs
from tad_eval.submissions.agreement import find_disagreements
from tad_eval.submissions.submit import create_export_files, write_submission


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    simulate_runs(directory, {"lab/model": 1}, methods=["tad:1"])
    return directory


@pytest.fixture(scope="module")
def bundle(runs_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("submission") / "bundle"
    assert run_cli("submit", runs_directory, "--output", directory, "--benchmark_id", "lab/benchmark") == 0
    return directory


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundles/copy")


def load_entry(path):
    (leaderboard,), _ = create_leaderboards(find_runs([path]))
    (entry,) = leaderboard.entries
    return entry


def test_bundle_verifies_and_has_the_scores_of_its_run(runs_directory, bundle):
    assert run_cli("verify", bundle) == 0
    expected = load_entry(runs_directory).scores["balanced_acc"].value
    assert load_entry(bundle).scores["balanced_acc"].value == expected
    (result,) = parse_eval_result_entries(yaml.safe_load((bundle / ".eval_results/tad-eval.yaml").read_text()))
    assert (result.dataset_id, result.task_id, result.value) == ("lab/benchmark", "tad_demo", expected)


@needs_shared
def test_every_eval_ever_record_matches_its_schema(bundle):
    (file,) = bundle.glob("data/tad-eval/lab/model--tad_1/*.json")
    record = json.loads(file.read_text())
    jsonschema.validate(record, json.loads((DATA / "every_eval_ever.schema.json").read_text()))
    metric_ids = {result["metric_config"]["metric_id"] for result in record["evaluation_results"]}
    assert {metric_id for metric_id in metric_ids if not metric_id.startswith("tad_eval.")} == {"accuracy", "auroc"}


@pytest.mark.parametrize(("organization", "developer"), [("My lab", "My_lab"), ("unknown", "independent")])
def test_every_eval_ever_ids_include_the_method_and_match_their_directory(organization, developer, tmp_path):
    simulate_runs(tmp_path / "runs", {"model": 1}, methods=["default", "tad:1"])
    write_submission(tmp_path / "runs", tmp_path / "bundle", organization=organization)
    root = tmp_path / "bundle/data/tad-eval"
    directories = {json.loads(file.read_text())["model_info"]["id"]: file.parent for file in root.rglob("*.json")}
    assert directories == {name: root / name for name in (f"{developer}/model", f"{developer}/model--tad_1")}


# Each of the next four functions returns a function that edits a bundle in place.
def edit_json(pattern, mutate):
    def edit_bundle(bundle):
        file = next(bundle.glob(pattern))
        content = json.loads(file.read_text())
        mutate(content)
        file.write_text(json.dumps(content))

    return edit_bundle


def edit_results(section, changes):
    return edit_json("results*", lambda results: results[section]["tad_demo"].update(changes))


def edit_rows(transform):
    def edit_bundle(bundle):
        file = next(bundle.glob("*.parquet"))
        transform(pd.read_parquet(file)).to_parquet(file, index=False)

    return edit_bundle


def edit_rows_and_rescore(transform):
    """The scores and the export files stay consistent with the edited rows."""

    def edit_bundle(bundle):
        (run,) = find_runs([bundle])
        table = run.read_table()
        write_evidence(pa.Table.from_pandas(transform(table.to_pandas()), table.schema), run.data_files[0])
        for name, score in run.scorer.compute_scores(run.read_rows()).items():
            run.results["results"][run.task][f"{name},none"] = format_score(score.value)
            run.results["results"][run.task][f"{name}_stderr,none"] = format_score(score.stderr)
        run.file.write_text(json.dumps(run.results))
        for path, content in create_export_files([run], json.loads((bundle / "submission.json").read_text())).items():
            (bundle / path).write_text(yaml.safe_dump(content) if path.endswith("yaml") else json.dumps(content))

    return edit_bundle


def set_correct_answers(rows):
    return rows.assign(answer=rows["label"], response=rows["label"].str.title() + ",")


def drop_row_and_update_counts(bundle):
    edit_rows(lambda rows: rows[1:])(bundle)
    edit_results("n-samples", {"original": 479, "effective": 479})(bundle)


def enable_word_rule(results):
    results["configs"]["tad_demo"]["metadata"]["tad_eval"]["word_rule"] = True


@pytest.mark.parametrize(
    ("edit_bundle", "expected_error"),
    [
        (edit_results("results", {"f1,none": 0.99}), "f1 is stored as 0.99"),
        (edit_results("results", {"acc_stderr,none": 0.0}), "acc is stored as"),
        (edit_json("data/**/*.json", lambda record: record["evaluation_results"].pop()), "does not match"),
        (edit_json("results*", lambda results: results.pop("n-samples")), "damaged"),
        (edit_json("results*", enable_word_rule), "task metadata is altered: word_rule"),
        (edit_rows(lambda rows: rows[1:]), "but n-samples is 480"),
        (drop_row_and_update_counts, "1 rows are missing"),
        (edit_rows(lambda rows: pd.concat([rows[1:], rows[1:2]])), "1 rows are repeated"),
        (edit_rows(lambda rows: rows.assign(label=rows["answer"])), "the label of"),
        (edit_rows(lambda rows: rows.assign(answer=rows["label"])), "the answer of"),
        (edit_rows(lambda rows: rows.assign(audio=rows["id"].astype(str))), "the audio of 480 rows"),
        (edit_rows(lambda rows: rows.assign(object="dog")), "the object of 480 rows"),
        (edit_rows_and_rescore(lambda rows: rows.assign(margin=rows["margin"] * 2)), "margin does not follow"),
        (edit_rows_and_rescore(lambda rows: rows.assign(margin_audio=1.0)), "margin_audio does not follow"),
        (edit_rows_and_rescore(lambda rows: rows.assign(p_no=0.5)), "p_no does not follow"),
        (edit_rows_and_rescore(lambda rows: rows.assign(gated=False)), "gated does not follow"),
        (edit_rows_and_rescore(set_correct_answers), "first token contradicts the logits"),
        (edit_rows_and_rescore(lambda rows: set_correct_answers(rows).assign(yes_logits_audio=None)), "has no logits"),
    ],
)
def test_edited_bundle_fails_verification(edit_bundle, expected_error, bundle_copy, capsys):
    edit_bundle(bundle_copy)
    assert run_cli("verify", bundle_copy) == 1
    assert expected_error in capsys.readouterr().err


def test_rescored_bundle_with_unchanged_rows_verifies(bundle_copy):
    edit_rows_and_rescore(lambda rows: rows)(bundle_copy)
    assert run_cli("verify", bundle_copy) == 0


def test_report_rejects_an_invalid_bundle(runs_directory, bundle, bundle_copy, tmp_path, capsys):
    valid_bundle = shutil.copytree(bundle, tmp_path / "bundles/unchanged")
    edit_rows_and_rescore(set_correct_answers)(bundle_copy)
    assert run_cli("report", tmp_path / "bundles", "--output", tmp_path / "page") == 1
    message = capsys.readouterr().err
    assert f"{bundle_copy} fails" in message and str(valid_bundle) not in message and not (tmp_path / "page").exists()
    # Without its manifest, it must not be accepted as a local run.
    (bundle_copy / "submission.json").unlink()
    assert run_cli("report", tmp_path / "bundles", "--output", tmp_path / "page") == 1
    assert "in no bundle" in capsys.readouterr().err
    assert run_cli("report", runs_directory, "--output", tmp_path / "page", "--only_verified") == 1


def test_bundle_with_an_unavailable_benchmark_is_shown_but_not_ranked(tmp_path):
    def read_rank_and_level():
        return pd.read_csv(tmp_path / "leaderboard.csv").iloc[0].fillna("")[["rank", "checked"]].tolist()

    command = ["report", GOLDEN / "format_1/bundle", "--output", tmp_path]
    assert run_cli(*command) == 0
    assert read_rank_and_level() == ["", "not verified"]
    assert run_cli(*command, "--only_verified") == 1
    assert run_cli(*command, "--metadata", f"questions={GOLDEN / 'format_1/questions.jsonl'}") == 0
    assert read_rank_and_level() == [1, "verified"]


def test_rerun_detects_another_models_answers_and_writes_a_receipt(
    tiny_checkpoint, create_tiny_checkpoint, questions, tmp_path, capsys
):
    write_json_lines(questions, [row | {"choices": ["Yes", "No"]} for row in read_json_lines(questions)])
    checkpoints = {"valid": tiny_checkpoint, "other": create_tiny_checkpoint("qwen2_audio", 1)}
    run_options = {"metadata": {"questions": str(questions), "prompt": "aad"}, "gen_kwargs": {"max_gen_toks": 2}}
    for name, checkpoint in checkpoints.items():
        compare([checkpoint], ["audio_yesno", "audio_choice"], tmp_path / name, ["tad:1"], **run_options)
    # The other model's results claim the first model's weights.
    weights = {name: find_runs([tmp_path / name])[0].metadata.weights for name in checkpoints}
    for file in (tmp_path / "other").rglob("results_*"):
        file.write_text(file.read_text().replace(weights["other"], weights["valid"]))
    bundles = tmp_path / "bundles"
    for name in checkpoints:
        write_submission(tmp_path / name, bundles / name, f"lab/{name}")

    options = ["--metadata", f"questions={questions}", "--receipts", tmp_path / "receipts"]
    assert run_cli("verify", bundles, *options) == 0
    assert "cannot show that the named model" in capsys.readouterr().out
    assert run_cli("verify", bundles / "valid", "--rerun", 8, "--model", tiny_checkpoint, *options) == 0
    for name, expected_error in {"valid": "margin_audio differs by", "other": "is not the bundle's model"}.items():
        assert run_cli("verify", bundles / "other", "--rerun", 8, "--model", checkpoints[name], *options) == 1
        assert expected_error in capsys.readouterr().err
    assert run_cli("verify", bundles / "valid", "--rerun", 8, *options) == 1
    assert "Pass its local path with --model" in capsys.readouterr().err

    assert run_cli("report", bundles, "--output", tmp_path / "page", *options) == 0
    levels = pd.read_csv(tmp_path / "page/leaderboard.csv").dropna(subset="rank")[["model", "checked"]]
    assert set(levels.itertuples(index=False)) == {("lab/valid", "rerun 8"), ("lab/other", "verified")}


def answer_yes(waveform, sampling_rate, prompt):
    return "Yes"


def test_rerun_compares_a_functions_version_unless_an_earlier_release_recorded_it(questions, tmp_path):
    task_options = {"questions": str(questions)}
    compare([answer_yes], ["audio_yesno"], tmp_path / "runs", ["default"], metadata=task_options)
    (run,) = find_runs([tmp_path / "runs"])
    for weights in (run.metadata.weights, "xxh128:0123"):
        run.metadata.weights = weights
        rerun_submission([run], 2, {"function": answer_yes}, task_options)
    run.metadata.weights = "code:0123"
    with pytest.raises(TadError, match="is not the bundle's model"):
        rerun_submission([run], 2, {"function": answer_yes}, task_options)


@pytest.mark.parametrize(
    ("dtype", "noise", "bias", "corrected_count", "expected_error"),
    [
        ("bfloat16", 0.15, 0, 0, None),
        ("float32", 0.15, 0, 0, "differs by"),
        ("bfloat16", 0.05, 0.3, 0, "biased toward the labels"),
        ("bfloat16", 0, 0, 12, "scores higher in 12 of the 12"),
    ],
)
def test_rerun_tolerance_depends_on_the_dtype(dtype, noise, bias, corrected_count, expected_error, bundle):
    (run,) = find_runs([bundle])
    run.metadata.dtype = dtype
    submitted = run.read_rows()
    label_signs = np.where(submitted["label"] == "yes", 1, -1)
    submitted["margin_audio"] += np.random.default_rng(0).normal(0, noise, len(submitted)) + bias * label_signs
    indices = submitted.index[submitted["answer"].astype(str) != submitted["label"].astype(str)][:corrected_count]
    submitted.loc[indices, "answer"] = submitted.loc[indices, "label"].astype(str)
    errors = list(find_disagreements(run, submitted, run.read_rows()))
    assert len(errors) == (expected_error is not None) and all(expected_error in error for error in errors)


def test_submit_rejects_partial_runs_and_mixed_models(tmp_path):
    simulate_runs(tmp_path / "runs", {"a": 1, "b": 1}, methods=["default"], limit=10)
    for path, expected_error in {"runs": "of 2 models", "runs/a": "A partial run"}.items():
        with pytest.raises(TadError, match=expected_error):
            write_submission(tmp_path / path, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_bundle_contains_no_local_path(tiny_checkpoint, questions, tmp_path):
    write_json_lines(questions, [row | {"audio": str(tmp_path / row["audio"])} for row in read_json_lines(questions)])
    run_options = {"metadata": {"questions": str(questions)}, "gen_kwargs": {"max_gen_toks": 3}}
    compare([tiny_checkpoint], ["audio_yesno"], tmp_path / "runs", ["tad"], **run_options)
    write_submission(tmp_path / "runs", tmp_path / "bundle")
    for file in (tmp_path / "bundle").rglob("*.*"):
        text = pd.read_parquet(file).to_csv() if file.suffix == ".parquet" else file.read_text()
        assert tmp_path.parent.name not in text and "/tasks/" not in text
    assert run_cli("verify", tmp_path / "bundle", "--metadata", f"questions={questions}") == 0


def test_format_1_bundle_verifies_and_its_runs_load():
    """The first release wrote these files. Never regenerate them."""
    directory = GOLDEN / "format_1"
    assert run_cli("verify", directory / "bundle", "--metadata", f"questions={directory / 'questions.jsonl'}") == 0
    for name in ("bundle", "run"):
        entry = load_entry(directory / name)
        assert (len(entry.rows), entry.setting, entry.scores["acc"].value) == (4, "tad:1", 1)
