"""Random sampling whose result depends only on the scores, the seed, the question, the repeat and the step.

It adds Gumbel noise to the scores and takes the maximum, which samples from their softmax. Each row's noise is a window
of one seeded table, so it is the same in any batch and on any device. Unlike an inverse CDF, a rounding error changes
the token only if two perturbed scores nearly tie.
"""

from functools import lru_cache

import numpy as np
import torch
import xxhash
from torch import Tensor

from tad_eval.engine.request import Request, Sampling
from tad_eval.models.devices import copy_to_device

_WINDOW_COUNT = 2**22


@lru_cache(maxsize=2)
def _create_noise_table(seed: int, vocab_size: int, device: torch.device) -> Tensor:
    noise = np.random.default_rng(seed).gumbel(size=_WINDOW_COUNT + vocab_size - 1)
    return copy_to_device(noise.astype(np.float32), device)


def compute_window_index(request: Request, step_index: int) -> int:
    key = [clip.id for clip in request.clips], request.prompt, request.repeat, step_index
    return xxhash.xxh3_64_intdigest(ascii(key).encode()) % _WINDOW_COUNT


def perturb_scores(scores: Tensor, sampling: Sampling, window_indices: Tensor) -> Tensor:
    """Return scores whose argmax is a sample. The filters apply in transformers' order, and keep ties."""
    scores = scores / sampling.temperature
    top_scores = None
    if 0 < sampling.top_k < scores.shape[1]:
        top_scores = scores.topk(sampling.top_k).values
    elif sampling.top_p < 1:
        top_scores = scores.sort(descending=True).values
    if top_scores is not None:
        min_scores = top_scores[:, -1:]
        if sampling.top_p < 1:
            last_indices = (top_scores.softmax(dim=1).cumsum(dim=1) < sampling.top_p).sum(dim=1, keepdim=True)
            min_scores = top_scores.gather(1, last_indices.clamp_max(top_scores.shape[1] - 1))
        scores.masked_fill_(scores < min_scores, -torch.inf)
    noise = _create_noise_table(sampling.seed, scores.shape[1], scores.device)
    return scores.add_(noise.take(window_indices[:, None] + torch.arange(scores.shape[1], device=scores.device)))
