"""Adapts a checkpoint's `quantization_config` to the module names of the model that is built from it."""

import re
from typing import Any

from safetensors import safe_open
from transformers.quantizers import AutoHfQuantizer

from tad_eval.errors import TadError
from tad_eval.models.loading.sources import ModelSource
from tad_eval.models.loading.weight_names import create_name_converter

# The fields in which quantizers list the modules that they skip.
_SKIPPED_MODULE_FIELDS = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore")
# The tensors that they store for a quantized module.
_QUANTIZED_TENSOR_PATTERN = re.compile(r"\.(absmax|SCB|qweight|weight_packed|weight_scale\w*)$")


def get_quantization_config(config: Any) -> dict[str, Any] | None:
    text_config = config.get_text_config()
    return getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)


def validate_method(quantization_config: dict[str, Any], name: str) -> None:
    """Reject an unknown method, for which transformers would ignore the scales and run the raw weights."""
    if not AutoHfQuantizer.supports_quant_method(quantization_config):
        method = quantization_config["quant_method"]
        raise TadError(f"{name} is quantized with quant_method={method!r}, which transformers cannot load.")


def rename_skipped_modules(quantization_config: dict[str, Any], source: ModelSource, model: Any) -> None:
    """Update `quantization_config`, whose module names may be those of transformers 4 or of a whole Omni model."""
    rename = create_name_converter(model)
    quantized = [rename(name) for name in _list_tensor_names(source) if _QUANTIZED_TENSOR_PATTERN.search(name)]
    for field in _SKIPPED_MODULE_FIELDS:
        if names := quantization_config.get(field):
            # A legacy name matched nothing if transformers 5 saved the checkpoint, so its module is quantized.
            skipped = [
                path for path in map(rename, names) if not any(name.startswith(f"{path}.") for name in quantized)
            ]
            quantization_config[field] = list(dict.fromkeys([*names, *skipped]))
    if name := quantization_config.get("block_name_to_quantize"):
        quantization_config["block_name_to_quantize"] = rename(name)


def _list_tensor_names(source: ModelSource) -> list[str]:
    if index := source.read_json("model.safetensors.index.json"):
        return list(index["weight_map"])
    if file := source.find_file("model.safetensors"):
        with safe_open(file, "pt") as tensors:
            return tensors.keys()
    return []
