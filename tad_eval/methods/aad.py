"""Audio-Aware Decoding (Hsu et al., arXiv 2506.07233)."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field
from torch import Tensor

from tad_eval.audio.references import get_reference_name
from tad_eval.methods import equations
from tad_eval.methods.base import Method, declare_pure
from tad_eval.methods.step import Step
from tad_eval.options import convert_none_to_string

NamedReference = Annotated[str, BeforeValidator(convert_none_to_string), AfterValidator(get_reference_name)]


class SingleReferenceMethod(Method):
    """A method whose only reference is the parameter `reference`."""

    reference: NamedReference = "silence"

    @property
    def references(self) -> tuple[str]:  # type: ignore[override]
        return (self.reference,)


@declare_pure
class AAD(SingleReferenceMethod):
    name = "aad"
    alpha: float = Field(default=1.0, ge=0)

    def scores(self, step: Step) -> Tensor:
        return equations.contrast_logits(step.audio, step.references[self.reference], self.alpha)
