"""Adaptive Vector Steering (Lin, Lee and Lee, arXiv 2510.12851)."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from tad_eval.methods.base import Method, declare_pure
from tad_eval.methods.step import HiddenStates, LayerRange, ModelShape


@declare_pure
class AVS(Method):
    name = "avs"
    references = ("silence",)
    strength: float = Field(default=0.05, ge=0)
    beta: float = Field(default=0.5, ge=0, le=1)
    layers: LayerRange = "auto"

    def steering(self, states: HiddenStates) -> Tensor:
        strengths = self.compute_layer_strengths(states.model).to(states.audio.device, non_blocking=True)
        return strengths[:, None] * (states.audio - states.references["silence"])

    def validate_model(self, model: ModelShape) -> dict[str, Any]:
        layers = self.select_boosted_layers(model)
        return {"avs_layers": f"{layers[0]}-{layers[-1]}"}

    def select_boosted_layers(self, model: ModelShape) -> range:
        # Qwen2-Audio's layers 14 to 29 of 32, at the same relative depth.
        scaled_layers = range(round(model.layer_count * 14 / 32), round(model.layer_count * 30 / 32))
        return model.parse_layers(self.layers, auto=model.raised_layers or scaled_layers)

    def compute_layer_strengths(self, model: ModelShape) -> Tensor:
        """Move the fraction `beta` of every other layer's strength to the boosted layers, which preserves the sum."""
        boosted = self.select_boosted_layers(model)
        strengths = torch.full((model.layer_count,), self.strength * (1 - self.beta))
        other_count = model.layer_count - len(boosted)
        strengths[boosted.start : boosted.stop] = self.strength * (1 + self.beta * other_count / len(boosted))
        return strengths
