"""Parses the option that a response chooses. A response that chooses no option, or several, is unanswered.

Each mention of an option is first replaced by a one-character placeholder. The patterns then match the masked text, so
the words of an option ("Did not enter", "Is it you?") cannot trigger them.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

from tad_eval.answers import preamble, refusals
from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.answers.multiple_choice.mentions import OptionMatcher
from tad_eval.answers.precedence import parse_response
from tad_eval.answers.text import compile_regex, normalize_text

# Placeholders are code points of Unicode's two private use planes: one for mentions by text, one for those by letter.
_AMBIGUOUS = "\U000f0000"
_TEXT_OFFSET = 0xF0001
_LETTER_OFFSET = 0x100000
_OPTION = "[\U000f0000-\U0010ffff]"
_TEXT = "[\U000f0001-\U000fffff]"
_LETTER = "[\U00100000-\U0010ffff]"
_PLACEHOLDER = re.compile(_OPTION)

_TRANSCRIPT = compile_regex(
    r"\b(says|said|saying|(?:speech|content|transcript\w*) (?:\w+ ){0,3}is|translates to|means)[:,]? "
    r"""("[^"\n]{1,400}"|'(?:[^'\n]|'\w){1,400}'(?!\w))"""
)
_CLEANUP_RULES = [
    (compile_regex(r"""\\(?:text\w*|math\w+)|[*_`"${}\\]|(?<!\w)'|'(?!\w)|(?<![^\n])[ #>•-]+"""), ""),
    (compile_regex(rf"[(\[]?({_LETTER})[)\]]"), r" \1 "),
    (compile_regex(r"\b(?:anything but|far from|and so (?:is|are))\b"), "not"),
    (compile_regex(r"\b(?:nothing|none) (?:but|other than)\b"), ""),
    (compile_regex(r"  +"), " "),
    (compile_regex(rf"\b(?:option|choice|letter)s? (?={_LETTER})| (?=[.,:)\n])|(?<=[(\n]) "), ""),
    (compile_regex(rf"\banswer (?={_OPTION})"), "answer: "),  # else it would match as an echoed instruction
]
_ARTICLE = r"(?:(?:an?|the) )?"
_BARE_OPTION = compile_regex(rf" ?(?:the (?:correct )?answer is:? )?{_ARTICLE}({_OPTION})[. ]*")
_LETTER_THEN_TEXT = compile_regex(rf"({_LETTER})( ?[.:,=-]?[ \n]?\(?){_ARTICLE}({_TEXT})")
_TEXT_THEN_LETTER = compile_regex(rf"({_TEXT})(?: |,? (?:which is|that is|i\.e\.,?) | \()({_LETTER})")
_AUXILIARY = compile_regex(r" (?:would|are|do|does|is not|can not)\b")
_VERB = compile_regex(r" (?!(?:because|as|since|is|or|and|sounds?|noises?|\w+ing)\b)[a-z]")
_NO_OPTION = compile_regex(r"\b(?:none|neither|all) of (?:the (?:above|\w* ?options|\w* ?choices)|these|them)\b")

_SEPARATOR = rf"(?:,? (?:and/or|or|and|nor)(?: possibly| maybe| perhaps)? |, | ?/ ?| ){_ARTICLE}"
_OPTION_LIST = compile_regex(rf"{_OPTION}(?:{_SEPARATOR}{_OPTION})*")
_NEXT_LIST_ITEM = compile_regex(rf"(?!\. {_TEXT})[\s,;./|()\d]*(?:(?:or|and) )?{_ARTICLE}{_OPTION}")
_SENTENCE_END = compile_regex(r"[.!。\n](?![.!\s]{0,4}or\b)")
# The text after one of these explains a choice, and may mention other options.
_REASON = compile_regex(r";|\b(?:because|since|whereas|given that)\b|, (?:as|while|which)\b")
_CLAUSE_END = compile_regex(
    r"[,:()—]| - |\b(?:but|so|however|therefore|yet)\b|\band (?=it\b|is\b|i\b|the (?:answer|speaker|sound))|而是"
)

_REJECTS_NEXT = compile_regex(
    r"\b(?:not(?! only)|no(?! doubt| hesitation| question| mistak)|hardly|nobody|first impression|never|neither"
    r"|nor|none|nothing|unlikely|unlike|less likely|instead of|rather than"
    r"|thought|might think|at first|initially|(?<!no )(?<!a )doubt(?:ful)?|might suggest|absence of|rul\w+ out"
    r"|eliminat\w+|exclud\w+"
    r"|except|whether|if|unable|impossible|difficult to|hard to|unclear|unsure"
    rf"|other (?:options|choices))\b|^ ?(?:while|although|though|despite|between|among)\b"
    rf"|\b(?:than|without) {_ARTICLE}(?:[a-z]+ )?$|[不没]"
)
_REJECTS_PREVIOUS = compile_regex(
    r"\)?(?:(?:,|(?: (?!that\b|which\b|who\b|and\b|but\b|as\b|it\b)[a-z]+){0,3}?) "
    r"(?:is|are|was|were|do|does|did|would|can|could|may|might|seems?)(?: \w+ly| also| be)?| ?[:(-](?: this is)?) ?"
    r"(?:not(?! only)|no(?! doubt)|never|unlikely|less likely|incorrect|wrong|unsuitable|ruled out|eliminated)\b"
)
_CONDITION = compile_regex(r"\b(?:if(?! i (?:had|have|must|were))|for example|for instance)\b")
_CONCESSION = compile_regex(r" ?(?:while|although|though)\b")
_REVISION = compile_regex(
    r"^ ?(?:(?:but|no|oh),? )?(?:wait|actually|correction|on (?:second|reflection))|\bfinal answer"
)
_CONCLUSION = compile_regex(r"^ ?(?:so|therefore|thus|hence|overall|in (?:conclusion|summary))\b|, so\b")

_ADVERBS = r"(?:(?:most|more|very|\w+ly|indeed|therefore|also|perhaps|maybe|either|to be|that of|from|of) ){0,4}"
_DECLARES_NEXT = compile_regex(
    r"(?:(?<!wrong )(?<!incorrect )\b(?:answer|(?:correct|best|right|final|my|likely) (?:option|choice))"
    r"(?: (?:to|for) (?:\w+ ){1,3}?| )?(?:is|would be|should be|must be)?|\bi(?: would| will|'d|'ll)? "
    rf"(?:choose|select|pick|go with|settle on)|答案[是为]?) ?[:=-]? ?{_ADVERBS}{_ARTICLE}$"
)
_DECLARES_PREVIOUS = compile_regex(
    r"\)? ?(?:is|would be|[:(-]) ?(?:the )?(?:correct|right|best|answer|my (?:pick|choice|answer)"
    r"|most (?:likely|appropriate|suitable))\b"
)
_STATES_NEXT = compile_regex(
    r"(?:\b(?<!here )(?:is|are|be|it's|was|as|(?:sounds?|seems?) like"
    r"|seems?|sounds?|feels?|hear|say|guess|suggests?|indicates?"
    r"|resembles?|conveys?|express(?:es|ing)|speaks?|speaking|spoken|(?:com|originat)\w+|\w+ed by|made by"
    r"|lean(?:ing)? towards?|selecting|choosing|points? to|corresponds? to|identified)"
    rf"(?<!such as):? (?:in )?{_ADVERBS}{_ARTICLE})$"
)
_STATES_PREVIOUS = compile_regex(
    r" (?:is|would be|could be) (?:also|equally|just as|another) (?:a )?(?:possib|likely|plausible)"
)
_HEDGES_NEXT = compile_regex(rf"\b(?:either|be|both) {_ARTICLE}$")
# An option after one of these is context for another, as in "a woman speaks to a child".
_PREPOSITION = compile_regex(
    rf"\b(?:to|with|in|after|before|over|under|for|behind|during|until|followed by|by \w+ing|compared \w+) {_ARTICLE}"
    r"(?:[a-z]+ )?$"
    rf"|{_OPTION}(?: [a-z]+){{1,3}}: .*$"
)
_CLAUSE_START = compile_regex(rf" ?{_ARTICLE}")
_ORDINALS = ("first", "second", "third", "fourth", "fifth")
_ORDINAL_OPTION = compile_regex(rf"\bthe ({'|'.join(_ORDINALS)}) (?:option|choice)\b")
_LEADING_OPTIONS = compile_regex(rf"[ (]*{_ADVERBS}{_ARTICLE}{_OPTION_LIST.pattern}")
_DECLARATION_END = compile_regex(r" ?(?:$|[,;:()—-]|(?:because|since|as|which|given|based)\b)")
# "(C) text" at the end of a response, unless it is the last of several such lines.
_TRAILING_OPTION = compile_regex(
    rf"((?:(?<=[\n.:])|(?<= is)) ?{_LETTER}|(?<= is:) {_TEXT}|(?<=[a-z][.!])\s+{_TEXT})[. ]*$"
)
_OPTION_LINE = compile_regex(rf"(?:^|\n) ?{_OPTION}")
_ABSENCE = compile_regex(r"\b(?:not|never|no|absent|missing|except|without|lacks?|inaudible|gone|incorrect|false)\b")
# A negation within quotation marks belongs to the words that the question asks about.
_NEGATED_QUESTION = compile_regex(
    r"""^(?:[^"']|'\w+ )*?\b(?:which|what|who)\b(?:(?!\b(?:if|when|why|because)\b)[^"'.?])*"""
    r"\b(?:not|never|absent|missing|incorrect|false)\b|^[^\"']*\bexcept\b"
)
_PRESENCE = compile_regex(r"\b(?:hear|heard|present|audible|contains?|includes?|features?|there (?:is|are))\b")
_CONTRAST = compile_regex(
    r"[;:]|\b(?:but|while|whereas|although|however|because|since|so)\b|, (?:as|which|and(?= [it]))\b"
)
_REJECTION_AS_ANSWER = compile_regex(
    rf"\bnot (?:be )?(?:the )?(?:answer|correct|right)|\b(?:it|answer)(?: is|'s) not {_OPTION}"
)
_CONTEXT_LENGTH = 80  # the number of characters around a placeholder in which cues are searched


class _Claim(NamedTuple):
    """The options that one sentence, or one side of its "because", mentions and does not reject."""

    placeholders: str
    declared: str  # the placeholders that it declares to be the answer
    is_statement: bool  # True for "it is a dog", False for "dogs bark"
    is_conclusion: bool
    is_revision: bool


def parse_choice(response: str, choices: Sequence[str], question: str = "", is_truncated: bool = False) -> int | None:
    """Return the index of the option that `response` chooses, or None. `choices` are texts without their letters.

    Duplicate `choices` are one option: a mention by text gives its first index, and a mention by letter that letter's.
    `is_truncated` means that `response` reached the length limit.
    """
    grammar = _create_grammar(tuple(choices), question)
    response = _PLACEHOLDER.sub("", response)
    # The words of an option, such as "Wait for the answer", must not be parsed as a declaration or a retraction.
    index = grammar.parse_bare_option(response)
    return parse_response(response, grammar, is_truncated) if index is None else index


class ChoiceGrammar:
    """The multiple-choice part of `precedence.parse_response`, for one question."""

    def __init__(self, choices: Sequence[str], question: str) -> None:
        self.options = choices
        self._matcher = OptionMatcher(choices, question)
        self._is_negated = _NEGATED_QUESTION.search(normalize_text(question)) is not None

    def parse_bare_option(self, text: str) -> int | None:
        """Return the option that `text` consists of, by its letter, its text or both."""
        text = normalize_text(text)
        if text and text in self._matcher.texts and not any(char.isalnum() for char in text):
            return self._matcher.texts.index(text)
        if len(text) > self._matcher.max_length + _CONTEXT_LENGTH:
            return None
        bare_option = _BARE_OPTION.fullmatch(self._mask_options(text))
        return self._resolve_option(bare_option[1]) if bare_option else None

    def parse_leading_answer(self, text: str) -> int | None:
        sentence = _SENTENCE_END.split(self._mask_options(normalize_text(text)))[0]
        match = _LEADING_OPTIONS.match(sentence)
        if match is None or _REJECTS_PREVIOUS.match(sentence, match.end()):
            return None
        is_complete = _DECLARATION_END.match(sentence, match.end())
        return self._resolve_option(_extract_placeholders(match[0] if is_complete else sentence))

    def parse_statement(self, text: str) -> int | None:
        if (index := self.parse_bare_option(text)) is not None:
            return index
        text = preamble.remove_questions(self._remove_echoed_options(self._mask_options(normalize_text(text))))
        text = _NO_OPTION.sub(_AMBIGUOUS, re.sub(r": ?\n\s*", ": ", text)).strip()
        if (match := _TRAILING_OPTION.search(text)) and not _OPTION_LINE.search(text, 0, match.start(1)):
            return self._resolve_option(match[1].strip())
        if self._is_negated:
            if denied := _find_denied_options(text):
                return self._resolve_option(denied)
            # An option that is described as present is not the answer.
            sentences = _SENTENCE_END.split(text)
            text = ". ".join(part for part in sentences if not _PRESENCE.search(part) or _ABSENCE.search(part))
        return self._resolve_claims(text)

    def _resolve_option(self, placeholders: str) -> int | None:
        """Return the option that all `placeholders` refer to, or None if they are empty, ambiguous or inconsistent."""
        if _AMBIGUOUS in placeholders or len(set(map(self._get_canonical_index, placeholders))) != 1:
            return None
        letter = re.search(_LETTER, placeholders)
        return _get_option_index(letter[0] if letter else placeholders[0])

    def _get_canonical_index(self, placeholder: str) -> int | None:
        return None if placeholder == _AMBIGUOUS else self._matcher.canonical_indices[_get_option_index(placeholder)]

    def _resolve_claims(self, text: str) -> int | None:
        """Return the option of the declarations in the masked `text`, else of its statements, else of its mentions."""
        claims = _find_claims(_remove_context_options(text)) or _find_claims(text)
        revision_index = max((index for index, claim in enumerate(claims) if claim.is_revision), default=0)
        if any(claim.declared or claim.is_statement or claim.is_conclusion for claim in claims[revision_index:]):
            claims = claims[revision_index:]
        statements = [claim for claim in claims if claim.is_statement]

        if declared := "".join(claim.declared for claim in claims):
            # Detects the contradiction in "It is a cat, so the answer is B", where B is the dog.
            stated = "".join(claim.placeholders for claim in statements if not claim.declared)
            stated_texts = "".join(re.findall(_TEXT, stated))
            if not re.search(_TEXT, declared) and self._resolve_option(stated_texts) is not None:
                declared += stated_texts
            return self._resolve_option(declared)
        if statements and statements[-1].is_conclusion:
            claims = statements[-1:]
        elif statements:
            # A statement overrides the mentions after it, but not those before it.
            claims = claims[: claims.index(statements[0])] + statements
        elif refusals.expresses_inability(text):
            return None
        return self._resolve_option("".join(claim.placeholders for claim in claims))

    def _mask_options(self, text: str) -> str:
        """Replace each mention in the normalized `text` by its placeholder, and remove markup and quoted speech."""
        text = _ORDINAL_OPTION.sub(self._replace_ordinal, text)
        parts = []
        offset = 0
        follows_text = False
        for mention in self._matcher.find_mentions(text):
            gap = text[offset : mention.start]
            if mention.is_derived_form and follows_text and gap == " ":
                continue  # "a rooster crowing" does not mention "crow"
            base = _LETTER_OFFSET if mention.is_letter else _TEXT_OFFSET
            parts += [gap, _AMBIGUOUS if mention.option_index is None else chr(base + mention.option_index)]
            offset = mention.end
            follows_text = not mention.is_letter
        text = _TRANSCRIPT.sub(_remove_quoted_speech, "".join(parts) + text[offset:])
        for pattern, replacement in _CLEANUP_RULES:
            text = pattern.sub(replacement, text)
        # An adjacent letter and text are one mention, which is ambiguous if they disagree.
        text = _LETTER_THEN_TEXT.sub(self._merge_letter_and_text, text)
        return _TEXT_THEN_LETTER.sub(self._merge_text_and_letter, text)

    def _replace_ordinal(self, ordinal: re.Match[str]) -> str:
        """Return the letter for an `ordinal` such as "the second option", unless an option contains that ordinal."""
        index = _ORDINALS.index(ordinal[1].lower())
        is_ambiguous = index >= len(self.options) or any(ordinal[1].lower() in text.lower() for text in self.options)
        return ordinal[0] if is_ambiguous else f"({get_option_letters(len(self.options))[index]})"

    def _merge_letter_and_text(self, match: re.Match[str]) -> str:
        letter, gap, option_text = match.groups()
        if self._resolve_option(letter + option_text) is not None:
            return letter
        suffix = match.string[match.end() : match.end() + _CONTEXT_LENGTH]
        is_declared = _DECLARES_NEXT.search(match.string, max(0, match.start() - _CONTEXT_LENGTH), match.start())
        # "B. A cat would meow.", "The answer is B. Cats meow."
        starts_sentence = _AUXILIARY.match(suffix) or (is_declared and _VERB.match(suffix))
        return match[0] if starts_sentence and gap.strip(" ") in (".", ".\n", "\n") else _AMBIGUOUS

    def _merge_text_and_letter(self, match: re.Match[str]) -> str:
        return _AMBIGUOUS if self._resolve_option(match[1] + match[2]) is None else match[2]

    def _remove_echoed_options(self, text: str) -> str:
        """Remove each list of all the options in their original order from the masked `text`: it echoes the prompt."""
        expected = list(compress(self._matcher.canonical_indices, self._matcher.texts))  # skips empty options
        if len(set(expected)) < 2:
            return text
        parts = []
        offset = 0
        window: list[re.Match[str]] = []
        for match in _PLACEHOLDER.finditer(text):
            if window and not _NEXT_LIST_ITEM.fullmatch(text, window[-1].end(), match.end()):
                window = []
            window = [*window, match][-len(expected) :]
            actual = [self._get_canonical_index(item[0]) for item in window]
            start = window[0].start()
            if actual == expected and not _HEDGES_NEXT.search(text, max(0, start - _CONTEXT_LENGTH), start):
                parts.append(text[offset:start])
                offset = match.end()
                window = []
        return "\n".join([*parts, text[offset:]])


_create_grammar = lru_cache(maxsize=256)(ChoiceGrammar)


def _get_option_index(placeholder: str) -> int:
    return ord(placeholder) - (_LETTER_OFFSET if ord(placeholder) >= _LETTER_OFFSET else _TEXT_OFFSET)


def _extract_placeholders(text: str) -> str:
    return "".join(_PLACEHOLDER.findall(text))


def _remove_quoted_speech(match: re.Match[str]) -> str:
    """Remove a quotation of three or more words, which is a transcript. A shorter one may be the model's answer."""
    verb, quotation = match.groups()
    return verb if len(re.findall(r"\w+", quotation)) >= 3 else match[0]


def _find_denied_options(text: str) -> str:
    """Return the placeholders in the negated clauses of `text`, which answer a negated question."""
    denied = ""
    for sentence in _SENTENCE_END.split(text):
        for clause in _CONTRAST.split(sentence):
            absence = _ABSENCE.search(clause)
            if absence and not _REJECTION_AS_ANSWER.search(clause):
                # "Rain and wind are there, not a bell" denies only the bell.
                is_apposition = clause[: absence.start()].endswith((", ", "and "))
                denied += _extract_placeholders(clause[absence.start() :] if is_apposition else clause)
    return denied


def _remove_context_options(text: str) -> str:
    """Replace each option in `text` that is only the object of a preposition by "something"."""

    def replace_list(match: re.Match[str]) -> str:
        prefix = text[max(0, match.start() - _CONTEXT_LENGTH) : match.start()]
        if re.search(_LETTER, match[0]) or not _PREPOSITION.search(prefix):
            return match[0]
        return match[0] if _STATES_NEXT.search(prefix) or _DECLARES_NEXT.search(prefix) else "something"

    return _OPTION_LIST.sub(replace_list, text)


def _find_claims(text: str) -> list[_Claim]:
    claims: list[_Claim] = []
    is_revision = False
    # A response that enumerates the options line by line does not choose the first one.
    line_starts = re.findall(rf"(?im)^{_ARTICLE}({_OPTION})", text)
    is_enumeration = list(map(_get_option_index, line_starts[:2])) == [0, 1]
    has_other_words = re.search(r"[^\W\d]", _OPTION_LIST.sub("", text)) is not None
    allows_leading_answer = has_other_words and not is_enumeration
    for sentence in _SENTENCE_END.split(text):
        is_revision = is_revision or bool(_REVISION.search(sentence))
        if _PLACEHOLDER.search(sentence):
            is_conclusion = bool(_CONCLUSION.search(sentence))
            is_conditional = bool(_CONDITION.search(sentence))
            for index, part in enumerate(_REASON.split(sentence)):
                affirmed, declared, is_statement = _find_affirmed_options(part, allows_leading_answer and index == 0)
                if is_conditional:
                    declared = ""
                # A concessive clause may extend past its commas, so only a statement or a declaration counts after it.
                if affirmed and (is_statement or declared or not _CONCESSION.match(part)):
                    is_subordinate = is_conditional or (index > 0 and bool(claims) and claims[-1].is_statement)
                    is_statement = is_statement and not is_subordinate
                    claims.append(_Claim(affirmed, declared, is_statement, is_conclusion, is_revision))
                    is_revision = False
        allows_leading_answer = allows_leading_answer and not sentence.strip()
    return claims


def _find_affirmed_options(text: str, allows_leading_answer: bool) -> tuple[str, str, bool]:
    """Return the placeholders that `text` does not reject, the declared ones among them, and whether any is stated."""
    affirmed = declared = ""
    is_statement = is_negated = False
    offset = 0
    for match in _OPTION_LIST.finditer(text):
        # The scope of a negation extends to the end of its clause, and across the commas of a list.
        *closed_clauses, clause = _CLAUSE_END.split(text[offset : match.start()])
        prefix = text[max(offset, match.start() - _CONTEXT_LENGTH) : match.start()]
        suffix = text[match.end() : match.end() + _CONTEXT_LENGTH]
        is_leading = allows_leading_answer and offset == 0 and _CLAUSE_START.fullmatch(text, 0, match.start())
        is_negated = (is_negated and not closed_clauses) or _REJECTS_NEXT.search(clause) is not None
        offset = match.end()

        placeholders = _extract_placeholders(match[0])
        if is_negated and len(placeholders) == 2 and re.fullmatch(r"., an? .", match[0]):
            placeholders = placeholders[1]  # "not a cat, a dog"
        elif is_negated or (_REJECTS_PREVIOUS.match(suffix) and not _DECLARES_NEXT.search(prefix)):
            continue
        if re.search(r"(?i)\beither\b", clause) and len(placeholders) == 1:
            placeholders += _AMBIGUOUS  # the second alternative may not be an option

        is_leading_answer = is_leading and re.match(r"\)? ?(?:$|[,:(—-])", suffix)
        if declared or _DECLARES_NEXT.search(prefix) or _DECLARES_PREVIOUS.match(suffix) or is_leading_answer:
            declared += placeholders
        is_statement = is_statement or bool(_STATES_NEXT.search(prefix) or _STATES_PREVIOUS.match(suffix))
        affirmed += placeholders
    return affirmed, declared, is_statement
