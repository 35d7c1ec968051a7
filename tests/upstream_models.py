"""Loads the tiny checkpoints without tad_eval."""

import stock
import tiny_models
import transformers as tf
from stock_methods import DirectModel

# The families that AutoModelForMultimodalLM does not load.
MODEL_CLASSES = {
    "audioflamingo3": tf.AutoModelForSeq2SeqLM,
    "musicflamingo": tf.AutoModelForSeq2SeqLM,
    "qwen2_5_omni": tf.Qwen2_5OmniThinkerForConditionalGeneration,
    "qwen3_omni_moe": tf.Qwen3OmniMoeThinkerForConditionalGeneration,
}
VISION_PROCESSOR_NAMES = {
    "gemma3n": "Gemma3nProcessor",
    "gemma4": "Gemma4Processor",
    "gemma4_unified": "Gemma4UnifiedProcessor",
    "qwen2_5_omni": "Qwen2_5OmniProcessor",
    "qwen3_omni_moe": "Qwen3OmniMoeProcessor",
    "phi4_multimodal": "Phi4MultimodalProcessor",
    "nemotron_h_omni": "NemotronH_Omni_Reasoning_V3Processor",
}
# The template arguments that the model cards prescribe.
GRANITE_SYSTEM_PROMPT = (
    "Knowledge Cutoff Date: April 2024.\nToday's Date: April 9, 2025.\n"
    "You are Granite, developed by IBM. You are a helpful AI assistant"
)
TEMPLATE_ARGUMENTS = {
    "granite_speech": {"system": GRANITE_SYSTEM_PROMPT},
    "nemotron_h_omni": {"enable_thinking": False},
}


def load_upstream_model(family, directory):
    options = {}
    components = {}
    if family == "nemotron_h_omni":  # transformers can read neither from the published files
        options["config"] = tiny_models.create_nemotron_h_omni().config
        components["feature_extractor"] = tf.ParakeetFeatureExtractor(feature_size=128)
    with stock.stub_gemma3n_vision():
        model = MODEL_CLASSES.get(family, tf.AutoModelForMultimodalLM).from_pretrained(directory, **options)
    if family == "phi4_multimodal":
        model.load_adapter(directory, adapter_name="speech", adapter_kwargs={"subfolder": "speech-lora"})
        model.set_adapter("speech")
    return model, stock.load_processor(
        directory, getattr(tf, VISION_PROCESSOR_NAMES.get(family, ""), None), **components
    )


def load_direct_model(family, directory):
    return DirectModel(*load_upstream_model(family, directory), **TEMPLATE_ARGUMENTS.get(family, {}))
