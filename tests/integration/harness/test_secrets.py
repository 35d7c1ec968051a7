"""No credential reaches a file that a run writes, or a tad-eval message."""

import json
import logging
import sys
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import lm_eval.evaluator
import pandas as pd
import pytest
import soundfile
import yaml
from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import TaskIndex
from stub_server import run_stub_server
from support import create_waveform, run_cli, run_lm_eval

from tad_eval import TadError, compare
from tad_eval.backends.registry import create_backend
from tad_eval.commands.compare import parse_model_arguments
from tad_eval.redaction import redact_url

SECRET = "s3cr3tvalue"


def answer_yes(waveform, sampling_rate, prompt):
    return "Yes"


def assert_no_secret(directory):
    files = [file for file in directory.rglob("*") if file.is_file()]
    assert any(file.name.startswith("results_") for file in files)
    for file in files:
        content = pd.read_parquet(file).to_csv().encode() if file.suffix == ".parquet" else file.read_bytes()
        assert SECRET not in str(file) and SECRET.encode() not in content, file


def write_task(extra_lines="", **config):
    config = {"task": "private", "dataset_path": "csv", "test_split": "test"} | config
    config |= {"doc_to_audio": "audio", "doc_to_text": "question", "doc_to_target": "answer"}
    header = "class: !function tad_eval.harness.task.YesNoTask\n"
    Path("private.yaml").write_text(header + yaml.safe_dump(config) + extra_lines)


def run_lm_eval_command(monkeypatch, *arguments):
    build_index = TaskIndex.build  # lm-eval's own tasks take seconds to index
    monkeypatch.setattr(
        TaskIndex,
        "build",
        staticmethod(lambda paths: build_index([path for path in paths if path.parent.name != "lm_eval"])),
    )
    monkeypatch.setattr(sys, "argv", ["lm_eval", *arguments, "--log_samples", "--output_path", "out/lm_eval"])
    cli_evaluate()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("siren.wav", create_waveform(), 16_000)
    (tmp_path / "questions.csv").write_text("audio,question,answer\nsiren.wav,A siren?,yes\nsiren.wav,A dog?,no\n")
    (tmp_path / "model.py").write_text("def answer(waveform, sampling_rate, prompt): return 'Yes'")
    return tmp_path


@pytest.fixture
def file_server_url(workspace):
    class QuietHandler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=workspace)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("is_signed_url", [False, True])
def test_dataset_credentials_reach_no_file(is_signed_url, workspace, file_server_url, monkeypatch):
    location = f"{file_server_url}/questions.csv" if is_signed_url else "questions.csv"
    dataset_kwargs = {"data_files": {"test": location + f"?sig={SECRET}/{SECRET}" * is_signed_url}, "token": SECRET}
    write_task(dataset_kwargs=dataset_kwargs | {"storage_options": {"s3": {"secret": SECRET}}})
    task = ["--tasks", "private", "--include_path", "."]
    assert run_cli("compare", "--model=model.py:answer", "--methods=default", *task, "--output", "out/compare") == 0
    assert run_cli("submit", "out/compare", "--name", "lab/model", "--output", "out/bundle") == 0
    model = ["--model", "tad", "--model_args", "function=model.py:answer,method=default"]
    run_lm_eval_command(monkeypatch, *model, *task, "--metadata", f"api_key={SECRET}")

    assert_no_secret(workspace / "out")
    for command in ("compare", "lm_eval"):
        (file,) = (workspace / "out" / command).rglob("results_*.json")
        config = json.loads(file.read_text())["configs"]["private"]
        expected = {"data_files": {"test": location}, "token": "REDACTED", "storage_options": "REDACTED"}
        assert config["dataset_kwargs"] == expected
        assert config["metadata"]["tad_eval"]["source"]["name"] == "questions.csv"


def test_loader_gets_the_token_and_its_source_code_is_not_recorded(workspace):
    (workspace / "loader.py").write_text(
        "import datasets\n\n"
        "def load(access_code, **metadata):\n"
        f"    assert access_code == {SECRET!r}\n"
        "    return datasets.load_dataset('csv', data_files={'test': 'questions.csv'})\n"
    )
    write_task("custom_dataset: !function loader.load", dataset_path=None, dataset_kwargs={"access_code": SECRET})
    (outcome,) = compare([answer_yes], ["private"], "out", ["default"], include_path=".")
    assert outcome.error is None
    assert_no_secret(workspace / "out")


@pytest.mark.parametrize("file_name", ["absent.csv", "questions.csv"])
def test_error_does_not_quote_a_signed_url(file_name, workspace, file_server_url):
    (workspace / "questions.csv").write_text("audio,question\nsiren.wav,A siren?\n")
    write_task(
        dataset_kwargs={"data_files": {"test": f"{file_server_url}/{file_name}?sig={SECRET}"}}, columns={"a": "b"}
    )
    with pytest.raises(TadError) as raised:
        compare([answer_yes], ["private"], "out", ["default"], include_path=".")
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_loader_error_does_not_quote_a_token(workspace):
    (workspace / "loader.py").write_text("def load(token, **metadata):\n    raise OSError(f'401 for {token}')\n")
    write_task("custom_dataset: !function loader.load", dataset_path=None, dataset_kwargs={"token": SECRET})
    with pytest.raises(TadError, match=r"401 for <dataset_kwargs\.token>") as raised:
        compare([answer_yes], ["private"], "out", ["default"], include_path=".")
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.fixture
def base_url():
    pytest.importorskip("openai")
    with run_stub_server() as server:
        yield f"http://user:{SECRET}@127.0.0.1:{server.server_port}/{SECRET}/v1?q={SECRET}"


def test_base_url_credentials_reach_no_file_or_message(base_url, workspace, monkeypatch, capsys, caplog):
    caplog.set_level(logging.DEBUG, "tad_eval")
    server = f"base_url={base_url},model=stub"
    task = ["--tasks", "audio_yesno", "--metadata", "questions=questions.csv"]
    assert run_cli("compare", "--model", server, "--methods", "default", *task, "--output", "out/compare") == 0
    run_lm_eval_command(monkeypatch, "--model", "tad-server", "--model_args", server, *task, "--use_cache", "out/cache")
    assert run_cli("report", "out/lm_eval", "--output", "out/report") == 0
    assert run_cli("submit", "out/lm_eval", "--name", "lab/model", "--output", "out/bundle") == 0

    assert_no_secret(workspace / "out")
    assert SECRET not in capsys.readouterr().out
    assert not [
        record for record in caplog.records if record.name.startswith("tad_eval") and SECRET in record.getMessage()
    ]
    for command in ("compare", "lm_eval"):
        (file,) = (workspace / "out" / command).rglob("results_*.json")
        model_args = json.loads(file.read_text())["config"]["model_args"]
        assert (model_args["base_url"], model_args["model"]) == (redact_url(base_url), "stub")


def test_task_of_another_class_and_model_args_as_a_string_are_redacted(base_url, workspace):
    def get_audio(doc):
        return [{"array": create_waveform(), "sampling_rate": 16_000}]

    task = {"task": "other", "dataset_path": "csv", "test_split": "test", "output_type": "generate_until"}
    task |= {"doc_to_text": "question", "doc_to_target": "answer", "doc_to_audio": get_audio}
    task["dataset_kwargs"] = {"data_files": {"test": "questions.csv"}, "token": SECRET}
    task["metadata"] = {"base_url": base_url, "num_speakers": 2}
    task["process_results"] = lambda doc, responses: {"exact_match": 1}
    results = lm_eval.simple_evaluate(
        model="tad-server",
        model_args=f"base_url={base_url},model=stub",
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
    )
    assert SECRET not in repr(results) and results["configs"]["other"]["metadata"]["num_speakers"] == 2


def test_base_url_is_redacted_by_an_unpatched_simple_evaluate(base_url, workspace, monkeypatch):
    """A program may import it before the start-up hook is installed."""
    monkeypatch.setattr(lm_eval.evaluator, "simple_evaluate", lm_eval.evaluator.simple_evaluate.__wrapped__)
    model_args = {"base_url": base_url, "model": "stub"}
    results = run_lm_eval(model_args, metadata={"questions": "questions.csv"}, model="tad-server")
    assert SECRET not in repr(results) and results["config"]["model_args"]["model"] == "stub"


def test_model_args_of_the_caller_are_not_modified(base_url, workspace):
    model_args = {"base_url": base_url, "model": "stub"}
    results = run_lm_eval(model_args, metadata={"questions": "questions.csv"}, model="tad-server")
    assert SECRET not in repr(results) and model_args["base_url"] == base_url


@pytest.mark.parametrize(
    "model",
    [
        f"https://user:{SECRET}@HOST/v1",
        f"https://HOST/{SECRET}/v1?api-version=1",
        f"base_url=ftp://user:{SECRET}@HOST,model=stub",
        f"base_url=user:{SECRET}@HOST,model=stub",
        f"base_url=https://user:first,{SECRET}@HOST/v1,model=stub",
        f"base_url=https://HOST/v1?keys=first,{SECRET},model=stub",
        f"base_url=https://HOST/v1,model=stub,api_key={SECRET}",
    ],
)
def test_invalid_server_arguments_are_rejected_without_the_credential(model, file_server_url):
    """Constructing a backend validates its arguments and opens no connection."""
    model = model.replace("HOST", file_server_url.removeprefix("http://"))
    with pytest.raises(TadError) as raised:
        create_backend(parse_model_arguments(model))
    assert SECRET not in "".join(traceback.format_exception(raised.value))
