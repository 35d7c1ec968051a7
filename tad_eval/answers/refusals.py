"""Detects text that is about the conversation rather than the audio: refusals, errors and offers of help."""

import re
from collections.abc import Sequence


def _compile_regex(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace("'", "['’]"), re.IGNORECASE)


_NEGATION = r"(?:\b(?:not|no|never|cannot|unable to|without)\b|n't\b)"
_INPUT = r"(?:audio|recordings?|files?|clips?|attachments?|sound files?)\b"
_DETERMINERS = r"(?:(?:the|this|that|your|any|an?|actual|attached|uploaded|provided) ){0,2}"
_DELIVERED = r"(?:attached|provided|uploaded|included|shared|received|supplied|given|sent|came through|come through)\b"
_PROCESSING_VERBS = r"(?:see|receiv|access|process|listen|analy[sz]|play|open|support|load|read|decod|interpret|get)"
# The model or its server reports missing audio, so no part of the response describes the clip.
_NO_AUDIO = _compile_regex(
    rf"{_NEGATION}(?: \w+){{0,5}}? {_PROCESSING_VERBS}\w*(?: (?:to|or|and) ?\w*?){{0,2}} {_DETERMINERS}{_INPUT}"
    rf"|{_NEGATION}(?: \w+){{0,3}}? hear (?:or \w+ )?(?:any |the )?{_INPUT}"
    rf"|\b(?:no|any) {_INPUT}(?: \w+){{0,4}} {_DELIVERED}|{_NEGATION} {_DELIVERED} {_DETERMINERS}{_INPUT}"
    rf"|{_INPUT}(?: \w+){{0,4}} ?(?:{_NEGATION}|failed to)(?: \w+)? (?:{_DELIVERED}|(?:up)?load|process|decod|support)"
    rf"|{_INPUT}(?: \w+){{0,5}} (?:corrupt|unsupported|unreadable)"
    rf"|\bplease (?:re-?)?(?:attach|upload|provide|send|share) {_DETERMINERS}{_INPUT}"
    r"|\btry again later\b|\bexceed\w* [^.]{0,30}\blimit\b"
    r"|\btext-(?:only|based)\b|\bonly (?:\w+ ){1,3}text\b"
    rf"|\bas an? (?:AI|(?:large )?language model)\b[^.]*{_NEGATION}(?: \w+){{0,4}} (?:ears|hear|listen|perceive)"
    r"|\b(?:request|upload|server|service|connection|quota|rate limit)\b(?: \w+){0,3} (?:timed out|fail"
    r"|unavailable|exceeded)"
    r"|^\W*(?:\w*(?:error|exception|failed)\b|traceback\b|http \d{3}|[45]\d\d [a-z])|\w(?:Error|Exception):|\"error\":"
)
# The model is unable or unwilling to answer. Other clauses of the response may still answer.
_INABILITY = _compile_regex(
    rf"(?:{_NEGATION}|\b(?:impossible|hard|difficult)\b)(?: (?:be|been|possible|able|really|to|\w+ly|quite))* "
    r"(?:tell|say|know|determine|confirm|verify|answer|help|assist|provide|comply|transcribe|describe|discuss|give"
    r"|sure|certain|fulfil+|judge|decide)\w*\b"
    rf"|{_NEGATION}(?: \w+){{0,2}} (?:idea|ability|capabilit\w+|capable|(?:way|access|means) (?:to|of)|enough)\b"
    r"|(?:^\W*|\b(?:i'm|i am|it's|(?:it|this|that|answer|result) (?:is|remains))(?: \w+)? )"
    r"(?:unsure|uncertain|unclear|inconclusive|ambiguous)\b|\bas an? (?:AI|language model)\b"
    r"|\bi (?:must |have to )?(?:decline|refuse)\b"
)
# A whole sentence that greets, apologises, offers help or asks the user for something.
_COURTESY = _compile_regex(
    r"\b(?:i(?:'d| would|'m| am|'ll| will)(?: be)?(?: \w+){0,2}|(?:^|[.!?\n])\W{0,4}) ?(?:happy|glad|pleased"
    r"|love) (?:to|you)\b"
    r"|\b(?:let me know|feel free|(?:could|can|would|do) you|if you|once you|please|i hope|hope th\w+"
    r"|thanks? (?:you|for)"
    r"|i can (?:also )?(?:help|try|provide|offer)|try again|(?:great|good|interesting) question)\b"
)
# These only introduce a clause, which may be the answer.
_APOLOGY = _compile_regex(
    r"\bi(?:'m| am) (?:afraid|sorry),? (?!not\b)|\bsorry (?:for|about) [\w ]+|\bthat's an? \w+ one\b"
)
_SENTENCE = re.compile(r"(?:[^.!?。？\n]|[.!?](?=\w))+[.!?。？\n]*")
_CONTRAST = re.compile(r"(?=;|\b(?:but|however|though|although)\b|[,—] ?(?:so|and)\b)", re.IGNORECASE)
_COURTESY_BOUNDARY = re.compile(r"(?=[;—]| - |, (?:and|but|so)\b)")


def reports_missing_audio(response: str, options: Sequence[str] = ()) -> bool:
    """Return whether `response` is an error message, or reports missing or unsupported audio.

    A pattern is disabled if it matches one of the question's `options`. The same applies to `remove_courtesies`.
    """
    return _NO_AUDIO.search(response) is not None and not any(map(_NO_AUDIO.search, options))


def expresses_inability(text: str) -> bool:
    return _INABILITY.search(text) is not None


def remove_courtesies(response: str, options: Sequence[str] = ()) -> str:
    """Return `response` without greetings, offers of help and requests to the user."""
    if not any(map(_APOLOGY.search, options)):
        response = _APOLOGY.sub("", response)
    if not _COURTESY.search(response) or any(map(_COURTESY.search, options)):
        return response
    return _remove_clauses(response, _COURTESY, _COURTESY_BOUNDARY)


def remove_refusals(response: str) -> str:
    """Return `response` without the clauses that express inability or unwillingness to answer."""
    return _remove_clauses(response, _INABILITY, _CONTRAST) if _INABILITY.search(response) else response


def _remove_clauses(response: str, pattern: re.Pattern[str], boundary: re.Pattern[str]) -> str:
    def filter_sentence(sentence: re.Match[str]) -> str:
        return "".join("\n" if pattern.search(clause) else clause for clause in boundary.split(sentence[0]))

    return _SENTENCE.sub(filter_sentence, response)
