"""Token-Adaptive Decoding (Chang et al.): AAD, and a gate on Yes at the first step."""

from pydantic import Field
from torch import Tensor

from tad_eval.methods import equations
from tad_eval.methods.aad import AAD
from tad_eval.methods.base import declare_pure
from tad_eval.methods.step import Step


@declare_pure
class TAD(AAD):
    name = "tad"
    tau: float = 0.2
    gamma: float = Field(default=2.5, ge=0)

    def scores(self, step: Step) -> Tensor:
        scores = super().scores(step)
        if step.number == 0 and "yes" in step.tokens:
            equations.penalize_yes(scores, self.gate(step), step.tokens, self.gamma)
        return scores

    def gate(self, step: Step) -> Tensor:
        return equations.compute_gate(step.audio, step.references[self.reference], step.tokens, self.tau)
