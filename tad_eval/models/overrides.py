"""The functions that the entries of registry.py refer to."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers

from tad_eval.audio.references import encode_wav

Conversation = list[dict[str, Any]]
# Of one message.
Content = str | list[dict[str, Any]]

# The model card's. The template's own contains the current date.
GRANITE_SYSTEM_PROMPT = (
    "Knowledge Cutoff Date: April 2024.\nToday's Date: April 9, 2025.\n"
    "You are Granite, developed by IBM. You are a helpful AI assistant"
)


def build_default_content(processor: Any, waveforms: list[Any], text: str) -> Content:
    return [*({"type": "audio", "audio": waveform} for waveform in waveforms), {"type": "text", "text": text}]


def build_voxtral_content(processor: Any, waveforms: list[Any], text: str) -> Content:
    """Encode `waveforms` as WAV files, since mistral-common does not accept arrays."""
    sampling_rate = processor.feature_extractor.sampling_rate
    files = [encode_wav(waveform, sampling_rate, "FLOAT") for waveform in waveforms if waveform is not None]
    audio_parts = [{"type": "audio", "base64": base64.b64encode(file).decode()} for file in files]
    return [*audio_parts, {"type": "text", "text": text}]


def build_granite_content(processor: Any, waveforms: list[Any], text: str) -> Content:
    """Granite's template accepts only strings."""
    return processor.audio_token * len(waveforms) + text


def remove_vision_config(config: Any) -> None:
    config.vision_config = None


def remove_vision_layers(config: Any) -> None:
    for name in ("depth", "num_hidden_layers"):
        if hasattr(config.vision_config, name):
            setattr(config.vision_config, name, 0)


def remove_gemma3n_vision(config: Any) -> None:
    """Substitute an empty vision tower: Gemma-3n always builds one, with timm, but for text reads only its sizes."""

    class EmptyVisionConfig(transformers.Gemma3nVisionConfig):
        model_type = "tad_empty_vision"

    class EmptyVision(transformers.PreTrainedModel):
        config_class = EmptyVisionConfig
        _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.post_init()

    transformers.AutoModel.register(EmptyVisionConfig, EmptyVision)
    config.vision_config.__class__ = EmptyVisionConfig


def encode_unpadded_features(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """Run the submodules of Qwen2-Audio's encoder, whose forward requires 30 s of features and masks the padding."""
    tower = model.model.audio_tower
    position_count = inputs["position_counts"][0]
    hidden_states = inputs["input_features"]
    for convolution in (tower.conv1, tower.conv2):
        hidden_states = torch.nn.functional.gelu(convolution(hidden_states))
    position_embeddings = tower.embed_positions(torch.arange(position_count, device=hidden_states.device))
    hidden_states = position_embeddings.to(hidden_states.device) + hidden_states.mT[:, :position_count]
    for layer in tower.layers:
        hidden_states = layer(hidden_states, None)
    return model.model.multi_modal_projector(tower.layer_norm(tower.avg_pooler(hidden_states.mT).mT))


def convert_nemotron_config(config_dict: Mapping[str, Any]) -> Any:
    def drop_type(config: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in config.items() if name not in ("model_type", "auto_map")}

    sub_configs = {name: drop_type(config_dict[name]) for name in ("llm_config", "sound_config", "vision_config")}
    sub_configs["vision_config"]["video_temporal_patch_size"] = config_dict.get("video_temporal_patch_size", 2)
    return transformers.NemotronH_Omni_Reasoning_V3_Config(**drop_type(config_dict) | sub_configs)


def create_nemotron_components(config: Any) -> dict[str, Any]:
    return {"feature_extractor": transformers.ParakeetFeatureExtractor(feature_size=config.audio_config.num_mel_bins)}


def extract_unpadded_features(processor: Any, waveform: np.ndarray) -> tuple[dict[str, Any], int]:
    """Return Qwen2-Audio's features, padded only to its convolutions' receptive field, and the audio token count."""
    extractor = processor.feature_extractor
    frame_count = -(-len(waveform) // extractor.hop_length)
    padded_waveform = np.zeros((1, min(frame_count + 5, extractor.nb_max_frames) * extractor.hop_length), np.float32)
    padded_waveform[0, : len(waveform)] = waveform
    # The processor would also copy the waveform several times and tokenize the prompt, which triples the time.
    features = torch.from_numpy(extractor._torch_extract_fbank_features(padded_waveform))
    position_count = (frame_count + 1) // 2
    return {"input_features": features, "position_counts": [position_count]}, position_count // 2
