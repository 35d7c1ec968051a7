"""Variables that are left over from a distributed job neither hang a run nor discard its results."""

import socket

import pytest
import torch
from support import get_scores, read_scores, run_lm_eval

from tad_eval import TadError, compare
from tad_eval.backends import distributed
from tad_eval.models.devices import resolve_device

RENDEZVOUS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.fixture
def set_variables(monkeypatch):
    distributed._warn_of_stray_variables.cache_clear()

    def set_environment(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_environment


@pytest.fixture
def function_spec(tmp_path):
    (tmp_path / "model.py").write_text("def answer(waveform, sampling_rate, prompt): return 'Yes'")
    return f"{tmp_path}/model.py:answer"


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_RANK": "1"},
        {"RANK": "1"},
        {"WORLD_SIZE": "2"},
        {"LOCAL_WORLD_SIZE": "8"},
        {"WORLD_SIZE": "many", "LOCAL_RANK": ""},
        {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"},
        {"WORLD_SIZE": "2"} | RENDEZVOUS,
        {"WORLD_SIZE": "2", "RANK": "2"} | RENDEZVOUS,
        {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "1"} | RENDEZVOUS,
    ],
    ids=str,
)
def test_stray_variables_are_ignored_with_a_warning(
    variables, set_variables, function_spec, questions, tmp_path, caplog
):
    def compute_accuracy():
        model_args = {"function": function_spec, "method": "default"}
        results = run_lm_eval(model_args, metadata={"questions": questions}, use_cache=str(tmp_path / "cache"))
        return get_scores(results)["acc"]

    expected = compute_accuracy()
    set_variables(variables)
    compare([function_spec], ["audio_yesno"], tmp_path / "out", ["default"], questions=[questions])
    assert compute_accuracy() == read_scores(tmp_path / "out")["acc"] == expected
    assert caplog.text.count("running as a single process") == 1


def test_stray_local_rank_does_not_select_a_gpu(set_variables, monkeypatch):
    set_variables({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"})
    for name, value in {"is_available": lambda: True, "device_count": lambda: 2, "set_device": lambda _: None}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    assert resolve_device(None) == "cuda:0"
    set_variables({"WORLD_SIZE": "2", "RANK": "1"} | RENDEZVOUS)
    assert resolve_device(None) == "cuda:1"


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.slow
def test_job_whose_other_process_never_starts_times_out(rank, set_variables, function_spec, tmp_path, caplog):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        if rank == 0:  # rank 0 listens on the port, and rank 1 finds no listener
            reserved.close()
        set_variables(RENDEZVOUS | {"WORLD_SIZE": "2", "RANK": str(rank), "MASTER_PORT": str(port)})
        set_variables({"TAD_EVAL_RENDEZVOUS_TIMEOUT": "1"})
        with pytest.raises(TadError, match=r"WORLD_SIZE=2 are set.*did not join.*unset WORLD_SIZE"):
            compare([function_spec], ["tad_demo"], tmp_path)
    assert "waiting up to 1 s" in caplog.text


def test_loaded_model_in_a_training_job_keeps_the_contract_of_simple_evaluate(set_variables, questions, tmp_path):
    """`simple_evaluate` returns results on local rank 0 only. `compare` writes them in every process."""

    def answer_yes(waveform, sampling_rate, prompt):
        return "Yes"

    set_variables({"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"} | RENDEZVOUS)
    assert run_lm_eval({"function": answer_yes, "method": "default"}, metadata={"questions": questions}) is None
    compare([answer_yes], ["audio_yesno"], tmp_path / "out", ["default"], questions=[questions])
    assert read_scores(tmp_path / "out")["acc"] > 0
