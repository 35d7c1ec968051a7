"""Audio Contrastive Decoding (arXiv 2603.09232): AAD against loud noise, under the plausibility constraint."""

from pydantic import Field

from tad_eval.methods.aad import AAD, NamedReference
from tad_eval.methods.base import declare_pure


@declare_pure
class ACD(AAD):
    name = "acd"
    reference: NamedReference = "diffusion"
    plausibility: float = Field(default=0.1, ge=0, le=1)
