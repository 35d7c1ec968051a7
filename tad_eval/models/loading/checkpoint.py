"""A stored checkpoint: its versions, config and processor, and only on demand its weights.

Loading validates that each of its tensors is used or is known to be unused, and that no parameter is missing.
"""

import copy
import importlib.util
import re
from functools import cached_property
from typing import Any

import torch
import transformers

from tad_eval.downloads import is_cached, log_download_size
from tad_eval.errors import TadError, create_missing_extra_error, format_first_items
from tad_eval.models.demo import get_demo_checkpoint
from tad_eval.models.devices import resolve_device_map
from tad_eval.models.loading import peft_adapters, quantization
from tad_eval.models.loading.options import INVALID_PRETRAINED_MESSAGE, ModelOptions
from tad_eval.models.loading.processors import has_processor_files, load_adapter_processor, load_processor
from tad_eval.models.loading.sources import ModelSource, handle_loading_errors
from tad_eval.models.loading.weight_names import get_unused_component, list_components
from tad_eval.models.registry import CONFIG_CONVERTERS, NATIVE_REVISIONS, ModelSpec, get_model_spec

_WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)


class Checkpoint:
    def __init__(self, options: ModelOptions) -> None:
        if not options.pretrained or not isinstance(options.processor, str | None):
            raise TadError(INVALID_PRETRAINED_MESSAGE)
        if options.peft:
            peft_adapters.require_peft("peft=")
        self.options = options
        # With an adapter, it is the adapter that is evaluated.
        self.name: str = options.peft or options.pretrained
        # The components that have stored weights but never run. `load_model` sets it.
        self.unused_weights: list[str] = []

    @cached_property
    def _pretrained_source(self) -> ModelSource:
        name = self.options.pretrained
        if name == "demo":
            with handle_loading_errors("the demo model"):
                name = str(get_demo_checkpoint())
        return ModelSource(
            name, self.options.revision or self._read_pinned_revision(name) or NATIVE_REVISIONS.get(name)
        )

    @cached_property
    def _peft_source(self) -> ModelSource | None:
        return ModelSource(self.options.peft) if self.options.peft else None

    def _read_pinned_revision(self, base_name: str) -> str | None:
        """Return the revision of the Hub model `base_name` that the adapter in `peft=` was trained on, if stated."""
        if self._peft_source is None or ModelSource(base_name).is_directory:
            return None
        adapter_config = self._peft_source.read_json(peft_adapters.CONFIG_FILE) or {}
        return adapter_config.get("revision") if adapter_config.get("base_model_name_or_path") == base_name else None

    @cached_property
    def _base_source(self) -> ModelSource:
        """The source that `pretrained` names, or its base model if it contains only an adapter."""
        adapter_config = self._pretrained_source.read_json(peft_adapters.CONFIG_FILE)
        if adapter_config is None or self._has_full_weights():
            return self._pretrained_source
        base_name = adapter_config.get("base_model_name_or_path")
        if not base_name or base_name == self._pretrained_source.name or self.options.peft:
            raise TadError(f"{self.options.pretrained} is an adapter. Pass it as peft=, and its base as pretrained=.")
        return ModelSource(base_name, adapter_config.get("revision") or NATIVE_REVISIONS.get(base_name))

    def _has_full_weights(self) -> bool:
        if self._pretrained_source.is_directory:  # an adapter may be saved with a config.json
            return self._pretrained_source.find_file(*_WEIGHT_FILES) is not None
        return self._pretrained_source.find_file("config.json") is not None  # finding the weights would download them

    @cached_property
    def _adapter_sources(self) -> dict[str, ModelSource]:
        """By adapter name: the checkpoint's built-in adapter (`own_adapter`) and the user's (`peft`)."""
        sources = {}
        if subfolder := self.model_spec.speech_adapter_subfolder:
            sources["own_adapter"] = self._base_source.select_subfolder(subfolder)
        elif self._base_source.find_file(peft_adapters.CONFIG_FILE) or getattr(self.config, "has_lora_adapter", False):
            sources["own_adapter"] = self._base_source
        if self.options.peft or self._base_source is not self._pretrained_source:
            sources["peft"] = self._peft_source or self._pretrained_source
        if sources:
            peft_adapters.require_peft(f"{self.name}'s adapter")
        return sources

    @cached_property
    def _processor_source(self) -> ModelSource:
        if self.options.processor:
            return ModelSource(self.options.processor)
        # An adapter that was trained with another tokenizer or template is saved with it.
        adapter = self._adapter_sources.get("peft")
        return adapter if adapter and has_processor_files(adapter) else self._base_source

    def _get_hub_options(self, source: ModelSource) -> dict[str, Any]:
        return {"revision": source.commit, "trust_remote_code": self.options.trust_remote_code}

    def validate_sources(self) -> None:
        """Raise if the model, its adapter or its processor cannot be found. This downloads only their configs."""
        for source in (self._base_source, *self._adapter_sources.values(), self._processor_source):
            _ = source.commit

    def get_versions(self) -> dict[str, Any]:
        """Return the versions of the sources of the weights and the processor."""
        versions: dict[str, Any] = {"weights": self._base_source.version}
        if "own_adapter" in self._adapter_sources:
            versions["own_adapter"] = True
        if "peft" in self._adapter_sources:
            base = self.options.pretrained if self.options.peft else self._base_source.name
            versions |= {"peft": self._adapter_sources["peft"].version, "base_model": base}
        if self._processor_source is not self._base_source:
            versions["processor"] = self._processor_source.version
        if quantization_config := quantization.get_quantization_config(self.config):
            versions["quantised"] = quantization_config.get("quant_method", "bitsandbytes")
        return versions

    @cached_property
    def config(self) -> Any:
        base = self._base_source
        with handle_loading_errors(base.name):
            config_dict, _ = transformers.PreTrainedConfig.get_config_dict(base.path, **self._get_hub_options(base))
            if convert_config := CONFIG_CONVERTERS.get(config_dict.get("model_type")):
                return convert_config(config_dict)
            root_config = transformers.AutoConfig.from_pretrained(base.path, **self._get_hub_options(base))
        config = getattr(root_config, "thinker_config", root_config)
        if "quantization_config" in config_dict:  # a whole Omni model states it at its root
            config.quantization_config = config_dict["quantization_config"]
        return config

    @cached_property
    def model_spec(self) -> ModelSpec:
        spec = get_model_spec(self.config.model_type)
        if spec.extra and not importlib.util.find_spec(spec.extra.module):
            raise create_missing_extra_error(self.name, spec.extra.name)
        return spec

    @cached_property
    def processor(self) -> Any:
        source = self._processor_source
        components = self.model_spec.create_processor_components(self.config)
        with handle_loading_errors(source.name):
            options = self._get_hub_options(source) | components
            if source is self._adapter_sources.get("peft"):
                return load_adapter_processor(source, self._base_source, self.config, options)
            return load_processor(source, self.config, options)

    def load_model(self) -> Any:
        base = self._base_source
        has_adapter_at_root = self._adapter_sources.get("own_adapter") is base
        config = copy.deepcopy(self.config)
        if self.model_spec.remove_vision:
            self.model_spec.remove_vision(config)
        is_local = base.is_directory or any(is_cached(base.path, "model", name, base.commit) for name in _WEIGHT_FILES)
        if not is_local:
            log_download_size(base.path, "model", ["model*.safetensors", "pytorch_model*.bin"], base.commit)
        with handle_loading_errors(base.name):
            self._prepare_quantization(config)
            model, loading_info = self._get_model_class().from_pretrained(
                base.path,
                config=config,
                dtype=self.options.dtype,
                device_map=resolve_device_map(self.options),
                offload_folder=self.options.offload_folder,
                attn_implementation=self.options.attn_implementation,
                # `_validate_loading_info` rejects them, by name.
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                # On a GPU, transformers would otherwise download compiled code from the Hub and run it.
                use_kernels=False,
                # Given an adapter config, transformers loads the base that it names and reports only on the adapter.
                adapter_kwargs={"subfolder": "no-adapter"} if has_adapter_at_root else {},
                **self._get_hub_options(base),
            )
        unused_components = self._validate_loading_info(loading_info)
        for name, source in self._adapter_sources.items():
            unused_components += peft_adapters.add_adapter(model, source, name)
        self.unused_weights = sorted(set(unused_components))
        return model.eval()

    def _validate_loading_info(self, loading_info: dict[str, Any]) -> list[str]:
        """Reject missing, mismatched and unknown weights. Return the components of the ignored ones."""
        name = self._base_source.name
        if missing := sorted(loading_info["missing_keys"]):
            raise TadError(f"{name} lacks {len(missing)} weights that would be random: {format_first_items(missing)}.")
        mismatched = sorted(
            f"{key} ({list(actual)}, not {list(expected)})" for key, actual, expected in loading_info["mismatched_keys"]
        )
        if mismatched:
            shapes = format_first_items(mismatched)
            raise TadError(f"{name} has {len(mismatched)} weights of other shapes than its config's: {shapes}.")
        unknown = sorted(key for key in loading_info["unexpected_keys"] if not get_unused_component(key))
        if self.options.unused_weights:
            unknown = [key for key in unknown if not re.search(self.options.unused_weights, key)]
        if unknown:
            raise TadError(
                f"{name} has {len(unknown)} weights that this model would not use: {format_first_items(unknown)}. "
                "It may be quantized, or contain an unmerged adapter. To ignore them, pass unused_weights=REGEX."
            )
        return list_components(loading_info["unexpected_keys"])

    def _prepare_quantization(self, config: Any) -> None:
        if quantization_config := quantization.get_quantization_config(config):
            quantization.validate_method(quantization_config, self._base_source.name)
            model_class = self._get_model_class()
            create_model = getattr(model_class, "from_config", model_class)  # an auto class has no constructor
            with torch.device("meta"):
                meta_model = create_model(copy.deepcopy(config))
            quantization.rename_skipped_modules(quantization_config, self._base_source, meta_model)

    def _get_model_class(self) -> Any:
        if self.model_spec.model_class_name:
            return getattr(transformers, self.model_spec.model_class_name)
        remote_classes = [name for name in getattr(self.config, "auto_map", {}) if name.startswith("AutoModelFor")]
        if type(self.config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
            return transformers.AutoModelForMultimodalLM
        return getattr(transformers, remote_classes[0]) if remote_classes else transformers.AutoModelForSeq2SeqLM
