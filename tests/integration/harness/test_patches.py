"""One test for each use of lm-eval's private interface. If one fails after an upgrade, see harness/patches.py."""

import gc
import json
import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import lm_eval.evaluator
import pytest
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import TaskIndex
from support import get_program_path, get_scores, run_command, run_lm_eval
from unit_support import ROOT, read_json_lines

from tad_eval import compare
from tad_eval.harness import patches
from tad_eval.harness.loading import build_instances, load_tasks
from tad_eval.paths import TASKS_DIRECTORY


def answer_no(waveform, sampling_rate, prompt):
    return "No"


MODEL_ARGS = {"function": answer_no, "method": "default"}


def test_only_patches_uses_the_private_interface():
    private_pattern = re.compile(
        r"lm_eval\.(_|evaluator_utils)|\._(instances|aggregation_list|higher_is_better|metric_fn)|dbdict"
    )
    files = [
        file.name
        for file in (ROOT / "tad_eval").rglob("*.py")
        if private_pattern.search(file.read_text(encoding="utf-8"))
    ]
    assert files == ["patches.py"]


def test_task_manager_finds_and_includes_the_builtin_tasks(tmp_path):
    (tmp_path / "custom.yaml").write_text("include: tad_demo.yaml\ntask: custom\n")
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    assert len(manager.load(["custom"])["tasks"]["custom"].eval_docs) == 480 and "clotho_aqa" in manager.all_tasks


def test_builtin_metrics_have_their_own_standard_error_and_direction():
    results = run_lm_eval(MODEL_ARGS, ["tad_demo"], limit=40)
    assert get_scores(results, "tad_demo")["f1_stderr"] == 0 and "evidence" not in get_scores(results, "tad_demo")
    assert results["higher_is_better"]["tad_demo"].items() >= {"acc": True, "unanswered": False}.items()


def test_the_image_search_skips_audio_tasks():
    load_tasks(["tad_demo"], {}, with_audio=False)
    samples = {"audio": [{"doc": {"id": 0}, "evidence": {}}], "image": [{"doc": {"image": b"pixels"}}]}
    actual = lm_eval.evaluator.hash_dict_images(samples)
    assert actual["audio"] is samples["audio"] and isinstance(actual["image"][0]["doc"]["image"], str)


def test_predict_only_logs_evidence_and_no_metrics():
    results = run_lm_eval(MODEL_ARGS, ["tad_demo"], limit=2, predict_only=True)
    assert "acc" not in get_scores(results, "tad_demo")
    assert results["samples"]["tad_demo"][0]["evidence"] == {"answer": "no"}


def test_aggregate_results_scores_a_fractional_limit():
    task_dict = load_tasks(["tad_demo"], {}, with_audio=False)
    assert len(build_instances(task_dict, limit=0.1)) == 48
    results = patches.aggregate_results({"tad_demo": {("evidence", "none"): [{"answer": "no"}] * 48}}, task_dict)
    assert get_scores(results, "tad_demo")["recall"] == 1 and results["n-samples"]["tad_demo"]["effective"] == 48


def test_evaluation_context_lasts_for_one_call():
    seeds = []

    def record_seed(*_):
        seeds.append(patches.evaluation_context.get().arguments["random_seed"])
        return ""

    thresholds = gc.get_threshold()
    run_lm_eval(MODEL_ARGS | {"function": record_seed}, ["tad_demo"], limit=1, random_seed=5)
    assert seeds == [5] and patches.evaluation_context.get() is None
    assert gc.get_threshold() == thresholds


@pytest.mark.parametrize(
    ("tasks", "has_include_path", "expects_defaults"),
    [
        ([file.stem for file in TASKS_DIRECTORY.glob("*.yaml")], False, False),
        ("tad_demo,audiocaps_hall", False, False),
        (["tad_demo,hellaswag"], False, True),
        (["tad_demo*"], False, True),
        (["tad_demo"], True, True),
    ],
)
def test_the_command_indexes_upstream_tasks_only_if_it_may_need_them(
    tasks, has_include_path, expects_defaults, tmp_path, monkeypatch
):
    build_index = TaskIndex.build
    upstream_directory = Path(lm_eval.tasks.__file__).parent
    indexed_paths = []

    def record_paths(paths):
        indexed_paths.extend(paths)
        return build_index([path for path in paths if path != upstream_directory])

    monkeypatch.setattr(TaskIndex, "build", staticmethod(record_paths))
    config = EvaluatorConfig(tasks=tasks, include_path=str(tmp_path) if has_include_path else None)
    with pytest.raises(ValueError, match="hellaswag") if "hellaswag" in tasks[0] else nullcontext():
        config.process_tasks()
    assert (upstream_directory in indexed_paths) == expects_defaults


@pytest.mark.parametrize("task", ["tad_demo", "tad_demo_choice", "tad_demo_captions"])
def test_compare_writes_the_samples_and_scores_of_lm_eval(task, tmp_path):
    """`score_responses` repeats a part of lm-eval's `evaluate`."""
    results = run_lm_eval(MODEL_ARGS, [task], limit=12)
    (outcome,) = compare([answer_no], [task], tmp_path, ["default"], limit=12, log_samples=True)
    samples = read_json_lines(next(outcome.results["default"].parent.glob("samples_*")))
    for actual, expected in zip(samples, json.loads(json.dumps(results["samples"][task])), strict=True):
        assert list(actual) == list(expected)
        assert [list(actual.pop("arguments")["gen_args_0"].values())] == expected.pop("arguments")
        assert actual == expected
    assert json.loads(outcome.results["default"].read_text())["results"] == results["results"]


@pytest.mark.slow
def test_importing_the_task_classes_patches_nothing():
    code = "import tad_eval.harness.task, lm_eval.evaluator as e; print(e.hash_dict_images.__module__, e.os.__name__)"
    assert run_command(sys.executable, "-c", code).stdout.split() == ["lm_eval.utils", "os"]


def test_the_tracker_gets_the_models_name_and_directory(tmp_path):
    tracker = EvaluationTracker(output_path=str(tmp_path))
    results = run_lm_eval(MODEL_ARGS | {"name": "lab/model"}, ["tad_demo"], limit=1, evaluation_tracker=tracker)
    tracker.save_results_aggregated(results, results.pop("samples"))
    assert json.loads(next(tmp_path.glob("lab__model/results_*")).read_text())["model_name"] == "lab/model"


@pytest.mark.parametrize("has_cache", [False, True])
def test_results_are_returned_despite_local_rank(has_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert run_lm_eval(MODEL_ARGS, ["tad_demo"], limit=1, use_cache=str(tmp_path / "c") if has_cache else None)
    assert lm_eval.evaluator.os.environ["LOCAL_RANK"] == os.environ["LOCAL_RANK"] == "1"


def test_use_cache_is_replaced_by_a_cache_for_each_model(tmp_path):
    responses = []
    for revision, function in {"first": answer_no, "second": lambda *_: "Yes"}.items():
        model_args = MODEL_ARGS | {"function": function, "revision": revision}
        results = run_lm_eval(model_args, ["tad_demo"], limit=1, use_cache=str(tmp_path / "c"))
        responses.append(results["samples"]["tad_demo"][0]["resps"])
    assert responses == [[["No"]], [["Yes"]]] and len(list(tmp_path.glob("c_tad/*.sqlite"))) == 2


def test_parse_key_values():
    assert patches.parse_key_values("a=1,b=None,c=x") == {"a": 1, "b": None, "c": "x"}


@pytest.mark.slow
def test_wandb_gets_its_table_of_samples(tmp_path):
    pytest.importorskip("wandb")
    (tmp_path / "model.py").write_text(
        "def answer(waveform, sampling_rate, prompt): return 'No', 0.0, float(len(prompt))"
    )
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    wandb_directories = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    run_command(
        get_program_path("lm_eval"),
        *("--model", "tad", "--model_args", "function=model.py:answer", "--tasks", "tad_demo"),
        *("--limit", 20, "--log_samples", "--output_path", "out", "--wandb_args", "project=test"),
        cwd=tmp_path,
        env=os.environ | offline | wandb_directories,
    )
    table = json.loads(next(tmp_path.glob("wandb/offline-run*/files/media/table/tad_demo_eval_results*")).read_text())
    assert len(table["data"]) == 20 and {"acc", "f1", "auc"} <= set(table["columns"])


def test_lm_eval_names_the_line_of_an_invalid_task_file(tmp_path, caplog):
    (tmp_path / "broken.yaml").write_text("task: broken\ndoc_to_text: Ask: this\n")
    assert "broken" not in TaskManager(include_path=str(tmp_path), include_defaults=False).all_tasks
    assert "broken.yaml, line 2" in caplog.text
