"""Real architectures with random weights, for timing only. Qwen2-Audio is made to answer "Yes," or "No,"."""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tad_eval.models import demo, overrides
from tad_eval.models.loading.processors import load_processor
from tad_eval.models.loading.sources import ModelSource

_GEMMA_TEMPLATE = (
    "<start_of_turn>user\n{% for part in messages[0].content %}"
    "{{ '<audio_soft_token>' if part.type == 'audio' else part.text }}{% endfor %}<end_of_turn>\n<start_of_turn>model\n"
)


def train_tokenizer(prompts: Iterable[str]) -> Any:
    """Return a tokenizer that needs no download. Like a real one, it has one token for each word of `prompts`."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    corpus = [
        *prompts,
        "system\nYou are a helpful assistant.",
        "user\nAudio 1: ",
        "assistant\n",
        "Yes",
        "No",
        "yes",
        "no",
    ]
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([*corpus, " Yes No yes no"], trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>")


def _create_qwen2_audio(
    encoder: tuple[int, ...], decoder: tuple[int, ...], vocab_size: int, tokenizer: Any
) -> tuple[Any, Any]:
    tokenizer.add_tokens(["<|im_start|>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    processor = tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(128), tokenizer)
    audio = dict(zip(("encoder_layers", "d_model", "encoder_attention_heads", "encoder_ffn_dim"), encoder, strict=True))
    text = dict(
        zip(("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"), decoder, strict=True)
    )
    text |= {"num_key_value_heads": decoder[2], "vocab_size": max(vocab_size, len(tokenizer))}
    config = tf.Qwen2AudioConfig(audio_config=audio, text_config=text, audio_token_index=processor.audio_token_id)
    return config, processor


def _create_gemma3n(text: dict[str, int], audio: dict[str, int], tokenizer: Any) -> tuple[Any, Any]:
    """transformers' defaults are Gemma-3n-E4B's sizes, which `text` and `audio` override."""
    special_tokens = {f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "boa", "eoa")}
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        tokenizer = tf.AutoTokenizer.from_pretrained(
            directory, extra_special_tokens=special_tokens | {"audio_token": "<audio_soft_token>"}
        )
        tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
        tokenizer.chat_template = _GEMMA_TEMPLATE
        tokenizer.save_pretrained(directory)
        tf.Gemma3nAudioFeatureExtractor().save_pretrained(directory)
        # The last 256 tokens are looked up in the vision and audio embedders.
        text_vocab_size = max(text.get("vocab_size", 262_144), len(tokenizer))
        config = tf.Gemma3nConfig(
            text_config=text | {"vocab_size": text_vocab_size + 256, "vocab_size_per_layer_input": text_vocab_size},
            audio_config=audio | {"vocab_offset": text_vocab_size + 128},
            vision_config={"hidden_size": 8, "vocab_offset": text_vocab_size},
            audio_token_id=tokenizer.audio_token_id,
        )
        overrides.remove_gemma3n_vision(config)
        return config, load_processor(ModelSource(directory), config, {})


# From a tokenizer to a config and a processor.
RANDOM_MODELS = {
    "random:qwen2-audio-7b": partial(_create_qwen2_audio, (32, 1280, 20, 5120), (32, 4096, 32, 11008), 156_032),
    "random:qwen2-audio-negligible": partial(_create_qwen2_audio, (1, 8, 1, 8), (1, 16, 1, 16), 0),
    # vLLM needs heads of this size.
    "random:qwen2-audio-tiny": partial(_create_qwen2_audio, (1, 32, 1, 32), (2, 32, 1, 32), 0),
    "random:gemma-3n-e4b": partial(_create_gemma3n, {}, {}),
}


@torch.no_grad()
def _force_short_answers(model: Any, tokenizer: Any) -> None:
    """Reserve channel 0 of the residual stream for a flag, negative after Yes or No, that only the head reads."""
    *answer_ids, comma_id = (tokenizer.encode(text, add_special_tokens=False)[0] for text in ("Yes", "No", ","))
    decoder = model.get_decoder()
    for name, weight in decoder.layers.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "layernorm.weight")):
            weight[0] = 0
    flags = decoder.embed_tokens.weight[:, 0].fill_(decoder.config.hidden_size**0.5 / 8)
    flags[answer_ids] *= -1
    flag_weights = model.lm_head.weight[:, 0].zero_()
    flag_weights[answer_ids] = 30
    flag_weights[comma_id] = -30


def create_random_model(name: str, dtype: str, device: str, tokenizer: Any = None) -> dict[str, Any]:
    """Return the `model_args` for a key of `RANDOM_MODELS`. The default `tokenizer` is the demo model's."""
    config, processor = RANDOM_MODELS[name](tokenizer or tf.AutoTokenizer.from_pretrained(demo.DECODER_ID))
    torch.manual_seed(0)
    with torch.device(device):
        model = tf.AutoModelForMultimodalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    if config.model_type == "qwen2_audio":
        _force_short_answers(model, processor.tokenizer)
    model.config.name_or_path = name
    return {"pretrained": model, "processor": processor}


def save_negligible_checkpoint(directory: Path, tokenizer: Any = None) -> None:
    for component in create_random_model("random:qwen2-audio-negligible", "float32", "cpu", tokenizer).values():
        component.save_pretrained(directory)


def create_model_arguments(name: str, dtype: str) -> dict[str, Any]:
    """Return the `model_args` for `name`, which is a key of `RANDOM_MODELS` or a checkpoint."""
    if name not in RANDOM_MODELS:
        return {"pretrained": name, "dtype": dtype}
    return create_random_model(name, dtype, "cuda" if torch.cuda.is_available() else "cpu")
