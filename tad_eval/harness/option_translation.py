"""Translates responses to reordered options into the benchmark's order, against which reports and `verify` parse."""

from collections.abc import Mapping
from pathlib import Path

from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.benchmarks.loaders.choices import resolve_letter
from tad_eval.benchmarks.loaders.option_order import translate_letters
from tad_eval.benchmarks.loaders.responses import ImportedResponse
from tad_eval.benchmarks.questions import Question
from tad_eval.errors import TadError, format_first_items
from tad_eval.harness.scored_task import ScoredTask


def translate_responses(task: ScoredTask, id_to_row: Mapping[int, ImportedResponse], file: Path) -> dict[int, str]:
    """Return the text to store for each question id. It is the response itself unless the options were reordered."""
    if not any(row.option_order for row in id_to_row.values()):
        return {question_id: row.response for question_id, row in id_to_row.items()}
    pairs = [(question, id_to_row[question.id]) for question in task.benchmark.questions if question.id in id_to_row]
    # If options are musical notes, "D" may be a letter or an option's text. The other rows show which was requested.
    responses = [(row.response, question.choices or ()) for question, row in pairs if row.response]
    are_letters = all(resolve_letter(*response) is not None for response in responses)
    are_texts = all(text in choices for text, choices in responses)
    translate = _translate_letter if are_letters and not are_texts else _translate_text
    texts = {}
    failed_locations = []
    for question, row in pairs:
        if (text := translate(task, question, row)) is None:
            failed_locations.append(row.location)
        else:
            texts[question.id] = text
    if failed_locations:
        raise TadError(
            f"{file.name} orders the options differently from the benchmark, and {len(failed_locations):,} responses "
            f"cannot be translated to the benchmark's letters: {format_first_items(failed_locations)}. "
            "Replace each with the text of the option that it chooses."
        )
    return texts


def _parse_response(
    task: ScoredTask, question: Question, text: str, choices: tuple[str, ...]
) -> tuple[str | None, bool | None]:
    """Return the text of the chosen option, and the result of the official rule."""
    evidence = task.scorer.parse_response(question._asdict() | {"choices": choices}, text)
    chosen_text = choices[get_option_letters(len(choices)).index(evidence["answer"])] if evidence["answer"] else None
    return chosen_text, evidence.get("passes_word_rule", evidence.get("passes_official_rule"))


def _translate_letter(task: ScoredTask, question: Question, row: ImportedResponse) -> str | None:
    choices = question.choices or ()
    if (position := resolve_letter(row.response, choices)) is None:  # an empty response
        return row.response
    index = row.option_order[position] if row.option_order else position
    letter = get_option_letters(len(choices))[index]
    candidates = letter, f"({letter})", f"({letter}) {choices[index]}"
    return next(
        (text for text in candidates if _parse_response(task, question, text, choices)[0] == choices[index]), None
    )


def _translate_text(task: ScoredTask, question: Question, row: ImportedResponse) -> str | None:
    """Return the least changed text that scores in the benchmark's order as the response does in the file's."""
    choices = question.choices or ()
    if row.option_order is None:
        return row.response
    expected = _parse_response(task, question, row.response, tuple(choices[index] for index in row.option_order))
    candidates = translate_letters(row.response, row.option_order)
    return next((text for text in candidates if _parse_response(task, question, text, choices) == expected), None)
