"""Parses the options and answers of multiple-choice questions, and rotates the options."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tad_eval import fingerprints, limits
from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.benchmarks.loaders.tables import parse_list, validate_row_count
from tad_eval.benchmarks.questions import (
    AnswerFormat,
    Benchmark,
    GetLocation,
    Question,
    find_question_error,
    normalize_entry_id,
    raise_row_errors,
)
from tad_eval.errors import TadError

# "(A) dog", "A) dog", "A. dog", "A: dog"
_LETTERED_OPTION = re.compile(r"(?is)(?:\((?P<bracketed>[a-z]{1,2})\)\s*|(?P<bare>[a-z]{1,2})[.):]\s+)(?P<text>.*)")
_LETTER = re.compile(r"\(?([a-z]{1,2})[.)]?", re.IGNORECASE)
# In order of precedence.
_SEPARATORS = ("|", "\n", ";", ",")
_ANSWER_FORMAT_HINT = "Set --metadata answer_format to text, letter, index or number"


def split_inline_options(text: str) -> tuple[str, list[str]]:
    """Split "Which? (a) dog (b) cat" into the question and its options, of which there are none without "(a)"."""
    parts = [text]
    for letter in get_option_letters(limits.MAX_OPTION_COUNT):
        split = re.split(rf"(?:^|\s)\({letter}\)\s", parts[-1], maxsplit=1, flags=re.IGNORECASE)
        if len(split) == 1:
            break
        parts[-1:] = split
    return parts[0], parts[1:]


def split_question(text: str) -> tuple[str, list[str]]:
    """Split a question from the options that end it: "(a) dog (b) cat", or lines such as "A. dog"."""
    lines = text.strip().splitlines()
    lettered = [_split_letter(line.strip()) for line in lines]
    for start in range(1, len(lines) - 1):
        if tuple(letter for letter, _ in lettered[start:]) == get_option_letters(len(lines) - start):
            return "\n".join(lines[:start]).strip(), [option for _, option in lettered[start:]]
    question, options = split_inline_options(text)
    # A marker inside an option means that a letter was skipped, and a line break that other text follows.
    if any(re.search(r"\s\([a-z]\)\s|\n", option.strip(), re.IGNORECASE) for option in options):
        return text, []
    return question.strip(), [option.strip().rstrip("|;,") for option in options]


def parse_options(cell: Any, keep_blanks: bool) -> tuple[str, ...]:
    """Return the options in `cell` without their letters. Raises ValueError on a malformed list."""
    cell = parse_list(cell)
    if isinstance(cell, str):
        prefix, inline_options = split_inline_options(cell)
        separator = next((candidate for candidate in _SEPARATORS if candidate in cell), "|")
        is_inline = len(inline_options) > 1 and not prefix
        cell = [option.strip().rstrip("|;,") for option in inline_options] if is_inline else cell.split(separator)
    if not isinstance(cell, list | tuple):
        raise ValueError(cell)
    options = ["" if option is None else str(option).replace("\xa0", " ").strip() for option in cell]
    while not keep_blanks and options[-1:] == [""]:
        options.pop()
    lettered = [_split_letter(option) for option in options]
    if options and [letter for letter, _ in lettered] == list(get_option_letters(len(options))):
        return tuple(text for _, text in lettered)
    return tuple(options)


def _split_letter(text: str) -> tuple[str | None, str]:
    match = _LETTERED_OPTION.fullmatch(text)
    return ((match["bracketed"] or match["bare"]).upper(), match["text"]) if match else (None, text)


def normalize_option(text: object) -> str:
    words = unicodedata.normalize("NFKC", str(text)).replace("’", "'").casefold().split()
    return normalize_entry_id(" ".join(words).rstrip("."))


def _resolve_text(answer: str, options: Sequence[str]) -> int | None:
    if answer in options:
        return options.index(answer)
    normalized = list(map(normalize_option, options))
    if answer and normalize_option(answer) in normalized:
        return normalized.index(normalize_option(answer))
    letter, text = _split_letter(answer)
    index = resolve_letter(letter or "", options)
    return index if index is not None and normalized[index] == normalize_option(text) else None


def resolve_letter(answer: str, options: Sequence[str]) -> int | None:
    match = _LETTER.fullmatch(answer)
    letters = get_option_letters(len(options))
    return letters.index(match[1].upper()) if match and match[1].upper() in letters else None


def _resolve_number(answer: str, options: Sequence[str], start: int) -> int | None:
    digits = normalize_entry_id(answer)
    return int(digits) - start if digits.isdecimal() and 0 <= int(digits) - start < len(options) else None


_RESOLVERS: dict[AnswerFormat, Callable[[str, Sequence[str]], int | None]] = {
    "text": _resolve_text,
    "letter": resolve_letter,
    "index": partial(_resolve_number, start=0),
    "number": partial(_resolve_number, start=1),
}


def _resolve_answers(
    answers: list[str], options: list[tuple[str, ...]], are_integers: bool, source: str
) -> list[int | None]:
    """Return each answer's option index. The whole table has one format, which resolves ambiguous rows.

    `are_integers` means that the answers have an integer type, which lm-eval defines as 0-based indices.
    """
    by_text, by_letter, by_index, by_number = (list(map(resolve, answers, options)) for resolve in _RESOLVERS.values())
    has_zero = "0" in map(normalize_entry_id, answers)
    if None not in by_text:
        if None not in by_index and by_index != by_text and (are_integers or has_zero):
            raise TadError(f"{source}: the answers may be the options' text or indices from 0. {_ANSWER_FORMAT_HINT}.")
        return by_text
    if None not in by_letter:
        return by_letter
    # One typo among answers that are numeric option texts must not turn all the others into indices.
    is_mostly_text = by_text.count(None) <= len(answers) / 2
    if are_integers:
        has_numeric_options = all(normalize_entry_id(option).isdecimal() for row in options for option in row)
        return by_text if is_mostly_text and has_numeric_options and not has_zero else by_index
    if not is_mostly_text and (valid := [indices for indices in (by_index, by_number) if None not in indices]):
        if len(valid) > 1:
            raise TadError(f"{source}: the answers may be 0-based or 1-based indices. {_ANSWER_FORMAT_HINT}.")
        return valid[0]
    candidates = ({text, letter} - {None} for text, letter in zip(by_text, by_letter, strict=True))
    return [indices.pop() if len(indices) == 1 else None for indices in candidates]


def _find_containing_option(answer: str, options: Sequence[str]) -> int | None:
    """Return the index of the option that contains the words of `answer`, if exactly one does."""
    words = f" {normalize_option(answer)} "
    indices = [index for index, option in enumerate(options) if words in f" {normalize_option(option)} "]
    return indices[0] if len(indices) == 1 else None


def add_choices(
    questions: Sequence[Question],
    cells: Sequence[Any],
    source: str,
    get_location: GetLocation,
    are_integers: bool = False,
    is_published: bool = False,
    answer_format: AnswerFormat | None = None,
) -> list[Question]:
    """Set `choices` from `cells`, and `label` to the correct option's letter. Raises one error for all invalid rows.

    With `is_published`, blank options and rows without a correct option are kept, since published scores include them.
    """
    options = []
    for cell in cells:
        try:
            options.append(parse_options(cell, keep_blanks=is_published))
        except ValueError:
            options.append(())
    answers = ["" if row.label is None else str(row.label).strip() for row in questions]
    if answer_format:
        indices = list(map(_RESOLVERS[answer_format], answers, options))
    else:
        indices = _resolve_answers(answers, options, are_integers, source)

    errors = []
    labeled = []
    for row, choices, answer, index in zip(questions, options, answers, indices, strict=True):
        letters = get_option_letters(len(choices))
        if message := find_question_error(row) or _find_options_error(choices, is_published):
            errors.append((row, message))
        elif index is not None:
            labeled.append(row._replace(label=letters[index], choices=choices, target=choices[index]))
        elif is_published:
            index = _find_containing_option(answer, choices)
            labeled.append(row._replace(label="" if index is None else letters[index], choices=choices, target=answer))
        else:
            message = f"has the answer {answer[:40]!r}, which matches none of {' | '.join(choices):.80}"
            errors.append((row, f"{message} (see answer_format)" if answer.isdecimal() else message))
    raise_row_errors(errors, source, get_location)
    return labeled


def _find_options_error(choices: Sequence[str], is_published: bool) -> str | None:
    if len(choices) < 2:
        return "needs two or more choices, such as dog|rain or a JSON list"
    if len(choices) > limits.MAX_OPTION_COUNT or max(map(len, choices)) > limits.MAX_QUESTION_CHARACTERS:
        return f"exceeds {limits.MAX_OPTION_COUNT:,} choices or {limits.MAX_QUESTION_CHARACTERS:,} characters a choice"
    return "has a blank choice" if "" in choices and not is_published else None


def normalize_groups(cells: Sequence[Sequence[Any]]) -> list[tuple[str, ...]]:
    """Return each row's breakdown values. "Music" and "music." get the column's first spelling, and blank is "none"."""
    spellings: dict[tuple[int, str], str] = {}

    def get_spelling(column_index: int, cell: Any) -> str:
        text = "none" if cell in (None, "") else str(cell)
        return spellings.setdefault((column_index, normalize_option(text)), text)

    return [tuple(get_spelling(*item) for item in enumerate(row)) for row in cells]


def rotate_options(benchmark: Benchmark) -> Benchmark:
    """Repeat each question with every cyclic rotation of its options, starting with the original order."""
    validate_row_count(sum(len(row.choices or ()) for row in benchmark.questions), "The question set with rotate=true")
    questions: list[Question] = []
    entry_ids = []
    for row, entry_id in zip(benchmark.questions, benchmark.list_entry_ids(), strict=True):
        assert row.choices is not None
        letters = get_option_letters(len(row.choices))
        for rotation in range(len(letters)):
            label = letters[letters.index(row.label) - rotation] if row.label else ""
            choices = (*row.choices[rotation:], *row.choices[:rotation])
            questions.append(row._replace(id=len(questions), label=label, choices=choices, rotation=rotation))
            entry_ids.append(f"{entry_id}/{rotation}" if rotation else entry_id)
    pairs = zip(benchmark.rows or (), benchmark.questions, strict=False)
    rows = [row for row, question in pairs for _ in question.choices or ()]
    return dataclasses.replace(benchmark, questions=questions, entry_ids=entry_ids, rows=rows or None, targets=None)


def compute_content_hash(questions: Sequence[Question]) -> str:
    """Return the hash that identifies a release. It is independent of the row order and the clip names."""
    return fingerprints.hash_json(sorted([row.question, row.choices, row.target] for row in questions))[:12]
