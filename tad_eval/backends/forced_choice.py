"""Applies a method to the answers' first-step logits alone, so that its response is one of the answers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch

from tad_eval.answers.base import AnswerType
from tad_eval.answers.multiple_choice.letters import format_option, get_option_letters
from tad_eval.engine.request import Request, RequestOutputs, Response
from tad_eval.methods import equations
from tad_eval.methods.base import Method
from tad_eval.methods.evidence import create_forced_choice_evidence, create_invalid_scores_error
from tad_eval.methods.step import Step, compact_token_sets, create_step

# Each answer's logits, one for each of its surface forms. Log-probabilities are equivalent.
AnswerLogits = Mapping[str, Sequence[float]]


class ForcedChoicePrompt(NamedTuple):
    """A prompt whose response starts with an answer. `surface_forms` is empty for free text."""

    text: str
    surface_forms: dict[str, list[str]]


class UnscoredOutput(NamedTuple):
    request: Request
    method: Method
    # A response that needs no scoring, or else the logits of the clip and of each of the method's references.
    result: Response | list[AnswerLogits]


def create_forced_choice_prompt(request: Request, answer_types: Mapping[str, AnswerType]) -> ForcedChoicePrompt:
    if not request.choices:
        return ForcedChoicePrompt(request.prompt, answer_types[request.answer_type].get_surface_forms())
    letters = get_option_letters(len(request.choices))
    option_lines = "".join(f"\n{letter}. {choice}" for letter, choice in zip(letters, request.choices, strict=True))
    text = f"{request.prompt}\n\nReply with one letter only, that of your option:{option_lines}"
    surface_forms = {letter: [letter, f" {letter}", letter.lower(), f" {letter.lower()}"] for letter in letters}
    return ForcedChoicePrompt(text, surface_forms)


def score_outputs(unscored_outputs: Iterable[UnscoredOutput]) -> RequestOutputs:
    """Return the response of each of `unscored_outputs`. A pure method scores its yes/no questions in batches."""
    outputs: RequestOutputs = []
    batches: dict[tuple[Method, tuple[int, ...]], dict[Request, list[AnswerLogits]]] = defaultdict(dict)
    for request, method, result in unscored_outputs:
        if isinstance(result, Response):
            outputs.append((request, method, result))
        elif request.choices:
            outputs.append((request, method, _choose_option(request, method, result)))
        elif method.is_pure:
            batches[method, tuple(map(len, result[0].values()))][request] = result
        else:
            outputs += _choose_yes_or_no(method, {request: result})
    for (method, _), batch in batches.items():
        outputs += _choose_yes_or_no(method, batch)
    return outputs


def _choose_option(request: Request, method: Method, branches: list[AnswerLogits]) -> Response:
    # As on a local model, `step.tokens` is empty for multiple choice.
    (scores,) = method.compute_final_scores(_create_first_step(method, [branches], {}))
    token_sets = compact_token_sets(branches[0])
    option_scores = torch.stack([equations.pool_logits(scores, token_ids) for token_ids in token_sets.values()])
    if not option_scores.max().isfinite():
        raise create_invalid_scores_error(method)
    text = format_option(request.choices, int(option_scores.argmax()), request.requires_letter)
    return Response(text, {"answer": None})


def _choose_yes_or_no(method: Method, batch: Mapping[Request, list[AnswerLogits]]) -> RequestOutputs:
    """Every branch of `batch` has the same number of logits for each answer."""
    rows = list(batch.values())
    step = _create_first_step(method, rows, compact_token_sets(rows[0][0]))
    outputs: RequestOutputs = []
    for request, evidence in zip(batch, create_forced_choice_evidence(method, step), strict=True):
        answer = "yes" if evidence["margin"] > 0 else "no"
        outputs.append((request, method, Response(answer.title(), {"answer": answer} | evidence)))
    return outputs


def _create_first_step(method: Method, rows: Sequence[list[AnswerLogits]], token_sets: equations.TokenSets) -> Step:
    values = [[list(chain.from_iterable(branch.values())) for branch in branches] for branches in rows]
    logits_by_branch = torch.tensor(values, dtype=torch.float32).transpose(0, 1).contiguous()
    return create_step(logits_by_branch, [reference.name for reference in method.resolved_references], 0, token_sets)
