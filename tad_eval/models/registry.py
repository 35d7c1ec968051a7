"""Per-family overrides of transformers' conventions. A family that follows the conventions needs no entry."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tad_eval.models import overrides


class UnpaddedEncoder(NamedTuple):
    # From the processor and a waveform: the encoder's inputs, and the number of audio tokens.
    extract_features: Callable[[Any, Any], tuple[dict[str, Any], int]]
    # From the model and the concatenated inputs of waveforms of one length: [batch, tokens, hidden_size].
    compute_embeddings: Callable[[Any, Mapping[str, Any]], Any]


class PackageExtra(NamedTuple):
    name: str
    # It is importable if the extra is installed.
    module: str


@dataclass(frozen=True)
class ModelSpec:
    # The maximum clip duration, where the processor's value is missing or wrong. Infinity if it never truncates.
    window_seconds: float | None = None
    # The transformers class to load, where the auto class includes a speech generator.
    model_class_name: str | None = None
    # Modifies the config so that the vision tower is not built.
    remove_vision: Callable[[Any], None] | None = None
    # The extra of tad-eval that the family requires.
    extra: PackageExtra | None = None
    # From the config: the processor's components that the checkpoint does not describe.
    create_processor_components: Callable[[Any], dict[str, Any]] = lambda config: {}
    # From the processor, a message's waveforms and its text. A waveform of None leaves its placeholder unexpanded.
    build_content: Callable[[Any, list[Any], str], overrides.Content] = overrides.build_default_content
    # Used unless the request has its own.
    system_prompt: str | None = None
    # Whether to pass enable_thinking=False to a template that reads it.
    disable_thinking: bool = True
    # The module whose input is the embeddings with the audio merged in, if that is not the decoder.
    embeddings_module: str | None = None
    # The field of `get_audio_features`' output, if the forward merges it into the embeddings unchanged.
    audio_features_field: str | None = None
    # Whether a clip's embeddings change when the processor pads it to a longer clip of the same prompt.
    depends_on_padding: bool = False
    # Replaces the processor and the encoder's forward, where those pad every clip.
    unpadded_encoder: UnpaddedEncoder | None = None
    # The checkpoint's subfolder that contains a LoRA adapter for speech.
    speech_adapter_subfolder: str | None = None
    # The layers in which AVS steers more strongly, by the decoder's layer count.
    avs_layers: Mapping[int, range] = field(default_factory=dict)


MODEL_SPECS = {
    "qwen2_audio": ModelSpec(
        unpadded_encoder=UnpaddedEncoder(overrides.extract_unpadded_features, overrides.encode_unpadded_features)
    ),
    "gemma3n": ModelSpec(
        30, remove_vision=overrides.remove_gemma3n_vision, depends_on_padding=True, avs_layers={35: range(16, 33)}
    ),
    "gemma4": ModelSpec(30, remove_vision=overrides.remove_vision_config),
    "gemma4_unified": ModelSpec(30, remove_vision=overrides.remove_vision_config),
    "qwen2_5_omni": ModelSpec(
        model_class_name="Qwen2_5OmniThinkerForConditionalGeneration",
        remove_vision=overrides.remove_vision_layers,
        audio_features_field="last_hidden_state",
    ),
    "qwen3_omni_moe": ModelSpec(
        math.inf,
        model_class_name="Qwen3OmniMoeThinkerForConditionalGeneration",
        remove_vision=overrides.remove_vision_layers,
        # The Instruct model does not reason, and enable_thinking=False would add an empty reasoning block.
        disable_thinking=False,
        audio_features_field="last_hidden_state",
    ),
    # Its processor states 655 s, but keeps only whole 30 s windows.
    "glmasr": ModelSpec(630, audio_features_field="pooler_output"),
    "voxtral": ModelSpec(
        math.inf,
        extra=PackageExtra("voxtral", "mistral_common"),
        build_content=overrides.build_voxtral_content,
        audio_features_field="pooler_output",
    ),
    "granite_speech": ModelSpec(
        extra=PackageExtra("granite", "torchaudio"),
        build_content=overrides.build_granite_content,
        system_prompt=overrides.GRANITE_SYSTEM_PROMPT,
        depends_on_padding=True,
        audio_features_field="pooler_output",
    ),
    "phi4_multimodal": ModelSpec(
        embeddings_module="model.layers.0",
        depends_on_padding=True,
        speech_adapter_subfolder="speech-lora",
        remove_vision=overrides.remove_vision_layers,
    ),
    "nemotron_h_omni": ModelSpec(
        remove_vision=overrides.remove_vision_layers, create_processor_components=overrides.create_nemotron_components
    ),
}

# Checkpoints whose main branch needs remote code, and the revision that transformers itself can load.
NATIVE_REVISIONS = {"microsoft/Phi-4-multimodal-instruct": "refs/pr/70"}
# For configs that were published under another `model_type` than transformers uses.
CONFIG_CONVERTERS = {"NemotronH_Nano_Omni_Reasoning_V3": overrides.convert_nemotron_config}


def get_model_spec(model_type: str) -> ModelSpec:
    return MODEL_SPECS.get(model_type.removesuffix("_thinker"), ModelSpec())
