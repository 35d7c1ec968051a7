"""The documented calls for a loaded model do not disturb a training loop's random number generators."""

import random

import numpy as np
import pytest
import torch
import transformers as tf
from support import get_scores, run_lm_eval

from tad_eval import TADLM, compare, load_results
from tad_eval.harness.random_state import preserve_random_state

NO_SEEDS = {"random_seed": None, "numpy_random_seed": None, "torch_random_seed": None}
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def draw_numbers(*arguments):
    return [random.random(), np.random.random(), *(torch.rand(1, device=device).item() for device in DEVICES)]


def set_seeds():
    random.seed(71)
    np.random.seed(72)
    torch.manual_seed(73)


def score_with_lm_eval(model, processor, questions, output_directory):
    lm = TADLM(model, processor=processor)
    results = run_lm_eval({}, model=lm, metadata={"questions": questions}, gen_kwargs="max_gen_toks=2", **NO_SEEDS)
    return get_scores(results)["acc"]


def score_with_compare(model, processor, questions, output_directory):
    models = [{"pretrained": model, "processor": processor}]
    gen_kwargs = {"max_gen_toks": 2}
    compare(models, ["audio_yesno"], output_directory, ["tad"], gen_kwargs=gen_kwargs, questions=[questions])
    return load_results(output_directory).scores.query("metric == 'acc'")["value"].item()


@pytest.mark.parametrize("get_score", [score_with_lm_eval, score_with_compare])
@pytest.mark.parametrize("has_hook", [False, pytest.param(True, marks=[pytest.mark.allows_fallback, pytest.mark.slow])])
def test_evaluation_returns_scores_and_preserves_the_random_state(
    has_hook, get_score, tiny_checkpoint, questions, tmp_path
):
    model = tf.AutoModelForMultimodalLM.from_pretrained(tiny_checkpoint).to(DEVICES[-1])
    processor = tf.AutoProcessor.from_pretrained(tiny_checkpoint)
    if has_hook:  # like dithering and LayerDrop, it draws in every forward pass
        model.model.multi_modal_projector.register_forward_hook(lambda *arguments: draw_numbers() and None)
    set_seeds()
    expected = draw_numbers()
    set_seeds()
    score = get_score(model, processor, questions, tmp_path / "out")
    assert draw_numbers() == expected and 0 < score < 1


def test_cuda_states_are_restored_after_an_error(model, monkeypatch):
    states = ["first GPU", "second GPU"]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", states.copy)
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", states.extend)
    with pytest.raises(KeyboardInterrupt), preserve_random_state(model):
        states.clear()
        raise KeyboardInterrupt
    assert states == ["first GPU", "second GPU"]


def test_repeated_runs_of_a_random_function_are_independent(questions):
    lm = TADLM(lambda *arguments: str(random.random()), method="default")
    runs = [run_lm_eval({}, model=lm, metadata={"questions": questions}, limit=1, **NO_SEEDS) for _ in range(2)]
    first, second = (results["samples"]["audio_yesno"][0]["resps"] for results in runs)
    assert first != second
