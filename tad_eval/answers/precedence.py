"""The precedence of declared and stated answers, shared by the yes/no and multiple-choice parsers."""

import re
from collections.abc import Sequence
from typing import Protocol

from tad_eval.answers import preamble, refusals
from tad_eval.answers.declarations import find_declarations
from tad_eval.answers.text import compile_regex

_RETRACTION = compile_regex(
    r"(?:(?<=[.!?\n…—])|\b(?:but|no|oh|hmm),?)[ *_]*(?:wait\b|hold on|actually|correction|edit:|scratch that|or rather"
    r"|on (?:second|reflection|closer)|let me (?:re|listen again))|\bi meant\b|\bchang\w+ my (?:mind|answer)"
)
_DELIBERATION = compile_regex(
    r"\b(?:wait|hmm+|let me|let['’]s|i need to|i should|i(?: will|['’]ll) \w+|the user|the question|step \d|at first"
    r"|initially|thinking)\b"
)
_DANGLING_WORD = compile_regex(
    r"(?:[,:]|\b(?:the|an|and|or|but|of|to|with|which|because|whether|if|so|than|like|therefore))\s*$"
)
_NEXT_QUESTION = compile_regex(r"(?<=\S)\s*\n[ #*]*(?:question|q)(?: \d+)?\**:")
_STRIKETHROUGH = re.compile(r"~~[^~\n]+~~")
_SENTENCE_END = re.compile(r"[.!?。](?!\w)|\n")
# An unpunctuated last sentence with fewer words than this is a terse answer, not a truncated sentence.
_MIN_TRUNCATED_WORD_COUNT = 4
# Bounds the time spent on a response that repeats itself up to the length limit.
_MAX_DECLARATION_COUNT = 8


class AnswerGrammar[AnswerT](Protocol):
    """The rules specific to an answer type. Each method returns None unless `text` has exactly one parse."""

    # The answer texts, which must not be mistaken for a refusal or a courtesy.
    options: Sequence[str]

    def parse_leading_answer(self, text: str) -> AnswerT | None:
        """Return the answer with which `text` starts. `text` follows a phrase such as "the answer is"."""

    def parse_statement(self, text: str) -> AnswerT | None:
        """Return the answer that the prose in `text` states."""


def parse_response[AnswerT](
    response: str, grammar: AnswerGrammar[AnswerT], is_truncated: bool = False
) -> AnswerT | None:
    """Return the last declared answer, or else the stated one, or else None.

    `is_truncated` means that `response` reached the length limit. Imported responses do not record that, so reasoning
    that stops in mid-sentence also counts as truncated.
    """
    text = preamble.remove_reasoning_blocks(response)
    if not text:
        return None
    text = _STRIKETHROUGH.sub("", preamble.remove_other_turns(text))
    # A model may answer, and then generate another question.
    if next_question := _NEXT_QUESTION.search(text):
        answer = parse_response(text[: next_question.start()], grammar)
        if answer is not None:
            return answer
    is_truncated = is_truncated or _stops_in_mid_sentence(text)
    for declaration in reversed(find_declarations(text)[-_MAX_DECLARATION_COUNT:]):
        if declaration.is_delimited:
            answer = parse_response(declaration.text, grammar)
        elif (answer := grammar.parse_leading_answer(declaration.text)) is None:
            continue
        retraction = _RETRACTION.search(text, declaration.start)
        if retraction is None:
            return answer
        return None if is_truncated else _parse_prose(text[retraction.start() :], grammar)
    if not is_truncated:
        return _parse_prose(text, grammar)
    # A response that starts with its answer and is truncated in the explanation counts as answered.
    return None if _DELIBERATION.search(text) else _parse_prose(_get_first_sentence(text), grammar)


def _parse_prose[AnswerT](text: str, grammar: AnswerGrammar[AnswerT]) -> AnswerT | None:
    if refusals.reports_missing_audio(text, grammar.options):
        return None
    text = refusals.remove_courtesies(text, grammar.options)
    *retracted_parts, last_part = _RETRACTION.split(text)
    revised_answer = grammar.parse_statement(last_part.lstrip(" ,:")) if retracted_parts else None
    return grammar.parse_statement(text) if revised_answer is None else revised_answer


def _stops_in_mid_sentence(text: str) -> bool:
    if not _DELIBERATION.search(text):
        return False
    last_sentence = _SENTENCE_END.split(text.rstrip())[-1]
    if last_sentence.endswith(("*", ">", "}", "$", ")")):
        return False
    return len(last_sentence.split()) >= _MIN_TRUNCATED_WORD_COUNT or bool(_DANGLING_WORD.search(last_sentence))


def _get_first_sentence(text: str) -> str:
    text = text.lstrip()
    end = _SENTENCE_END.search(text, 2)  # "B." is a label, not a sentence
    return text[: end.end()] if end else text
