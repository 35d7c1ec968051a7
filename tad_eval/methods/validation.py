"""Runs a method on random logits, to find out what its scores depend on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tad_eval.errors import TadError
from tad_eval.methods.base import Method
from tad_eval.methods.equations import TokenSets
from tad_eval.methods.evidence import compute_finite_margin
from tad_eval.methods.step import ModelShape, Step, compact_token_sets, create_step

_BATCH_SIZE = 256
_VOCAB_SIZE = 40


def needs_only_answer_logits(method: Method) -> bool:
    """Return whether the answers' log-probabilities, all that servers, functions and `tune` have, give its margins."""
    if method.engine_features:
        return False
    generator = torch.Generator().manual_seed(0)
    token_sets = {"yes": torch.tensor([7, 3, 20]), "no": torch.tensor([11, 30])}
    reference_names = [reference.name for reference in method.resolved_references]
    # From nearly uniform distributions to very peaked ones.
    scales = torch.logspace(-1, 1, _BATCH_SIZE)[:, None]
    logits = scales * torch.randn(1 + len(reference_names), _BATCH_SIZE, _VOCAB_SIZE, generator=generator)
    answer_logprobs = logits.log_softmax(dim=-1)[..., torch.cat(list(token_sets.values()))]
    full_step = create_step(logits, reference_names, 0, token_sets)
    compact_step = create_step(answer_logprobs, reference_names, 0, compact_token_sets(token_sets))
    try:
        expected = compute_finite_margin(method.compute_final_scores(full_step), full_step.tokens)
        actual = compute_finite_margin(method.compute_final_scores(compact_step), compact_step.tokens)
    except TadError as error:
        if isinstance(error.__cause__, IndexError):  # it indexes a real vocabulary
            return False
        raise
    return torch.allclose(expected, actual, atol=1e-2, rtol=1e-3, equal_nan=True)


def validate_batch_invariance(method: Method, token_sets: TokenSets, vocab_size: int, model: ModelShape) -> None:
    """Raise TadError if a row's scores depend on the other rows, as after a mean or maximum over the whole batch."""
    reference_names = [reference.name for reference in method.resolved_references]
    layers = method.resolve_layers(method.select_logit_layers, model) if method.has_layer_logits else ()

    def compute_scores(logits: Tensor) -> Tensor:
        """`logits` has those of the audio, of each reference, of the temporary branch and of each layer."""
        declared: dict[str, Any] = {"state": {}}
        results = []
        for step_number in (0, 1):
            branch_logits, *layer_logits = logits[1 + len(reference_names) :].clone()
            token_ids = logits[0].argmax(dim=1, keepdim=True)[:, :step_number]
            declared |= {
                "branch": branch_logits,
                "layers": dict(zip(layers, layer_logits, strict=True)),
                "token_ids": token_ids,
            }
            step: Step = replace(create_step(logits, reference_names, step_number, token_sets), declared=declared)
            results.append(method.compute_final_scores(step).log_softmax(dim=1))
            if method.branch_text:
                results.append(method.compute_branch_mask(step)[:, None])
        return torch.cat(results, dim=1)

    def compute_attention_scores(scores: Tensor) -> Tensor:
        layer = method.resolve_layers(method.select_attention_layers, model)[0]
        return method.compute_attention_scores(scores.transpose(0, 1).clone(), layer)

    has_row_dependence = method.changes_scores and _depends_on_other_rows(
        compute_scores, 2 + len(reference_names) + len(layers), vocab_size
    )
    if has_row_dependence or (method.has_attention_edit and _depends_on_other_rows(compute_attention_scores, 4, 50)):
        raise TadError(
            f"The method {method.label} gives a question scores that depend on the other questions in its batch. "
            "Take each mean, maximum or softmax along the last dimension, as in mean(dim=-1, keepdim=True)."
        )


def _depends_on_other_rows(function: Callable[[Tensor], Tensor], leading_size: int, column_count: int) -> bool:
    """`function` maps [leading_size, rows, column_count] to [rows, ...]."""
    values = torch.randn(leading_size, 3, column_count, generator=torch.Generator().manual_seed(0))
    # Row 0 is the same, and the other rows differ.
    perturbed_values = torch.cat([values[:, :1], 5 * values[:, 1:].flip(-1) + 3], dim=1)
    first_rows = []
    for batch in (values, perturbed_values):
        try:
            with torch.random.fork_rng(devices=[]):  # a method that samples gets the same random numbers twice
                first_rows.append(function(batch)[0])
        except TadError:  # it may need the model's device; a real error is raised again at the first step
            return False
    return not torch.allclose(first_rows[0], first_rows[1], atol=1e-3, equal_nan=True)
