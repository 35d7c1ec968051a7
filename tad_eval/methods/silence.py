"""A baseline: the model's response to silence, which measures what the question's text alone reveals."""

from torch import Tensor

from tad_eval.audio.references import Reference
from tad_eval.methods.base import Method, declare_pure
from tad_eval.methods.step import Step


@declare_pure
class Silence(Method):
    name = "silence"
    references = ("silence",)

    def scores(self, step: Step) -> Tensor:
        return step.references["silence"]

    @property
    def combines_branches(self) -> bool:
        return False

    @property
    def required_branches(self) -> tuple[Reference, ...]:
        return self.resolved_references

    @classmethod
    def list_parameter_names(cls) -> list[str]:
        return []
