"""A model that the caller has already loaded."""

from typing import Any

import torch
from accelerate.utils import align_module_device

from tad_eval import fingerprints
from tad_eval.errors import TadError
from tad_eval.models.loading.options import INVALID_PRETRAINED_MESSAGE, ModelOptions
from tad_eval.models.loading.peft_adapters import validate_adapter_type
from tad_eval.models.modifications import validate_entry_points
from tad_eval.models.registry import ModelSpec, get_model_spec

_LOADING_OPTIONS = ("peft", "dtype", "device_map", "offload_folder", "attn_implementation", "unused_weights")


class LoadedCheckpoint:
    def __init__(self, options: ModelOptions) -> None:
        model = options.pretrained
        if not isinstance(model, torch.nn.Module) or options.processor is None or isinstance(options.processor, str):
            raise TadError(INVALID_PRETRAINED_MESSAGE)
        _validate_eval_mode(model)
        for name in _LOADING_OPTIONS:
            if getattr(options, name) != ModelOptions.model_fields[name].default:
                raise TadError(f"{name}={getattr(options, name)} cannot be applied to a model that is already loaded.")
        peft_configs: dict[str, Any] = getattr(model, "peft_config", {})
        for name, config in peft_configs.items():
            validate_adapter_type(config, f"The adapter {name!r}")

        base_model: Any = model
        if hasattr(base_model, "get_base_model"):  # PEFT's wrapper
            base_model = base_model.get_base_model()
        self._outer_model = model
        self._model = getattr(base_model, "thinker", base_model)
        self.options = options
        self.processor = options.processor
        self.config = self._model.config
        self.model_spec: ModelSpec = get_model_spec(self.config.model_type)
        base_name: str = base_model.config.name_or_path or "model"
        self.name = f"{base_name}+adapter" if peft_configs else base_name
        self.unused_weights: list[str] = []

    def get_versions(self) -> dict[str, Any]:
        """Hash the weights at every call, since the caller may train the model between runs."""
        _validate_eval_mode(self._outer_model)
        validate_entry_points(self._outer_model, self._model)
        state: dict[str, Any] = {}
        for path, module in self._model.named_modules():
            with align_module_device(module):  # loads an offloaded module's weights
                for name, tensor in _list_direct_tensors(module):
                    if tensor.is_meta:
                        raise TadError(f"The model's weight {path}.{name} is a meta tensor: it was never loaded.")
                    state[f"{path}.{name}"] = fingerprints.hash_tensor(tensor)
            if hasattr(module, "active_adapters") and hasattr(module, "base_layer"):  # a layer of PEFT's
                adapter_state = [module.active_adapters, module.disable_adapters, getattr(module, "scaling", None)]
                state[path] = repr(adapter_state)
        configs = [self.config, self._model.generation_config, self.processor._audio_processor]
        return {"weights": f"xxh128:{fingerprints.hash_json([state, [config.to_json_string() for config in configs]])}"}

    def load_model(self) -> Any:
        return self._model


def _validate_eval_mode(model: torch.nn.Module) -> None:
    """Check dropout layers too: one that an adapter added after `eval()` is in training mode."""
    for path, module in model.named_modules():
        if module.training and (module is model or (isinstance(module, torch.nn.Dropout) and module.p > 0)):
            subject = f"The model's layer {path}" if path else "The model"
            raise TadError(f"{subject} is in training mode, where dropout would change its answers. Call model.eval().")


def _list_direct_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    if not module._modules:  # a quantized layer's state dict also contains its scales
        return list(module.state_dict().items())
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
