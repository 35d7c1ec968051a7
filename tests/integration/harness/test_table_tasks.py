"""YAML tasks on CSV and JSON tables keep each cell's text, and give the same questions as `audio_choice`."""

import gzip
import json
from pathlib import Path

import pytest
from support import create_waveform, write_json_lines

from tad_eval import TadError
from tad_eval.audio.references import encode_wav
from tad_eval.benchmarks.own import load_choices
from tad_eval.benchmarks.questions import TaskOptions
from tad_eval.harness.loading import load_tasks

OPTION_COLUMNS = 'doc_to_choice: "{{ [A, B, C] }}"\n'
HELPERS = """
def select_long(dataset):
    return dataset.filter(lambda row: row["seconds"] > 1 and row["keep"] and row["note"] is None)
def get_sounds():
    return {"a.wav": ["Church_Bell"]}
"""


@pytest.fixture(autouse=True)
def task_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("helpers.py").write_text(HELPERS)


def load_task(table, keys="", task_class="ChoiceTask", file="rows.csv", kwargs="", **metadata):
    if table:
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text(table, encoding="utf-8")
    Path("_base").write_text(
        f"class: !function tad_eval.harness.task.{task_class}\ndataset_path: {'json' if '.json' in file else 'csv'}\n"
        f"dataset_kwargs: {{data_files: {{test: '{file}'}}, {kwargs}}}\n"
        f"test_split: test\ndoc_to_audio: audio\ndoc_to_target: answer\n{keys}"
    )
    Path("custom.yaml").write_text("include: _base\ntask: custom\n")
    return load_tasks(["custom"], metadata, ".", with_audio=False)["tasks"]["custom"]


def get_prompts(task):
    return [task.doc_to_text(doc) for doc in task.test_docs()]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("a.wav,Which?,owl,None,NA,B", [(("owl", "None", "NA"), "B")]),
        ("a.wav,Which?,4,5,6,C\na.wav,Which?,6,5,,A", [(("4", "5", "6"), "C"), (("6", "5"), "A")]),
        ("a.wav,Which?,007,1.50,TRUE,1.50", [(("007", "1.50", "TRUE"), "B")]),
        ("a.wav,Which?,1,2,3,1\na.wav,Which?,1,2,3,2", [(("1", "2", "3"), "A"), (("1", "2", "3"), "B")]),
        ("a.wav,Which?,x,y,z,0\na.wav,Which?,x,y,z,2", [(("x", "y", "z"), "A"), (("x", "y", "z"), "C")]),
    ],
)
@pytest.mark.parametrize(
    ("header", "delimiter"),
    [("audio,question,A,B,C,answer\n", ","), ("\ufeffMy set\n\nAudio,Question ,a,b,c,ANSWER\n", ";")],
)
def test_a_csv_task_keeps_each_cells_text(header, delimiter, table, expected):
    questions = load_task((header + table).replace(",", delimiter), OPTION_COLUMNS).benchmark.questions
    assert [(row.choices, row.label) for row in questions] == expected
    assert questions == load_choices(TaskOptions(questions="rows.csv"), False).questions


@pytest.mark.parametrize(
    ("keys", "file", "header"),
    [
        ("dataset_path: data\ndataset_kwargs: null", "data/test.csv", "audio"),
        (
            "dataset_path: audiofolder\ndataset_kwargs: {data_dir: data}\ntest_split: train",
            "data/metadata.csv",
            "file_name",
        ),
    ],
)
def test_a_directory_of_tables_keeps_each_cells_text(keys, file, header):
    Path("data").mkdir()
    if "audiofolder" in keys:
        Path("data/a.wav").write_bytes(encode_wav(create_waveform(), 16_000))
    table = f"{header},question,A,B,C,answer\na.wav,Which?,1,None,,B"
    (row,) = load_task(table, OPTION_COLUMNS + keys, file=file).benchmark.questions
    assert (row.audio, row.choices) == ("a.wav", ("1", "None"))
    assert load_choices(TaskOptions(questions="data"), False).questions == [row]


def test_spellings_of_a_breakdown_value_are_one_group():
    table = "audio,question,A,B,C,answer,task\n" + "".join(
        f"a.wav,Which?,x,y,z,A,{group}\n" for group in ("music", "Music.", "")
    )
    questions = load_task(table, OPTION_COLUMNS + "breakdowns: [task]").benchmark.questions
    assert [row.groups for row in questions] == [("music",), ("music",), ("none",)]
    assert questions == load_choices(TaskOptions(questions="rows.csv"), False).questions


def test_json_values_keep_their_types():
    rows = '{"audio": "a.wav", "question": "When?", "options": ["2020-01-01", 1, 1.50], "answer": "1.50"}'
    (row,) = load_task(rows, "doc_to_choice: options", file="rows.jsonl").benchmark.questions
    assert (row.choices, row.label) == (("2020-01-01", "1", "1.50"), "C")


def test_integer_answers_that_are_also_option_texts_need_a_format():
    write_json_lines(
        Path("rows.jsonl"), [{"audio": "a.wav", "question": "How many?", "answer": count} for count in (1, 2)]
    )
    arguments = {"table": None, "keys": "doc_to_choice: [1, 2, 3]", "file": "rows.jsonl"}
    with pytest.raises(TadError, match=r"rows.jsonl: the answers may be the options' text or indices"):
        load_task(**arguments)
    for answer_format, expected in {"text": ["1", "2"], "index": ["2", "3"]}.items():
        questions = load_task(**arguments, answer_format=answer_format).benchmark.questions
        assert [row.target for row in questions] == expected


def test_options_in_the_task_file_keep_their_source_text():
    task = load_task("audio,question,answer\na.wav,Which?,no", "doc_to_choice: [yes, no, off, null, 010, 1.50, 1:30]")
    (row,) = task.benchmark.questions
    assert (row.choices, row.label) == (("yes", "no", "off", "null", "010", "1.50", "1:30"), "B")


def test_templates_and_process_docs_get_numbers_that_print_as_their_source_text():
    table = "audio,question,answer,seconds,keep,note\n" + "".join(
        f"a.wav,Loud?,yes,{cells}\n" for cells in ("2,true,", "1.50,true,", "0.5,true,", "3,false,", "3,true,x")
    )
    keys = 'doc_to_text: "{{ seconds }} {{ seconds > 1.7 }} {{ note is none }} {{ question }}"\n'
    task = load_task(table, keys + "process_docs: !function helpers.select_long", "YesNoTask")
    assert get_prompts(task) == ["2 True True Loud?", "1.50 False True Loud?"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("Say: {{ ask }}", "line 2 has no question"),
        ("{{ ask | upper }}", "line 2 has no question"),
        ("{{ answer }} {{ hint }}", "line 3: doc_to_text prints a blank hint"),
    ],
)
def test_a_blank_cell_in_a_prompt_is_an_error_that_names_the_line(template, message):
    table = "audio,ask,hint,answer\na.wav,,Listen.,no\na.wav,Loud?,,yes"
    with pytest.raises(TadError, match=message):
        load_task(table, f'doc_to_text: "{template}"', "YesNoTask")


def test_an_optional_cell_can_be_blank():
    table = "audio,question,hint,answer\na.wav,Loud?,,no"
    assert get_prompts(load_task(table, "doc_to_text: \"{{ hint or '' }}{{ question }}\"", "YesNoTask")) == ["Loud?"]
    with pytest.raises(TadError, match="line 2: doc_to_text prints a blank hint"):
        load_task(table, 'doc_to_text: "{{ hint }}{{ question }}"', "YesNoTask")


def test_globs_compression_slices_and_parser_options_apply():
    for index in range(2):
        Path(f"part{index}.csv.gz").write_bytes(gzip.compress(f"a.wav:é{index}:yes\na.wav:x:no\n".encode("cp1252")))
    kwargs = "delimiter: ':', encoding: cp1252, column_names: [audio, question, answer]"
    task = load_task(None, "test_split: test[:1]+test[-2:]", "YesNoTask", "part*.csv.gz", kwargs)
    assert [row.question for row in task.benchmark.questions] == ["é0", "é1", "x"]
    rows = json.dumps({"data": [{"audio": "a.wav", "question": "Loud?", "answer": True}]}, indent=1)
    assert load_task(rows, "", "YesNoTask", "rows.json", "field: data").benchmark.questions[0].label == "yes"
    with pytest.raises(TadError, match="on_bad_lines='skip' is not supported"):
        load_task("audio,question,answer\na.wav,x,no", "", "YesNoTask", kwargs="on_bad_lines: skip")


def test_mapped_columns_and_clip_sounds_are_normalized():
    table = "number,audio,question,answer,fixed,object\n07,a.wav,A bell?,yes,No,church bell"
    keys = "columns: {id: number, label_corrected: fixed}"
    (row,) = load_task(table, keys, "YesNoTask").benchmark.questions
    assert (repr(row.id), row.label_corrected) == ("7", "no")
    (row,) = load_task(table, "clip_sounds: !function helpers.get_sounds", "YesNoTask").benchmark.questions
    assert row.label_corrected == "yes"


@pytest.mark.parametrize("target", ["null", "sounds", "caption_1"])
def test_a_caption_task_needs_only_references(target):
    table = "audio,sounds,caption_1,caption_2\na.wav,,A cat meows.,Wind blows."
    (row,) = load_task(table, f"doc_to_text: Describe it.\ndoc_to_target: {target}", "CaptionTask").benchmark.questions
    assert (row.sounds, row.captions) == ((), ("A cat meows.", "Wind blows."))


@pytest.mark.parametrize(
    ("content", "task", "message"),
    [
        ("task: broken\ndoc_to_text: Say: it", "broken", "line 2, is not valid YAML: mapping values"),
        ("task: broken\ndoc_to_text: {{ question }}", "broken", "line 2: the value of doc_to_text"),
        ("task: broken\ninclude: nowhere", "broken", "line 2: the included file"),
        ("task: tad_demo\nprompt: [", "tad_demo", "line 2, is not valid YAML"),
        ("task: clotho_aqa\nprompt: [", "tad_paper", "line 2, is not valid YAML"),
    ],
)
def test_an_invalid_task_file_is_named_with_its_line(content, task, message):
    Path("broken.yaml").write_text(content)
    with pytest.raises(TadError, match=f"broken.yaml, {message}"):
        load_tasks([task], {}, ".", with_audio=False)
