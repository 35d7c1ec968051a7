"""Accessors for the modules of a transformers model. None of them modifies it."""

from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn

from tad_eval.models.devices import copy_to_device


def move_inputs_to_device(inputs: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Return `inputs` on the device of the embeddings of `model`, with the audio features in its dtype."""
    device = model.get_input_embeddings().weight.device
    device = torch.device("cpu") if device.type == "meta" else device  # offloaded: accelerate moves the inputs
    moved = {name: copy_to_device(value, device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    return {name: value.to(model.dtype) if name.endswith("features") else value for name, value in moved.items()}


def get_lm_head(model: Any) -> Any:
    return model.get_output_embeddings() or model.get_decoder().get_output_embeddings()


def get_decoder(model: Any) -> Any:
    """Return the module that has the decoder layers, which some families wrap in a whole language model."""
    while not hasattr(model, "layers") and model.get_decoder() is not model:
        model = model.get_decoder()
    return model


def has_replaced_forward(module: nn.Module) -> bool:
    """Return whether `module` runs another forward than its class's. accelerate's wrapper does not count."""
    attributes = vars(module)
    forward = attributes.get("_old_forward", attributes.get("forward"))
    return forward is not None and forward != MethodType(type(module).forward, module)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
