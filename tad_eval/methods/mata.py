"""More Attention To Audio (arXiv 2509.18816)."""

from pydantic import Field
from torch import Tensor

from tad_eval.methods.base import Method
from tad_eval.methods.step import LayerRange, ModelShape


class MATA(Method):
    name = "mata"
    alpha: float = Field(default=0.1, ge=0)
    layers: LayerRange = "auto"

    def select_attention_layers(self, model: ModelShape) -> range:
        # The authors' layers 10 to 20 of 28, at the same relative depth.
        auto = range(round(model.layer_count * 10 / 28), round(model.layer_count * 21 / 28))
        return model.parse_layers(self.layers, auto)

    def edit_attention(self, scores: Tensor, layer: int) -> Tensor:
        return (1 + self.alpha) * scores
