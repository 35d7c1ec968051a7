"""What a task asks its judge, and the evidence that a judgment gives."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from tad_eval import fingerprints
from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.answers.preamble import remove_reasoning_blocks
from tad_eval.backends.judge.verdicts import JudgeRequest, quote_response
from tad_eval.benchmarks.loaders.fields import Record, RowAccessor
from tad_eval.errors import TadError
from tad_eval.metrics.multiple_choice import is_correct
from tad_eval.paths import TEMPLATES_DIRECTORY

_DEFAULT_VERDICTS = {"correct": 1, "incorrect": 0}
_NO_ANSWER = "neither"


class Rubric(Protocol):
    # The hash of all that it adds to a judge's prompts.
    fingerprint: str

    def create_request(self, doc: Record, text: str, evidence: Record) -> JudgeRequest | None:
        """Return None if the response `text` needs no judgment."""

    def create_evidence(self, doc: Record, verdict: str | None) -> dict[str, Any]:
        """Return the evidence fields that `verdict` sets. It is None if the judge's reply is unreadable."""

    def get_default_evidence(self) -> dict[str, Any]:
        """Return the evidence fields of a response that needs no judgment."""


class ScoringRubric:
    """Scores the response to an open question, by the task keys `rubric` and `verdicts`."""

    def __init__(self, config: Mapping[str, Any], rows: Mapping[int, Record]) -> None:
        """`rows` has each question's template variables, by its id."""
        task_name = config["task"]
        if not config.get("rubric") and not all(row["target"] for row in rows.values()):
            raise TadError(f"{task_name} needs doc_to_target for the default rubric, or a rubric of its own.")
        if config.get("verdicts") and not config.get("rubric"):
            raise TadError(f"{task_name}: verdicts needs a rubric that explains them.")
        self.source = _read_rubric(config)
        self.verdicts = _parse_verdicts(task_name, config.get("verdicts") or _DEFAULT_VERDICTS)
        self._rows = rows
        self._template = RowAccessor("rubric", self.source, ())
        # Rendering every row now finds a missing column before the model runs.
        prompts = [self._template({**row, "response": '""'}) for row in rows.values()]
        if self._template({**next(iter(rows.values())), "response": '"text"'}) == prompts[0]:
            raise TadError(f"{task_name}: the rubric does not show the response. Add {{{{ response }}}}.")
        self.fingerprint = fingerprints.hash_json([self.source, list(self.verdicts.items()), prompts])

    def create_request(self, doc: Record, text: str, evidence: Record) -> JudgeRequest:
        response = quote_response(remove_reasoning_blocks(text).strip())
        return JudgeRequest(self._template({**self._rows[doc["id"]], "response": response}), tuple(self.verdicts))

    def create_evidence(self, doc: Record, verdict: str | None) -> dict[str, Any]:
        return {"judge_score": None if verdict is None else self.verdicts[verdict]}

    def get_default_evidence(self) -> dict[str, Any]:
        return {}


class ParsingRubric:
    """Asks which answer a yes/no or multiple-choice response gives. The judge never sees the label."""

    def __init__(self) -> None:
        source = _read_builtin_rubric("answer")
        self.fingerprint = fingerprints.hash_json(source)
        self._template = RowAccessor("rubric", source, ())

    def create_request(self, doc: Record, text: str, evidence: Record) -> JudgeRequest | None:
        """A response that is empty, or that the length limit ended before an answer, stays unanswered."""
        response = remove_reasoning_blocks(text).strip()
        if evidence["answer"] is not None or evidence.get("truncated") or not response:
            return None
        choices = doc.get("choices") or ()
        letters = get_option_letters(len(choices))
        options = list(zip(letters, choices, strict=True))
        prompt = self._template({"question": doc["question"], "options": options, "response": quote_response(response)})
        return JudgeRequest(prompt, (*(letters or ("yes", "no")), _NO_ANSWER))

    def create_evidence(self, doc: Record, verdict: str | None) -> dict[str, Any]:
        answer = None if verdict == _NO_ANSWER else verdict
        evidence = {"answer": answer, "judged": 1.0}
        return evidence | {"right": is_correct(doc["choices"], doc["label"], answer)} if "choices" in doc else evidence

    def get_default_evidence(self) -> dict[str, Any]:
        return {"judged": 0.0, "judge_unreadable": 0.0}


def _read_builtin_rubric(name: str) -> str:
    return (TEMPLATES_DIRECTORY / "judge" / f"{name}.jinja").read_text(encoding="utf-8").strip()


def _read_rubric(config: Mapping[str, Any]) -> str:
    """The key `rubric` is a template, or the path of a .jinja file from the task file's directory."""
    rubric = config.get("rubric")
    if not rubric:
        return _read_builtin_rubric("reference")
    if not rubric.endswith(".jinja"):
        return rubric.strip()
    file = Path((config.get("metadata") or {}).get("config_source", "")).parent / rubric
    try:
        return file.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise TadError(f"{config['task']}: cannot read rubric={rubric!r}: {error}") from error


def _parse_verdicts(task_name: str, verdicts: Any) -> dict[str, float]:
    """YAML reads the keys `yes` and `no` as booleans."""
    items = verdicts.items() if isinstance(verdicts, Mapping) else ()
    scores = {("yes" if key else "no") if isinstance(key, bool) else str(key).strip(): score for key, score in items}
    are_numbers = all(type(score) in (int, float) and math.isfinite(score) for score in scores.values())
    are_distinct = len({name.lower() for name in scores if name}) == len(items)
    if len(scores) < 2 or not are_numbers or not are_distinct:
        raise TadError(
            f"{task_name}: verdicts must give a number for each of at least two distinct verdicts, as in "
            f"{{correct: 1, incorrect: 0}}, but is {verdicts!r:.80}."
        )
    return {name: float(score) for name, score in scores.items()}
