"""Tiny random checkpoints of each family, with its real processor class and its real prompt format."""

import base64
import json
from dataclasses import dataclass

import stock
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.benchmarks.question_templates import QUESTION_TEMPLATES

VOCAB_SIZE = 512
TEXT_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
WHISPER_CONFIG = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
ENCODER_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
# The sliding window is shorter than the audio, and than most questions.
GEMMA_CONFIG = TEXT_CONFIG | {
    "num_hidden_layers": 4,
    "head_dim": 8,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "final_logit_softcapping": 5.0,
}
PER_LAYER_CONFIG = {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 8}
CHATML = {role: f"<|im_start|>{role}\n{{}}<|im_end|>\n" for role in ("system", "user", "assistant")}
CHATML["default_system"] = CHATML["system"].format("You are a helpful assistant.")


def create_template(formats, audio, text="part.text"):
    """Return a chat template. In each role's entry of `formats`, `{}` stands for the message's content."""
    parts = {role: formats[role].split("{}") for role in ("system", "user", "assistant")}
    return (
        f"{{{{ {formats.get('start', '')!r} }}}}{{% set parts = {parts!r} %}}"
        f"{{{{ {formats.get('default_system', '')!r} if messages[0].role != 'system' }}}}"
        "{% for message in messages %}{{ parts[message.role][0] }}{% for part in message.content %}"
        f"{{{{ {audio!r} if part.type == 'audio' else {text} }}}}"
        "{% endfor %}{{ parts[message.role][1] }}{% endfor %}{{ parts.assistant[0] }}"
    )


def create_tokenizer(special_tokens, eos, bos=None, **named_tokens):
    corpus = [
        PromptTemplate("paper").render(question_template.format(sound))
        for question_template in QUESTION_TEMPLATES
        for sound in ("dog", "siren", "bell")
    ]
    corpus += ["yes", " yes", "Yes", " Yes", "no", " no", "No", " No", "Nothing", "oui", "non"] * 20
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, show_progress=False)
    )
    backend.add_special_tokens(["<pad>", eos, *special_tokens, *named_tokens.values()])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=eos,
        bos_token=bos,
        pad_token="<pad>",
        extra_special_tokens=named_tokens,
        padding_side="left",
    )


@dataclass
class Components:
    config: object
    tokenizer: object
    feature_extractor: object
    chat_template: str | None
    model_class: object = tf.AutoModelForMultimodalLM


def create_qwen2_audio():
    tokenizer = create_tokenizer(["<|im_start|>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], "<|im_end|>")
    config = tf.Qwen2AudioConfig(
        audio_config=WHISPER_CONFIG,
        text_config=TEXT_CONFIG,
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    return Components(config, tokenizer, tf.WhisperFeatureExtractor(128), None)


def create_gemma_tokenizer(turn_start, turn_end, audio):
    named_tokens = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "boa_token": "<boa>"}
    tokenizer = create_tokenizer(
        ["<bos>", turn_start, turn_end, "<|video|>"],
        "<eos>",
        "<bos>",
        **named_tokens,
        eoa_token="<eoa>",
        audio_token=audio,
    )
    token_ids = {
        f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("image", "audio", "boa", "boi", "eoi")
    }
    names = {"system": "system", "user": "user", "assistant": "model"}
    formats = {role: f"{turn_start}{name}\n{{}}{turn_end}\n" for role, name in names.items()}
    return (
        tokenizer,
        token_ids,
        create_template(formats | {"start": "<bos>"}, audio, "part.text | trim"),
    )


def create_gemma3n(text=None, audio=None):
    tokenizer, token_ids, chat_template = create_gemma_tokenizer(
        "<start_of_turn>", "<end_of_turn>", "<audio_soft_token>"
    )
    text = text or GEMMA_CONFIG | PER_LAYER_CONFIG | {
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    }
    audio = audio or {
        "hidden_size": 16,
        "conf_num_hidden_layers": 1,
        "conf_num_attention_heads": 2,
        "sscp_conv_channel_size": [4, 4],
    }
    # As in the real vocabulary, the last ids are looked up in the vision and audio embedders.
    audio_vocab_offset = tokenizer.eoa_token_id
    config = tf.Gemma3nConfig(
        text_config=text,
        audio_config=audio
        | {"vocab_offset": audio_vocab_offset, "vocab_size": text["vocab_size"] - audio_vocab_offset},
        vision_config={"hidden_size": 8, "vocab_offset": audio_vocab_offset - 2, "vocab_size": 2},
        **token_ids,
    )
    return Components(config, tokenizer, tf.Gemma3nAudioFeatureExtractor(), chat_template)


def create_gemma4():
    tokenizer, token_ids, chat_template = create_gemma_tokenizer("<|turn>", "<turn|>", "<|audio|>")
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    config = tf.Gemma4Config(
        text_config=GEMMA_CONFIG | PER_LAYER_CONFIG,
        audio_config=audio | {"subsampling_conv_channels": [128, 4]},
        **token_ids,
    )
    return Components(config, tokenizer, tf.Gemma4AudioFeatureExtractor(), chat_template)


def create_gemma4_unified():
    tokenizer, token_ids, chat_template = create_gemma_tokenizer("<|turn>", "<turn|>", "<|audio|>")
    config = tf.Gemma4UnifiedConfig(text_config=GEMMA_CONFIG, audio_config=tf.Gemma4UnifiedAudioConfig(), **token_ids)
    return Components(config, tokenizer, tf.Gemma4UnifiedAudioFeatureExtractor(), chat_template)


def create_omni(config_class, model_class, text, audio):
    named_tokens = {
        f"{name}_token": f"<|{name}|>"
        for name in ("image", "video", "vision_bos", "vision_eos", "audio_bos", "audio_eos")
    }
    tokenizer = create_tokenizer(["<|im_start|>"], "<|im_end|>", **named_tokens, audio_token="<|AUDIO|>")
    sections = [size * TEXT_CONFIG["hidden_size"] // 32 for size in (2, 1, 1)]
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}}
    thinker = {
        "text_config": TEXT_CONFIG | rope | text,
        "audio_config": WHISPER_CONFIG | {"output_dim": TEXT_CONFIG["hidden_size"]} | audio,
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "num_heads": 2,
            "intermediate_size": 16,
            "out_hidden_size": 32,
        },
        "audio_token_id": tokenizer.audio_token_id,
        "audio_start_token_id": tokenizer.audio_bos_token_id,
        "vision_start_token_id": tokenizer.vision_bos_token_id,
    }
    chat_template = create_template(CHATML, "<|audio_bos|><|AUDIO|><|audio_eos|>")
    return Components(
        config_class(thinker_config=thinker, enable_audio_output=False),
        tokenizer,
        tf.WhisperFeatureExtractor(128),
        chat_template,
        model_class,
    )


def create_qwen2_5_omni():
    return create_omni(tf.Qwen2_5OmniConfig, tf.Qwen2_5OmniForConditionalGeneration, {}, {})


def create_qwen3_omni_moe():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return create_omni(
        tf.Qwen3OmniMoeConfig, tf.Qwen3OmniMoeForConditionalGeneration, experts, {"downsample_hidden_size": 4}
    )


def create_flamingo(config_class, marker_tokens):
    tokenizer = create_tokenizer(["<|im_start|>", "<sound>", "<|sound_bos|>", "<|sound_eos|>"], "<|im_end|>")
    token_ids = {
        name: tokenizer.convert_tokens_to_ids(token)
        for name, token in ({"audio_token_id": "<sound>"} | marker_tokens).items()
    }
    config = config_class(
        audio_config=ENCODER_CONFIG | {"model_type": "audioflamingo3_encoder"}, text_config=TEXT_CONFIG, **token_ids
    )
    return Components(
        config, tokenizer, tf.WhisperFeatureExtractor(128), create_template(CHATML, "<sound>"), tf.AutoModelForSeq2SeqLM
    )


def create_audioflamingo3():
    return create_flamingo(tf.AudioFlamingo3Config, {})


def create_musicflamingo():
    return create_flamingo(
        tf.MusicFlamingoConfig, {"audio_bos_token_id": "<|sound_bos|>", "audio_eos_token_id": "<|sound_eos|>"}
    )


def create_glmasr():
    tokenizer = create_tokenizer(["<|assistant|>", "<|begin_of_audio|>", "<|pad|>", "<|end_of_audio|>"], "<|user|>")
    config = tf.GlmAsrConfig(
        audio_config=ENCODER_CONFIG | {"intermediate_size": 64, "num_key_value_heads": 2},
        text_config=TEXT_CONFIG | {"head_dim": 8, "eos_token_id": tokenizer.eos_token_id},
        audio_token_id=tokenizer.convert_tokens_to_ids("<|pad|>"),
    )
    chat_template = create_template(
        {role: f"<|{role}|>\n{{}}" for role in ("system", "user", "assistant")},
        "<|begin_of_audio|><|pad|><|end_of_audio|><|user|>\n",
    )
    return Components(config, tokenizer, tf.WhisperFeatureExtractor(128), chat_template)


def create_voxtral():
    config = tf.VoxtralConfig(
        audio_config=ENCODER_CONFIG | {"intermediate_size": 64},
        text_config=TEXT_CONFIG | {"head_dim": 8},
        audio_token_id=24,
    )
    return Components(config, None, tf.WhisperFeatureExtractor(128), None)


def write_tekken(directory):
    """Write a tokenizer in Mistral's format, with the audio settings and token ids of Voxtral."""
    pieces = [bytes([byte]) for byte in range(256)] + [b"ye", b"yes", b"Ye", b"Yes", b"no", b"No"]
    special_token_names = {
        0: "<unk>",
        1: "<s>",
        2: "</s>",
        3: "[INST]",
        4: "[/INST]",
        11: "<pad>",
        24: "[AUDIO]",
        25: "[BEGIN_AUDIO]",
        34: "[TRANSCRIBE]",
    }
    special_token_names |= {
        5: "[AVAILABLE_TOOLS]",
        6: "[/AVAILABLE_TOOLS]",
        7: "[TOOL_RESULTS]",
        8: "[/TOOL_RESULTS]",
        9: "[TOOL_CALLS]",
    }
    special_token_names |= {
        14: "[PREFIX]",
        15: "[MIDDLE]",
        16: "[SUFFIX]",
        17: "[SYSTEM_PROMPT]",
        18: "[/SYSTEM_PROMPT]",
        19: "[TOOL_CONTENT]",
    }
    special_token_count = VOCAB_SIZE - len(pieces)
    tekken = {
        "config": {"pattern": r" ?\w+|\s+|[^\w\s]", "num_vocab_tokens": len(pieces), "version": "v7"}
        | {"default_vocab_size": VOCAB_SIZE, "default_num_special_tokens": special_token_count},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": special_token_names.get(rank, f"<SPECIAL_{rank}>"), "is_control": True}
            for rank in range(special_token_count)
        ],
        "audio": {"sampling_rate": 16000, "frame_rate": 12.5, "chunk_length_s": 30.0}
        | {"audio_encoding_config": {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}},
    }
    (directory / "tekken.json").write_text(json.dumps(tekken))


def create_granite_speech():
    tokenizer = create_tokenizer(["<|start_of_role|>", "<|end_of_role|>", "<|audio|>"], "<|end_of_text|>")
    tokenizer.chat_template = (
        "{% for m in messages %}"
        "{{ '<|start_of_role|>' + m.role + '<|end_of_role|>' + m.content + '<|end_of_text|>\\n' }}"
        "{% endfor %}<|start_of_role|>assistant<|end_of_role|>"
    )
    config = tf.GraniteSpeechConfig(
        text_config=TEXT_CONFIG | {"model_type": "granite", "logits_scaling": 0.5},
        encoder_config={"num_layers": 2, "hidden_dim": 16, "num_heads": 2, "dim_head": 8},
        projector_config=ENCODER_CONFIG | {"encoder_hidden_size": 16, "cross_attention_frequency": 1},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|audio|>"),
    )
    return Components(config, tokenizer, tf.GraniteSpeechFeatureExtractor(), None)


def create_phi4_multimodal():
    tokenizer = create_tokenizer(
        ["<|user|>", "<|assistant|>"], "<|end|>", image_token="<|image|>", audio_token="<|audio|>"
    )
    size_fields = (
        "hidden_size",
        "intermediate_size",
        "ext_pw_out_channel",
        "depthwise_separable_out_channel",
        "nemo_conv_channels",
    )
    config = tf.Phi4MultimodalConfig(
        **TEXT_CONFIG,
        audio_config=dict.fromkeys(size_fields, 16)
        | {"num_blocks": 1, "num_attention_heads": 2, "audio_token_id": tokenizer.audio_token_id},
        vision_config=ENCODER_CONFIG | {"image_token_id": tokenizer.image_token_id},
        original_max_position_embeddings=400,
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1.0] * 4,
            "long_factor": [4.0] * 4,
        },
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tokenizer.eos_token_id),
    )
    return Components(
        config,
        tokenizer,
        tf.Phi4MultimodalFeatureExtractor(),
        create_template({role: f"<|{role}|>{{}}<|end|>" for role in ("system", "user", "assistant")}, "<|audio|>"),
    )


def create_nemotron_h_omni():
    tokenizer = create_tokenizer(
        ["<|im_start|>", "<so_embedding>", "<so_start>", "<so_end>", "<image>", "<video>"], "<|im_end|>"
    )
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16}
    text = {name: value for name, value in TEXT_CONFIG.items() if name != "num_hidden_layers"}
    config = tf.NemotronH_Omni_Reasoning_V3_Config(
        text_config=text | mamba | {"head_dim": 8, "layers_block_type": ["linear_attention", "full_attention", "mlp"]},
        audio_config=ENCODER_CONFIG
        | {"num_mel_bins": 128, "subsampling_conv_channels": 4, "projection_hidden_size": 16, "projection_bias": False},
        vision_config=ENCODER_CONFIG | {"max_img_size": 224, "video_temporal_patch_size": 2},
        vision_hidden_size=16,
        projector_hidden_size=16,
        audio_token_id=tokenizer.convert_tokens_to_ids("<so_embedding>"),
    )
    chat_template = (
        create_template(CHATML, "<so_embedding>\n")
        + "{{ '<think>\\n' if enable_thinking | default(true) else '<think></think>' }}"
    )
    return Components(config, tokenizer, None, chat_template)


FAMILIES = {
    "qwen2_audio": create_qwen2_audio,
    "gemma3n": create_gemma3n,
    "gemma4": create_gemma4,
    "gemma4_unified": create_gemma4_unified,
    "qwen2_5_omni": create_qwen2_5_omni,
    "qwen3_omni_moe": create_qwen3_omni_moe,
    "audioflamingo3": create_audioflamingo3,
    "musicflamingo": create_musicflamingo,
    "glmasr": create_glmasr,
    "voxtral": create_voxtral,
    "granite_speech": create_granite_speech,
    "phi4_multimodal": create_phi4_multimodal,
    "nemotron_h_omni": create_nemotron_h_omni,
}


@torch.no_grad()
def randomize_weights(model, seed):
    """Reinitialize the weights: the default ones are so small that they hide errors in attention masks."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            is_gemma = model.config.get_text_config().model_type.startswith("gemma")
            fan_in = 1 if "embed_tokens.weight" in name and not is_gemma else weight[0].numel()
            weight.normal_(std=fan_in**-0.5, generator=generator)
        elif name.endswith("correct_output_scale"):
            weight.fill_(1)


@torch.no_grad()
def perturb_trainable_weights(model):
    """Simulate training, so that an adapter's `modules_to_save` differ from the originals."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn_like(weight)


def add_lora(model, directory, seed=0):
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=r".*layers\.\d\.mlp\.down_proj", init_lora_weights=False, lora_alpha=8)
    peft_model = peft.get_peft_model(model, config)
    peft_model.save_pretrained(directory)
    return peft_model


def save_checkpoint(family, directory, seed=0, components=None):
    components = components or FAMILIES[family]()
    torch.manual_seed(seed)
    with stock.stub_gemma3n_vision():
        model = getattr(components.model_class, "from_config", components.model_class)(components.config)
    randomize_weights(model, seed)
    # The engine must ignore these settings.
    model.generation_config = tf.GenerationConfig(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    model.save_pretrained(directory)
    config = json.loads((directory / "config.json").read_text())
    if family == "nemotron_h_omni":  # as NVIDIA publishes it
        config |= {"model_type": "NemotronH_Nano_Omni_Reasoning_V3", "llm_config": config.pop("text_config")}
        config["sound_config"] = config.pop("audio_config") | {"model_type": "parakeet"}
    (directory / "config.json").write_text(json.dumps(config))
    if family == "phi4_multimodal":
        add_lora(model, directory / "speech-lora")
    if family == "granite_speech":
        add_lora(model, directory)
        adapter = json.loads((directory / "adapter_config.json").read_text())
        (directory / "adapter_config.json").write_text(
            json.dumps(adapter | {"base_model_name_or_path": str(directory)})
        )
    if components.tokenizer:
        components.tokenizer.save_pretrained(directory)
    else:
        write_tekken(directory)
    if components.feature_extractor:
        components.feature_extractor.save_pretrained(directory)
    if components.chat_template:
        (directory / "chat_template.jinja").write_text(components.chat_template)
    return directory
