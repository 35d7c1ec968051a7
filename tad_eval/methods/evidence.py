"""The first-step evidence of a yes/no question, which every logged sample stores."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tad_eval.errors import TadError
from tad_eval.methods import equations
from tad_eval.methods.base import Method
from tad_eval.methods.equations import TokenSets
from tad_eval.methods.step import Step

EvidenceRows = list[dict[str, Any]]

_DECIMALS = 5
# Replaces the infinite margin of a method that masks one answer, since JSON has no infinity.
_INFINITE_MARGIN = 10_000
_MIN_SCORE = -1e30


def create_branch_evidence(step: Step) -> EvidenceRows:
    """Return each row's evidence. `step` has only the answers' logits, and "silent" is its first reference."""
    silent_logits, *further_logits = step.references.values()
    audio_margin, silent_margin = step.margin(torch.stack([step.audio, silent_logits]))
    columns = {"margin_audio": audio_margin, "margin_silent": silent_margin, "delta": audio_margin - silent_margin}
    for branch, logits in {"audio": step.audio, "silent": silent_logits}.items():
        columns |= {f"{answer}_logits_{branch}": logits[:, token_ids] for answer, token_ids in step.tokens.items()}
    if further_logits:
        columns["further_logits"] = torch.stack(further_logits, dim=1)
    return [dict(zip(columns, row, strict=True)) for row in zip(*map(_round_values, columns.values()), strict=True)]


def compute_finite_margin(scores: Tensor, token_sets: TokenSets) -> Tensor:
    margin = equations.compute_margin(scores.clamp_min(_MIN_SCORE), token_sets)
    return torch.where(margin.abs() > -_MIN_SCORE / 10, margin.sign() * _INFINITE_MARGIN, margin)


def create_method_evidence(
    method: Method, step: Step, margins: Tensor, branch_evidence: Sequence[Mapping[str, Any]]
) -> EvidenceRows:
    """Return `branch_evidence` with the method's final `margins`, from `compute_finite_margin`."""
    if margins.isnan().any():
        raise create_invalid_scores_error(method)
    gates = [False] * len(margins)
    if type(method).gate is not Method.gate:
        gates = method.call_checked(method.gate, step, shape=margins.shape).bool().tolist()
    rows = zip(branch_evidence, equations.compute_p_no(margins).tolist(), gates, _round_values(margins), strict=True)
    return [{**evidence, "p_no": p_no, "gated": gated, "margin": margin} for evidence, p_no, gated, margin in rows]


def create_forced_choice_evidence(method: Method, step: Step) -> EvidenceRows:
    margins = compute_finite_margin(method.compute_final_scores(step), step.tokens)
    return create_method_evidence(method, step, margins, create_branch_evidence(step))


def create_invalid_scores_error(method: Method) -> TadError:
    return TadError(f"The method {method.label} gave scores that are NaN or infinite, or that forbid every token.")


def _round_values(values: Tensor) -> list[Any]:
    return torch.round(values.double(), decimals=_DECIMALS).tolist()
