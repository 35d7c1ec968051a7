"""Multiple-choice questions from custom files and from the published benchmarks."""

import gzip
import json

import pandas as pd
import pytest
from support import get_scores, write_json_lines
from unit_support import DATA, needs_shared, read_json_lines

from tad_eval import TadError
from tad_eval.benchmarks.loaders.choices import rotate_options, split_inline_options
from tad_eval.benchmarks.own import load, load_choices
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.commands.score import score_response_file

HEADER = "audio,question,choices,answer\n"


def load_csv(tmp_path, text, name="questions.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return load_choices(TaskOptions(questions=str(tmp_path / name)), False)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a.wav,Which?,dog|sea waves|cat,sea waves",
        HEADER + "a.wav,Which?, dog | sea waves | cat ,Sea  Waves.",
        HEADER + "a.wav,Which?,dog;sea waves;cat,B",
        HEADER + 'a.wav,Which?,"dog, sea waves, cat",(b)',
        HEADER + 'a.wav,Which?,"dog\nsea waves\ncat",b.',
        HEADER + 'a.wav,Which?,"[""dog"", ""sea waves"", ""cat""]",(B) sea waves',
        HEADER + "a.wav,Which?,['dog' 'sea waves' 'cat'],B. sea waves",
        HEADER + "a.wav,Which?,(A) dog|(B) sea waves|(C) cat,sea waves",
        HEADER + "a.wav,Which?,(a) dog (b) sea waves (c) cat,b",
        HEADER + "a.wav,Which?,A. dog|B. sea waves|C. cat|,B",
        "\ufeffAudio;Question;Options;Answer\r\na.wav;Which?;dog|sea waves|cat;sea waves\r\n",
        "audio,question,A,B,C,D,answer\na.wav,Which?,dog,sea waves,cat,,B",
        "audio_path,question,choice_1,choice_2,choice_3,answer\n./a.wav,Which?,dog,sea waves,cat,sea waves",
        "audio,question,choice_0,choice_1,choice_2,answer\na.wav,Which?,dog,sea waves,cat,B",
        "audio,Q,Option A,Option B,Option C,answer\na.wav,Which?,dog,sea waves,cat,B",
        "file,question,answer\na.wav,Which? (a) dog (b) sea waves (c) cat,(b) sea waves",
        'audio,question,answer\na.wav,"Which?\nA. dog\nB. sea waves\nC. cat",B',
    ],
)
def test_every_option_syntax_parses_to_the_same_question(text, tmp_path):
    (row,) = load_csv(tmp_path, text).questions
    assert (row.audio, row.choices, row.label, row.target) == ("a.wav", ("dog", "sea waves", "cat"), "B", "sea waves")
    assert row.question == "Which?"


def test_every_option_column_is_read(tmp_path):
    header, options = (",".join(f"{prefix}{index}" for index in range(20)) for prefix in ("option", "sound "))
    (row,) = load_csv(tmp_path, f"audio,question,{header},answer\na.wav,Which?,{options},T").questions
    assert (len(row.choices), row.target) == (20, "sound 19")


@pytest.mark.parametrize(("answer_format", "labels"), [("text", "CA"), ("index", "AB")])
def test_answer_format_resolves_ambiguous_numbers(answer_format, labels, tmp_path):
    with pytest.raises(TadError, match=r"text or indices from 0.*answer_format"):
        load_csv(tmp_path, HEADER + "a.wav,Which?,1|2|0,0\na.wav,Which?,1|2|0,1")
    options = TaskOptions(questions=str(tmp_path / "questions.csv"), answer_format=answer_format)
    assert "".join(row.label for row in load_choices(options, False).questions) == labels


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ([("x|y|z", 0), ("x|y|z", 2)], "AC"),
        ([("x|y|z", 1), ("x|y|z", "3.0")], "AC"),
        ([("3|2|1", 1), ("3|2|1", 2)], "CB"),
        ([("C|A|B", "A"), ("G|D|E", "G")], "BA"),
        ([("C|A|B", "A"), ("G|D|E", "B")], "AB"),
        ([("x|y", "x"), ("x|y", "B")], "AB"),
    ],
    ids=["from 0", "from 1", "numbers as text", "notes as text", "letters among notes", "mixed"],
)
def test_answer_format_is_inferred_from_the_whole_table(rows, labels, tmp_path):
    text = HEADER + "".join(f"a.wav,Which?,{choices},{answer}\n" for choices, answer in rows)
    assert "".join(row.label for row in load_csv(tmp_path, text).questions) == labels


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (HEADER + "a.wav,Which?,x|y|z,1\na.wav,Which?,x|y|z,2", "0-based or 1-based"),
        (HEADER + "a.wav,Which?,1|2|5,2\na.wav,Which?,1|2|5,1\na.wav,Which?,1|2|5,3", "line 4 has the answer '3'"),
        (HEADER + "a.wav,Which?,x|y,w", "line 2 has the answer 'w', which matches none of x | y"),
        (HEADER + "a.wav,Which?,x|y,(A) y", "matches none"),
        (HEADER + "a.wav,Which?,x,x", "two or more choices"),
        (HEADER + "a.wav,Which?,x||y,x", "blank choice"),
        (HEADER + "a.wav,Which?,['x'; 'y',x", "two or more choices"),
        ("audio,question,answer\na.wav,Which?,x", "no column choices or options"),
        ("audio,question,A,B,D,answer\na.wav,Which?,x,y,z,A", "option column 'd', but no column 'c'"),
        ("audio,question,A,B,choice_1,choice_2,answer\na.wav,Which?,x,y,y,x,A", "two sets of option columns"),
        ("audio,question,answer\na.wav,Which? (a) x (b) y,a\na.wav,Which? (a) x (b) y (d) z,b", "line 3 needs two"),
    ],
)
def test_ambiguous_or_invalid_table_raises(text, expected_message, tmp_path):
    with pytest.raises(TadError) as error:
        load_csv(tmp_path, text)
    assert expected_message in str(error.value)


def test_yes_no_task_rejects_a_multiple_choice_table(tmp_path):
    load_csv(tmp_path, HEADER + "a.wav,Which?,x|y,x")
    with pytest.raises(TadError, match="Use the task audio_choice"):
        load(TaskOptions(questions=str(tmp_path / "questions.csv")), False)


def test_rotation_preserves_the_correct_option(tmp_path):
    rotated = rotate_options(load_csv(tmp_path, HEADER + "a.wav,Which?,x|y|z,y\na.wav,Or?,x|y,x"))
    actual = [("".join(row.choices), row.label) for row in rotated.questions]
    assert actual == [("xyz", "B"), ("yzx", "A"), ("zxy", "C"), ("xy", "A"), ("yx", "B")]
    assert rotated.entry_ids == ["0", "0/1", "0/2", "1", "1/1"]


def read_published_rows(name):
    with gzip.open(DATA / name) as lines:
        return list(map(json.loads, lines))


def write_dataset(directory, rows):
    directory.mkdir(parents=True)
    pd.DataFrame(rows).to_parquet(directory / "test.parquet")


def score_responses(responses, task, output_directory):
    results = json.loads(score_response_file(responses, task, "model", output_directory / "results").read_text())
    return get_scores(results, task), results["configs"][task]["metadata"]["tad_eval"]


@needs_shared
def test_desta_responses_reproduce_the_mmau_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = []
    for row in read_published_rows("mmau/questions.jsonl.gz"):
        choices = [f"({'ABCDEFGH'[index]}) {choice}" for index, choice in enumerate(row["choices"])]
        rows.append({"context": {"bytes": b"0", "path": None}, "instruction": row["question"], "choices": choices})
        rows[-1] |= {"answer": choices[row["choices"].index(row["answer"])], "other_attributes": json.dumps(row)}
    write_dataset(tmp_path / "gamma-lab-umd/MMAU-test-mini", rows)
    actual, metadata = score_responses(DATA / "mmau/desta25_responses.jsonl.gz", "mmau_test_mini", tmp_path)
    expected = {"acc": 0.661, "acc_sound": 0.7087, "acc_music": 0.5629, "acc_speech": 0.7117}
    expected |= {"first_option": 0.395, "chance": 0.2554, "acc_chosen": 0.657}
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=5e-5)
    assert metadata["source"]["release"] == "v05.15.25"
    assert {name: len(groups) for name, groups in metadata["by_part"].items()} == {
        "task": 3,
        "difficulty": 3,
        "sub-category": 27,
    }


@needs_shared
@pytest.mark.parametrize(
    ("file", "release", "expected_accuracy"),
    [("questions", "February 2026", 1), ("questions_may_2025", "May 2025", 0.995)],
)
def test_mmar_release_is_recorded_and_all_rows_are_scored(file, release, expected_accuracy, tmp_path, monkeypatch):
    """The responses are in MMAR's format. Five answers of the May release match no option."""
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "BoJack/MMAR", rows := read_published_rows(f"mmar/{file}.jsonl.gz"))
    responses = write_json_lines(tmp_path / "r.jsonl", [row | {"answer_prediction": row["answer"]} for row in rows])
    actual, metadata = score_responses(responses, "mmar", tmp_path)
    assert (metadata["source"]["release"], actual["acc"]) == (release, 1)
    assert actual["acc_chosen"] == pytest.approx(expected_accuracy) and actual["chance"] == pytest.approx(
        0.2933, abs=5e-5
    )


@needs_shared
def test_sakura_prompts_round_trip_and_responses_match_by_row_index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = read_published_rows("sakura/questions.jsonl.gz")
    prompt = PromptTemplate("sakura")
    for instruction in (row[f"{hop}_instruction"] for row in rows for hop in ("single", "multi")):
        question, choices = split_inline_options(instruction)
        assert prompt.render(question, tuple(choices)) == instruction

    rows = [row | {"audio": {"bytes": b"0", "path": None}} for row in rows if row["track"] == "Emotion"]
    write_dataset(tmp_path / "SLLM-multi-hop/EmotionQA", rows)
    responses = [
        response
        for response in read_published_rows("sakura/qwen2audio_responses.jsonl.gz")
        if response["track"] == "Emotion"
    ]
    responses_by_file = {
        response["file"]: response["response"] for response in responses if response["hop"] == "single"
    }
    write_json_lines(
        tmp_path / "r.jsonl",
        [{"entry_id": index, "response": responses_by_file[row["file"]]} for index, row in enumerate(rows)],
    )
    actual, metadata = score_responses(tmp_path / "r.jsonl", "sakura_emotion_single", tmp_path)
    assert actual["acc"] == pytest.approx(0.586, abs=0.03) and metadata["source"]["release"] == "2025"
    assert len(read_json_lines(next(tmp_path.rglob("samples_*")))) == 500
