"""Contextual calibration (Zhao et al., 2021): each answer's probability over its probability with no content."""

import torch
from torch import Tensor

from tad_eval.methods.aad import SingleReferenceMethod
from tad_eval.methods.base import declare_pure
from tad_eval.methods.equations import pool_logits
from tad_eval.methods.step import Step


@declare_pure
class Calibrate(SingleReferenceMethod):
    name = "calibrate"

    def scores(self, step: Step) -> Tensor:
        """Restrict the first token to each answer's most likely surface form. Decode later tokens greedily."""
        if step.number > 0:
            return step.audio
        reference_logits = step.references[self.reference]
        if not step.tokens:
            # Over a whole vocabulary the ratio would favor the rarest tokens, so the authors take the difference.
            return step.audio.softmax(dim=-1) - reference_logits.softmax(dim=-1)
        scores = torch.full_like(step.audio, -torch.inf)
        for token_ids in step.tokens.values():
            log_ratio = pool_logits(step.audio, token_ids) - pool_logits(reference_logits, token_ids)
            top_token_ids = token_ids[step.audio[:, token_ids].argmax(dim=1)]
            scores.scatter_(1, top_token_ids[:, None], log_ratio[:, None])
        return scores
