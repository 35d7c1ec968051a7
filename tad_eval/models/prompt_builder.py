"""Turns an audio input and a prompt into the model's inputs, through the checkpoint's own chat template."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from tad_eval.answers import preamble
from tad_eval.audio.references import TEXT_ONLY, AudioInput, create_blank_audio
from tad_eval.errors import TadError, format_first_items
from tad_eval.models.conversation import AudioContext, FollowUp, Prompt, PromptAudio, Turn, get_context, list_texts
from tad_eval.models.loading.processors import is_mistral_tokenizer
from tad_eval.models.overrides import Conversation
from tad_eval.models.registry import ModelSpec
from tad_eval.models.suffix_template import SuffixTemplate
from tad_eval.models.template_checks import create_template_error, render_prompt, validate_prompt

ModelInputs = dict[str, Any]
TokenIds = tuple[int, ...]

# The model fingerprint contains this text, so changing it invalidates every response cache.
DUMMY_PROMPT = "Is this the probe?"
DUMMY_FOLLOW_UP = FollowUp(DUMMY_PROMPT, "A dummy reply.", "And the second probe?")
_SPLICING_TEST_PROMPTS = ("'Quoted', 12 é… 有?", "a\n\nb.")
_MAX_CACHED_SUFFIXES = 2**15


class PromptTokens(NamedTuple):
    # Up to the end of the audio.
    prefix_token_ids: TokenIds
    # The rest, which contains the prompt.
    suffix_token_ids: TokenIds


class PromptBuilder:
    def __init__(self, processor: Any, spec: ModelSpec) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self._spec = spec
        self.sampling_rate: int = processor._audio_processor.sampling_rate
        self.audio_token_id: int = self.tokenizer.convert_tokens_to_ids(processor.audio_token)
        self._silence = create_blank_audio(self.sampling_rate)
        # By the audio if the question has no waveform, and otherwise under `_silence`.
        self._suffix_cache: WeakKeyDictionary[PromptAudio, dict[Prompt, TokenIds]] = WeakKeyDictionary()
        self.tokenize_text = lru_cache(maxsize=4096)(self._encode_text)
        self._get_suffix_template = cache(self._create_suffix_template)
        self._is_splicing_exact = cache(self._test_splicing)
        self._tokenize_blank_context = lru_cache(maxsize=64)(self._process_blank_context)
        self._get_token_count = cache(self._process_audio_length)

    @property
    def window_seconds(self) -> float | None:
        """The maximum clip duration that the processor does not truncate, or None if there is no limit."""
        seconds = (
            self._spec.window_seconds
            or getattr(self.processor, "max_audio_len", None)
            or getattr(self.processor._audio_processor, "chunk_length", math.inf)
        )
        return None if math.isinf(seconds) else seconds

    def build_conversation(self, audio: PromptAudio, prompt: Prompt) -> Conversation:
        context = get_context(audio)
        system_prompt = self._spec.system_prompt if context.system_prompt is None else context.system_prompt
        conversation = [] if system_prompt is None else [self._build_message("system", system_prompt)]
        turns = list(context.examples)
        audio_inputs = context.audio_inputs
        if isinstance(prompt, FollowUp):
            turns.append(Turn(audio_inputs, prompt.earlier_prompt, prompt.earlier_response))
            audio_inputs = ()
        for turn in turns:
            conversation.append(self._build_message("user", turn.prompt, turn.audio_inputs))
            conversation.append(self._build_message("assistant", turn.response))
        return [*conversation, self._build_message("user", list_texts(prompt)[-1], audio_inputs)]

    def _build_message(self, role: str, text: str, audio_inputs: tuple[AudioInput, ...] = ()) -> dict[str, Any]:
        waveforms = [audio.waveform for audio in audio_inputs if audio is not TEXT_ONLY]
        return {"role": role, "content": self._spec.build_content(self.processor, waveforms, text)}

    def build_inputs(self, audio: PromptAudio, prompt: Prompt) -> ModelInputs:
        """Return the processor's own output, which defines the expected tokens."""
        conversation = self.build_conversation(audio, prompt)
        waveforms = [encoded.waveform for encoded in get_context(audio).encoded_inputs]
        if not isinstance(conversation[-1]["content"], str) and (waveforms or not self._chat_template):
            options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            return dict(self.processor.apply_chat_template(conversation, **options, **self._template_variables))
        rendered = self._render_conversation(conversation, add_generation_prompt=True)
        if not waveforms:  # a placeholder stays unexpanded, as in the TAD authors' code
            return {"input_ids": torch.tensor([self.tokenize_text(rendered)])}
        tensors = list(map(torch.from_numpy, waveforms))
        return dict(self.processor(text=rendered, audio=tensors if tensors[1:] else tensors[0], return_tensors="pt"))

    @property
    def _chat_template(self) -> Any:
        """None for Mistral's tokenizer, which builds the prompt without Jinja."""
        return getattr(self.processor, "chat_template", None)

    @property
    def _template_variables(self) -> dict[str, bool]:
        reads_enable_thinking = "enable_thinking" in str(self._chat_template)
        return {"enable_thinking": False} if self._spec.disable_thinking and reads_enable_thinking else {}

    @property
    def _template_source(self) -> str:
        return getattr(self.processor, "chat_template_source", None) or self.tokenizer.name_or_path or "the processor"

    def _render_conversation(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        # String content already contains the audio token, and is rendered by the tokenizer's template.
        renderer = self.tokenizer if isinstance(conversation[0]["content"], str) else self.processor
        return renderer.apply_chat_template(
            conversation, tokenize=False, add_generation_prompt=add_generation_prompt, **self._template_variables
        )

    def _create_missing_audio_error(self) -> TadError:
        problem = f"is text-only or for another model: it does not render the audio token {self.processor.audio_token}."
        return create_template_error(self._template_source, problem)

    def split_tokens(self, inputs: ModelInputs) -> PromptTokens:
        token_ids = tuple(inputs["input_ids"][0].tolist())
        if self.audio_token_id not in token_ids:
            raise self._create_missing_audio_error()
        end = len(token_ids) - token_ids[::-1].index(self.audio_token_id)
        return PromptTokens(token_ids[:end], token_ids[end:])

    def tokenize_suffix(self, prompt: Prompt, audio: PromptAudio | None = None) -> TokenIds:
        """Return the tokens after the last audio, or all tokens if there is none.

        They are the same for every `audio` in which the question has a waveform.
        """
        if audio is None or audio.waveform is not None:
            audio = self._silence
        suffixes = self._suffix_cache.setdefault(audio, {})
        token_ids = suffixes.get(prompt)
        if token_ids is None:
            texts = list_texts(prompt)
            is_trimmed = all(text and text == text.strip() for text in texts)  # templates differ in what they trim
            if audio is self._silence and is_trimmed and self._is_splicing_exact(_get_dummy_prompt(prompt)):
                token_ids = self._get_suffix_template(_get_dummy_prompt(prompt)).splice_texts(texts, self.tokenize_text)
            elif get_context(audio).encoded_inputs:
                token_ids = self.split_tokens(self.build_inputs(audio, prompt)).suffix_token_ids
            else:
                token_ids = tuple(self.build_inputs(audio, prompt)["input_ids"][0].tolist())
            # A follow-up holds one clip's response, and so does not recur.
            if isinstance(prompt, FollowUp) and len(suffixes) > _MAX_CACHED_SUFFIXES:
                suffixes.clear()
            suffixes[prompt] = token_ids
        return token_ids

    def tokenize_context(self, context: AudioContext) -> TokenIds:
        """Return the tokens up to the end of the last audio. They depend only on the texts and the audio's lengths."""

        def get_lengths(audio_inputs: tuple[AudioInput, ...]) -> tuple[int, ...]:
            return tuple(audio.sample_count for audio in audio_inputs if audio.sample_count)

        examples = tuple((get_lengths(audio_inputs), *texts) for audio_inputs, *texts in context.examples)
        return self._tokenize_blank_context(context.system_prompt, examples, get_lengths(context.audio_inputs))

    def _process_blank_context(
        self, system_prompt: str | None, examples: tuple[Any, ...], sample_counts: tuple[int, ...]
    ) -> TokenIds:
        turns = tuple(Turn(tuple(map(create_blank_audio, lengths)), *texts) for lengths, *texts in examples)
        context = AudioContext(system_prompt, turns, tuple(map(create_blank_audio, sample_counts)) or (TEXT_ONLY,))
        tokens = self.split_tokens(self.build_inputs(context, DUMMY_PROMPT))
        if sample_counts:
            self.validate_dummy_suffix(tokens)
        return tokens.prefix_token_ids

    def validate_dummy_suffix(self, tokens: PromptTokens) -> None:
        if tokens.suffix_token_ids != self.dummy_prompt_tokens.suffix_token_ids:
            raise TadError("This model's prompt tokens after the audio differ from clip to clip. Use engine=plain.")

    def find_question_audio(self, audio: PromptAudio, token_ids: TokenIds) -> tuple[int, ...]:
        """Return the positions in `token_ids` of the question's audio tokens, without those of the examples."""
        positions = tuple(index for index, token_id in enumerate(token_ids) if token_id == self.audio_token_id)
        example_inputs = [audio_input for turn in get_context(audio).examples for audio_input in turn.audio_inputs]
        return positions[self.count_audio_tokens(example_inputs) :]

    def count_audio_tokens(self, audio_inputs: Iterable[AudioInput]) -> int:
        return sum(self._get_token_count(audio.sample_count) for audio in audio_inputs if audio.sample_count)

    def _process_audio_length(self, sample_count: int) -> int:
        input_ids = self.build_inputs(create_blank_audio(sample_count), DUMMY_PROMPT)["input_ids"]
        return int((input_ids == self.audio_token_id).sum())

    def _process_silence(self, prompt: Prompt) -> PromptTokens:
        return self.split_tokens(self.build_inputs(self._silence, prompt))

    def format_tokens(self, token_ids: Iterable[int]) -> str:
        """Decode `token_ids` with their special tokens, collapsing consecutive audio tokens into one."""
        placeholder = re.escape(self.processor.audio_token)
        text = self.tokenizer.decode(list(token_ids), skip_special_tokens=False)
        return re.sub(f"(?:{placeholder})+", lambda _: self.processor.audio_token, text)

    def detokenize(self, token_ids: TokenIds) -> str:
        """Decode `token_ids` without special tokens, except those that delimit a reasoning block."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        if self._reasoning_tokens.isdisjoint(token_ids):
            return decode(list(token_ids), skip_special_tokens=True)
        kept = [token for token in token_ids if token in self._reasoning_tokens or token not in self._special_tokens]
        return decode(kept, skip_special_tokens=False)

    @cached_property
    def reasoning_prefix(self) -> str:
        """The tag with which the template itself opens a reasoning block, if it does."""
        return preamble.get_unclosed_reasoning_tag(self.detokenize(self.dummy_prompt_tokens.suffix_token_ids))

    @cached_property
    def _reasoning_tokens(self) -> frozenset[int]:
        return frozenset(token for token, text in self._special_tokens.items() if preamble.is_reasoning_marker(text))

    @cached_property
    def dummy_prompt_tokens(self) -> PromptTokens:
        """The tokens of `DUMMY_PROMPT`. The first access validates the chat template, and may raise TadError."""
        if is_mistral_tokenizer(self.tokenizer):
            return self._process_silence(DUMMY_PROMPT)
        conversation = self.build_conversation(self._silence, DUMMY_PROMPT)
        prompt = render_prompt(self._render_conversation, conversation, self._template_source)
        try:
            token_ids = self._process_silence(DUMMY_PROMPT)
        except (ValueError, IndexError) as error:  # most processors count the audio tokens themselves
            if self.processor.audio_token in prompt:
                raise
            raise self._create_missing_audio_error() from error
        validate_prompt(
            self._render_conversation, conversation, DUMMY_PROMPT, self.tokenizer.eos_token, self._template_source
        )
        return token_ids

    def get_eos_token_ids(self, model: Any) -> frozenset[int]:
        """Return the checkpoint's EOS tokens, and the token with which its template ends a turn."""
        token_ids = set(self._get_suffix_template(DUMMY_PROMPT).end_of_turn_token_ids)
        for eos_token_id in (getattr(model.generation_config, "eos_token_id", None), self.tokenizer.eos_token_id):
            if eos_token_id is not None:
                token_ids.update(np.atleast_1d(eos_token_id).tolist())
        return frozenset(token_ids)

    def validate_no_special_tokens(self, locations_by_prompt: Mapping[str, str]) -> None:
        """Reject a prompt that contains a special token, which the tokenizer would not encode as text."""
        matches = (
            (location, self.special_token_pattern.search(prompt)) for prompt, location in locations_by_prompt.items()
        )
        if errors := [f"{location} ({match[0]})" for location, match in matches if match]:
            raise TadError(
                f"These prompts hold one of the model's special tokens: {format_first_items(errors)}. Reword them."
            )

    def _encode_text(self, text: str) -> TokenIds:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    @cached_property
    def special_token_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._special_tokens.values())))

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        texts = {token: self.tokenizer.convert_ids_to_tokens(token) for token in self.tokenizer.all_special_ids}
        added_tokens = getattr(self.tokenizer, "added_tokens_decoder", {})
        if isinstance(added_tokens, dict):
            texts |= {token_id: entry.content for token_id, entry in added_tokens.items() if entry.special}
        return texts | {self.audio_token_id: self.processor.audio_token}

    @property
    def is_prompt_after_audio(self) -> bool:
        return self._get_suffix_template(DUMMY_PROMPT).has_all_texts

    def _create_suffix_template(self, dummy_prompt: Prompt) -> SuffixTemplate:
        tokens = self.dummy_prompt_tokens if dummy_prompt == DUMMY_PROMPT else self._process_silence(dummy_prompt)
        return SuffixTemplate(tokens.suffix_token_ids, list_texts(dummy_prompt), self._special_tokens, self.detokenize)

    def _test_splicing(self, dummy_prompt: Prompt) -> bool:
        template = self._get_suffix_template(dummy_prompt)
        prompts = (
            text if dummy_prompt == DUMMY_PROMPT else FollowUp(text, text, text) for text in _SPLICING_TEST_PROMPTS
        )
        return template.has_all_texts and all(
            template.splice_texts(list_texts(prompt), self.tokenize_text)
            == self._process_silence(prompt).suffix_token_ids
            for prompt in prompts
        )


def _get_dummy_prompt(prompt: Prompt) -> Prompt:
    return DUMMY_PROMPT if isinstance(prompt, str) else DUMMY_FOLLOW_UP
