"""The demo model: real weights that anyone can download, against the paper's equations on unmodified transformers."""

import pytest
import soundfile
import stock
import transformers

from tad_eval import compare, load_results
from tad_eval.benchmarks import demo
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.models.demo import get_demo_checkpoint
from tad_eval.storage.reader import find_runs

pytestmark = pytest.mark.slow


def test_the_demo_model_uses_the_audio_and_hallucinates(tmp_path):
    tasks = ["tad_demo", "tad_demo_choice", "tad_demo_captions"]
    compare(["demo"], tasks[:1], tmp_path, ["default"])
    compare(["demo"], tasks[1:], tmp_path, ["default"], metadata={"clips": 4})
    scores = load_results(tmp_path).scores
    default = scores.query("method == 'default'").set_index(["task", "metric"])["value"]
    assert default["tad_demo", "auc"] >= 0.85 and default["tad_demo", "hallucination_rate"] >= 0.2
    assert default["tad_demo_choice", "acc"] >= 0.6 and default["tad_demo_captions", "coverage"] >= 0.6
    assert {run.metadata.engine for run in find_runs([tmp_path])} == {"shared"}


def test_the_demo_model_agrees_with_the_papers_equations(tmp_path):
    compare(["demo"], ["tad_demo"], tmp_path, ["tad:1"], metadata={"clips": 3})
    assert {run.metadata.engine for run in find_runs([tmp_path])} == {"shared"}

    model = transformers.AutoModelForMultimodalLM.from_pretrained(get_demo_checkpoint())
    processor = stock.load_processor(get_demo_checkpoint())
    clips = demo.load(TaskOptions(), True).fetch(())
    rows = load_results(tmp_path).answers
    # One row on which the gate fires, and one on which it does not.
    for row in (rows[rows["gated"].astype(bool) == gated].iloc[-1] for gated in (True, False)):
        soundfile.write(file := tmp_path / "clip.wav", clips[row["audio"]].decode(16_000), 16_000, "FLOAT")
        prompt = PromptTemplate("paper").source.replace("{{ question }}", row["question"])
        audio_inputs, silent_inputs = (
            stock.build_inputs(processor, path, prompt) for path in (file, stock.write_silent_copy(file))
        )
        text, margins = stock.generate_with_tad(
            model, processor.tokenizer, audio_inputs, silent_inputs, 1, 2.5, length=1, ends=[]
        )
        assert row["response"].startswith(text)
        assert row[["margin_audio", "margin_silent", "margin"]].tolist() == pytest.approx(margins, abs=2e-3)
