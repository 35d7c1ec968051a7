"""Checks docs/python-api.md against the names that `tad_eval` exports."""

import inspect
import random
import re
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from support import create_waveform
from unit_support import ROOT

import tad_eval
from tad_eval.cli import main

PAGE = (ROOT / "docs/python-api.md").read_text(encoding="utf-8")
SIGNATURE_BLOCKS = "".join(re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL))
# The parameter list of each documented name. A signature's continuation lines are indented.
DOCUMENTED_PARAMETERS = dict(re.findall(r"^([\w.]+)(\(.*(?:\n +.*)*\))$", SIGNATURE_BLOCKS, re.MULTILINE))
NAMES_WITHOUT_SIGNATURE = {"LayerRange", "TadError"}


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]


def list_actual_parameters(name):
    if name == "YesNoMetric.compute":
        # `evaluate.Metric.compute` takes only keywords, and passes them to `_compute`.
        parameters = list_parameters(tad_eval.YesNoMetric._compute)
        return [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    return list_parameters(attrgetter(name)(tad_eval))


def test_every_exported_name_is_documented():
    documented_names = {name.partition(".")[0] for name in DOCUMENTED_PARAMETERS}
    assert documented_names | NAMES_WITHOUT_SIGNATURE == set(tad_eval.__all__)
    assert [name for name in tad_eval.__all__ if f"`{name}`" not in PAGE] == []


@pytest.mark.parametrize("name", DOCUMENTED_PARAMETERS)
def test_documented_signature_equals_the_actual_one(name):
    documented_function = eval(f"(lambda {DOCUMENTED_PARAMETERS[name][1:-1]}: None)")
    assert list_parameters(documented_function) == list_actual_parameters(name)


def run_training_script(script):
    """Return the trained weights, and the next draw of each global random number generator."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    namespace = {}
    exec(script, namespace)
    return namespace["model"].state_dict(), (random.random(), np.random.random(), torch.rand(1).item())


@pytest.mark.slow
def test_training_loop_draws_a_curve_and_does_not_affect_training(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_clips").mkdir()
    soundfile.write("my_clips/dog.wav", create_waveform("knock", seed=1), 16_000)
    script = re.search(r"## In a training loop.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
    script = script.replace("Qwen/Qwen2-Audio-7B-Instruct", str(tiny_checkpoint))
    script_without_evaluation = script.replace("        evaluate_model(step)", "        pass")
    assert script_without_evaluation != script

    actual_weights, actual_draws = run_training_script(script)
    expected_weights, expected_draws = run_training_script(script_without_evaluation)
    torch.testing.assert_close(actual_weights, expected_weights, rtol=0, atol=0)
    assert actual_draws == expected_draws

    assert set(tad_eval.load_results("training").scores["model"]) == {"mine-step2", "mine-step4"}
    assert main(["report", "training", "--output", "training/report"]) == 0
    assert list(Path("training/report/figures/curves").rglob("*.csv"))
