"""Finds the spans of a response that mention an option by letter or by text. `parser.py` selects the answer."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.answers.text import compile_regex, get_stem, normalize_text

# Thai, kana and Han have no spaces, and Hangul attaches its suffixes to words, so each character is a token.
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_ALPHANUMERIC = rf"(?:[^\W_{_UNSPACED_SCRIPTS}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"  # \w lacks the vowel signs
_BELOW_20 = "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen|fifteen"
_BELOW_20 += "|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_NUMBER_VALUES = {word: value for value, word in enumerate(_BELOW_20.split("|"))}
_NUMBER_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split("|"), start=2)}
_BELOW_100 = rf"(?:(?:{_TENS})(?:[ -](?:{_BELOW_20})\b)?|{_BELOW_20})\b"
_BELOW_1000 = rf"{_BELOW_100}(?: hundred(?: (?:and )?{_BELOW_100})?)?"
_TOKEN = re.compile(
    r"(?P<number>(?:(?<![\w)-])-)?\d+(?:,\d{3}(?!\d))*(?:[.:]\d+)*(?:st\b|nd\b|rd\b|th\b)?)"
    rf"|(?P<spelled>(?i:{_BELOW_1000}(?: thousand(?:,? (?:and )?{_BELOW_1000})?)?))"
    # "Once" is also a conjunction, which a subject follows.
    r"|(?P<frequency>(?i:twice|thrice|(?<!at )once(?! (?:you|i|we|it|they|he|she|the|an?|again|more)\b))\b)"
    r"|(?P<note>(?:[B-G]|A(?![ -]\w+ (?!m[ai]|chord|note|and|or|to|is)[a-z]))[ -](?i:sharp|flat)\b)"
    rf"|{_ALPHANUMERIC}(?:{_ALPHANUMERIC}|#|'(?=(?i:s|m|d|ll|re|ve)\b))*"
    r"|[^\x00-\x7f\s\u2000-\u206f\u3000-\u303f¡¿«»]"
)
_NOTE = re.compile(
    r"[A-G][#b]?(?:$|[:/,\d]|m(?:aj|in|\b|\d)| (?:to|and)\b)|[A-Ga-g][#b]?[ -](?i:major|minor|sharp|flat)$"
)

_FREQUENCIES = {"once": "1", "twice": "2", "thrice": "3"}
# Model-labelled. Synonyms apply only to one-word options.
_SYNONYMS = {
    "male": ("man", "boy", "gentleman", "guy", "masculine"),
    "female": ("woman", "girl", "lady", "feminine"),
    "man": ("male", "gentleman"),
    "woman": ("female", "lady"),
    "child": ("kid",),
    "chinese": ("mandarin",),
}
# Any sentence may contain these words, so they match an option only in isolation.
_STOP_WORD = re.compile(
    r"no|not|none|both|all|other|it|i|you|he|she|we|they|this|that|the|an?|am|is|in|on|to|of|and|or|so"
)

# The context of a token. A `*_BEFORE` pattern is searched in the `_CONTEXT_LENGTH` characters before it.
_CONTEXT_LENGTH = 40
_MARKUP = r"""[ *_`"'${}]*"""
_LINK_WORDS = r"is|or|and|nor|because|since|seems|would|was|fits|matches|best|as|but"
_WORD_AFTER = re.compile(rf"""[ ]+["'*]*(?!(?:{_LINK_WORDS})\b)[^\W_{_UNSPACED_SCRIPTS}]""")
_ARTICLE_AFTER = re.compile(rf"""[ ]+["'*]*(?!(?:{_LINK_WORDS}|to|then|in|major|minor)\b)\w""")
_MODE_AS_ADJECTIVE = re.compile(r" (?:major|minor) (?!(?:and|or|to|is|because|with|as|then)\b)(\w+)")
_MUSIC_AFTER = re.compile(r"[ -](?i:major|minor|maj|min|chord|note|natural|string)\b|:(?:m[ai]|h?dim|aug|sus|[79]|\()")
_OPTION_BEFORE = compile_regex(rf"\b(?:options?|choices?|letter){_MARKUP}$")
_ANSWER_BEFORE = compile_regex(
    rf"(?:\b(?:answer|option|choice)(?: is| would be)?|choose|select|pick){_MARKUP}[:=-]?\s*{_MARKUP}$"
)
_START_BEFORE = re.compile(rf"(?:^|\n)[ #>•-]*{_MARKUP}$")
_CUE_BEFORE = compile_regex(
    rf"(?:[^A-Za-z\d *_]|\b(?:is|be|it's|or|and|nor|not|but|say|with|towards?|than|either|both|between|so"
    rf"|\w+ly)){_MARKUP}$"
)
_LABEL_AFTER = re.compile(rf"{_MARKUP}(?:[.:]| -){_MARKUP} {_MARKUP}\w")
_LABEL_GAP = re.compile(r"[ .:()\]*-]+")
_DETERMINER_BEFORE = compile_regex(r"\b(?:the|this|that|which|no|each|any|likely|best|correct|right|choose|select) $")
_BOUNDARY = re.compile(r"[.!?;\n)\]。]")


class OptionMention(NamedTuple):
    start: int
    end: int
    option_index: int | None  # None if the span matches several options
    is_letter: bool = False
    is_derived_form: bool = False


class _Token(NamedTuple):
    start: int
    end: int
    word: str  # in lower case; a number is in digits
    stem: str


class _SurfaceForm(NamedTuple):
    option_index: int
    text: str
    tokens: list[_Token]
    stems: list[str]
    requires_isolation: bool


class _MatchScore(NamedTuple):
    """Ranks surface forms that have the same stems, in lexicographic order."""

    has_same_words: bool
    verbatim_length: int
    has_same_case: bool


class OptionMatcher:
    """Matches the surface forms of one question's options."""

    def __init__(self, choices: Sequence[str], question: str = "") -> None:
        self.texts = [normalize_text(choice) for choice in choices]
        self.max_length = max(map(len, self.texts), default=0)
        self._question_bigrams = set(pairwise(token.stem for token in _tokenize_text(normalize_text(question))))
        self._letter_indices = {letter.lower(): index for index, letter in enumerate(get_option_letters(len(choices)))}
        self._has_note_options = any(_NOTE.match(text) for text in self.texts)

        # Case matters in a chord: CM7 is not Cm7.
        keys = [text.rstrip(".") if _NOTE.match(text) else text.rstrip(".").casefold() for text in self.texts]
        # For each option, the index of the first option with the same text.
        self.canonical_indices = [keys.index(key) for key in keys]

        forms = [_create_form(index, self.texts[index]) for index in dict.fromkeys(self.canonical_indices)]
        forms = [form for form in forms if form.tokens]
        self._forms_by_first_stem: dict[str, list[_SurfaceForm]] = {}
        for form in forms + _create_synonyms(forms) + _create_number_forms(forms) + _create_variants(forms):
            self._forms_by_first_stem.setdefault(form.stems[0], []).append(form)

    def find_mentions(self, text: str) -> list[OptionMention]:
        """Return the mentions in the normalized `text`, in order, except those nested in a longer one."""
        tokens = _tokenize_text(text)
        mentions: list[OptionMention] = []
        for position, token in enumerate(tokens):
            previous = mentions[-1] if mentions else None
            text_mention = self._match_option_text(text, tokens, position, previous)
            if previous and token.start < previous.end:
                if text_mention and text_mention.end > previous.end:
                    mentions.append(text_mention)
            elif mention := self._disambiguate_token(text, token, text_mention, previous):
                mentions.append(mention)
        return mentions

    def _match_option_text(
        self, text: str, tokens: list[_Token], position: int, previous: OptionMention | None
    ) -> OptionMention | None:
        """Return the longest match of an option's text that starts at `tokens[position]`."""
        forms = self._forms_by_first_stem.get(tokens[position].stem, ())
        forms = [form for form in forms if _is_match(form, text, tokens[position : position + len(form.tokens)])]
        if not forms:
            return None
        length = max(len(form.tokens) for form in forms)
        span = tokens[position : position + length]
        start, end = span[0].start, span[-1].end
        if length == 1 and self._is_number_from_question(tokens, position):
            return None
        follows_mention = previous is not None and start - previous.end <= 1
        if not follows_mention and _is_fragment(text, start, end):
            return None

        scored_forms = [(_score_match(form, text, span), form) for form in forms if len(form.tokens) == length]
        best_score, form = max(scored_forms, key=lambda pair: pair[0])
        is_tied = any(score == best_score and other.option_index != form.option_index for score, other in scored_forms)
        is_derived_form = not best_score.has_same_words
        if is_derived_form and _is_modifying_adverb(text, span[-1]):
            return None
        # A trailing question mark or bracket of the option belongs to the mention.
        punctuation = form.text[form.tokens[-1].end :].rstrip(".")
        if text.startswith(punctuation, end):
            end += len(punctuation)
        return OptionMention(start, end, None if is_tied else form.option_index, is_derived_form=is_derived_form)

    def _is_number_from_question(self, tokens: list[_Token], position: int) -> bool:
        """Return whether `tokens[position]` is a number that echoes the question, as in "at least one long vowel"."""
        bigram = tuple(token.stem for token in tokens[position : position + 2])
        return bigram[0].isdigit() and bigram in self._question_bigrams

    def _disambiguate_token(
        self, text: str, token: _Token, text_mention: OptionMention | None, previous: OptionMention | None
    ) -> OptionMention | None:
        """Choose between `token` as a letter and `text_mention`. Among the options C, D, G and A, "A" may be either."""
        word = text[token.start : token.end]
        index = self._letter_indices.get(word.lower())
        if index is None or (text_mention and text_mention.end > token.end):
            return text_mention
        letter_mention = OptionMention(token.start, token.end, index, is_letter=True)
        prefix = _get_left_context(text, token.start)
        if text_mention and previous and previous.is_letter and _LABEL_GAP.fullmatch(text, previous.end, token.start):
            return text_mention
        if _is_bracketed(text, token) or _OPTION_BEFORE.search(prefix):
            return letter_mention
        if not _can_be_bare_letter(text, token):
            return text_mention

        is_answer_position = _START_BEFORE.search(prefix) or _ANSWER_BEFORE.search(prefix)
        if not is_answer_position and (self._has_note_options or not word.isupper() or not _CUE_BEFORE.search(prefix)):
            return text_mention
        if text_mention is None or _LABEL_AFTER.match(text, token.end):
            return letter_mention
        if text_mention.option_index == self.canonical_indices[index]:
            return letter_mention
        if text_mention.option_index is not None and self.texts[text_mention.option_index].islower():
            return letter_mention if word.isupper() else text_mention
        return OptionMention(token.start, token.end, None)


def _create_form(option_index: int, text: str, requires_isolation: bool = False) -> _SurfaceForm:
    tokens = _tokenize_text(text)
    is_stop_word = len(tokens) == 1 and tokens[0].start == 0 and bool(_STOP_WORD.fullmatch(tokens[0].word))
    stems = [token.stem for token in tokens]
    return _SurfaceForm(option_index, text, tokens, stems, requires_isolation or is_stop_word)


def _create_synonyms(forms: list[_SurfaceForm]) -> list[_SurfaceForm]:
    """Return the synonyms of the one-word `forms`, except those that occur in an option."""
    option_stems = {stem for form in forms for stem in form.stems}
    words = [(form.option_index, form.tokens[0].word) for form in forms if len(form.tokens) == 1]
    synonyms = [_create_form(index, synonym) for index, word in words for synonym in _SYNONYMS.get(word, ())]
    return [synonym for synonym in synonyms if synonym.stems[0] not in option_stems]


def _create_variants(forms: list[_SurfaceForm]) -> list[_SurfaceForm]:
    """Return paraphrases of `forms`: a range's dash as a word, no pronoun subject, a list with or without "and"."""
    variants = []
    for form in forms:
        texts = {re.sub(r"(?<=\d) ?- ?(?=\d)", f" {word} ", form.text) for word in ("to", "and")}
        # "It rolls away" is also "the ball rolls away".
        if len(form.tokens) > 2:
            texts.add(re.sub(r"^(?:[Ii]t|[Tt]hey|[Hh]e|[Ss]he) ", "", form.text))
        if "," in form.text:
            texts.add(re.sub(r",? and ", ", ", form.text))
            texts.add(form.text.replace(", ", ", then "))
            texts.add(re.sub(r", ?(?=[^,]*$)(?!.*\band )", ", and ", form.text))
        variants += [_create_form(form.option_index, text) for text in sorted(texts - {form.text})]
    option_stems = [form.stems for form in forms]
    return [variant for variant in variants if variant.stems not in option_stems]


def _create_number_forms(forms: list[_SurfaceForm]) -> list[_SurfaceForm]:
    """If `forms` differ only in a leading number, return each number alone and with the unit's initials."""
    units = {tuple(form.stems[1:]) for form in forms}
    if len(units) != 1 or units == {()} or not all(form.stems[0][-1].isdigit() for form in forms):
        return []
    initials = "".join(stem[0] for stem in units.pop())
    numbers = [_create_form(form.option_index, form.stems[0], requires_isolation=True) for form in forms]
    return numbers + [_create_form(form.option_index, f"{form.stems[0]} {initials}") for form in forms]


def _tokenize_text(text: str) -> list[_Token]:
    """Return the normalized tokens of `text`, without articles, which models add and omit freely."""
    tokens = []
    for match in _TOKEN.finditer(text):
        word = match[0].casefold().removesuffix("'s")
        if word in ("a", "an", "the") and _is_article(text, match):
            continue
        if match.lastgroup == "number":
            word = word.replace(",", "")
            if word.count(".") == 1:
                word = word.rstrip("0").removesuffix(".")
        elif match.lastgroup == "spelled":
            word = str(_parse_number_words(word))
        elif match.lastgroup == "frequency":
            word = _FREQUENCIES[word]
        elif match.lastgroup == "note":
            word = word[0] + ("#" if word.endswith("sharp") else "b")
        tokens.append(_Token(match.start(), match.end(), word, get_stem(word)))
    return tokens


def _is_article(text: str, match: re.Match[str]) -> bool:
    if match[0].lower() != "a":
        return text.startswith(" ", match.end())
    if match[0] == "A" and re.search(r"\w $", _get_left_context(text, match.start())):
        return False  # "speaker A"
    if noun := _MODE_AS_ADJECTIVE.match(text, match.end()):
        return match[0] == "a" or noun[1] not in ("chord", "key", "scale", "triad")
    return _ARTICLE_AFTER.match(text, match.end()) is not None


def _parse_number_words(text: str) -> int:
    total = 0
    for word in re.split("[ ,-]+", text):
        if word == "thousand":
            total *= 1000
        elif word == "hundred":
            total += total % 1000 * 99
        else:
            total += _NUMBER_VALUES.get(word, 0)
    return total


def _get_left_context(text: str, start: int) -> str:
    # The "x" prevents `^` from matching at the start of a truncated context.
    return text[:start] if start <= _CONTEXT_LENGTH else "x" + text[start - _CONTEXT_LENGTH : start]


def _get_right_context(text: str, end: int) -> str:
    return text[end : end + _CONTEXT_LENGTH]


def _is_match(form: _SurfaceForm, text: str, span: list[_Token]) -> bool:
    if [token.stem for token in span] != form.stems:
        return False
    for index in range(1, len(span)):
        gap = text[span[index - 1].end : span[index].start]
        form_gap = form.text[form.tokens[index - 1].end : form.tokens[index].start]
        if _BOUNDARY.search(gap) and not re.search(r"[^\w ]", form_gap):
            return False  # "(a) minor" is not "a minor"
    if not form.requires_isolation or text[span[0].start : span[0].end].lower() in _FREQUENCIES:
        return True
    prefix = _get_left_context(text, span[0].start)
    suffix = _get_right_context(text, span[-1].end)
    has_cue = _START_BEFORE.search(prefix) or _CUE_BEFORE.search(prefix) or _ANSWER_BEFORE.search(prefix)
    return bool(has_cue) and not re.match(r" (?!(?:or|because|it|there|they|he|she|I)\b)\w", suffix)


def _score_match(form: _SurfaceForm, text: str, span: list[_Token]) -> _MatchScore:
    expected = form.text.rstrip(".")
    start = span[0].start - form.tokens[0].start
    actual = text[start : start + len(expected)] if start >= 0 else ""
    has_same_words = [token.word for token in span] == [token.word for token in form.tokens]
    is_verbatim = has_same_words and actual.lower() == expected.lower()
    return _MatchScore(has_same_words, len(expected) if is_verbatim else 0, is_verbatim and actual == expected)


def _is_fragment(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is part of another name or number, or is used in another sense."""
    prefix = _get_left_context(text, start)
    words = text[start:end]
    suffix = _get_right_context(text, end)
    if re.search(r"\w-$", prefix):
        return True  # "mezzo-soprano", "non-human"
    if _NOTE.match(words) and re.match(r"/\w|:\w|[ -]minor\b", suffix):
        return True
    if words.lower() == "one":
        return bool(_DETERMINER_BEFORE.search(prefix) or re.match(r" (?:of|option|may|might|must|can|could)\b", suffix))
    if words.isdigit():
        is_list_number = prefix.endswith("\n") and re.match(r"[.)] \**[A-Za-z]", suffix)
        is_in_range = re.search(r"(?:\w/|\d or |\d to )$", prefix) or re.match(r"(?:[/-]| or | to )\d", suffix)
        return bool(is_list_number or is_in_range or _OPTION_BEFORE.search(prefix))
    return False


def _is_modifying_adverb(text: str, token: _Token) -> bool:
    """Return True for `token` in "highly likely" and "Sadly, ...", which do not choose "high" and "sad"."""
    is_sentence_adverb = text[token.start].isupper() and text.startswith(",", token.end)
    return token.word.endswith("ly") and bool(is_sentence_adverb or _WORD_AFTER.match(text, token.end))


def _is_bracketed(text: str, token: _Token) -> bool:
    """Return True for `token` in "(b)", "[B]" and "b)", but not in "speaker(s)" or "(key of C)"."""
    prefix = _get_left_context(text, token.start).rstrip("*")
    if not re.match(r"\**[)\]]", _get_right_context(text, token.end)):
        return False
    if prefix.endswith(("(", "[")):
        return not (token.word == "s" and prefix[-2:-1].isalpha())
    return prefix.rfind("(") <= prefix.rfind(")")


def _can_be_bare_letter(text: str, token: _Token) -> bool:
    """Return False if `token` is a note, an initial, the article "a" or the pronoun "I"."""
    word = text[token.start : token.end]
    suffix = _get_right_context(text, token.end)
    if _MUSIC_AFTER.match(suffix) or re.match(r"-[a-z]|\.\w\.|\. [A-Z]\. [A-Z][a-z]", suffix):
        return False
    if re.search(r"\b\w\.$", _get_left_context(text, token.start)):
        return False
    if word == "I":
        return not re.match(r" (?!is\b|or\b)\w|, [a-z]", suffix)
    return not (_WORD_AFTER.match(suffix) and (word == "A" or not word.isupper()))
