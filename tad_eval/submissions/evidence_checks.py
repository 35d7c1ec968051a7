"""Checks that a yes/no run's logits, margins and responses are consistent with each other."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from tad_eval.answers.yes_no.parser import YesNoAnswerType, YesNoOptions
from tad_eval.errors import format_first_items
from tad_eval.methods.base import Method
from tad_eval.methods.evidence import compute_finite_margin
from tad_eval.methods.registry import BUILTIN_METHODS
from tad_eval.methods.tad import TAD
from tad_eval.metrics.tuning import load_logged_step
from tad_eval.storage.reader import Run

# Evidence is computed in float32, and rounded to five decimals.
_ABSOLUTE_TOLERANCE = 2e-3
# The fraction of rows in which a model may generate Yes or No as several tokens, whose logits are not logged.
_MAX_MULTI_TOKEN_RATE = 0.001


def find_evidence_errors(run: Run, rows: pd.DataFrame) -> Iterator[str]:
    margins = rows["margin"].to_numpy(float)
    yield from _check_column(rows, "p_no", torch.sigmoid(torch.tensor(-margins)).numpy())
    has_logits = rows["yes_logits_audio"].notna().to_numpy()
    # Only a local model's response is known to be decoded from the logged logits.
    is_local = not run.is_black_box and not run.is_imported
    rows = rows.assign(first_token_answer=_get_first_token_answers(run, rows) if is_local else None)
    has_answer = rows["answer" if run.is_forced_choice else "first_token_answer"].notna().to_numpy()
    yield from _report_rows(rows, "an answer has no logits", has_answer & ~has_logits)
    if run.is_forced_choice:
        is_invalid = has_logits & _is_contradicted(rows["answer"], margins)
        yield from _report_rows(rows, "answer contradicts the sign of margin", is_invalid)
    if has_logits.any():
        yield from _check_logits(run, rows[has_logits])
    else:
        yield from _check_column(rows, "margin", rows["margin_audio"].to_numpy(float))


def _check_logits(run: Run, rows: pd.DataFrame) -> Iterator[str]:
    step = load_logged_step(rows, [run.reference])
    audio_margins = step.margin(step.audio).numpy()
    reference_margins = step.margin(step.references[run.reference]).numpy()
    deltas = audio_margins - reference_margins
    yield from _check_column(rows, "margin_audio", audio_margins)
    yield from _check_column(rows, "margin_silent", reference_margins)
    yield from _check_column(rows, "delta", deltas)
    if method := _create_reproducible_method(run):
        # Within the tolerance of `tau`, rounding may decide the gate either way.
        is_decided = np.abs(deltas - getattr(method, "tau", np.inf)) > _ABSOLUTE_TOLERANCE
        rows = rows[is_decided]
        scores = method.compute_final_scores(step)[is_decided]
        margins = compute_finite_margin(scores, step.tokens).numpy()
        yield from _check_column(rows, "margin", margins, tolerance_scale=1 + getattr(method, "alpha", 0))
        is_gated = method.gate(step).numpy()[is_decided] if isinstance(method, TAD) else False
        yield from _report_rows(rows, "gated does not follow from the logits", rows["gated"].to_numpy(bool) != is_gated)
        top_token_margins = (scores[:, step.tokens["yes"]].amax(1) - scores[:, step.tokens["no"]].amax(1)).numpy()
    else:
        # The logsumexp over an answer's tokens exceeds their maximum by at most log(token count).
        max_pooling_gain = np.log(max(map(len, step.tokens.values())))
        margins = rows["margin"].to_numpy(float)
        top_token_margins = np.sign(margins) * np.maximum(np.abs(margins) - max_pooling_gain, 0)
    if run.protocol.is_sampled:  # any token may be drawn
        return
    is_invalid = _is_contradicted(rows["first_token_answer"], top_token_margins)
    max_count = int(_MAX_MULTI_TOKEN_RATE * len(rows))
    yield from _report_rows(rows, "the response's first token contradicts the logits", is_invalid, max_count)


def _report_rows(rows: pd.DataFrame, message: str, is_invalid: np.ndarray, max_count: int = 0) -> Iterator[str]:
    if is_invalid.sum() > max_count:
        yield f"{message} in {is_invalid.sum():,} rows: ids {format_first_items(rows['id'][is_invalid].tolist())}"


def _check_column(rows: pd.DataFrame, column: str, expected: np.ndarray, tolerance_scale: float = 1) -> Iterator[str]:
    tolerance = tolerance_scale * _ABSOLUTE_TOLERANCE
    is_close = np.isclose(rows[column].to_numpy(float), expected, rtol=1e-5, atol=tolerance, equal_nan=True)
    return _report_rows(rows, f"{column} does not follow from the logged evidence", ~is_close)


def _create_reproducible_method(run: Run) -> Method | None:
    """Return the run's method, if it is built in and needs only the logged logits."""
    method_class = BUILTIN_METHODS.get(run.metadata.method or "")
    method = method_class.from_arguments(run.metadata.to_dict()) if method_class else None
    return method if method and not method.engine_features and not method.plausibility else None


def _get_first_token_answers(run: Run, rows: pd.DataFrame) -> pd.Series:
    """Return "yes" or "no" for each response whose first word is one answer token, and otherwise null."""
    surface_forms = YesNoAnswerType(YesNoOptions.from_arguments(run.metadata.to_dict())).get_surface_forms()
    recorded_tokens = {"yes": run.metadata.yes_tokens, "no": run.metadata.no_tokens}
    answers = {token: answer for answer, forms in surface_forms.items() for token in recorded_tokens[answer] or forms}

    def get_answer(response: str) -> str | None:
        first_word = re.match(r" ?\w+", response)
        # A filter may have removed the first token.
        return answers.get(first_word[0]) if first_word and run.filter_name == "none" else None

    return rows["response"].map(get_answer, na_action="ignore").astype(object)


def _is_contradicted(answers: pd.Series, margins: np.ndarray) -> np.ndarray:
    is_false_yes = (answers == "yes") & (margins < -_ABSOLUTE_TOLERANCE)
    return (is_false_yes | (answers == "no") & (margins > _ABSOLUTE_TOLERANCE)).to_numpy()
