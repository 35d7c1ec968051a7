"""Caches of format 1 are reused where the current code would generate the same response."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from support import create_clip, parse_method, run_methods
from unit_support import GOLDEN

from tad_eval import fingerprints
from tad_eval.audio.clip import Clip
from tad_eval.backends.cache_migration import read_rows
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.engine.request import Request, SamplingParams

MAX_TOKENS = 40


def write_format_1(directory, fingerprint, texts, method="default"):
    """Write a file as format 1 specifies it, with a stale answer in every row. Return the request of each text."""
    clip = create_clip()
    requests = {
        text: Request(clip, f"Is {index} there?", SamplingParams(MAX_TOKENS)) for index, text in enumerate(texts)
    }
    with closing(sqlite3.connect(directory / f"{fingerprints.hash_json(fingerprint)}-0.sqlite")) as database, database:
        database.execute("CREATE TABLE responses (job TEXT, method TEXT, response TEXT)")
        database.execute("CREATE TABLE facts (facts TEXT)")
        database.execute("PRAGMA user_version = 1")
        for text, request in requests.items():
            key = fingerprints.hash_json([clip.id, request.prompt, [MAX_TOKENS, [], True, True]])
            database.execute("INSERT INTO responses VALUES (?, ?, ?)", [key, method, '["corrupt'])
            content = json.dumps([text, {"answer": "stale", "is_migrated": True}])
            database.execute("INSERT INTO responses VALUES (?, ?, ?)", [key, method, content])
    return requests


def get_reused_answers(backend, requests, directory, method="default"):
    responses = run_methods(backend, list(requests.values()), [method], directory).values()
    return {text: evidence["answer"] for text, evidence in responses if "is_migrated" in evidence}


def test_first_release_file_is_read_without_its_invalid_metadata(tmp_path):
    directory = shutil.copytree(GOLDEN / "format_1/cache", tmp_path / "cache")
    with closing(sqlite3.connect(next(directory.glob("*.sqlite")))) as database, database:
        database.execute("INSERT INTO facts VALUES (?)", ['{"dtype": 7}'])
    request = Request(Clip("0123", "clip"), "Is it?")
    stored = read_rows(directory, {"weights": "abc"}, {request: [parse_method("tad:1")]})
    assert [response for _, _, response in stored.outputs] == [("Yes,", {"answer": "yes"})]
    assert stored.metadata.to_dict() == {"dtype": "float32"}


def test_answering_version_2_rows_are_reused_only_if_final(model, tmp_path):
    expected = {"Yes,": "yes", "No.": "no", "No": "no", "I'm not sure.": None, "<think>a</think>No,": "no"}
    stopped_early = ["No speech", "**No** worries", "<think>a</think>No dog"]
    possibly_truncated = ["There is no speech and" + " so" * MAX_TOKENS]
    fingerprint = model.get_fingerprint().to_dict() | {"answering_version": 2}
    requests = write_format_1(tmp_path, fingerprint, [*expected, *stopped_early, *possibly_truncated])
    (file,) = tmp_path.glob("*.sqlite")
    content = file.read_bytes()
    assert get_reused_answers(model, requests, tmp_path) == expected
    assert get_reused_answers(model, requests, tmp_path) == expected and file.read_bytes() == content


def test_first_release_rows_are_reused_only_if_final(model, tmp_path, monkeypatch):
    fingerprint = model.get_fingerprint().to_dict()
    del fingerprint["reading"]
    transformers_version = fingerprint.pop("transformers")
    monkeypatch.setattr("tad_eval.backends.cache_migration._FIRST_RELEASE_TRANSFORMERS", transformers_version)
    expected = {"Yes,": "yes", "I'm not sure.": None}
    requests = write_format_1(tmp_path, fingerprint, [*expected, "No doubt", "There is no dog", "<think>Say yes "])
    assert get_reused_answers(model, requests, tmp_path) == expected


@pytest.mark.parametrize(("revision", "expected"), [("1", {"No, it": "no"}), (None, {})])
def test_server_rows_need_a_revision_and_a_final_answer(revision, expected, server, tmp_path):
    url = server.arguments["base_url"] + "?api-version=1"
    backend = OpenAIBackend(server.arguments | {"base_url": url, "revision": revision})
    fingerprint = backend.get_fingerprint().to_dict() | {"base_url": url, "answering_version": 2}
    requests = write_format_1(tmp_path, fingerprint, ["No, it", "There is no", ""])
    assert get_reused_answers(backend, requests, tmp_path) == expected
