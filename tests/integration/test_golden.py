"""The outputs and keys that tests/golden freezes. A refactoring must not change them."""

import json
import shutil

import pytest
from support import run_cli
from unit_support import GOLDEN

import tad_eval
from tad_eval.custom_code import compute_version
from tad_eval.harness.loading import load_tasks
from tad_eval.methods.registry import MethodRegistry

GOLDEN_FILE = GOLDEN / "demo.json"
FORMAT_3 = GOLDEN / "format_3"
TASKS = ["tad_demo", "tad_demo_choice", "tad_demo_captions"]
METHODS = ["default", "aad:1", "tad:1", "avs"]


def compute_demo_rows(output_directory):
    (outcome,) = tad_eval.compare(["demo"], TASKS, output_directory, METHODS, metadata={"clips": 2})
    assert outcome.error is None
    answers = tad_eval.load_results(output_directory).answers.sort_values(["task", "method", "id"])
    columns = ["task", "method", "id", "response", "answer", "margin", "margin_audio", "margin_silent"]
    return json.loads(answers[columns].to_json(orient="values"))


@pytest.mark.slow
def test_the_demo_gives_its_golden_responses_and_margins(tmp_path):
    expected_rows = json.loads(GOLDEN_FILE.read_text())
    for actual, expected in zip(compute_demo_rows(tmp_path), expected_rows, strict=True):
        assert actual == pytest.approx(expected, abs=2e-3)


def test_every_response_is_read_from_the_golden_cache(tmp_path, monkeypatch):
    """This pins the request keys, the model's fingerprint and the clips' ids. The function fails if it is called."""
    monkeypatch.setenv("GOLDEN_CACHE_ONLY", "1")
    shutil.copytree(FORMAT_3 / "cache", tmp_path / "cache")
    model = f"{FORMAT_3 / 'model.py'}:answer,revision=1,name=lab/model"
    (outcome,) = tad_eval.compare([model], ["audio_yesno"], tmp_path, questions=[FORMAT_3 / "questions.csv"])
    assert outcome.error is None
    columns = ["method", "id", "response", "answer", "margin"]
    actual = tad_eval.load_results(tmp_path).answers[columns]
    expected = tad_eval.load_results(FORMAT_3 / "bundle").answers[columns]
    assert sorted(actual.to_numpy().tolist()) == sorted(expected.to_numpy().tolist()) and len(actual) == 20


def test_the_golden_submission_verifies():
    assert run_cli("verify", FORMAT_3 / "bundle", "--metadata", f"questions={FORMAT_3 / 'questions.csv'}") == 0


def test_the_fingerprints_are_unchanged():
    expected = json.loads((GOLDEN / "fingerprints.json").read_text())
    tasks = load_tasks(TASKS, {}, with_audio=False)["tasks"]
    (method_class,) = MethodRegistry(FORMAT_3 / "method.py").custom_classes
    actual = {name: task.benchmark.compute_fingerprint() for name, task in tasks.items()}
    assert actual | {"method.py": compute_version(method_class)} == expected
