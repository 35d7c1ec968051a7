"""The yes/no part of `precedence.parse_response`: finds a Yes or No after the start of the response."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tad_eval.answers import preamble
from tad_eval.answers.text import compile_regex
from tad_eval.answers.yes_no.statements import Polarity, is_about_question, parse_statement

if TYPE_CHECKING:
    from tad_eval.answers.yes_no.parser import YesNoAnswerType

type Answer = Polarity | None

MARKUP = r"""[ \t*_`"'“”‘’]*"""

_SYNONYMS = {
    "yes": "yeah|yep|yup|yea|indeed|affirmative|true|correct|absolutely|definitely|certainly"
    "|i (?:think|believe) so|without (?:a )?doubt",
    "no": "nope|nah|negative|false|incorrect|(?:absolutely|definitely|certainly) not|not (?:at all|really)"
    "|i do(?:n['’]t| not) (?:think|believe) so|no way|not a chance|i doubt it",
}
# A synonym is an answer if it is a whole sentence. "Certainly!" alone also introduces any reply.
_SYNONYM_SENTENCE = compile_regex(
    rf"^\W*(?:(?P<no>{_SYNONYMS['no']})|(?P<yes>{_SYNONYMS['yes']}))(?={MARKUP}(?:!?\s*$|[.,—–;]| - ))"
    r"|^\W*(?:(?P<colloquial_no>nope|nah)|(?P<colloquial_yes>yeah|yep|yup|i (?:think|believe) so(?=\.)))\b"
)
_QUOTATION = compile_regex(r""""[^"\n]{1,400}"|“[^”\n]{1,400}”|(?<!\w)'(?:[^'\n]|(?<=\w)'\w){1,400}+'(?!\w)""")
_SPEECH_VERB = compile_regex(
    r"\b(?:says|said|saying|shout\w*|yell\w*|repl\w+|words?|transcri\w+|voice|speaker|lyrics)\b"
)
_HYPOTHETICAL = compile_regex(
    r"(?:\b(?:if(?! i (?:had|have|must|were)| forced| pressed)|whether|unless|otherwise|maybe|perhaps|possibly|either"
    r"|had (?:there|it|i)|were (?:there|it))\b[^.!?;\n]*"
    r"|(?:\bnot|cannot|n['’]t|\bsays|\bsaid|\bsaying|\bword)\b[^.!?;,:\n]*)$"
)
# The label or question that a later Yes or No replies to: "Speech: no", "Is it a cat? No."
_TOPIC = compile_regex(rf"([^.!?:,;|\n]{{1,120}})(?:[:?|]| [-–—]){MARKUP}\s?{MARKUP}$")
_BOTH_ANSWERS = compile_regex(r"(?:^|[.,!] |both )yes and no\b|\bmaybe yes\b")
_JSON_BOOLEAN = compile_regex(r"""["'](\w+)["']: ?["']?(true|false|yes|no)\b["']?""")
_LOOKBEHIND_LENGTH = 160
# Bounds the time spent on a response that repeats itself up to the length limit.
_MAX_ANSWER_WORD_COUNT = 20


class YesNoGrammar:
    """Parses declarations and prose as answers to `question`, with the answer words of `parser`."""

    options: Sequence[str] = ()

    def __init__(self, parser: "YesNoAnswerType", question: str) -> None:
        self._parser = parser
        self._question = question

    def parse_leading_answer(self, text: str) -> Answer:
        text = re.sub(
            r"^(?:\W|_|\\text\w*|(?:a|\w+ly|most|clear|definite|therefore)\b)*", "", text.replace("\\text", "")
        )
        if self._parser.word_pair_pattern.match(text):
            return None
        return self._parser.parse_leading_word(text + "\n") or _parse_synonym(text)

    def parse_statement(self, text: str) -> Answer:
        text = _JSON_BOOLEAN.sub(self._rewrite_json_boolean, text)
        text = _QUOTATION.sub(_remove_quoted_speech, text)
        if _BOTH_ANSWERS.search(text):
            return None
        text = self._parser.word_pair_pattern.sub("", text)
        answers = list(self._find_answer_words(text))
        if answers:
            return answers[-1] if len(set(answers)) == 1 or self._ends_with_answer_word(text) else None
        text = preamble.remove_questions(text)
        return _parse_synonym(text) or parse_statement(text, self._question)

    def _rewrite_json_boolean(self, field: re.Match[str]) -> str:
        answer = "yes" if field[2].lower() in ("true", "yes") else "no"
        return f"\n{field[1].replace('_', ' ')}: {self._parser.get_surface_forms()[answer][0]}\n"

    def _find_answer_words(self, text: str) -> Iterator[Answer]:
        """Yield each Yes or No that is not a determiner, a conditional or the answer to another question."""
        for match in deque(self._parser.word_pattern.finditer(text), _MAX_ANSWER_WORD_COUNT):
            prefix = text[max(0, match.start() - _LOOKBEHIND_LENGTH) : match.start()]
            suffix = text[match.start() : match.end() + _LOOKBEHIND_LENGTH].replace("|", ".")
            topic = _TOPIC.search(prefix)
            if topic and not is_about_question(topic[1], self._question) and not _is_sentence(suffix, topic):
                continue
            is_conditional = _HYPOTHETICAL.search(prefix) or re.match(r"[^.!?,;\n]*\b(?:if|unless)\b", suffix)
            if not is_conditional and (answer := self._parser.parse_leading_word(suffix + "\n")):
                yield answer

    def _ends_with_answer_word(self, text: str) -> bool:
        """Return whether the last sentence of `text` contains a Yes or No that is not the value of a label."""
        last_sentence = re.split(r"[.!\n]\s*(?=.*\w)", text.strip())[-1]
        return not re.search("[:?|]", last_sentence) and len(set(self._find_answer_words(last_sentence))) == 1


def _is_sentence(text: str, topic: re.Match[str]) -> bool:
    """Return whether `text` continues after its first word, and so is not just the value of the label `topic`."""
    return "?" not in topic[0] and re.match(r"\w+,? \w", text) is not None


def _remove_quoted_speech(quotation: re.Match[str]) -> str:
    """Return "" if `quotation` is transcribed speech. Keep any other quotation, as in `I would say "no"`."""
    prefix = re.split(r"[.!?\n]", quotation.string[max(0, quotation.start() - _LOOKBEHIND_LENGTH) : quotation.start()])
    is_embedded_sentence = bool(prefix[-1].strip()) and len(quotation[0].split()) > 2
    return "" if is_embedded_sentence or _SPEECH_VERB.search(prefix[-1]) else quotation[0]


def _parse_synonym(text: str) -> Answer:
    match = _SYNONYM_SENTENCE.match(text)
    if match is None:
        return None
    return "no" if str(match.lastgroup).endswith("no") else "yes"
