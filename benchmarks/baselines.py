"""The baselines of speed.py: batched forwards and `generate` on an unmodified transformers model."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from tad_eval.audio.references import AudioInput
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.logits_processor import TADLogitsProcessor
from tad_eval.engine.request import Request
from tad_eval.limits import MAX_NEW_TOKENS
from tad_eval.models.model_utils import get_lm_head, move_inputs_to_device

BATCH_SIZE = 16


def _create_inputs(backend: LocalBackend, requests: Sequence[Request], gain: int) -> dict[str, Any]:
    processor = backend.prompt_builder.processor
    clips = {request.clip for request in requests}
    waveforms = {clip: gain * clip.decode(backend.prompt_builder.sampling_rate) for clip in clips}
    conversations = [
        backend.prompt_builder.build_conversation(AudioInput.from_waveform(waveforms[request.clip]), request.prompt)
        for request in requests
    ]
    padding = {"padding": True, "padding_side": "left"}
    inputs = processor.apply_chat_template(
        conversations,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=padding,
    )
    return move_inputs_to_device(inputs, backend.model)


def _limit_head_to_last_position(backend: LocalBackend) -> Any:
    return get_lm_head(backend.model).register_forward_pre_hook(lambda _, args: (args[0][:, -1:],))


@torch.inference_mode()
def time_forward(backend: LocalBackend, requests: Sequence[Request]) -> float:
    """Return the seconds per request of one branch: a batched forward for the first token only."""
    start_time = time.perf_counter()
    with _limit_head_to_last_position(backend):
        for start in range(0, len(requests), BATCH_SIZE):
            for gain in (1, 0):
                backend.model(
                    **_create_inputs(backend, requests[start : start + BATCH_SIZE], gain), use_cache=False
                ).logits.cpu()
    return (time.perf_counter() - start_time) / len(requests) / 2


@torch.inference_mode()
def time_generate(backend: LocalBackend, requests: Sequence[Request], max_tokens: int = MAX_NEW_TOKENS) -> float:
    """Return the seconds per request of a batched `generate` of complete responses, with a KV cache per branch."""
    start_time = time.perf_counter()
    eos_token_ids = sorted(backend.prompt_builder.get_eos_token_ids(backend.model))
    options: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": max_tokens}
    options |= {"eos_token_id": eos_token_ids, "pad_token_id": eos_token_ids[0]}
    with _limit_head_to_last_position(backend):
        for start in range(0, len(requests), BATCH_SIZE):
            audio_inputs, silent_inputs = (
                _create_inputs(backend, requests[start : start + BATCH_SIZE], gain) for gain in (1, 0)
            )
            logits_processor = TADLogitsProcessor(backend.model, backend.prompt_builder.tokenizer, silent_inputs)
            backend.model.generate(**audio_inputs, **options, logits_processor=[logits_processor])
    return (time.perf_counter() - start_time) / len(requests)
