"""The functions that the task files of MMAU, MMAR, MMSU and SAKURA reference."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from tad_eval.audio.clip import Clip
from tad_eval.audio.directories import search_clips
from tad_eval.benchmarks.loaders.archives import extract_archive
from tad_eval.benchmarks.loaders.choices import parse_options, split_inline_options

_MMAR_ARCHIVE = "BoJack/MMAR/mmar-audio.tar.gz"


def mmau_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """The Hub's copy stores the id and the breakdowns in a JSON string. The original release names clips by id."""
    attributes = json.loads(row["other_attributes"])
    return {
        **{name: attributes[name] for name in ("id", "task", "difficulty", "sub-category")},
        "audio": {**row["context"], "path": f"{attributes['id']}.wav"},
    }


def mmar_clips(names: Collection[str]) -> dict[str, Clip]:
    return search_clips(extract_archive(_MMAR_ARCHIVE), names, is_published=True)


def read_mmsu_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the options from their four columns. A question with fewer options leaves the last columns blank."""
    return {"choices": list(parse_options([row[f"choice_{letter}"] for letter in "abcd"], keep_blanks=False))}


def sakura_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Split `instruction` into the question and its options. The prompt template `sakura` joins them again."""
    question, choices = split_inline_options(row["instruction"])
    return {"question": question, "choices": choices, "audio": {**row["audio"], "path": row["file"]}}
