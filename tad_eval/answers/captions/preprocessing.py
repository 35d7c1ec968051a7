"""Reduces a caption to the prose that describes the clip, in which `mentions.py` then searches for sounds.

Structured denials (JSON, tables, lists), refusals, offers of help, quoted speech and similes name sounds without
claiming them, so they are removed here.
"""

import re
from collections.abc import Iterator
from typing import Any

from tad_eval.answers import preamble, refusals
from tad_eval.answers.declarations import find_json_objects
from tad_eval.answers.text import compile_regex

_DETECTED = r"(?:present|heard|audible|detected|detectable|found|observed|identified|applicable|there)"
_STATUS_KEY = re.compile(rf"(?:is_)?{_DETECTED}|count")
# A field's whole value that denies the field's label.
_NEGATIVE_VALUE = compile_regex(
    rf"[\W_]*(?:[✗✘❌×🚫]|(?:n/?a|(?:there \w+ )?none(?: of .*)?|no|nil|null|false|absent|nothing|not {_DETECTED}"
    rf"|0(?:\.0\d*)?%?)"
    rf"(?: {_DETECTED})?(?![\w.]\w| \w|[-–:]\d)).*|\s*(?:[-–—]+|\[\s*\])\s*"
)
_FIELD = compile_regex(
    r"(?P<label>(?:\([^()]{1,80}\)|[^:.;,=]){1,40}?)(?:[*_]*[:=][*_]*| [-–—] )(?P<value>[^.;,]*(?:\.\d+)?)"
)
# A heading, key or lead-in under which everything is denied.
_NEGATIVE_HEADING = compile_regex(
    r"(?:\b(?:not|no|none|absent|negative|missing|without|undetected|excluded|ruled? out|cannot)\b|n['’]t\b)"
    r"(?!.*\b(?:but|only|except|besides|than)\b)"
)
# A heading whose whole content is the one word on the next line: "### Speech\nNone."
_HEADING_WITH_VALUE = compile_regex(
    r"(?m)^([^\n.!?:|]{1,40}):?[*_]*\n+[ *•-]*(?=(?:(?:there \w+ )?none|n/a|not? \w+ed)\b[^\n,]{0,20}$)"
)
# A label that is written as a question: "Speech? No."
_SELF_QUESTION = compile_regex(r"(?<![^.!?\n])((?: ?[\w*-]{1,30}+){1,3}+)\? (?=\w)")
_QUOTED_LINE = compile_regex(r"(?<=:)\s*\n> .*")
_PARENTHESIZED_STATUS = compile_regex(rf" \((none|no|absent|not {_DETECTED})\)")
# Matches "Music, speech: none", but not "Rain: yes, speech: none".
_DENIED_LIST = compile_regex(r"(?<![^.])[^.:]{1,120}, [^.:,]{1,30}: (?:none of|all absent|neither)\b[^.]*")
# The end of a sentence before a label, at which a new line can start: "Present: rain. Absent: wind."
_INLINE_LABEL = compile_regex(r"(?<=[a-z])\. (?=[\w *]{1,30}:)")
_BRACKETED_LABEL = compile_regex(r"(?m)(?:^|(?<= ))\[([a-z][a-z ]{1,30})\]:? ")
# A field whose value denies its label again: "Music: no music is playing".
_REPEATED_LABEL = compile_regex(r"\b(\w+)[*_]*:[*_]* (?=[^.:\n]{0,30}\b(?:no|not|without)\b[^.:\n]{0,30}\b\1\b)")
_LIST_ITEM = compile_regex(r"\s*(?:[-*•+]|\d+[.)])\s")
_UNCHECKED_ITEM = compile_regex(r"[\s*•+-]*(?:\[ \]|[✗✘❌☐])|[^:.,✓✔✅]{1,40}[✗✘❌]\W*$")
_TABLE_RULE = compile_regex(r"[\s|:-]+")
_QUOTATION = compile_regex(
    r""""[^"\n]{1,500}"?|“[^”\n]{1,500}”?|(?<!\w)['‘](?:[^'’\n]|(?<=\w)['’]\w){1,500}+['’](?!\w)|«[^»\n]{1,500}»"""
)
_SPEECH_CUE = compile_regex(
    r"\b(?:say|said|ask|sing|sang|shout|yell|whisper|announc|call|tell|read|repl|exclaim|narrat|speak|chant|recit|state"
    r"|word|lyric|line|phrase|transcri|title|voice|speech|mutter|scream|remark|comment|explain|repeat)\w*"
)
_SPOKEN_FIELD = compile_regex(r"\W*(?:transcri\w+|lyrics|spoken (?:words|text|content))\W*")
# "It sounds like rain" claims rain, and so does "animals like dogs"; "it roars like thunder" does not.
_SIMILE = compile_regex(
    r"(?:(?<!sound )(?<!sounds )(?<!seems )(?<!noises )(?<!animals )(?<!instruments )(?<!sounding )\blike"
    r"|\bas \w+ as(?<!well as)(?<!soon as)|(?<=, )\w+ as(?<!such as)(?= an? \w+[.,])) (?:(?!and\b|while\b|as\b"
    r"|with\b|then\b)[\w'-]+ ?)+"
    r"|\b(?:the way|akin to|with the \w+ of) (?:an?|the) [^,.;\n]*|\b(?:that|which) resembles? [^,.;\n]*"
    r"|\bwhich would\b[^,.;\n]*"
    r"|\b\w+ 0\b(?![.:–-]\d| ?s)"
    r"|\b\w+-(?:like|free)\b|\bnon-?\w+|\bun\w+ed by [^,.;\n]*"
    r"|\b\w+ly speaking(?=,)|\b(?:speaking of|which speaks to)\b"
)
# Sounds that the model searched for are not thereby claimed.
_SEARCH = compile_regex(r"\b(?:check|listen|search|look|scann?)\w* (?:\w+ly )?for\b(?:(?!\bbut\b)[^.;:\n])*")
_QUESTION = compile_regex(r"(?<![^.!?\n])[^.!?\n]*\?")
# A denial also covers the list in parentheses that enumerates it.
_DENIED_PARENTHESES = compile_regex(r"(\b(?:no|not|none|without)\b[\w ]{1,60})\([^()]{1,120}\)")
_MAX_JSON_DEPTH = 8
_LOOKBEHIND_LENGTH = 80


def extract_description(response: str) -> str:
    """Return the part of `response` that describes the clip, as lines of prose."""
    text = preamble.remove_other_turns(preamble.remove_reasoning_blocks(response))
    if refusals.reports_missing_audio(text):
        return ""
    text = _REPEATED_LABEL.sub("", _BRACKETED_LABEL.sub(r"\1: ", text))
    text = _HEADING_WITH_VALUE.sub(r"\1: ", _SELF_QUESTION.sub(r"\1: ", _QUOTED_LINE.sub("", text)))
    lines = _flatten_tables(_INLINE_LABEL.sub("\n", _flatten_json(text)).splitlines())
    text = _QUOTATION.sub(_remove_quoted_speech, "\n".join(_remove_denied_entries(lines)))
    text = refusals.remove_refusals(refusals.remove_courtesies(_QUESTION.sub("", text)))
    return _SIMILE.sub(", ", _SEARCH.sub("", _DENIED_PARENTHESES.sub(r"\1", text)))


def _flatten_json(text: str) -> str:
    """Replace each JSON object in `text` by one "label: value" line for each field."""
    for start, end, fields in reversed(list(find_json_objects(text))):
        text = "\n".join([text[:start], *_format_json_value("", fields, _MAX_JSON_DEPTH), text[end:]])
    return text


def _format_json_value(label: str, value: Any, remaining_depth: int) -> Iterator[str]:
    if remaining_depth == 0 or _NEGATIVE_HEADING.search(label) or value in ([], {}, ""):
        return
    if isinstance(value, list):
        for item in value:
            yield from _format_json_value(label, item, remaining_depth - 1)
    elif isinstance(value, dict):
        # {"sound": "dog", "present": false} denies its other fields, and {"music": {"present": false}} its label.
        if any(_STATUS_KEY.fullmatch(str(key)) and _is_negative(str(item)) for key, item in value.items()):
            return
        yield label
        for key, item in value.items():
            yield from _format_json_value(str(key).replace("_", " "), item, remaining_depth - 1)
    else:
        yield f"{label}: {value}"


def _flatten_tables(lines: list[str]) -> Iterator[str]:
    """Yield `lines`, with each row of a Markdown table as prose. Omit negative rows and columns."""
    header: list[str] = []
    for line, next_line in zip(lines, [*lines[1:], ""], strict=False):
        if "|" not in line:
            header = []
            yield line
        elif not _TABLE_RULE.fullmatch(line):
            cells = [cell.strip() for cell in line.strip().strip("|").split("|")]
            if "|" in next_line and _TABLE_RULE.fullmatch(next_line):
                header = cells
            else:
                yield from _format_table_row(header, cells)


def _format_table_row(header: list[str], cells: list[str]) -> Iterator[str]:
    if header and _is_boolean(cells[0]):  # the sounds are the columns
        yield from (f"{label}: {cell}" for label, cell in zip(header, cells, strict=False))
    elif not header and all(":" in cell for cell in cells):
        yield from cells
    elif not any(_is_negative(cell) for cell in _get_status_cells(cells)):
        labels = header + [""] * len(cells)
        yield from (cell for label, cell in zip(labels, cells, strict=False) if not _NEGATIVE_HEADING.search(label))


def _get_status_cells(cells: list[str]) -> list[str]:
    """Return the cell after the row's label. A first cell that is a row number is not a label."""
    return cells[2:3] if cells[0].rstrip(".").isdigit() else cells[1:2]


def _is_negative(value: str) -> bool:
    return _NEGATIVE_VALUE.fullmatch(value) is not None


def _is_boolean(value: str) -> bool:
    return _is_negative(value) or re.fullmatch(r"(?i)\W*(?:yes|true|present|[✓✔✅])\W*", value) is not None


def _remove_denied_entries(lines: Iterator[str]) -> Iterator[str]:
    """Yield `lines` without fields such as "Speech: none", and without the items that a denial introduces."""
    is_in_denied_list = False
    for line in lines:
        lead_in, colon, value = line.partition(":")
        is_heading = not value.strip(" *_") and bool(colon or re.match(r"\s*(?:#|\*\*.*\*\*\s*$)", line))
        if is_in_denied_list and not is_heading and (_LIST_ITEM.match(line) or not line.strip()):
            continue
        earlier_sentences, _, last_sentence = lead_in.rpartition(". ")
        introduces_denial = _NEGATIVE_HEADING.search(last_sentence) is not None
        is_in_denied_list = is_heading and introduces_denial
        if _UNCHECKED_ITEM.match(line):
            continue
        if colon and _SPOKEN_FIELD.fullmatch(last_sentence):
            yield earlier_sentences
        elif colon and introduces_denial:
            yield f"{lead_in}. {value.partition('. ')[2]}"
        else:
            line = _DENIED_LIST.sub("", _PARENTHESIZED_STATUS.sub(r": \1", line))
            yield _FIELD.sub(_remove_negative_field, line) if re.search(r"[:=]| [-–—] ", line) else line


def _remove_negative_field(field: re.Match[str]) -> str:
    return "." if _is_negative(field["value"]) else field[0]


def _remove_quoted_speech(quotation: re.Match[str]) -> str:
    """Return "." if `quotation` is transcribed speech. Keep any other quotation, such as a whole quoted caption."""
    text = quotation.string
    prefix = re.split(r"[.!?\n]", text[max(0, quotation.start() - _LOOKBEHIND_LENGTH) : quotation.start()])[-1]
    suffix = re.split(r"[.!?\n]", text[quotation.end() : quotation.end() + _LOOKBEHIND_LENGTH])[0]
    return "." if _SPEECH_CUE.search(f"{prefix} {suffix}") else quotation[0]
