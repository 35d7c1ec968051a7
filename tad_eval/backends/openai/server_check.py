"""Checks before a run that a server responds, and that its replies depend on the audio."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from tad_eval.audio.references import AudioInput, create_silence
from tad_eval.audio.synthesis import synthesize_waveform
from tad_eval.backends.openai.chat import ChatInput, ChatSession, LogprobsUnsupportedError
from tad_eval.engine.request import Request
from tad_eval.errors import TadError

TOKEN_LIMIT_HINT = "A reasoning model may reach the token limit before it answers: use --gen_kwargs max_gen_toks=4096."

_CAPTION_PROMPT = "Describe the sound in this audio."
# Rounding changes log-probabilities between identical requests. The audio must change them several times as much.
_MIN_SIGNAL_TO_NOISE_RATIO = 3
_MIN_LOGPROB_DIFFERENCE = 0.01


def validate_server(
    chat: ChatSession, requests: Sequence[Request], load_audio: Callable[[Request], AudioInput]
) -> None:
    """Negotiate the request format, and raise TadError if the server ignores audio. `requests` is a small sample."""
    first_request = requests[0]
    max_tokens = first_request.sampling_params.max_tokens
    first_input = _create_input(chat, load_audio(first_request), first_request.prompt)
    replies = [chat.negotiate_request_format(first_input, max_tokens)]
    siren = AudioInput.from_waveform(synthesize_waveform(["siren"], 2.0, np.random.default_rng(0)))
    if _has_effect_on_logprobs(chat, siren, first_request.prompt):
        return
    test_inputs = chain([(_CAPTION_PROMPT, siren)], ((request.prompt, load_audio(request)) for request in requests))
    for prompt, audio in test_inputs:
        audio_reply = chat.request_completion(_create_input(chat, audio, prompt), max_tokens)
        silent_reply = chat.request_completion(_create_input(chat, create_silence(audio), prompt), max_tokens)
        replies += [audio_reply, silent_reply]
        if audio_reply.text != silent_reply.text and not audio_reply.is_filtered and not silent_reply.is_filtered:
            return
    if all(reply.is_filtered for reply in replies):
        raise TadError(f"The server's content filter blocked all {len(replies)} test requests.")
    if not any(reply.text.strip() for reply in replies):
        raise TadError(f"The server's replies are empty at max_gen_toks={max_tokens}. {TOKEN_LIMIT_HINT}")
    raise TadError(
        f"Audio does not change this server's replies ({replies[0].text[:60]!r}): it would answer from the text alone. "
        "Check that it has loaded the model's audio encoder, and that no proxy drops the audio."
    )


def _create_input(chat: ChatSession, audio: AudioInput, prompt: str) -> ChatInput:
    return ChatInput([chat.encode_audio(audio)], prompt)


def _has_effect_on_logprobs(chat: ChatSession, audio: AudioInput, prompt: str) -> bool:
    try:
        baseline, repeated, silent = (
            chat.request_logprobs(_create_input(chat, audio_input, prompt)).logprobs
            for audio_input in (audio, audio, create_silence(audio))
        )
    except LogprobsUnsupportedError:
        return False
    if not (baseline and repeated and silent):
        return False
    noise = _compute_max_difference(baseline, repeated)
    return _compute_max_difference(baseline, silent) > _MIN_SIGNAL_TO_NOISE_RATIO * noise + _MIN_LOGPROB_DIFFERENCE


def _compute_max_difference(first: dict[str, float], second: dict[str, float]) -> float:
    return max((abs(first[token] - second[token]) for token in first.keys() & second.keys()), default=np.inf)
