"""The `AnswerType` interface, and the names of the answer types."""

from typing import Any, Protocol

from tad_eval.answers.yes_no.parser import YesNoAnswerType, YesNoOptions
from tad_eval.errors import TadError

# A task has one of the first four answer types. A backend decodes all but YES_NO as FREE_TEXT: the whole response
# counts, so there is no early stopping, and the task parses it.
YES_NO = "yes_no"
MULTIPLE_CHOICE = "choice"
CAPTION = "caption"
OPEN = "open"
FREE_TEXT = "free_text"


class AnswerType(Protocol):
    # An answer can become final only within about this many tokens after an answer word.
    max_word_bytes: int

    def parse_answer(self, text: str, question: str = "", is_truncated: bool = False) -> str | None:
        """Return the answer to `question` in the response `text`, or None. See `YesNoAnswerType.parse_answer`."""

    def is_answer_final(self, text: str) -> bool:
        """Return whether no continuation of `text` can change the result of `parse_answer`."""

    def contains_answer_word(self, text: str) -> bool:
        """Prefilter for `is_answer_final`: if False for a response's suffix, its answer has not just become final."""

    def get_surface_forms(self) -> dict[str, list[str]]:
        """Map each answer to the strings with which a response that gives it may start."""


class FreeTextAnswerType:
    """The answer type without a parser, early stopping or answer tokens."""

    max_word_bytes = 0

    def parse_answer(self, text: str, question: str = "", is_truncated: bool = False) -> None:
        return None

    def is_answer_final(self, text: str) -> bool:
        return False

    def contains_answer_word(self, text: str) -> bool:
        return False

    def get_surface_forms(self) -> dict[str, list[str]]:
        return {}


def create_answer_types(options: YesNoOptions) -> dict[str, AnswerType]:
    """Return the answer types, keyed by the names that requests use."""
    return {YES_NO: YesNoAnswerType(options), FREE_TEXT: FreeTextAnswerType()}


def get_answer_token_ids(answer_type: AnswerType, tokenizer: Any) -> dict[str, list[int]]:
    """Map each answer to its whole-word token ids. A space or a byte fragment could belong to two answers."""
    answer_token_ids = {}
    for answer, forms in answer_type.get_surface_forms().items():
        token_ids = [
            token_id
            for form in forms
            for token_id in tokenizer.encode(form, add_special_tokens=False)
            if tokenizer.decode([token_id]).strip() == form.strip()
        ]
        if not token_ids:
            raise TadError(f"No single token of this tokenizer decodes to {forms[0]!r}. Change {answer}_words.")
        answer_token_ids[answer] = list(dict.fromkeys(token_ids))
    return answer_token_ids
