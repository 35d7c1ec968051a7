"""Custom yes/no questions, prompt templates, and building question sets."""

import json

import datasets
import pandas as pd
import pytest
from support import create_waveform
from unit_support import DATA, needs_shared, read_json_lines

from tad_eval import TadError, limits
from tad_eval.audio.references import encode_wav
from tad_eval.benchmarks import own
from tad_eval.benchmarks.audit import audit_questions
from tad_eval.benchmarks.builder import build_question_sets, create_questions, read_labels
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.benchmarks.questions import TaskOptions

EXPECTED_ROWS = [("a.wav", "Is it a dog, or é?", "yes"), ("b.wav", "NA", "no")]
RECORDS = [dict(zip(("audio", "question", "answer"), row, strict=True)) for row in EXPECTED_ROWS]


def load_benchmark(source, **options):
    return own.load(TaskOptions.from_arguments({"questions": source, **options}), True)


def load_rows(directory, name, content, **options):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row[1:4] for row in load_benchmark(directory / name, **options).questions]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.csv", 'audio,question,answer\na.wav,"Is it a dog, or é?",yes\nb.wav,NA,no\n'),
        (
            "q.CSV",
            "\ufeffMy set;;\r\n\r\n Audio ;QUESTION;Answer;\r\n"
            "./a.wav; Is it a dog, or é? ;TRUE;\r\n;;\r\nb.wav;NA;false",
        ),
        ("q.csv", 'label, prompt_text, audio_index\n1, "Is it a dog, or é?", a.wav\n0, NA, b.wav\n'),
        ("q.tsv", "path\tQ\ttext\na.wav\tIs it a dog, or é?\tYes\nb.wav\tNA\tNo\n"),
        ("q.csv", 'audio,question,answer\na.wav,"Is\xa0it a dog, or é?\x00",yes\nb.wav,\x1b[32mNA\x1b[0m,no\n'),
        ("q.json", json.dumps(RECORDS, indent=2)),
        ("q.jsonl", "\ufeff" + "\n\n".join(json.dumps(row | {"answer": row["answer"] == "yes"}) for row in RECORDS)),
        ("q.parquet", pd.DataFrame(RECORDS).to_parquet()),
    ],
)
def test_every_file_format_loads_the_same_rows(name, content, tmp_path):
    assert load_rows(tmp_path, name, content) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("q.csv", "audio,question,answer\na.wav,A dog, or not?,yes\n", "line 2, has 4 cells"),
        ("q.csv", 'audio,question,answer\na.wav,"Open,yes\nb.wav,x,no\n', "quotes"),
        (
            "q.csv",
            "audio,question,answer\na.wav,x,maybe\n\nb.wav,,no\n",
            "line 2 has the answer 'maybe'.*line 4 has no question",
        ),
        ("q.csv", "audio,question,answer\na.wav,é,yes\n".encode("cp1252"), "UTF-8"),
        ("q.csv", "audio,question,answer,Answer\na.wav,x,yes,no\n", "more than one column"),
        ("q.csv", "audio,query text,answer\na.wav,x,yes\n", "no column for question"),
        ("q.csv", "audio,question,answer\n", "no questions"),
        ("q.csv", f"audio,question,answer\na.wav,{'x' * 2001},yes\n", "over 2,000"),
        ("q.jsonl", '{"audio": "a", "question": "x", "answer": "no"}\n{"audio": \n', "line 2, is not JSON"),
        ("q.jsonl", '{"audio": "a", "question": "x"}', "line 1, has no column for answer"),
        ("q.xlsx", "PK", "Save it as"),
    ],
)
def test_invalid_file_raises_with_the_cause(name, content, expected_message, tmp_path):
    with pytest.raises(TadError, match=expected_message):
        load_rows(tmp_path, name, content)


def test_column_options_override_the_default_names(tmp_path):
    options = {"audio_column": "Clip", "question_column": "ask me", "answer_column": "gold"}
    assert load_rows(tmp_path, "q.csv", "clip,Ask me,answer,gold\na.wav,x,yes,no\n", **options) == [
        ("a.wav", "x", "no")
    ]


def test_row_limit_is_checked_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_COUNT", 5)
    with pytest.raises(TadError, match="limit of 5 rows"):
        load_rows(tmp_path, "q.jsonl", "not even JSON\n" * 9)


def test_dataset_with_embedded_audio_and_class_labels_loads(tmp_path, monkeypatch):
    audio = [{"bytes": encode_wav(create_waveform(sound), 16_000), "path": "audio.wav"} for sound in ("bell", "drum")]
    rows = datasets.Dataset.from_dict({"audio": audio, "question": ["x", "y"], "answer": [0, 1]})
    (tmp_path / "owner/dataset").mkdir(parents=True)
    rows.cast_column("answer", datasets.ClassLabel(names=["yes", "no"])).to_parquet(
        tmp_path / "owner/dataset/train.parquet"
    )
    monkeypatch.chdir(tmp_path)
    for source in ("owner/dataset", "owner/dataset/train.parquet"):
        benchmark = load_benchmark(source)
        assert [row.label for row in benchmark.questions] == ["yes", "no"]
        clips = benchmark.load_clips([row.audio for row in benchmark.questions], None).values()
        assert len({clip.id for clip in clips if not clip.error}) == 2


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet", "lists.jsonl", "booleans.jsonl"])
def test_clotho_votes_are_aggregated_in_every_format(suffix, tmp_path):
    answers_by_question = {
        "Is it wet?": ["yes", "Yes", "no"],
        "How many?": ["2", "2", "two"],
        "Is it far?": ["no", "yes", "no"],
    }
    votes = pd.DataFrame(
        {"file_name": " rain.wav", "QuestionText": question, "answer": answer, "confidence": confidence}
        for question, answers in answers_by_question.items()
        for answer, confidence in zip(answers, ["yes", "yes", "maybe"], strict=True)
    )
    lines = {"orient": "records", "lines": True}
    content = {
        "csv": votes.to_csv(index=False),
        "jsonl": votes.to_json(**lines),
        "json": votes.to_json(orient="records"),
        "parquet": votes.to_parquet(),
        "lists.jsonl": votes.groupby(["file_name", "QuestionText"], as_index=False).agg(list).to_json(**lines),
        "booleans.jsonl": votes.to_json(**lines).replace('"yes"', "true").replace('"no"', "false"),
    }
    assert load_rows(tmp_path, f"q.{suffix}", content[suffix]) == [("rain.wav", "Is it wet?", "yes")]


def test_votes_are_grouped_by_embedded_audio(tmp_path):
    clip = {"bytes": encode_wav(create_waveform(), 16_000), "path": "rain.wav"}
    votes = pd.DataFrame([{"audio": clip, "QuestionText": "Is it wet?", "answer": "yes", "confidence": "yes"}] * 3)
    assert load_rows(tmp_path, "q.parquet", votes.to_parquet()) == [("rain.wav", "Is it wet?", "yes")]
    assert load_benchmark(tmp_path / "q.parquet").load_clips(["rain.wav"], None)["rain.wav"].seconds == 0.5


@pytest.mark.parametrize("audio_dir", [None, "."])
def test_file_name_may_start_with_a_space(audio_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / " rain.wav").write_bytes(encode_wav(create_waveform(), 16_000))
    ((name, _, _),) = load_rows(tmp_path, "q.csv", "audio,question,answer\n rain.wav,x,yes\n")
    assert load_benchmark("q.csv").load_clips([name], audio_dir)[name].source.name == " rain.wav"


@pytest.mark.parametrize("subdirectory", ["", "test", "data/test"])
def test_audiofolder_metadata_is_loaded(subdirectory, tmp_path):
    (tmp_path / subdirectory).mkdir(parents=True, exist_ok=True)
    (tmp_path / subdirectory / "a.wav").write_bytes(encode_wav(create_waveform(), 16_000))
    (tmp_path / subdirectory / "metadata.csv").write_text("file_name,question,answer\na.wav,x,yes\na.wav,y,no\n")
    benchmark = load_benchmark(tmp_path)
    assert [row[1:4] for row in benchmark.questions] == [("a.wav", "x", "yes"), ("a.wav", "y", "no")]
    assert benchmark.load_clips(["a.wav"], None)["a.wav"].seconds == 0.5


@needs_shared
def test_published_question_files_load():
    assert [
        len(load_benchmark(DATA / f"clotho_aqa/clotho_aqa_{split}.csv").questions) for split in ("test", "val")
    ] == [
        1442,
        1048,
    ]
    first = load_benchmark(DATA / "audiocaps_hallucination/aad_sample.json").questions[0]
    assert (first.audio, first.label) == ("audiocaps_16k/YxQDq3A4Zfbo.wav", "no")
    assert len(load_benchmark(DATA / "audiocaps_hallucination/popular.parquet").questions) == 31_376


def test_prompt_template_is_sandboxed_and_does_not_evaluate_the_question(tmp_path):
    assert PromptTemplate("none").render("{{ 7 * 7 }} {% x") == "{{ 7 * 7 }} {% x"
    for source, expected_message in {
        "{{ question.__class__.__mro__ }}": "unsafe",
        "{{ answer }}": "undefined",
        "Hello": "does not render the question",
    }.items():
        (tmp_path / "prompt.jinja").write_text(source)
        with pytest.raises(TadError, match=expected_message):
            PromptTemplate(str(tmp_path / "prompt.jinja"))


def test_negatives_follow_the_sampling_method():
    labels = {"a": ["dog"], "b": ["dog", "bark"], **{name: ["rain"] for name in "cde"}, "f": ["owl"]}
    negatives = {
        sampling: {row.object for row in create_questions(labels, sampling, 0) if (row.audio, row.label) == ("a", "no")}
        for sampling in ("popular", "adversarial")
    }
    assert negatives == {"popular": {"rain"}, "adversarial": {"bark"}}
    assert (
        create_questions(labels, "random", 1)
        == create_questions(labels, "random", 1)
        != create_questions(labels, "random", 2)
    )


def test_labels_are_merged_across_rows_and_normalized(tmp_path):
    (tmp_path / "labels.csv").write_text("file,sound\na.wav,Dog|sea_waves\na.wav,dog\nb.wav, Rain\n")
    assert read_labels(tmp_path / "labels.csv") == {"a.wav": ["dog", "sea waves"], "b.wav": ["rain"]}


@needs_shared
@pytest.mark.parametrize("labels", ["esc10/clips.csv", "audiocaps_hallucination/clips.parquet"])
def test_built_sets_are_balanced_and_have_no_wrong_labels(labels, tmp_path):
    for file, row_count in build_question_sets(DATA / labels, tmp_path).items():
        statistics = audit_questions(load_benchmark(file).questions)
        assert (statistics["Wrong rows"], statistics["Yes / No"]) == (
            "0 (0.0%)",
            f"{row_count // 2:,} / {row_count // 2:,}",
        )
        assert "esc10" not in labels or (tmp_path / read_json_lines(file)[0]["audio"]).is_file()
