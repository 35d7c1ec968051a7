"""Runs the commands and the Python in the docs, with a tiny model and small data sets in place of the real ones."""

import importlib.util
import re
import shlex
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import soundfile
from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks._index import TaskIndex
from stub_judge import JudgeHandler
from stub_server import run_stub_server
from support import create_waveform
from unit_support import ROOT

from tad_eval.benchmarks.prompts import BUILTIN_PROMPTS, PromptTemplate
from tad_eval.cli import main
from tad_eval.engine.request import SamplingParams

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if page.name not in ("limitations.md", "terms.md")]
CODE_BLOCK = re.compile(r"(?:`(?P<file>[\w/.]+)`:\n\n)?```(?P<language>\w+)\n(?P<code>.*?)```", re.DOTALL)


def write_example_data(directory):
    for name in ("my_clips", "my_audiocaps", "my_tasks"):
        (directory / name).mkdir()
    for name, sound in {"dog": "knock", "rain": "drum"}.items():
        soundfile.write(directory / f"my_clips/{name}.wav", create_waveform(sound, seed=1), 16_000)
    (directory / "my_clips/labels.csv").write_text("file,sound\ndog.wav,dog\nrain.wav,rain\n")
    (directory / "my_clips/questions.csv").write_text("audio,question,answer\ndog.wav,Is there a dog?,yes\n")
    (directory / "responses.csv").write_text("entry_id,response,sampling_method\n0,Yes,random\n")
    (directory / "my-lab/my-sounds").mkdir(parents=True)
    recording = {"bytes": (directory / "my_clips/dog.wav").read_bytes(), "path": "dog.wav"}
    rows = pd.DataFrame([{"recording": recording, "ask": "Is there a dog?", "truth": "yes"}])
    rows.to_parquet(directory / "my-lab/my-sounds/test.parquet")
    for audio in pd.read_parquet(directory / "kuanhuggingface/audiocaps_hallucination/test.parquet")["audio"]:
        (directory / "my_audiocaps" / audio["path"]).write_bytes(audio["bytes"])


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.slow
def test_documented_examples_run(page, tiny_checkpoint, small_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(directory := shutil.copytree(small_hub, tmp_path / "work"))
    write_example_data(directory)
    # As with data sets, a local directory takes precedence over the Hub.
    for name in ("Qwen/Qwen2-Audio-7B-Instruct", "google/gemma-3n-E4B-it"):
        shutil.copytree(tiny_checkpoint, name)
    monkeypatch.setattr("tad_eval.models.loading.checkpoint.get_demo_checkpoint", lambda: Path(tiny_checkpoint))
    # To save time: short responses, and no index of lm-eval's own tasks.
    monkeypatch.setattr("tad_eval.harness.instances.SamplingParams", lambda _, *rest: SamplingParams(3, *rest))
    build_index = TaskIndex.build
    monkeypatch.setattr(
        TaskIndex,
        "build",
        staticmethod(lambda paths: build_index([path for path in paths if path.parent.name != "lm_eval"])),
    )

    command_count = 0
    with run_stub_server() as server, run_stub_server() as judge:
        judge.RequestHandlerClass = JudgeHandler
        judge.create_reply = lambda prompt: "Verdict: rejects"
        for block in CODE_BLOCK.finditer(page.read_text(encoding="utf-8")):
            code = block["code"].replace("http://localhost:8000/v1", server.arguments["base_url"])
            code = code.replace("http://localhost:8080/v1", judge.arguments["base_url"])
            if block["file"]:
                Path(block["file"]).write_text(code)
            elif block["language"] == "python":
                exec(code, {})
            for command in map(shlex.split, code.replace("\\\n", "").splitlines() if block["language"] == "sh" else ()):
                if re.search("base_url|judge_url", shlex.join(command)) and not importlib.util.find_spec("openai"):
                    continue
                if command[0] == "tad-eval":
                    assert main(command[1:]) == 0, command
                elif command[0] == "lm_eval":
                    monkeypatch.setattr(sys, "argv", command)
                    cli_evaluate()
                command_count += command[0] in ("tad-eval", "lm_eval")
    assert command_count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not heading or f"# {heading.replace('-', ' ')}\n" in file.read_text(encoding="utf-8").lower(), heading


@pytest.mark.parametrize("name", sorted(BUILTIN_PROMPTS))
def test_builtin_prompt_is_documented(name):
    page = (ROOT / "docs/tasks.md").read_text(encoding="utf-8")
    prompt = PromptTemplate(name).render("QUESTION", ("OPTION 1", "OPTION 2"))
    assert f"| `{name}` | `{prompt}` |" in page or f"```text\n{prompt}\n```" in page
