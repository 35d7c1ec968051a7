"""The yes/no answer type: its parser, early-stopping rule and surface forms."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import BeforeValidator

from tad_eval.answers import preamble
from tad_eval.answers.precedence import AnswerGrammar, parse_response
from tad_eval.answers.text import compile_regex
from tad_eval.answers.yes_no.grammar import MARKUP, Answer, YesNoGrammar
from tad_eval.answers.yes_no.statements import Polarity
from tad_eval.errors import TadError
from tad_eval.options import Options

# Thai, kana and Han are written without spaces, so their words have no boundaries to match.
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# A character that extends a word. An underscore is markup, and Hangul attaches its suffixes to foreign words.
_LETTER = rf"[^\W_{_UNSPACED_SCRIPTS}\uac00-\ud7af]"

# With reading="released", the first matching pattern decides a response that has no answer word.
_RELEASED_FALLBACKS: list[tuple[re.Pattern[str], Answer]] = [
    (compile_regex(r"\b(?:is not|does not contain)\b"), "no"),
    (compile_regex(r"\bcontains\b"), "yes"),
    (compile_regex(r"\b(?:not|unable|can['’]t)\b"), "no"),
]
# After one of these, the English "no" is an answer and not a determiner, as it is in "No speech" and "No worries".
_CLAUSE_STARTERS = ("there", "it", "i", "the", "this", "that", "they", "he", "she", "a", "an", "not", "because", "but")
_CONJUNCTIONS = ("or", "and", "nor")
# The token after an answer word: a line break, a dash or colon with the next character, a word, or one character.
_NEXT_TOKEN = re.compile(rf"{MARKUP}(\n|[-:] ?.?|[^\W_]+|.?)")


def _split_words(value: object) -> tuple[str, ...]:
    words = value.split("|") if isinstance(value, str) else value
    words = words if isinstance(words, list | tuple) else ()
    if not words or not all(isinstance(word, str) and word.strip() for word in words):
        raise ValueError("expected one or more words, separated by |")
    return tuple(word.strip() for word in words)


class YesNoOptions(Options):
    yes_words: Annotated[tuple[str, ...], BeforeValidator(_split_words)] = ("yes",)
    no_words: Annotated[tuple[str, ...], BeforeValidator(_split_words)] = ("no",)
    # "released" is the parsing rule of the AAD and TAD scorers.
    reading: Literal["standard", "released"] = "standard"


def _create_surface_forms(words: Sequence[str]) -> list[str]:
    """Return the paper's surface forms: lower case and capitalized, each with and without a leading space."""
    forms = (space + cased for word in words for cased in (word.lower(), word.capitalize()) for space in ("", " "))
    return list(dict.fromkeys(forms))


def _create_whole_word_pattern(word: str, letter_pattern: str) -> str:
    lookbehind = "" if re.match(f"[{_UNSPACED_SCRIPTS}]", word[0]) else f"(?<!{letter_pattern})"
    lookahead = "" if re.match(f"[{_UNSPACED_SCRIPTS}]", word[-1]) else f"(?!{letter_pattern})"
    return lookbehind + re.escape(word) + lookahead


class YesNoAnswerType:
    def __init__(self, options: YesNoOptions | None = None) -> None:
        options = options or YesNoOptions()
        self._yes_words = {word.lower() for word in options.yes_words}
        no_words = {word.lower() for word in options.no_words}
        if common_words := self._yes_words & no_words:
            raise TadError(f"yes_words and no_words both contain {', '.join(sorted(common_words))}.")
        self._uses_released_rule = options.reading == "released"
        self._surface_forms = {
            "yes": _create_surface_forms(options.yes_words),
            "no": _create_surface_forms(options.no_words),
        }
        self._words = sorted(self._yes_words | no_words, key=len, reverse=True)
        self.max_word_bytes = max(len(word.encode()) for word in self._words)
        letter_pattern = r"\w" if self._uses_released_rule else _LETTER
        patterns = [_create_whole_word_pattern(word, letter_pattern) for word in self._words]
        self.word_pattern = compile_regex("|".join(f"({pattern})" for pattern in patterns))
        # "yes or no", "Yes/No", "'Yes, ...' or 'No, ...'"
        any_word = f"(?:{'|'.join(patterns)})(?:,? ?(?:\\.\\.\\.|…))?"
        separator = rf"{MARKUP}(?:[/|-]|{'|'.join(_CONJUNCTIONS)}){MARKUP}"
        self.word_pair_pattern = compile_regex(any_word + separator + any_word)
        # A benchmark has few distinct pairs of a response and a question.
        self._parse_body = lru_cache(maxsize=2**16)(self._parse_body_uncached)
        self._parse_start = lru_cache(maxsize=2**12)(self._parse_start_uncached)

    def parse_answer(self, text: str, question: str = "", is_truncated: bool = False) -> Answer:
        """Return the answer of the response `text`, or None. docs/parsing.md gives the rules.

        `question` selects the relevant statements. `is_truncated` means that `text` reached the length limit.
        """
        if not self._uses_released_rule:
            return self._parse_start(text + "\n") or self._parse_body(text, question, is_truncated)
        if match := self.word_pattern.search(text):
            return self._get_matched_answer(match)
        return next((answer for pattern, answer in _RELEASED_FALLBACKS if pattern.search(text)), None)

    def is_answer_final(self, text: str) -> bool:
        """Return whether no continuation of `text` can change its answer. "No" may still become "Nothing"."""
        text = text.rstrip("\ufffd")  # an incomplete UTF-8 sequence, which may decode to a letter
        if not self._uses_released_rule:
            return self._parse_start(text) is not None
        match = self.word_pattern.search(text)
        return match is not None and self._is_word_complete(text, match)

    def contains_answer_word(self, text: str) -> bool:
        return self.word_pattern.search(text) is not None

    def get_surface_forms(self) -> dict[str, list[str]]:
        return self._surface_forms

    def parse_leading_word(self, text: str) -> Answer:
        """Return the answer word at the start of `text`, provided that no continuation can make it a non-answer."""
        match = self.word_pattern.match(text)
        if match is None or not self._is_word_complete(text, match):
            return None
        next_match = _NEXT_TOKEN.match(text, match.end())
        assert next_match is not None
        token = next_match[1].lower()
        is_partial = next_match.end() == len(text)
        if token[:1] in ("-", ":"):
            # Excludes "No-one", "yes-or-no" and the score in "Yes: 0.04".
            is_compound = token[0] == "-" and next_match.start(1) == match.end() and token[1:2] != " "
            is_answer = not is_compound and not token[-1].isdigit() and not (is_partial and token[-1] in "-: ")
        elif not token.isalnum():
            is_answer = token not in ("", "/", "|", "?")
        elif match[0].lower() == "no" and token.isascii():
            is_answer = token in _CLAUSE_STARTERS and not is_partial
        else:
            is_answer = not any(word.startswith(token) if is_partial else word == token for word in _CONJUNCTIONS)
        return self._get_matched_answer(match) if is_answer else None

    def _get_matched_answer(self, match: re.Match[str]) -> Answer:
        return "yes" if self._words[(match.lastindex or 1) - 1] in self._yes_words else "no"

    def _is_word_complete(self, text: str, match: re.Match[str]) -> bool:
        """Return whether no continuation of `text` can make `match` part of a longer word."""
        if match.end() == len(text):
            return False
        min_start = max(0, len(text) - len(self._words[0]))
        suffixes = (text[start:].lower() for start in range(min_start, match.start() + 1))
        return not any(word.startswith(suffix) for suffix in suffixes for word in self._words)

    def _parse_start_uncached(self, text: str) -> Answer:
        return self.parse_leading_word(preamble.strip_preamble(text))

    def _parse_body_uncached(self, text: str, question: str, is_truncated: bool) -> Answer:
        grammar: AnswerGrammar[Polarity] = YesNoGrammar(self, question)
        return parse_response(text, grammar, is_truncated)
