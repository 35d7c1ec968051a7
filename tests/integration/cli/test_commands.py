"""The exit codes and messages of the `tad-eval` command."""

import sys

import pytest
from support import run_cli, run_command, run_lm_eval

from tad_eval import TadError
from tad_eval.cli import main


def test_help_imports_no_heavy_library():
    code = "import sys, tad_eval.cli as c; c.create_parser().format_help(); print(*sys.modules)"
    assert not {"numpy", "torch", "lm_eval", "pydantic"} & set(run_command(sys.executable, "-c", code).stdout.split())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("audit audiocaps_hall_populr", "Did you mean 'audiocaps_hall_popular'"),
        ("audit nowhere.csv", "no file nowhere.csv"),
        ("audit audio_yesno", "--metadata questions=FILE"),
        ("audit tad_demo --metadata prompt", "key=value"),
        ("report . --output out", "No results"),
        ("verify .", "not a submission"),
        ("ask nowhere.wav Dog? --model model.py:answer", "missing"),
        ("compare --model model.py:answer --methods tad:high --output out", "alpha='high'"),
        ("compare --model model.py:answer --methods dola:0 --output out", "only by name"),
        ("compare --model model.py:answer,alpha=2 --output out", "--methods"),
        ("compare --model model.py:answer --tasks tad_demo --limit 0 --output out", "--limit"),
        ("check ./nowhere", "nowhere does not exist"),
        ("check model.py", "it is a file"),
    ],
)
def test_an_invalid_argument_prints_a_short_error(command, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text("def answer(waveform, sampling_rate, prompt): return 'Yes'")
    assert main(command.split()) == 1
    message = capsys.readouterr().err
    assert expected in message and len(message) < 600


@pytest.mark.parametrize("name", ["runs/checkpoint-5", "/runs/a/checkpoint-5"])
def test_a_missing_directory_is_reported_before_any_data_is_loaded(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("tad_eval.harness.audio_task.load_benchmark", lambda *_: pytest.fail("it loads the data"))
    assert main(["compare", "--model", name, "--output", "out"]) == 1
    message = capsys.readouterr().err
    assert "checkpoint-5 does not exist" in message and "network" not in message
    with pytest.raises(TadError, match="checkpoint-5 does not exist"):
        run_lm_eval({"pretrained": name}, ["clotho_aqa"])


def test_offline_mode_prints_the_login_hint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["audit", "audio_hall_order"]) == main(["check", "some-lab/gated-model"]) == 1
    assert capsys.readouterr().err.count("hf auth login") == 2


def test_check_prints_the_prompt_and_the_parity_result(tiny_checkpoint, capsys):
    assert run_cli("check", tiny_checkpoint) == 0
    output = capsys.readouterr().out
    assert "<|audio_bos|><|AUDIO|><|audio_eos|>" in output and "' Yes'" in output
    assert "its margins equal the plain" in output and "30 s" in output and "questions a second" in output


def test_ask_prints_the_evidence_of_each_method(tiny_checkpoint, questions, capsys):
    assert run_cli("ask", questions.parent / "bell.wav", "A bell?", "--model", tiny_checkpoint) == 0
    output = capsys.readouterr().out
    assert "gated" in output and "tad:0.5" in output
