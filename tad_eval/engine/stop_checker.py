"""Decides when a response has finished."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from tad_eval.answers import preamble
from tad_eval.answers.base import AnswerType
from tad_eval.engine.request import Response, SamplingParams, create_response, truncate_at_stop_string
from tad_eval.engine.sequence import TokenIds
from tad_eval.models.prompt_builder import PromptBuilder

# The tokens besides an answer word or a stop string: the one that completes it, and those before it.
_CONTEXT_TOKEN_COUNT = 4


class Completion(NamedTuple):
    response: Response
    # False if the response opens with a reasoning block or an echo, whose first step says nothing about the answer.
    has_evidence: bool


class StopChecker:
    def __init__(
        self, answer_types: Mapping[str, AnswerType], prompt_builder: PromptBuilder, eos_token_ids: frozenset[int]
    ) -> None:
        self._answer_types = answer_types
        self._detokenize = prompt_builder.detokenize
        self._eos_token_ids = eos_token_ids
        self._reasoning_prefix = prompt_builder.reasoning_prefix
        # Most responses start with the same tokens.
        self.check_stop = lru_cache(maxsize=4096)(self._check_stop)

    def _check_stop(self, output_token_ids: TokenIds, params: SamplingParams) -> Completion | None:
        """Return the finished response if decoding stops after `output_token_ids`, or else None."""
        answer_type = self._answer_types[params.answer_type]
        has_eos = output_token_ids[-1] in self._eos_token_ids
        is_at_limit = len(output_token_ids) >= params.max_tokens
        if not has_eos and not is_at_limit and not self._may_stop(output_token_ids, params):
            return None
        full_text = self._reasoning_prefix + self._detokenize(output_token_ids[:-1] if has_eos else output_token_ids)
        text = truncate_at_stop_string(full_text, params.until)
        is_truncated = False
        if not has_eos and text == full_text:
            # A stop string that is still incomplete could cut off the end of the text.
            stable_text = text[: max(0, len(text) - max(map(len, params.until), default=0))]
            if not (params.stop_at_answer and answer_type.is_answer_final(stable_text)):
                if not is_at_limit:
                    return None
                is_truncated = True
        return Completion(create_response(text, answer_type, is_truncated), not preamble.starts_with_preamble(text))

    def _may_stop(self, output_token_ids: TokenIds, params: SamplingParams) -> bool:
        """Check only the last few tokens, which spares detokenizing a long response at every step."""
        if not params.until and not params.stop_at_answer:
            return False
        answer_type = self._answer_types[params.answer_type]
        # A token holds at least one byte.
        max_stop_bytes = max((len(stop.encode()) for stop in params.until), default=0)
        token_count = answer_type.max_word_bytes + max_stop_bytes + _CONTEXT_TOKEN_COUNT
        recent_text = self._detokenize(output_token_ids[-token_count:])
        has_stop_string = any(stop in recent_text for stop in params.until)
        return has_stop_string or (params.stop_at_answer and answer_type.contains_answer_word(recent_text))
