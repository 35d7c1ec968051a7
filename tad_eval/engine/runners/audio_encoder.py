"""Turns audio inputs into the embeddings that replace their placeholder tokens in a prompt."""

from dataclasses import replace
from itertools import batched, groupby
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tad_eval.audio.references import AudioInput, create_blank_audio
from tad_eval.engine.sequence import AudioPrefix, AudioSegment, PromptPrefix
from tad_eval.errors import TadError
from tad_eval.models.adapter import ModelAdapter
from tad_eval.models.conversation import AudioContext, PromptAudio, get_context
from tad_eval.models.prompt_builder import DUMMY_PROMPT, PromptBuilder


class AudioEncoder:
    def __init__(self, adapter: ModelAdapter, prompt_builder: PromptBuilder) -> None:
        self._adapter = adapter
        self._prompt_builder = prompt_builder
        self.encoded_count = 0
        # An entry lasts as long as its audio input. Worker processes add entries too.
        self.audio_prefixes: WeakKeyDictionary[AudioInput, AudioPrefix] = WeakKeyDictionary()
        # By the length to which the audio input is padded.
        self._padded_prefixes: WeakKeyDictionary[AudioInput, dict[int, AudioPrefix]] = WeakKeyDictionary()

    def clear_prefixes(self) -> None:
        self.audio_prefixes.clear()
        self._padded_prefixes.clear()

    def create_prompt_prefix(self, audio: PromptAudio) -> PromptPrefix:
        audio_inputs = get_context(audio).encoded_inputs
        if not audio_inputs:
            return PromptPrefix((), [], ())
        max_sample_count = max(audio_input.sample_count for audio_input in audio_inputs)
        audio_prefixes = [self._get_audio_prefix(audio_input, max_sample_count) for audio_input in audio_inputs]
        if isinstance(audio, AudioContext):
            token_ids = self._prompt_builder.tokenize_context(audio)
        else:
            token_ids = audio_prefixes[0].prefix_token_ids + audio_prefixes[0].audio_token_ids
        segments = []
        stop = 0
        for audio_input, audio_prefix in zip(audio_inputs, audio_prefixes, strict=True):
            start = token_ids.index(self._prompt_builder.audio_token_id, stop)
            stop = start + len(audio_prefix.audio_token_ids)
            segments.append(AudioSegment(start, f"{audio_input.key}:{audio_prefix.padded_count}", audio_prefix))
            if token_ids[start:stop] != audio_prefix.audio_token_ids or (
                len(segments) == len(audio_inputs) and stop < len(token_ids)
            ):
                raise TadError("This model's audio tokens depend on the other clips in a prompt. Use engine=plain.")
        return PromptPrefix(token_ids, segments, self._prompt_builder.find_question_audio(audio, token_ids))

    def _get_audio_prefix(self, audio: AudioInput, max_sample_count: int) -> AudioPrefix:
        """`max_sample_count` is the length of the prompt's longest clip, to which a processor pads the others."""
        if audio not in self.audio_prefixes:
            self.audio_prefixes[audio] = self.create_audio_prefix(audio)
        prefix = self.audio_prefixes[audio]
        if audio.sample_count == max_sample_count or not self._adapter.spec.depends_on_padding:
            return prefix
        padded_prefixes = self._padded_prefixes.setdefault(audio, {})
        if max_sample_count not in padded_prefixes:
            context = AudioContext(None, (), (audio, create_blank_audio(max_sample_count)))
            inputs = self._prompt_builder.build_inputs(context, DUMMY_PROMPT)
            padded_prefixes[max_sample_count] = replace(
                prefix, encoder_inputs=inputs, embeddings=None, padded_count=max_sample_count
            )
        return padded_prefixes[max_sample_count]

    def create_audio_prefix(self, audio: AudioInput) -> AudioPrefix:
        """Run the feature extractor on `audio`. The prefix has no embeddings until `encode_prefixes` is called."""
        assert audio.waveform is not None
        dummy_prompt = self._prompt_builder.dummy_prompt_tokens
        audio_token_id = self._prompt_builder.audio_token_id
        if encoder := self._adapter.spec.unpadded_encoder:
            inputs, audio_token_count = encoder.extract_features(self._prompt_builder.processor, audio.waveform)
            prefix_token_ids = dummy_prompt.prefix_token_ids[: dummy_prompt.prefix_token_ids.index(audio_token_id)]
            return AudioPrefix(len(audio.waveform), prefix_token_ids, (audio_token_id,) * audio_token_count, inputs)
        inputs = self._prompt_builder.build_inputs(audio, DUMMY_PROMPT)
        tokens = self._prompt_builder.split_tokens(inputs)
        self._prompt_builder.validate_dummy_suffix(tokens)
        token_ids = tokens.prefix_token_ids
        audio_start = token_ids.index(audio_token_id)
        return AudioPrefix(len(audio.waveform), token_ids[:audio_start], token_ids[audio_start:], inputs)

    def encode_prefixes(self, prefixes: list[AudioPrefix], batch_size: int) -> None:
        """Set the `embeddings` of `prefixes`. Only inputs of equal length share a batch, so none is padded."""
        get_lengths = attrgetter("sample_count", "padded_count")
        for _, equal_length_prefixes in groupby(sorted(prefixes, key=get_lengths), key=get_lengths):
            for batch in batched(equal_length_prefixes, batch_size):
                for prefix, embeddings in zip(batch, self._compute_embeddings(batch), strict=True):
                    prefix.embeddings = embeddings.clone()  # a view would keep its whole batch alive
                    prefix.encoder_inputs = {}
                self.encoded_count += len(batch)

    def _compute_embeddings(self, batch: tuple[AudioPrefix, ...]) -> Tensor:
        names = batch[0].encoder_inputs
        inputs = {name: _concatenate_inputs([prefix.encoder_inputs[name] for prefix in batch]) for name in names}
        audio_start = len(batch[0].prefix_token_ids)
        audio_positions = range(audio_start, audio_start + len(batch[0].audio_token_ids))
        if batch[0].padded_count:
            return self._adapter.compute_merged_embeddings(inputs, audio_positions)
        return self._adapter.compute_audio_embeddings(inputs, len(batch), audio_positions)


def _concatenate_inputs(values: list[Any]) -> Any:
    return torch.cat(values) if torch.is_tensor(values[0]) else [item for value in values for item in value]
