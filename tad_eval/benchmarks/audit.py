"""Statistics of a question set's labels, which require no model."""

from collections.abc import Sequence

import pandas as pd

from tad_eval.benchmarks.answer_handlers import ANSWER_HANDLERS
from tad_eval.benchmarks.questions import Question


def audit_questions(questions: Sequence[Question]) -> dict[str, str]:
    """Return the formatted statistics, keyed by their headings."""
    rows = pd.DataFrame(questions)
    counts = {"Rows": f"{len(rows):,}", "Clips": f"{rows['audio'].nunique():,}"}
    return counts | ANSWER_HANDLERS[questions[0].answer_type].audit_labels(rows)
