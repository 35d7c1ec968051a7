"""Loads a processor without its image and video components, which would need torchvision."""

from collections.abc import Mapping
from typing import Any

import transformers

from tad_eval.errors import TadError
from tad_eval.models.loading.sources import ModelSource, handle_loading_errors

TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")
FEATURE_EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")


class _PlaceholderComponent(dict[str, Any]):
    """Replaces an image or video processor. It is a dict because the processor serializes itself while it loads."""

    model_input_names: tuple[str, ...] = ()


def load_processor(source: ModelSource, config: Any, options: Mapping[str, Any]) -> Any:
    """Load the processor that `source` holds. `options` are keyword arguments of `from_pretrained`."""
    processor = _build_processor(source, config, options)
    _set_chat_template(processor, None, source)
    return processor


def load_adapter_processor(adapter: ModelSource, base: ModelSource, config: Any, options: Mapping[str, Any]) -> Any:
    """Take the tokenizer, the feature extractor and the chat template each from `adapter`, or else from `base`."""
    source = adapter if adapter.find_file(*FEATURE_EXTRACTOR_FILES) else base
    tokenizer_source = adapter if adapter.find_file(*TOKENIZER_FILES) else base
    if not tokenizer_source.find_file(*TOKENIZER_FILES):
        raise _create_missing_files_error(base, [TOKENIZER_FILES[0]])
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tokenizer_source.path,
        config=config,
        revision=tokenizer_source.commit,
        trust_remote_code=options.get("trust_remote_code"),
    )
    processor = _build_processor(source, config, {**options, "revision": source.commit, "tokenizer": tokenizer})

    template = _read_adapter_template(adapter, base)
    if is_mistral_tokenizer(tokenizer):
        if template and template != _read_processor_template(base):
            raise TadError(
                f"{adapter.name} has its own chat template, but Mistral's tokenizer (tekken.json) cannot apply a "
                f"Jinja template. To evaluate it in the base model's format, add processor={base.name}."
            )
        return processor
    # Families whose messages are strings are rendered by the tokenizer.
    tokenizer.chat_template = _read_tokenizer_template(adapter) or template or _read_tokenizer_template(base)
    _set_chat_template(processor, template or _read_processor_template(base), adapter if template else base)
    return processor


def _read_adapter_template(adapter: ModelSource, base: ModelSource) -> str | None:
    processor_template = _read_processor_template(adapter)
    if processor_template and adapter.find_file(*FEATURE_EXTRACTOR_FILES):
        return processor_template
    template = processor_template or _read_tokenizer_template(adapter)
    # tokenizer.save_pretrained() copies the base tokenizer's template, which the base's processor may not use.
    return None if template == _read_tokenizer_template(base) else template


def is_mistral_tokenizer(tokenizer: Any) -> bool:
    return type(tokenizer).__name__.startswith("MistralCommon")


def _set_chat_template(processor: Any, template: str | None, source: ModelSource) -> None:
    # Phi-4's processor drops the template that its constructor receives.
    template = template or getattr(processor, "chat_template", None)
    processor.chat_template = template or getattr(processor.tokenizer, "chat_template", None)
    if not processor.chat_template and not is_mistral_tokenizer(processor.tokenizer):
        raise _create_missing_files_error(source, ["chat_template.jinja"])
    processor.chat_template_source = source.name  # for error messages


def _create_missing_files_error(source: ModelSource, files: list[str]) -> TadError:
    return TadError(
        f"{source.name} lacks {' and '.join(files)}. A fine-tune is often saved without its processor's files. "
        "Name the model that has them, as in processor=Qwen/Qwen2-Audio-7B-Instruct."
    )


def _build_processor(source: ModelSource, config: Any, options: Mapping[str, Any]) -> Any:
    model_type = config.model_type.removesuffix("_thinker")
    class_name = transformers.models.auto.processing_auto.PROCESSOR_MAPPING_NAMES.get(model_type)
    upstream_class = getattr(transformers, class_name) if class_name else None
    # Without a tokenizer's files, transformers would build an empty tokenizer.
    required = {"tokenizer": TOKENIZER_FILES, "feature_extractor": FEATURE_EXTRACTOR_FILES}
    missing = [files[0] for name, files in required.items() if name not in options and not source.find_file(*files)]
    if upstream_class and missing:
        raise _create_missing_files_error(source, missing)
    processor = _load_without_vision(upstream_class, source, config, options)
    if getattr(processor, "_audio_processor", None) is None or not hasattr(processor, "audio_token"):
        raise TadError(f"{source.name} is not an audio-language model: its processor cannot put audio into a chat.")
    return processor


def _load_without_vision(upstream_class: Any, source: ModelSource, config: Any, options: Mapping[str, Any]) -> Any:
    """`upstream_class` is the processor's class, or None if transformers has none for this model type."""
    components = upstream_class.get_attributes() if upstream_class else []
    placeholders = {name: _PlaceholderComponent() for name in components if "image" in name or "video" in name}
    if not placeholders:
        # An adapter has no config.json from which AutoProcessor could infer the class.
        fallback = {} if source.find_file("config.json") else {"config": config}
        return transformers.AutoProcessor.from_pretrained(source.path, **fallback, **options)

    def check_component(self: Any, component: str, value: Any) -> None:
        if component not in placeholders:
            upstream_class.check_argument_for_proper_class(self, component, value)

    methods = {"check_argument_for_proper_class": check_component}
    subclass: Any = type(upstream_class.__name__, (upstream_class,), methods)
    return subclass.from_pretrained(source.path, **placeholders, **options)


def has_processor_files(source: ModelSource) -> bool:
    """Return whether `source` has a tokenizer, a feature extractor or a chat template."""
    return bool(
        source.find_file(*TOKENIZER_FILES, *FEATURE_EXTRACTOR_FILES)
        or _read_processor_template(source)
        or _read_tokenizer_template(source)
    )


def _read_processor_template(source: ModelSource) -> str | None:
    """Return the chat template that `ProcessorMixin.from_pretrained` reads, with its order of precedence."""
    return (
        _read_json_template(source, "processor_config.json")
        or _read_json_template(source, "chat_template.json")
        or _read_jinja_template(source)
    )


def _read_tokenizer_template(source: ModelSource) -> str | None:
    """Return the chat template that `AutoTokenizer.from_pretrained` reads."""
    return _read_jinja_template(source) or _read_json_template(source, "tokenizer_config.json")


def _read_jinja_template(source: ModelSource) -> str | None:
    file = source.find_file("chat_template.jinja")
    with handle_loading_errors(source.name):
        return file.read_text(encoding="utf-8") if file else None


def _read_json_template(source: ModelSource, file_name: str) -> str | None:
    template = (source.read_json(file_name) or {}).get("chat_template")
    if isinstance(template, list):  # named templates
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template
