"""Decoding by Contrasting Layers (Chuang et al., arXiv 2309.03883): the last layer against an earlier one."""

import torch
from pydantic import Field
from torch import Tensor

from tad_eval.methods.base import Method
from tad_eval.methods.step import ModelShape, Step


class DoLa(Method):
    name = "dola"
    plausibility: float = Field(default=0.1, ge=0, le=1)

    def select_logit_layers(self, model: ModelShape) -> range:
        return range(model.layer_count // 2 - 1, model.layer_count - 1, 2)

    def scores(self, step: Step) -> Tensor:
        """Contrast with the layer whose distribution has the largest Jensen-Shannon divergence from the last one's."""
        log_p = step.audio.log_softmax(dim=-1)
        log_q = torch.stack([logits.log_softmax(dim=-1) for logits in step.layers.values()])
        q = log_q.exp()
        mixture = (q + log_p.exp()) / 2
        # The divergence is H(mixture) - H(q) / 2 - H(p) / 2, whose last term is the same for every layer.
        log_mixture = mixture.clamp_min(torch.finfo().tiny).log()
        divergences = (q * log_q / 2 - mixture * log_mixture).sum(dim=-1, keepdim=True)
        return log_p - log_q.take_along_dim(divergences.argmax(dim=0, keepdim=True), dim=0)[0]
