"""Audio Minimal Test-time Intervention (arXiv 2603.09232): a negative prompt at uncertain steps."""

import math

from pydantic import Field
from torch import Tensor

from tad_eval.methods.base import Method
from tad_eval.methods.step import Step


class AMTI(Method):
    name = "amti"
    branch_text = "Ignore Audio"
    omega: float = Field(default=2.0, ge=1)
    # In bits.
    max_entropy: float = Field(default=1.0, ge=0)

    def needs_branch(self, step: Step) -> Tensor:
        log_p = step.audio.log_softmax(dim=-1)
        return -(log_p.exp() * log_p).sum(dim=-1) > self.max_entropy * math.log(2)

    def scores(self, step: Step) -> Tensor:
        return step.audio + (self.omega - 1) * (step.audio - step.branch)
