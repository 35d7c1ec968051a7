import shutil
import signal
import sqlite3
import subprocess
import time

import pytest
import soundfile
from support import (
    assert_same_responses,
    create_changing_clip,
    create_clip,
    create_requests,
    create_waveform,
    get_program_path,
    read_cached_keys,
    read_scores,
    run_lm_eval,
    run_methods,
    write_json_lines,
)
from unit_support import read_json_lines

from tad_eval import TadError, compare
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.engine import Engine
from tad_eval.engine.request import SamplingParams
from tad_eval.models.loading.checkpoint import Checkpoint


def get_margins(results):
    return [sample["evidence"]["margin"] for sample in results["samples"]["audio_yesno"]]


def test_cached_run_repeats_without_loading_weights(tiny_checkpoint, questions, tmp_path, monkeypatch):
    options = {
        "metadata": {"questions": questions},
        "use_cache": str(tmp_path / "cache"),
        "gen_kwargs": "max_gen_toks=4",
    }
    first = run_lm_eval({"pretrained": tiny_checkpoint}, **options)
    monkeypatch.setattr(Checkpoint, "load_model", None)
    second = run_lm_eval({"pretrained": tiny_checkpoint}, **options)
    assert second["results"] == first["results"] and get_margins(second) == get_margins(first)
    assert second["config"]["tad_eval"] == first["config"]["tad_eval"]


@pytest.mark.parametrize("change", ["weights", "alpha", "dtype", "yes_words", "prompt", "audio", "question"])
def test_changed_input_invalidates_the_cache(change, tiny_checkpoint, create_tiny_checkpoint, questions, tmp_path):
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    arguments = {"pretrained": str(directory)}
    metadata = {"questions": questions}
    cache_options = {"use_cache": str(tmp_path / "cache"), "cache_requests": True}
    options = {"metadata": metadata, "limit": 3, "gen_kwargs": "max_gen_toks=2"}
    original = run_lm_eval(arguments, **options, **cache_options)
    changed_arguments = {"alpha": 0.5, "dtype": "bfloat16", "yes_words": "oui"}
    if change in changed_arguments:
        arguments[change] = changed_arguments[change]
    elif change == "weights":
        shutil.copy(f"{create_tiny_checkpoint('qwen2_audio', 1)}/model.safetensors", directory)
    elif change == "prompt":
        metadata["prompt"] = "aad"
    elif change == "audio":
        soundfile.write(tmp_path / "siren.wav", create_waveform("whistle"), 16_000)
    elif change == "question":
        write_json_lines(questions, [row | {"question": "Is it loud?"} for row in read_json_lines(questions)])
    actual = get_margins(run_lm_eval(arguments, **options, **cache_options))
    assert get_margins(original) != actual == get_margins(run_lm_eval(arguments, **options))


def test_invalid_clip_is_named_and_finished_responses_are_cached(tiny_checkpoint, tmp_path):
    requests = create_requests()
    invalid_request = requests[0]._replace(clip=create_changing_clip(tmp_path))
    with pytest.raises(TadError, match=r"changed\.wav changed during"):
        run_methods(LocalBackend({"pretrained": tiny_checkpoint}), [*requests, invalid_request], cache=tmp_path)
    assert len(read_cached_keys(next(tmp_path.glob("*.sqlite")))) == len(requests)


def test_newer_cache_format_is_rejected(model, tmp_path):
    run_methods(model, create_requests()[:1], cache=tmp_path)
    with sqlite3.connect(next(tmp_path.glob("*.sqlite"))) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(TadError, match="newer tad-eval"):
        run_methods(model, create_requests()[:1], cache=tmp_path)


def test_only_uncached_requests_are_computed(model, tmp_path):
    run_methods(model, create_requests()[:5], ["tad:1"], tmp_path)
    requests = [*create_requests(), create_requests()[0]._replace(clip=create_clip("drum"))]
    methods = ["tad:1", "default"]
    assert_same_responses(run_methods(model, requests, methods, tmp_path), run_methods(model, requests, methods))
    assert len(read_cached_keys(next(tmp_path.glob("*.sqlite")))) == 2 * len(requests)


@pytest.mark.slow
def test_compare_resumes_after_sigkill(tiny_checkpoint, questions, tmp_path):
    options = {"questions": [questions], "gen_kwargs": {"max_gen_toks": 40, "stop_at_answer": False}}
    command = [get_program_path("tad-eval"), "compare", "--model", f"{tiny_checkpoint},batch_tokens=1"]
    command += ["--methods", "tad:1", "--questions", questions, "--gen_kwargs", "max_gen_toks=40,stop_at_answer=false"]
    with subprocess.Popen([*command, "--output", tmp_path / "killed"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(
            file.stat().st_size > 8192 and read_cached_keys(file) for file in tmp_path.glob("killed/cache/*.sqlite")
        ):
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    (file,) = tmp_path.glob("killed/cache/*.sqlite")
    assert 0 < len(read_cached_keys(file)) < 20
    for output in ("killed", "expected"):
        compare([tiny_checkpoint], ["audio_yesno"], tmp_path / output, ["tad:1"], **options)
    assert len(read_cached_keys(file)) == 20
    assert read_scores(tmp_path / "killed") == pytest.approx(read_scores(tmp_path / "expected"))


def test_partial_outputs_are_cached_and_resumed(model, tmp_path, monkeypatch):
    model.prompt_builder.get_eos_token_ids = lambda model: frozenset()
    requests = create_requests(SamplingParams(40, stop_at_answer=False))[:5]
    steps = []
    pop_finished_outputs = Engine._pop_finished_outputs
    expected = run_methods(model, requests)

    def count_steps(engine):
        steps.append(None)
        if len(steps) == 30:  # the state after a SIGKILL at this step
            shutil.copytree(tmp_path / "cache", tmp_path / "killed")
        return pop_finished_outputs(engine)

    monkeypatch.setattr("tad_eval.backends.generation._SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(Engine, "_pop_finished_outputs", count_steps)
    run_methods(model, requests, cache=tmp_path / "cache")
    (file,) = tmp_path.glob("killed/*.sqlite")
    assert not read_cached_keys(file) and len(read_cached_keys(file, "begun")) == len(requests)
    steps.clear()
    assert_same_responses(run_methods(model, requests, cache=tmp_path / "killed"), expected)
    assert len(steps) < 20 and not read_cached_keys(file, "begun")


@pytest.mark.parametrize("version", ["generation.ANSWERING_VERSION", "local.transformers.__version__"])
def test_changed_code_version_invalidates_the_cache(version, model, tmp_path, monkeypatch):
    run_methods(model, create_requests()[:1], cache=tmp_path)
    monkeypatch.setattr(f"tad_eval.backends.{version}", "99.0")
    run_methods(model, create_requests()[:1], cache=tmp_path)
    assert [len(read_cached_keys(file)) for file in tmp_path.glob("*.sqlite")] == [1, 1]
