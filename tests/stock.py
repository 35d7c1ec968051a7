"""The oracle: TAD by the paper's equations, on an unmodified transformers model and processor."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import soundfile
import torch
import transformers as tf


class _VisionPlaceholder(dict):
    model_input_names = ()


def load_processor(directory, processor_class=None, **components):
    """With `processor_class`, omit the image and video components, which need torchvision."""
    if processor_class is None:
        return tf.AutoProcessor.from_pretrained(directory)
    placeholders = {
        name: _VisionPlaceholder() for name in processor_class.get_attributes() if "image" in name or "video" in name
    }
    with patch.object(processor_class, "check_argument_for_proper_class"):
        processor = processor_class.from_pretrained(directory, **placeholders, **components)
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor


@contextmanager
def stub_gemma3n_vision():
    """Build Gemma-3n's vision tower, which needs timm, as an empty module."""
    from_config = tf.AutoModel.from_config

    def create_model(config, **options):
        return torch.nn.Module() if config.model_type == "gemma3n_vision" else from_config(config, **options)

    with patch.object(tf.AutoModel, "from_config", create_model):
        yield


def build_inputs(processor, file, prompt, system=None, **options):
    if system:  # Granite Speech's model card puts the audio token into string content
        messages = [{"role": "system", "content": system}, {"role": "user", "content": f"<|audio|>{prompt}"}]
        rendered = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return processor(rendered, torch.from_numpy(soundfile.read(file, dtype="float32")[0]), return_tensors="pt")
    # Mistral's tokenizer takes only files, which the others would need librosa to read.
    is_mistral = isinstance(processor, tf.VoxtralProcessor)
    audio = {"path": str(file)} if is_mistral else {"audio": soundfile.read(file, dtype="float32")[0]}
    messages = [{"role": "user", "content": [{"type": "audio", **audio}, {"type": "text", "text": prompt}]}]
    options |= {} if is_mistral else {"add_generation_prompt": True}
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)


def write_silent_copy(file):
    waveform, sampling_rate = soundfile.read(file)
    silent_file = file.with_name(f"silent-{file.name}")
    soundfile.write(silent_file, np.zeros_like(waveform), sampling_rate)
    return silent_file


def get_answer_token_ids(tokenizer, word):
    surface_forms = [prefix + cased for cased in (word, word.title()) for prefix in ("", " ")]
    encodings = [tokenizer.encode(form, add_special_tokens=False) for form in surface_forms]
    return sorted({token_ids[0] for token_ids in encodings if len(token_ids) == 1})


@torch.no_grad()
def compute_next_logits(model, inputs, output_token_ids):
    """Force `generate` to produce `output_token_ids`, and return the logits that follow them."""
    prompt_length = inputs["input_ids"].shape[1]

    def get_allowed_tokens(batch_index, input_ids):
        return output_token_ids[len(input_ids) - prompt_length :][:1] or [0]

    output = model.generate(
        **inputs,
        do_sample=False,
        repetition_penalty=1.0,
        temperature=None,
        max_new_tokens=len(output_token_ids) + 1,
        prefix_allowed_tokens_fn=get_allowed_tokens,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return output.logits[-1][0].float()


def generate_with_tad(model, tokenizer, audio_inputs, silent_inputs, alpha, gamma, length, ends, tau=0.2):
    """Return a response of at most `length` tokens, and its `margin_audio`, `margin_silent` and `margin`.

    `ends` are the EOS token ids.
    """
    yes_ids = get_answer_token_ids(tokenizer, "yes")
    no_ids = get_answer_token_ids(tokenizer, "no")

    def compute_margin(logits):
        return float(logits[yes_ids].logsumexp(0) - logits[no_ids].logsumexp(0))

    token_ids = []
    while len(token_ids) < length and not set(token_ids) & set(ends):
        audio_logits = compute_next_logits(model, audio_inputs, token_ids)
        silent_logits = compute_next_logits(model, silent_inputs, token_ids) if alpha or not token_ids else audio_logits
        scores = (1 + alpha) * audio_logits - alpha * silent_logits
        if not token_ids:
            scores[yes_ids] -= gamma if compute_margin(audio_logits) - compute_margin(silent_logits) < tau else 0
            margins = [compute_margin(audio_logits), compute_margin(silent_logits), compute_margin(scores)]
        token_ids.append(int(scores.argmax()))
    text_ids = [token_id for token_id in token_ids if token_id not in ends]
    return tokenizer.decode(text_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False), margins
