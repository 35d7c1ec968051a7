"""Equations 1 to 11 of the TAD paper (Chang et al.), as functions of rows of logits."""

from collections.abc import Mapping

import torch
from torch import Tensor

# Each answer's token ids: S_yes under "yes", and S_no under "no".
TokenSets = Mapping[str, Tensor]


def contrast_logits(audio_logits: Tensor, silent_logits: Tensor, alpha: float) -> Tensor:
    """Equation 1: (1 + alpha) * audio_logits - alpha * silent_logits, in one pass over the vocabulary."""
    return torch.lerp(silent_logits, audio_logits, 1 + alpha)


def pool_logits(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Equations 2 to 6, and 10."""
    return logits[..., token_ids].logsumexp(-1)


def compute_margin(logits: Tensor, token_sets: TokenSets) -> Tensor:
    """Equation 7."""
    return pool_logits(logits, token_sets["yes"]) - pool_logits(logits, token_sets["no"])


def compute_gate(audio_logits: Tensor, silent_logits: Tensor, token_sets: TokenSets, tau: float) -> Tensor:
    """Equation 8, and the condition of equation 9."""
    delta = compute_margin(audio_logits, token_sets) - compute_margin(silent_logits, token_sets)
    return delta < tau


def penalize_yes(scores: Tensor, gate_mask: Tensor, token_sets: TokenSets, gamma: float) -> None:
    """Equation 9, in place."""
    scores[..., token_sets["yes"]] -= gamma * gate_mask[..., None]


def compute_p_no(final_margin: Tensor) -> Tensor:
    """Equation 11. In float32 every margin below -17 would give exactly 1."""
    return torch.sigmoid(-final_margin.cpu().double())
