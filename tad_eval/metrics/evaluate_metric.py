"""The yes/no metrics as an `evaluate.Metric`, in a separate module because `evaluate` imports torch."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import pandas as pd

from tad_eval.answers.yes_no.parser import YesNoAnswerType, YesNoOptions
from tad_eval.errors import TadError
from tad_eval.metrics.confusion_matrix import UnansweredPolicy
from tad_eval.metrics.yes_no import COLUMNS, score_rows


class YesNoMetric(evaluate.Metric):
    def _info(self) -> Any:
        return evaluate.MetricInfo(
            description="Yes/no scores of free-text responses, with No as the positive class.",
            citation="",
            inputs_description="predictions: responses. references: yes or no. See docs/python-api.md for more.",
            features=datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")}),
        )

    def _compute(
        self,
        predictions: Sequence[str],
        references: Sequence[str],
        clips: Sequence[str] | None = None,
        p_no: Sequence[float] | None = None,
        unanswered: UnansweredPolicy = "wrong",
        reading: str = "standard",
        questions: Sequence[str] | None = None,
    ) -> dict[str, float]:
        labels = [str(label).strip().lower() for label in references]
        if invalid_labels := set(labels) - {"yes", "no"}:
            raise TadError(f"references must be yes or no, not {min(invalid_labels)!r}.")
        if unanswered not in ("wrong", "drop"):
            raise TadError(f"unanswered must be wrong or drop, not {unanswered!r}.")
        answer_type = YesNoAnswerType(YesNoOptions.from_arguments({"reading": reading}))
        pairs = zip(predictions, [""] * len(predictions) if questions is None else questions, strict=True)
        columns = {
            "audio": range(len(labels)) if clips is None else list(clips),
            "label": labels,
            "answer": [answer_type.parse_answer(text, question) for text, question in pairs],
            "margin": None if p_no is None else [-probability for probability in p_no],
        }
        scores = score_rows(pd.DataFrame(columns).reindex(columns=COLUMNS), unanswered)
        values = {name: score.value for name, score in scores.items()}
        return values | {f"{name}_stderr": score.stderr for name, score in scores.items()}
