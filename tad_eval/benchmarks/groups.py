"""Applies the task key `group_by`, which assigns each question to a group that is scored as a whole."""

import dataclasses
from collections import Counter
from typing import Any

from tad_eval.benchmarks.loaders.fields import RowAccessor
from tad_eval.benchmarks.questions import Benchmark
from tad_eval.errors import TadError


def assign_groups(benchmark: Benchmark, group_by: Any) -> Benchmark:
    """`group_by` is a column, a template or a function of the row, or a list of them. `audio` is the clip's name."""
    source_rows = benchmark.rows or [{}] * len(benchmark.questions)
    rows = [
        {**question._asdict(), **source_row, "audio": question.audio}
        for question, source_row in zip(benchmark.questions, source_rows, strict=True)
    ]
    definitions = group_by if isinstance(group_by, list) else [group_by]
    accessors = [RowAccessor("group_by", definition, rows[0]) for definition in definitions]
    id_by_key: dict[tuple[str, ...], int] = {}
    group_ids = []
    for question, row in zip(benchmark.questions, rows, strict=True):
        values = [accessor(row) for accessor in accessors]
        for value in values:
            if not isinstance(value, str | int | float | tuple) or str(value).strip() in ("", "nan"):
                raise TadError(
                    f"{benchmark.source['name']}: group_by must give text or a number, but gives {value!r:.40} for "
                    f"row {question.id}. To group by clip, use group_by: audio."
                )
        group_ids.append(id_by_key.setdefault(tuple(map(str, values)), len(id_by_key)))
    sizes = Counter(group_ids)
    questions = [
        question._replace(group_id=group_id, group_size=sizes[group_id])
        for question, group_id in zip(benchmark.questions, group_ids, strict=True)
    ]
    return dataclasses.replace(benchmark, questions=questions)
