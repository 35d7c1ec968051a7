"""Parsing sound labels, and correcting question labels with them and the AudioSet ontology."""

import json
import sys

import pandas as pd
import pytest
from support import run_command
from unit_support import DATA, ROOT, needs_shared, read_json_lines

from tad_eval import TadError
from tad_eval.benchmarks import own
from tad_eval.benchmarks.audit import audit_questions
from tad_eval.benchmarks.builder import build_question_sets, read_labels
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.benchmarks.sound_labels import add_implied_sounds


def load_questions(file):
    return own.load(TaskOptions.from_arguments({"questions": file}), False).questions


def test_sound_implies_only_ancestors_on_all_paths():
    assert add_implied_sounds(["bird"]) >= {"bird", "animal"} and "bird" not in add_implied_sounds(["animal"])
    assert add_implied_sounds(["rooster"]) >= {"chicken", "fowl", "animal"}
    assert not add_implied_sounds(["hiss"]) & {"cat", "snake", "steam", "animal"}
    assert add_implied_sounds(["my doorbell"]) == {"my doorbell"}


@needs_shared
def test_implications_table_matches_the_script_output():
    derived = run_command(
        sys.executable, ROOT / "tools/derive_implications.py", DATA / "audioset_ontology.json", encoding="utf-8"
    )
    assert derived.stdout == (ROOT / "tad_eval/benchmarks/audioset_implications.tsv").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "cell",
    [
        "bird|sea waves",
        " Bird | Sea_Waves ",
        "BIRD; sea  waves",
        "bird,sea waves",
        "Ｂｉｒｄ, sea waves.",
        '["Bird", "sea waves"]',
        "['bird' 'sea waves']",
        ["Bird", "Sea waves"],
    ],
)
def test_every_list_syntax_gives_the_same_corrected_labels(cell, tmp_path):
    expected_labels = {"Bird ": "yes", "sea waves": "yes", "Animal": "yes", "dog": "no"}
    rows = pd.DataFrame(
        {"audio": "a.wav", "question": f"{sound}?", "answer": "no", "object": sound, "clip_sounds": cell}
        for sound in expected_labels
    )
    rows.to_csv(tmp_path / "q.csv", index=False)
    rows.to_json(tmp_path / "q.jsonl", orient="records", lines=True)
    rows.to_parquet(tmp_path / "q.parquet")
    for file in tmp_path.iterdir():
        assert [row.label_corrected for row in load_questions(file)] == list(expected_labels.values())


@pytest.mark.parametrize(
    "rows",
    [
        ["cat meowing,cat"],
        ["cats,cat"],
        ["meow,cat"],
        ["cat,cat meowing"],
        ["cat meowing,cat", "cat meowing,cat meowing"],
    ],
)
def test_object_name_mismatch_raises_instead_of_correcting_the_label(rows, tmp_path):
    lines = [f"{index}.wav,A cat?,yes,{row}\n" for index, row in enumerate(rows)]
    (tmp_path / "q.csv").write_text("audio,question,answer,object,clip_sounds\n" + "".join(lines))
    with pytest.raises(TadError, match=r"object does not match clip_sounds: line 2 \('"):
        load_questions(tmp_path / "q.csv")


def test_wrong_yes_label_is_corrected(tmp_path):
    rows = "a.wav,A cat?,yes,cat,wind\nb.wav,A cat?,yes,cat,cat\n"
    (tmp_path / "q.csv").write_text("audio,question,answer,object,clip_sounds\n" + rows)
    assert [row.label_corrected for row in load_questions(tmp_path / "q.csv")] == ["no", "yes"]


def test_malformed_clip_sounds_raises_with_the_line(tmp_path):
    (tmp_path / "q.csv").write_text("audio,question,answer,object,clip_sounds\na.wav,x,yes,dog,\"['dog', \"\n")
    with pytest.raises(TadError, match=r"line 2: clip_sounds=.* is a malformed list"):
        load_questions(tmp_path / "q.csv")


def test_comma_separates_sounds_except_inside_an_audioset_name(tmp_path):
    (tmp_path / "labels.csv").write_text('file,labels\na.wav,"Cat,Purr"\nb.wav,"Chicken, rooster, Wind"\n')
    assert read_labels(tmp_path / "labels.csv") == {"a.wav": ["cat", "purr"], "b.wav": ["chicken, rooster", "wind"]}


def test_implied_sound_is_never_sampled_as_a_negative(tmp_path):
    (tmp_path / "labels.csv").write_text("file,sound\na.wav,Crow\nb.wav,Animal\nc.wav,Animal|Bird\nd.wav,Siren\n")
    for file in build_question_sets(tmp_path / "labels.csv", tmp_path / "sets"):
        assert {row["object"] for row in read_json_lines(file) if (row["audio"], row["answer"]) == ("a.wav", "no")} == {
            "siren"
        }
        assert audit_questions(load_questions(file))["Wrong rows"] == "0 (0.0%)"


def test_audit_counts_a_no_label_for_an_implied_sound_as_wrong(tmp_path):
    row = {"audio": "a.wav", "question": "An animal?", "answer": "no", "object": "animal", "clip_sounds": "crow"}
    (tmp_path / "q.json").write_text(json.dumps([row]))
    assert audit_questions(load_questions(tmp_path / "q.json"))["Wrong rows"] == "1 (100.0%)"
