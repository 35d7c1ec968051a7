"""Paying More Attention to Image (Liu et al., arXiv 2407.21771), applied to the audio tokens."""

from pydantic import Field
from torch import Tensor

from tad_eval.methods.base import Method
from tad_eval.methods.step import LayerRange, ModelShape, Step


class PAI(Method):
    name = "pai"
    references = ("text",)
    alpha: float = Field(default=0.2, ge=0)
    gamma: float = Field(default=1.1, ge=0)
    layers: LayerRange = "auto"
    plausibility: float = Field(default=0.1, ge=0, le=1)

    def select_attention_layers(self, model: ModelShape) -> range:
        first_layer = min(2, model.layer_count - 1)
        return model.parse_layers(self.layers, auto=range(first_layer, model.layer_count))

    def edit_attention(self, scores: Tensor, layer: int) -> Tensor:
        return scores + self.alpha * scores.abs()

    def scores(self, step: Step) -> Tensor:
        return self.gamma * step.audio.log_softmax(-1) - (self.gamma - 1) * step.references["text"].log_softmax(-1)
