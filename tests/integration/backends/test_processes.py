import json
import random
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest
from support import (
    get_program_path,
    get_scores,
    read_cached_keys,
    read_scores,
    run_command,
    run_lm_eval,
    write_json_lines,
)
from unit_support import read_json_lines

from tad_eval import compare, load_results

TASK_FLAGS = ["--tasks", "audio_yesno", "--gen_kwargs", "max_gen_toks=4"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def create_lm_eval_command(checkpoint, questions):
    flags = ["--model", "tad", "--model_args", f"pretrained={checkpoint}", "--metadata", f"questions={questions}"]
    return [get_program_path("lm_eval"), *flags, *TASK_FLAGS, "--use_cache", "cache", "--output_path", "out"]


def create_compare_command(model, questions, *flags):
    flags = ["--model", model, "--methods", "tad:1", "--questions", questions, "--output", "out", *flags]
    return [get_program_path("tad-eval"), "compare", *flags]


def create_torchrun_command(command, port, *flags):
    rendezvous = ["--master_addr", "127.0.0.1", "--master_port", port]
    return list(map(str, [get_program_path("torchrun"), *rendezvous, *flags, "--no_python", *command]))


def run_on_two_nodes(command, directories):
    """Simulate two nodes without a shared file system: each runs on loopback in one of `directories`."""
    port = find_free_port()
    nodes = []
    for node_rank, directory in enumerate(directories):
        directory.mkdir(exist_ok=True)
        torchrun = create_torchrun_command(command, port, "--nnodes", 2, "--node_rank", node_rank)
        with (directory / "log").open("w") as log:
            nodes.append(subprocess.Popen(torchrun, cwd=directory, stdout=log, stderr=log))
    try:
        for node, directory in zip(nodes, directories, strict=True):
            assert node.wait(200) == 0, (directory / "log").read_text()[-3000:]
    finally:
        for node in nodes:
            node.terminate()


@pytest.fixture
def expected_scores(tiny_checkpoint, questions):
    """The scores of a single process."""
    options = {"metadata": {"questions": questions}, "gen_kwargs": "max_gen_toks=4"}
    return pytest.approx(get_scores(run_lm_eval({"pretrained": tiny_checkpoint}, **options)))


@pytest.mark.slow
def test_two_processes_shard_lm_eval_by_clip(tiny_checkpoint, questions, expected_scores, tmp_path):
    launcher = [get_program_path("accelerate"), "launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", 0]
    run_command(*launcher, "--no_python", *create_lm_eval_command(tiny_checkpoint, questions), cwd=tmp_path)
    assert read_scores(tmp_path / "out") == expected_scores
    first, second = (read_cached_keys(file) for file in tmp_path.glob("cache_tad/*.sqlite"))
    assert len({*first, *second}) == len(first) + len(second) == 20


@pytest.mark.slow
def test_two_nodes_shard_lm_eval(tiny_checkpoint, questions, expected_scores, tmp_path):
    directories = [tmp_path / "node0", tmp_path / "node1"]
    run_on_two_nodes(create_lm_eval_command(tiny_checkpoint, questions), directories)
    assert read_scores(directories[0] / "out") == read_scores(directories[1] / "out") == expected_scores
    first, second = (read_cached_keys(next(directory.glob("cache_tad/*.sqlite"))) for directory in directories)
    assert first and second and len({*first, *second}) == len(first) + len(second) == 20


@pytest.mark.slow
def test_two_nodes_resume_compare_from_the_cache_of_node_1(tiny_checkpoint, questions, expected_scores, tmp_path):
    node_0, node_1 = directories = [tmp_path / "node0", tmp_path / "node1"]
    rows = [row for row in read_json_lines(questions) if row["audio"] != "bell.wav"]
    options = {"questions": [write_json_lines(tmp_path / "subset.jsonl", rows)], "gen_kwargs": {"max_gen_toks": 4}}
    compare([tiny_checkpoint], ["audio_yesno"], tmp_path / "earlier", ["tad:1"], **options)
    shutil.copytree(tmp_path / "earlier/cache", node_1 / "out/cache")
    run_on_two_nodes(create_compare_command(tiny_checkpoint, questions, *TASK_FLAGS), directories)
    assert read_scores(node_0 / "out") == expected_scores and (node_0 / "out/report/index.html").exists()
    assert not list(node_1.rglob("results_*"))
    assert sum(len(read_cached_keys(file)) for file in tmp_path.glob("node*/out/cache/*.sqlite")) == 20


@pytest.mark.slow
def test_two_processes_resume_after_sigkill_at_random_times(create_tiny_checkpoint, questions, tmp_path):
    checkpoint = create_tiny_checkpoint("qwen2_audio")
    flags = ["--gen_kwargs", "max_gen_toks=150,stop_at_answer=false"]
    command = create_compare_command(f"{checkpoint},batch_tokens=2", questions, *flags)
    rng = random.Random(0)

    def start_job():
        torchrun = create_torchrun_command(command, find_free_port(), "--nproc_per_node", 2)
        return psutil.Popen(torchrun, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def read_keys():
        files = [file for file in tmp_path.glob("out/cache/*.sqlite") if file.stat().st_size > 8192]
        return [key for file in files for key in read_cached_keys(file)]

    previous_keys = []
    for _ in range(2):
        launcher = start_job()
        while launcher.poll() is None and len(read_keys()) == len(previous_keys):
            time.sleep(0.05)
        time.sleep(rng.uniform(0, 1))
        for process in (*launcher.children(recursive=True), launcher):
            process.kill()
        launcher.wait()
        assert set(previous_keys) < set(read_keys()) and len(read_keys()) < 20
        previous_keys = read_keys()
    assert start_job().wait(200) == 0 and len(read_keys()) == len(set(read_keys())) == 20

    options = {"gen_kwargs": {"max_gen_toks": 150, "stop_at_answer": False}, "questions": [questions]}
    compare([checkpoint], ["audio_yesno"], tmp_path / "expected", ["tad:1"], **options)
    actual, expected = (load_results(tmp_path / name).answers["response"].tolist() for name in ("out", "expected"))
    assert actual == expected


TRAINING_JOB = """
import json, sys
import lm_eval, torch, transformers
from lm_eval.tasks import TaskManager
from tad_eval import TADLM

torch.distributed.init_process_group("gloo")
if torch.distributed.get_rank() == 0:
    model = transformers.AutoModelForMultimodalLM.from_pretrained(sys.argv[1])
    runs = []
    for lm in TADLM(model, processor=transformers.AutoProcessor.from_pretrained(sys.argv[1])), TADLM(sys.argv[1]):
        manager = TaskManager(include_defaults=False, metadata={"questions": sys.argv[2]})
        options = {"tasks": ["audio_yesno"], "task_manager": manager, "gen_kwargs": "max_gen_toks=4"}
        runs.append(lm_eval.simple_evaluate(lm, **options))
    json.dump([{"results": run["results"]} for run in runs], open("runs.json", "w"))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_rank_0_of_a_training_job_evaluates_alone(tiny_checkpoint, questions, expected_scores, tmp_path):
    command = [sys.executable, "-c", TRAINING_JOB, tiny_checkpoint, questions]
    run_command(*create_torchrun_command(command, find_free_port(), "--nproc_per_node", 2), cwd=tmp_path)
    assert list(map(get_scores, json.loads((tmp_path / "runs.json").read_text()))) == [expected_scores] * 2
