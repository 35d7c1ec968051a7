"""Injects a PEFT adapter into a model, and validates that all its weights were loaded."""

import importlib.util
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor

from tad_eval.errors import TadError, create_missing_extra_error, format_first_items
from tad_eval.models.loading.sources import ModelSource, handle_loading_errors
from tad_eval.models.loading.weight_names import create_name_converter, get_unused_component, list_components

CONFIG_FILE = "adapter_config.json"
_WRAPPER_PREFIX = "base_model.model."


def require_peft(feature: str) -> None:
    if not importlib.util.find_spec("peft"):
        raise create_missing_extra_error(feature, "peft")


def validate_adapter_type(config: Any, name: str) -> None:
    """Reject prompt learning and aLoRA, which are implemented in PEFT's wrapper. Only the wrapped model runs."""
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise TadError(f"{name} acts on the prompt, not on the weights. Only adapters such as LoRA can be evaluated.")


def add_adapter(model: Any, source: ModelSource, adapter_name: str) -> list[str]:
    """Activate the adapter in `source` beside any others. Return the unused components that it has weights for."""
    import peft

    config_file = source.find_file(CONFIG_FILE)
    weights_file = source.find_file("adapter_model.safetensors", "adapter_model.bin")
    if config_file is None or weights_file is None:
        missing_file = "adapter_model.safetensors" if config_file else CONFIG_FILE
        raise TadError(f"{source.name} lacks {source.subfolder}/{missing_file}.")
    with handle_loading_errors(source.name), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        config = peft.PeftConfig.from_pretrained(str(config_file.parent))
        validate_adapter_type(config, source.name)
        state_dict = peft.load_peft_weights(str(weights_file.parent), "cpu")
        state_dict = {name.removeprefix(_WRAPPER_PREFIX): tensor for name, tensor in state_dict.items()}
        unused_components = list_components(filter(get_unused_component, state_dict))
        tensors = {name: tensor for name, tensor in state_dict.items() if not get_unused_component(name)}
        if not tensors:
            contents = ", ".join(unused_components) or "no weights"
            raise TadError(f"{source.name} changes no audio or language module; it contains {contents}.")

        rename = create_name_converter(model)
        _update_targets(config, model, list(tensors), rename, source.name)
        tensors = {rename(name): tensor for name, tensor in tensors.items()}
        config.inference_mode = True
        config.task_type = None
        other_adapter_names = list(getattr(model, "peft_config", {}))
        # PeftModel injects the adapter's layers into `model` itself.
        wrapper = peft.PeftModel(model, config, adapter_name)
        _materialize_weights(model, adapter_name, tensors, source.name)
        _load_weights(wrapper, adapter_name, tensors, source.name)
        wrapper.base_model.set_adapter([*other_adapter_names, adapter_name], inference_mode=True)
    return unused_components


def _update_targets(config: Any, model: Any, names: list[str], rename: Callable[[str], str], source_name: str) -> None:
    """Make `config` target the modules of the tensors in `names`. Its own patterns may match only legacy names."""
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
    from peft.utils.other import get_pattern_key

    modules = dict(model.named_modules())
    # A tensor's name is its module's path and then this prefix, as in q_proj.lora_A.weight.
    peft_prefix = f".{PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]}"
    stored_targets = [name.partition(peft_prefix)[0] for name in names if peft_prefix in name]
    targets = {stored_path: rename(stored_path) for stored_path in stored_targets}
    if saved_modules := getattr(config, "modules_to_save", None):
        renamed = [name if _is_path_suffix(name, modules) else rename(name) for name in saved_modules]
        config.modules_to_save = [name for name in renamed if not get_unused_component(f"{name}.")]
    # PEFT itself maps an adapter onto experts that are now fused into one parameter.
    if getattr(config, "target_parameters", None) or any(".experts." in name for name in targets):
        return
    if missing := [stored_path for stored_path, path in targets.items() if path not in modules]:
        raise TadError(f"{source_name} is for another model: this one has no {format_first_items(missing)}.")
    if targets:
        config.target_modules = "|".join(map(re.escape, targets.values()))
        for field in ("exclude_modules", "layers_to_transform", "layers_pattern"):
            if hasattr(config, field):
                setattr(config, field, None)
    for field in ("rank_pattern", "alpha_pattern"):
        if pattern := getattr(config, field, None):
            keys = {path: get_pattern_key(pattern, stored_path) for stored_path, path in targets.items()}
            renamed_pattern = {f"^{re.escape(path)}": pattern[key] for path, key in keys.items() if key in pattern}
            setattr(config, field, renamed_pattern)


def _is_path_suffix(name: str, paths: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for path in paths)


def _get_offload_hook(layer: Any) -> Any:
    """Return accelerate's hook if `layer` is a PEFT layer that wraps an offloaded module."""
    wrapped = getattr(layer, "base_layer", None) or getattr(layer, "original_module", None)
    if wrapped is None:
        return None
    for module in wrapped.modules():
        if hasattr(module, "_hf_hook"):
            return module._hf_hook if module._hf_hook.offload else None
    return None


def _materialize_weights(model: Any, adapter_name: str, tensors: dict[str, Tensor], source_name: str) -> None:
    """Allocate the adapter's weights in offloaded layers, where they are meta tensors that loading would skip."""
    offloaded_names = []
    for path, module in model.named_modules():
        hook = _get_offload_hook(module)
        if hook is None:
            continue
        # These would be overwritten by the offloaded weights, or need them outside their own layer.
        if hasattr(module, "original_module") or getattr(module, "use_dora", {}).get(adapter_name):
            offloaded_names.append(path)
        for name, weight in module.named_parameters():
            if weight.is_meta and adapter_name in name.split("."):
                zeros = torch.zeros(weight.shape, dtype=weight.dtype)
                set_module_tensor_to_device(module, name, hook.execution_device, zeros)
    offloaded_names += [name for name, weight in model.named_parameters() if weight.is_meta and name in tensors]
    if offloaded_names:
        raise TadError(
            f"{source_name} replaces weights that are offloaded: {format_first_items(offloaded_names)}. "
            "Merge it into its base model."
        )


def _load_weights(wrapper: Any, adapter_name: str, tensors: dict[str, Tensor], source_name: str) -> None:
    import peft

    state_dict = {_WRAPPER_PREFIX + name: tensor for name, tensor in tensors.items()}
    try:
        load_result = peft.set_peft_model_state_dict(wrapper, state_dict, adapter_name)
    except KeyError as error:
        raise TadError(f"{source_name} lacks the weight {error}, which its config requires.") from error
    if unexpected := [name.removeprefix(_WRAPPER_PREFIX) for name in load_result.unexpected_keys]:
        names = format_first_items(unexpected)
        raise TadError(f"{source_name} has {len(unexpected)} weights that match no parameter of this model: {names}.")
    missing = [name for name in load_result.missing_keys if adapter_name in name.split(".")]
    if missing:
        names = format_first_items([name.removeprefix(_WRAPPER_PREFIX) for name in missing])
        raise TadError(f"{source_name} lacks {len(missing)} weights, which would be random: {names}.")
