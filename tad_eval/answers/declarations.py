"""Finds the parts of a response that declare its answer: tags, \\boxed{}, JSON and phrases such as "Final answer:"."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from tad_eval.answers.text import compile_regex

_TAG_NAMES = r"(?:final[_ ]?)?(?:answer|conclusion|result|verdict|solution|response|choice|output)"
_TAGGED_TEXT = re.compile(
    rf"<{_TAG_NAMES}>((?:(?!</?{_TAG_NAMES}>).)*)"
    r"|\[answer\]((?:(?!\[/?answer\]).)*)"
    r"|<\|begin_of_(?:box|solution)\|>((?:(?!<\|).)*)"
    r"|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}",
    re.IGNORECASE | re.DOTALL,
)
_ANSWER_KEYS = "answer|choice|option|prediction|label|verdict|conclusion|decision|result|response|letter"
_ANSWER_KEY = compile_regex(rf"(?:(?:final|correct|best|selected|predicted)[_ ]?)?(?:{_ANSWER_KEYS})|selected|chosen")
# Also matches Python's notation, and an object that is truncated after this field.
_ANSWER_FIELD = compile_regex(
    rf"""(["'])(?:{_ANSWER_KEY.pattern})\1\s*:\s*\[?(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([\w.-]+))"""
)
_SCORE_LINE = re.compile(r"[ *•-]*([^:\n]{1,80}): *(\d+\.\d+|\d+(?=%))%?\s*")
_MARKUP = r"""[ *_`"]*"""
# Model-labelled: "the answer is" in the languages that multilingual models most often reply in.
_TRANSLATED_CUES = (
    r"\b(?:antwort|réponse|respuesta|resposta|risposta)(?: \w+)?(?: (?:ist|lautet|est|es|é|è)\b(?: la\b)?| ?:)"
    r"|(?:答案|回答|正解|答え|정답|ответ)[是为はが은]?"
)
_CUE = compile_regex(
    r"(?<!wrong )(?<!incorrect )(?<!initial )(?<!first )(?<!earlier )\b(?:answer|verdict|conclusion|(?:correct"
    r"|best|right|final|my|likely|suitable"
    r"|appropriate|closest|selected) (?:option|choice|guess|match))"
    rf"(?:(?: (?:to|for) (?:\w+ ){{1,3}}?| (?:here )?)(?:is|(?:would|should|must) be|has to be)\b"
    rf"|{_MARKUP}(?: ?\([^()\n]{{1,20}}\))?(?:[:=]|[-—] |(?=\n)))"
    rf"|\b(?:response|reply|decision|result|prediction|choice|tl;dr|answer to the question){_MARKUP}:"
    rf"|{_TRANSLATED_CUES}"
)
_CUE_SUFFIX = re.compile(rf"{_MARKUP}[:=-]?[\s*_`>]*")
_CONDITIONAL_CLAUSE = compile_regex(
    r"\b(?:if(?! i (?:had|have|must|were))|whether|unless|otherwise|had (?:there|it|i)|were (?:there|it))\b[^.!?\n]*$"
)
# The number of characters before a cue in which a condition is searched.
_LOOKBEHIND_LENGTH = 200
# The number of "{" characters at which JSON decoding is attempted.
_MAX_JSON_ATTEMPTS = 20


class Declaration(NamedTuple):
    # The offset of `text` in the response.
    start: int
    text: str
    # True for tags, boxes and JSON, whose whole `text` is the answer. After a phrase, only the start of `text` is.
    is_delimited: bool


def find_declarations(response: str) -> list[Declaration]:
    """Return the declarations in `response`, in order. A phrase within a delimited declaration is part of that one."""
    delimited = [*_find_tagged_answers(response), *_find_json_answers(response), *_find_highest_scores(response)]
    phrases = [
        phrase
        for phrase in _find_phrase_answers(response)
        if not any(0 <= phrase.start - outer.start < len(outer.text) for outer in delimited)
    ]
    return sorted(delimited + phrases, key=lambda declaration: (declaration.start, declaration.is_delimited))


def find_json_objects(response: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Yield the start offset, end offset and value of each top-level object, in JSON's or Python's notation."""
    decoder = json.JSONDecoder(strict=False)
    end = 0
    for brace in islice(re.finditer(r"""\{\s*(["'])""", response), _MAX_JSON_ATTEMPTS):
        if brace.start() < end:
            continue
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if brace[1] == '"':
                value, end = decoder.raw_decode(response, brace.start())
            else:
                literal = response[brace.start() : response.rindex("}") + 1]
                value = {str(key): item for key, item in dict(ast.literal_eval(literal)).items()}
                end = brace.start() + len(literal)
            yield brace.start(), end, value


def _find_tagged_answers(response: str) -> Iterator[Declaration]:
    for match in _TAGGED_TEXT.finditer(response):
        group = match.lastindex or 0
        if text := match[group].strip(" .\n"):
            yield Declaration(match.start(group), text, is_delimited=True)


def _find_json_answers(response: str) -> Iterator[Declaration]:
    for match in _ANSWER_FIELD.finditer(response):
        group = match.lastindex or 0
        yield Declaration(match.start(group), match[group], is_delimited=True)


def _find_highest_scores(response: str) -> Iterator[Declaration]:
    """Yield the answer with the highest score, if `response` scores each answer and declares none."""
    objects = [fields for *_, fields in find_json_objects(response)]
    scores: dict[str, Any] = {}
    if len(objects) > 1:  # [{"label": "yes", "score": 0.9}, {"label": "no", "score": 0.1}]
        scores = {str(label): score for label, score in (fields.values() for fields in objects if len(fields) == 2)}
    elif objects and not any(map(_ANSWER_KEY.fullmatch, objects[0])):
        scores = next((value for value in objects[0].values() if isinstance(value, dict)), objects[0])
    elif all(lines := [_SCORE_LINE.fullmatch(line) for line in response.strip().splitlines()]):
        scores = {line[1]: float(line[2]) for line in lines if line}
    if len(scores) > 1 and all(type(score) in (int, float, bool) for score in scores.values()):
        highest_score = max(scores.values())
        best_answers = [str(answer) for answer, score in scores.items() if score == highest_score]
        yield Declaration(len(response), " or ".join(best_answers), is_delimited=True)


def _find_phrase_answers(response: str) -> Iterator[Declaration]:
    for cue in _CUE.finditer(response):
        if _CONDITIONAL_CLAUSE.search(response, max(0, cue.start() - _LOOKBEHIND_LENGTH), cue.start()):
            continue
        suffix = _CUE_SUFFIX.match(response, cue.end())
        assert suffix is not None
        yield Declaration(suffix.end(), response[suffix.end() :].partition("\n")[0], is_delimited=False)
