"""The demo model: Whisper-tiny's encoder and SmolLM2, joined as a Qwen2-Audio checkpoint by a trained adapter."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from tad_eval import fingerprints
from tad_eval.locks import lock_file
from tad_eval.paths import get_cache_directory, write_atomically

ENCODER_ID = "openai/whisper-tiny"
DECODER_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER_FILE = Path(__file__).with_name("demo_adapter.safetensors")

log = logging.getLogger(__name__)


def assemble_base_model() -> tuple[Any, Any]:
    """Return the model without the adapter's weights, and its processor."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER_ID)
    # SmolLM2 reserves tokens for source-code markup. Three of them serve as the audio markers.
    processor = transformers.Qwen2AudioProcessor(
        transformers.AutoFeatureExtractor.from_pretrained(ENCODER_ID), tokenizer, audio_token="<file_sep>"
    )
    for marker, reserved_token in {"AUDIO": "file_sep", "audio_bos": "repo_name", "audio_eos": "reponame"}.items():
        processor.chat_template = processor.chat_template.replace(f"<|{marker}|>", f"<{reserved_token}>")

    encoder = transformers.AutoModel.from_pretrained(ENCODER_ID, dtype=torch.float32).encoder
    decoder = transformers.AutoModelForCausalLM.from_pretrained(DECODER_ID, dtype=torch.float32)
    size_fields = ("d_model", "num_mel_bins", "encoder_layers", "encoder_ffn_dim", "encoder_attention_heads")
    config = transformers.Qwen2AudioConfig(
        audio_config={name: getattr(encoder.config, name) for name in size_fields},
        text_config=decoder.config.to_dict() | {"tie_word_embeddings": False},
        audio_token_index=processor.audio_token_id,
    )
    model = transformers.AutoModelForMultimodalLM.from_config(config, dtype=torch.float32)
    model.model.audio_tower.load_state_dict(encoder.state_dict())
    model.get_decoder().load_state_dict(decoder.get_decoder().state_dict())
    model.lm_head.weight.data.copy_(decoder.lm_head.weight.data)
    model.generation_config = decoder.generation_config
    return model.eval().requires_grad_(False), processor


def merge_adapter_weights(model: Any, adapter: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the parameters that `adapter` changes: the whole projector, and others by a low-rank update."""
    weights = {name: value for name, value in adapter.items() if ":" not in name}
    for name in (key.removesuffix(":up") for key in adapter if key.endswith(":up")):
        weights[name] = model.get_parameter(name) + adapter[f"{name}:up"] @ adapter[f"{name}:down"]
    return weights


def get_demo_checkpoint() -> Path:
    """Return the directory of the demo's checkpoint, which is assembled on first use."""
    directory = get_cache_directory("models") / f"demo-{fingerprints.hash_file(ADAPTER_FILE)[:12]}"
    with lock_file(f"{directory}.lock"):
        if not directory.exists():
            log.info("Assembling the demo model from %s and %s (a 420 MB download, once)", ENCODER_ID, DECODER_ID)
            model, processor = assemble_base_model()
            adapter = {name: value.float() for name, value in load_file(ADAPTER_FILE).items()}
            model.load_state_dict(merge_adapter_weights(model, adapter), strict=False)
            with write_atomically(directory) as temporary_directory:
                model.save_pretrained(temporary_directory)
                processor.save_pretrained(temporary_directory)
    return directory
