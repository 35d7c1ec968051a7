"""Decides whether prose affirms or denies what a yes/no question asks about.

Both answers need the same evidence: a clause about the question's subject. "There is no speech" is therefore
irrelevant to a dog, and "There is a dog" is Yes exactly where "There is no dog" is No.
"""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from tad_eval.answers import refusals
from tad_eval.answers.captions.mentions import Vocabulary
from tad_eval.answers.text import compile_regex, get_stem, normalize_text

type Polarity = Literal["yes", "no"]

_AUXILIARIES = "am|is|are|was|were|be|been|being|do|does|did|can|could|has|have|had|will|would"
# Words that any statement about the presence of any sound may contain, so that they name no subject.
_GENERIC_WORDS = f"""{_AUXILIARIES.replace("|", " ")} a an the this that these those it its there here i we you they one
    any some such of in on at to for from by with within during throughout and or nor all as so also even still just
    only not no never none nothing neither without lack absent absence missing inaudible unable able fail free devoid
    audio clip recording recorded file sample track excerpt segment sound noise background foreground provided given
    hear heard audible detect detectable notice noticeable identify identifiable find found catch caught pick up make
    made making out listen contain include feature capture present presence sign trace evidence indication hint occur
    appear seem think believe clear distinct definite indeed actual really certain likely probably based kind type
    anywhere whatsoever point time someone somebody anyone anybody nobody something anything my your s m ve d
    therefore thus hence overall however unfortunately afraid sorry after carefully discernible recognizable
    but although though while because since yet whereas except rather than part among exist
    sure very extremely quite instead then which what"""
_GENERIC_STEMS = frozenset(map(get_stem, _GENERIC_WORDS.split()))

_IDIOMS = compile_regex(
    r"\b(?:no|without(?: a| any)?) (?:doubt|question|problem|worries|wonder|matter|mistak\w+|denying|shortage"
    r"|lack)(?: about (?:it|that))?"
    r"|\bnot (?:only|just)\b|\b(?:not|without) (?:stop\w* (?=\w+ing)|stopping|miss\w*)|\b(?:hard"
    r"|impossible) to miss\b|\bnon-?stop\b"
    r"|\bbelieve it or not\b|\bnothing (?:but|short of|other than)\b|(?<=\w), (?:however|though|unfortunately),"
)
# Only English grammar is parsed, and a sound's name may be the same in another language.
_FOREIGN_NEGATION = compile_regex(
    r"\b(?:non(?!-)|pas|aucune?|nein|nicht|kein\w*|não|nessun\w*|niet|geen|ning[uú]n\w*)\b"
)
_SENTENCE_END = compile_regex(r"[.!;\n。](?!\d)")
_SUBJECT = r"(?:there|it|i|they|you|we|what|this|that)\b"
_CLAUSE_BOUNDARY = compile_regex(
    r"[:()—]| - |(?=\b(?:but|although|though|however|yet|even if|while|whereas|because|since|so|therefore"
    r"|except|besides"
    r"|apart from|aside from|other than|rather than|as opposed to|instead|without|with no|and not?|and never)\b)"
    rf"|,(?= (?:{_SUBJECT}|(?:only|just|not?|with|which|and|then|followed)\b))|\b(?:and|that) (?={_SUBJECT})"
    rf"|\band(?= (?:{_AUXILIARIES}|wo) not\b)|(?:,|\band)(?= (?:an?|the) (?:\w+ ){{1,2}}(?:{_AUXILIARIES})\b)"
)
_SUBORDINATE = compile_regex(
    r"\W*(?:although|though|while|because|since|which|with|without|only|just|except|besides)\b"
)
# These deny the noun phrase after them.
_NOUN_NEGATION = compile_regex(
    r"\b(?:no|none|nothing|nobody|neither|nor|without|lacks?|lacking|absence of|(?:free|devoid) of|rather than"
    r"|instead of|as opposed to)\b|^\W*(?:and |but )?not\b"
)
# These deny the clause's predicate, and with it a subject that comes before them.
_VERB_NEGATION = compile_regex(r"\b(?:not|never|unable|fail\w*|absent|inaudible|missing|nowhere|undetect\w+)\b")
_HEDGE = compile_regex(
    r"\b(?:might|may|could(?! not| hear)|possibl\w+|perhaps|maybe|either|unlikely|doubt\w*|ambiguous|equally"
    r"|rule out)\b"
)
# A clause with one of these mentions a sound without claiming or denying it.
_NON_ASSERTION = compile_regex(
    r"\b(?:if|whether|unless|would(?! say)|should|ask\w*|question|user|check\w*|let|need to|will|listen\w* for|usually"
    r"|typically|often|says?|said|mention\w*|talk\w* about|word|imitat\w+|mistaken|confused|at first|initially"
    r"|thought)\b"
)
_COMPARISON = compile_regex(r"(?<!sounds )(?<!sound )(?<!seems )\b(?:like|similar to|resembl\w+|reminiscent of)\b.*")
_CONCLUSION = compile_regex(
    r"\W*(?:so|therefore|thus|hence|overall|actually|wait|in (?:conclusion|summary|short)|on \w+)\b"
)
_PRESENCE = compile_regex(
    r"\b(?:there (?:is|are|was|were)|there's|contains?|includes?|hear|heard|audible|present|detect\w*)\b"
)
_PROGRESSIVE = compile_regex(r"\b(?:is|are|was|were) \w+ing\b")
_EXCLUSIVE = compile_regex(r"\b(?:only|just|nothing but|solely|entirely)\b")
# A clause that stands for the whole question: "There is.", "It does not.", "I can hear it."
_ELLIPSIS = compile_regex(
    rf"\W*(?:but |so )?(?:there|it|i|they|that)(?:'s| \w+ly| indeed)* ?(?:{_AUXILIARIES}|not|hear|heard)\b"
    r"|\W*(?:not|none|absent|present|detected)\b|.*\bnot\W*$"
)


class _Subject(NamedTuple):
    """The content words of a question or of part of a clause."""

    stems: frozenset[str]
    # The vocabulary's sounds, through which "barking" names a dog and "talking" names speech.
    sounds: frozenset[str]


class _Assertion(NamedTuple):
    # None for a hedge about the question's subject.
    polarity: Polarity | None
    is_conclusion: bool


def parse_statement(text: str, question: str) -> Polarity | None:
    """Return the answer to `question` that `text` states, or None if it states neither or both.

    With an empty `question`, every main clause that claims or denies a sound counts as relevant.
    """
    text = _IDIOMS.sub("", normalize_text(text))
    if _FOREIGN_NEGATION.search(text):
        return None
    question = _get_interrogative(question)
    # The last paragraph has precedence, since reasoning precedes the answer.
    assertions = list(_find_assertions(text.rpartition("\n\n")[2], question)) or list(_find_assertions(text, question))
    if not assertions:
        return None
    polarity, is_conclusion = assertions[-1]
    if is_conclusion or (not question and polarity == "no"):
        return polarity
    return polarity if all(assertion.polarity == polarity for assertion in assertions) else None


def _get_interrogative(question: str) -> str:
    """Return the last sentence of `question` that ends in "?", since a custom prompt may surround it."""
    return next(reversed(re.findall(r"(?<![^.!?\n])[^.!?\n]*\?", question)), question)


def is_about_question(text: str, question: str) -> bool:
    """Return whether `text`, such as a label or a restated question, names the subject of `question` and no other."""
    subject = _extract_subject(text)
    return not question or not subject.stems or _is_covered(subject, _extract_subject(_get_interrogative(question)))


def _find_assertions(text: str, question: str) -> Iterator[_Assertion]:
    target = _extract_subject(question)
    for sentence in _SENTENCE_END.split(text):
        is_conclusion = _CONCLUSION.match(sentence) is not None
        for clause in _CLAUSE_BOUNDARY.split(sentence):
            is_conclusion = is_conclusion or _CONCLUSION.match(clause) is not None
            if refusals.expresses_inability(clause) or _HEDGE.search(clause):
                if not question or _has_overlap(_extract_subject(clause), target):
                    yield _Assertion(None, is_conclusion)
            elif not _NON_ASSERTION.search(clause) or _NON_ASSERTION.search(question):
                polarity = _get_polarity(clause, target) if target.stems else _infer_polarity(clause)
                if polarity:
                    yield _Assertion(polarity, is_conclusion)


def _get_polarity(clause: str, target: _Subject) -> Polarity | None:
    """Return whether `clause` affirms or denies `target`, or None if it has another subject."""
    noun_negation = _NOUN_NEGATION.search(clause)
    verb_negation = _VERB_NEGATION.search(clause)
    if noun_negation and verb_negation and not noun_negation[0].lower().endswith("not"):
        return None  # a double negation
    subject = _extract_subject(clause)
    if not subject.stems:
        is_elliptical = _ELLIPSIS.match(clause) is not None and not _SUBORDINATE.match(clause)
        return ("no" if noun_negation or verb_negation else "yes") if is_elliptical else None
    if re.match(r"\W*(?:but |so )?(?:it|they)\b", clause, re.IGNORECASE) and subject.stems <= target.stems:
        return "no" if noun_negation or verb_negation else "yes"  # the pronoun stands for the rest of the target
    if noun_negation:
        if _is_denied(clause[noun_negation.end() :], target):
            return "no"
        clause = clause[: noun_negation.start()]
    elif verb_negation:
        predicate = clause[verb_negation.end() :]
        is_about_predicate = not _extract_subject(predicate).stems.isdisjoint(target.stems)
        if _is_denied(predicate, target):
            return "no"
        # "The dog is not loud" denies the loudness, and "A dog is not heard" the dog.
        complement = re.split(r"\b(?:in|among|over)\b", predicate)[0]
        denies_subject = is_about_predicate or not _extract_subject(complement).stems
        return "no" if denies_subject and _is_denied(clause[: verb_negation.start()], target) else None
    return "yes" if _is_covered(target, _extract_subject(_COMPARISON.sub("", clause))) else None


def _is_denied(noun_phrases: str, target: _Subject) -> bool:
    """Return whether denying `noun_phrases`, which may be a list, denies `target`."""
    for item in re.split(r",|\b(?:or|nor|and)\b", noun_phrases):
        subject = _extract_subject(item)
        if not subject.stems or re.search(r"\b(?:other|else|more|further|additional)\b", item):
            continue
        head = _extract_subject(re.split(r"\b(?:in|among|over|behind|during|at|on)\b", item)[0])
        head = head if head.stems else subject
        # A part of the target denies it too, but only by the same words: a cat that does not meow may purr.
        if _is_covered(target, head) or head.stems <= target.stems:
            return True
    return False


def _infer_polarity(clause: str) -> Polarity | None:
    """Return the polarity of a main clause when the question is unknown."""
    if _SUBORDINATE.match(clause) or re.match(r"\W*not an?\b", clause):
        return None
    if _NOUN_NEGATION.search(clause) or _VERB_NEGATION.search(clause):
        return None if _EXCLUSIVE.search(clause) or len(clause.split()) < 2 else "no"
    claims_presence = _PRESENCE.search(clause) or _PROGRESSIVE.search(clause)
    return "yes" if claims_presence and not _EXCLUSIVE.search(clause) else None


def _is_covered(subject: _Subject, other: _Subject) -> bool:
    """Return whether `other` names all of `subject`: by the same words, or by other words for the same sound."""
    if subject.stems <= other.stems:
        return True
    if not subject.sounds or not subject.sounds <= other.sounds:
        return False
    # "A dog growls" names the sound "dog" too, but has another verb than "a dog barks".
    is_reworded = len(other.stems) > 1 and subject.stems.isdisjoint(other.stems)
    return len(subject.stems) == 1 or other.stems <= subject.stems or is_reworded


def _has_overlap(subject: _Subject, other: _Subject) -> bool:
    return bool(subject.stems & other.stems or subject.sounds & other.sounds)


@lru_cache(maxsize=2**14)
def _extract_subject(text: str) -> _Subject:
    stems = frozenset(map(get_stem, re.findall(r"[^\W_]+", text.lower()))) - _GENERIC_STEMS
    return _Subject(stems, _load_vocabulary().find_named_sounds(text))


_load_vocabulary = cache(Vocabulary)
