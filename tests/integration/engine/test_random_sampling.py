from collections import Counter

import pytest
import scipy.stats
import stock_methods
import torch
import transformers as tf
from support import create_clip, create_requests, run_methods, write_clip
from upstream_models import load_direct_model

from tad_eval.backends.local import LocalBackend
from tad_eval.engine.random_sampling import compute_window_index, perturb_scores
from tad_eval.engine.request import Request, Sampling, SamplingParams


def assert_frequencies_match(counts, probabilities):
    """A chi-squared test, in which the outcomes with fewer than five expected samples are pooled."""
    assert not counts[probabilities == 0].any()
    expected = probabilities.double() / probabilities.double().sum() * counts.sum()
    is_frequent = expected >= 5
    cells = [
        torch.cat([values[is_frequent], values[~is_frequent].sum()[None]]) for values in (counts.double(), expected)
    ]
    assert scipy.stats.chisquare(*(values[cells[1] > 0] for values in cells)).pvalue > 0.001


@pytest.mark.parametrize(
    "sampling",
    [Sampling(0), Sampling(1, 0.5), Sampling(2, top_k=7), Sampling(3, 1.5, top_p=0.8), Sampling(4, 2, 0.6, 20)],
    ids=str,
)
def test_frequencies_match_the_softmax_after_the_filters_of_transformers(sampling):
    scores = 2 * torch.randn(1, 100, generator=torch.Generator().manual_seed(0))
    scores[0, :5] = -torch.inf
    warpers = [
        tf.TemperatureLogitsWarper(float(sampling.temperature)),
        tf.TopKLogitsWarper(sampling.top_k or 100),
        tf.TopPLogitsWarper(sampling.top_p),
    ]
    probabilities = tf.LogitsProcessorList(warpers)(None, scores.clone())[0].softmax(0)
    request = Request(create_clip(), "Is it?")
    indices = [
        compute_window_index(request._replace(repeat=repeat), step) for repeat in range(5000) for step in range(4)
    ]
    token_ids = perturb_scores(scores.expand(len(indices), -1), sampling, torch.tensor(indices)).argmax(dim=1)
    assert_frequencies_match(token_ids.bincount(minlength=100), probabilities)


@pytest.mark.slow
def test_a_method_samples_from_its_own_scores_and_repeats_share_the_prefill(model, tiny_checkpoint, tmp_path):
    file, clip = write_clip(tmp_path)
    direct = load_direct_model("qwen2_audio", tiny_checkpoint)
    scores = next(stock_methods.run_tad(direct, [("user", [file], "Is it?")], [("user", [], "Is it?")], gamma=0))
    probabilities = Counter()
    for token_id, probability in enumerate((scores / 2).softmax(0).tolist()):
        probabilities[direct.decode([token_id])] += probability

    params = SamplingParams(1, sampling=Sampling(seed=0, temperature=2))
    requests = [Request(clip, "Is it?", params, repeat=repeat) for repeat in range(3000)]
    runner = model.select_runner(dict.fromkeys(requests, ())).model_runner
    runner.computed_token_count = 0
    counts = Counter(response.text for response in run_methods(model, requests, ["aad:1:reference=text"]).values())
    assert_frequencies_match(
        torch.tensor([counts[text] for text in probabilities]), torch.tensor([*probabilities.values()])
    )
    assert runner.computed_token_count < 200


@pytest.mark.slow
def test_a_response_depends_only_on_the_seed_the_question_and_the_repeat(model, tiny_checkpoint):
    def sample_texts(backend, seed=0, repeat=0, selection=slice(None), methods=("tad:1",)):
        params = SamplingParams(6, stop_at_answer=False, sampling=Sampling(seed, 2, 0.95))
        requests = [request._replace(repeat=repeat) for request in create_requests(params)][selection]
        responses = run_methods(backend, requests, methods)
        return [responses["tad:1", request].text for request in requests]

    expected = sample_texts(model)
    small_batches = LocalBackend({"pretrained": tiny_checkpoint, "batch_tokens": 20})
    assert sample_texts(small_batches, selection=slice(None, None, -2), methods=("amti", "tad:1")) == expected[::-2]
    assert (
        sample_texts(LocalBackend({"pretrained": tiny_checkpoint, "engine": "plain"}), selection=slice(2))
        == expected[:2]
    )
    for changes in ({"seed": 1}, {"repeat": 1}):
        assert not set(sample_texts(model, **changes)) & set(expected)
