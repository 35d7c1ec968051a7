"""Which cached responses a run may use, and what happens when the cache is corrupt or cannot be written."""

import errno
import fcntl
import functools
import json
import os
import resource
import signal
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from sklearn.tree import DecisionTreeClassifier
from support import create_clip, parse_method, read_cached_keys, run_methods

from tad_eval import TadError, compare, load_results, locks
from tad_eval.backends.function import FunctionBackend
from tad_eval.backends.generation import open_run
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.custom_code import compute_version
from tad_eval.engine.request import Request

REQUESTS = [
    Request(clip, f"Is {index} there?")
    for clip in (create_clip("siren"), create_clip("bell", 0.6))
    for index in range(20)
]


def generate_texts(function, cache_directory, requests=REQUESTS, **arguments):
    responses = run_methods(
        FunctionBackend({"function": function, **arguments}), requests, ["default"], cache_directory
    )
    return [response.text for response in responses.values()]


class EnvironmentModel:
    """A model whose output depends only on an environment variable, which `compute_version` does not hash."""

    def __init__(self, monkeypatch, log_file):
        self.set_variable = monkeypatch.setenv
        self.log_file = log_file
        self.set_variable("TAD_TEST_LOG", str(log_file))
        self.configure()

    def configure(self, text="Yes", yes_logit=1.0, call_limit=1000):
        self.log_file.write_text("")
        self.set_variable("TAD_TEST_MODEL", json.dumps([text, yes_logit, call_limit]))

    def count_calls(self):
        return self.log_file.stat().st_size

    def interrupt_run(self, cache_directory, **arguments):
        self.configure(call_limit=30)
        with pytest.raises(KeyboardInterrupt):
            generate_texts(self.predict, cache_directory, **arguments)

    @staticmethod
    def predict(waveform, sampling_rate, prompt):
        text, yes_logit, call_limit = json.loads(os.getenv("TAD_TEST_MODEL"))
        with open(os.getenv("TAD_TEST_LOG"), "a") as log_file:  # noqa: PTH123
            if log_file.tell() >= call_limit:
                raise KeyboardInterrupt
            log_file.write(".")
        return text, yes_logit, 0.0


@pytest.fixture
def opaque_model(monkeypatch, tmp_path):
    return EnvironmentModel(monkeypatch, tmp_path / "calls.log")


def test_finished_function_run_is_not_reused(opaque_model, tmp_path):
    for text in ("Yes", "No"):
        opaque_model.configure(text)
        assert set(generate_texts(opaque_model.predict, tmp_path)) == {text} and opaque_model.count_calls() == len(
            REQUESTS
        )
    assert not list(tmp_path.glob("*.sqlite"))


def test_lazily_loaded_weights_and_extension_types_get_no_stale_responses(tmp_path):
    weights_file = tmp_path / "weights.txt"
    for text in ("Yes", "No"):
        weights_file.write_text(text)
        load_weights = functools.cache(weights_file.read_text)
        tree = DecisionTreeClassifier().fit([[0]], [text])
        for function in (lambda *_, load=load_weights: load(), lambda *_, tree=tree: tree.predict([[0]])[0]):
            assert generate_texts(function, tmp_path, REQUESTS[:2]) == [text] * 2


def test_replaced_server_is_queried_again_unless_revision_is_set(server, tmp_path):
    def generate_answers(**arguments):
        responses = run_methods(OpenAIBackend(server.arguments | arguments), REQUESTS[:2], ["default"], tmp_path)
        return {response.evidence["answer"] for response in responses.values()}

    assert generate_answers() == generate_answers(revision="1") == {"yes"}
    server.response_text = "No, it is not."
    assert generate_answers() == generate_answers(revision="2") == {"no"} and generate_answers(revision="1") == {"yes"}


def test_names_share_no_cache_under_one_revision(opaque_model, tmp_path):
    for name, text in {"a": "Yes", "b": "No"}.items():
        opaque_model.configure(text)
        assert set(generate_texts(opaque_model.predict, tmp_path, name=name, revision="1")) == {text}


@pytest.mark.parametrize(
    ("change", "expected_call_count"), [({}, 8 + 10), ({"text": "No"}, 8 + 40), ({"yes_logit": 1.05}, 8 + 40)]
)
def test_unfinished_run_resumes_only_if_its_sample_is_reproduced(change, expected_call_count, opaque_model, tmp_path):
    opaque_model.interrupt_run(tmp_path)
    opaque_model.configure(**change)
    assert set(generate_texts(opaque_model.predict, tmp_path)) == {change.get("text", "Yes")}
    assert opaque_model.count_calls() == expected_call_count


def test_second_interruption_does_not_mix_two_models_responses(opaque_model, tmp_path):
    opaque_model.interrupt_run(tmp_path)
    opaque_model.configure("No", call_limit=8 + 3)
    with pytest.raises(KeyboardInterrupt):
        generate_texts(opaque_model.predict, tmp_path)
    assert [len(read_cached_keys(file)) for file in tmp_path.glob("*.sqlite")] == [3]


def test_run_stays_resumable_if_writing_results_fails(opaque_model, tmp_path):
    requests = dict.fromkeys(REQUESTS, (parse_method("default"),))
    with pytest.raises(OSError), open_run(FunctionBackend({"function": opaque_model.predict}), requests, {}, tmp_path):
        raise OSError(errno.ENOSPC, "No space left on device")
    opaque_model.configure()
    assert len(generate_texts(opaque_model.predict, tmp_path)) == len(REQUESTS) and opaque_model.count_calls() == 8


def test_latest_run_is_current_even_if_it_repeats_an_earlier_run(opaque_model, questions, tmp_path):
    for text in ("Yes", "No", "Yes"):
        opaque_model.configure(text)
        compare([opaque_model.predict], ["audio_yesno"], tmp_path / "out", ["default"], questions=[questions])
    yes_rates = load_results(tmp_path / "out").scores.query("metric == 'yes_rate'")
    assert len(yes_rates) == 2 and yes_rates.query("model == 'predict'")["value"].tolist() == [1]


@pytest.mark.parametrize(
    ("statement", "expected_call_count"),
    [
        ("UPDATE responses SET content = CAST(replace(content, 'Yes', 'No') AS BLOB) WHERE rowid = 3", 1),
        ("UPDATE responses SET content = '[\"Ye' WHERE rowid = 3", 1),
        ("UPDATE responses SET content = NULL WHERE rowid = 3", 1),
        ("UPDATE responses SET job = CAST(x'ff' AS TEXT) WHERE rowid = 3", 1),
        ("UPDATE facts SET content = 7", 1),
        ("ALTER TABLE responses DROP COLUMN checksum", len(REQUESTS)),
    ],
)
def test_corrupt_row_is_recomputed(statement, expected_call_count, opaque_model, tmp_path, caplog):
    generate_texts(opaque_model.predict, tmp_path, revision="1")
    with closing(sqlite3.connect(next(tmp_path.glob("*.sqlite")))) as database, database:
        database.execute(statement)
    opaque_model.configure()
    for _ in ("repaired", "intact"):
        assert generate_texts(opaque_model.predict, tmp_path, revision="1") == ["Yes"] * len(REQUESTS)
    assert opaque_model.count_calls() == expected_call_count and caplog.text.count("is corrupt") == 1


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[: len(data) // 2], lambda data: b"x" * 200 + data[200:], lambda data: b""]
)
def test_corrupt_file_is_replaced(corrupt, opaque_model, tmp_path):
    generate_texts(opaque_model.predict, tmp_path, revision="1")
    (file,) = tmp_path.glob("*.sqlite")
    file.write_bytes(corrupt(file.read_bytes()))
    assert generate_texts(opaque_model.predict, tmp_path, revision="1") == ["Yes"] * len(REQUESTS)
    assert len(read_cached_keys(file)) == len(REQUESTS)


def test_failed_write_reports_the_cause_and_keeps_the_cache(tmp_path):
    def predict(waveform, sampling_rate, prompt):
        return "Yes " * 2000

    generate_texts(predict, tmp_path, REQUESTS[:2], revision="1")
    (file,) = tmp_path.glob("*.sqlite")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size, limits[1]))
    try:
        with pytest.raises(TadError, match="free space") as error:
            generate_texts(predict, tmp_path, revision="1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, previous_handler)
    assert "delete" not in str(error.value) and len(read_cached_keys(file)) == 2


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def mount_without_locks(request, tmp_path, monkeypatch):
    """A directory in which file locks fail with the parameter's errno."""
    directory = tmp_path / "mount"
    connect = sqlite3.connect

    def fail_on_mount(lock):
        def lock_or_fail(file, *arguments):
            descriptor = file if isinstance(file, int) else file.fileno()
            if os.path.realpath(f"/dev/fd/{descriptor}").startswith(str(directory)):
                raise OSError(request.param, os.strerror(request.param))
            return lock(file, *arguments)

        return lock_or_fail

    def connect_or_fail(database, **options):
        if str(directory) in str(database) and "nolock=1" not in str(database):
            raise sqlite3.OperationalError("disk I/O error")
        return connect(database, **options)

    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, fail_on_mount(getattr(fcntl, name)))
    monkeypatch.setattr(sqlite3, "connect", connect_or_fail)
    return directory


def test_compare_runs_on_a_mount_without_locks(mount_without_locks, opaque_model, questions):
    model = {"function": opaque_model.predict, "revision": "1"}
    for _ in ("computed", "cached"):
        opaque_model.configure()
        (outcome,) = compare([model], ["audio_yesno"], mount_without_locks, ["default"], questions=[questions])
        assert outcome.error is None
    assert opaque_model.count_calls() == 0


def test_fallback_lock_is_exclusive_and_recovers_from_a_killed_owner(mount_without_locks, monkeypatch):
    monkeypatch.setattr(locks, "_STALE_TIMEOUT_SECONDS", 0.1)
    (mount_without_locks / "lock.held").mkdir(parents=True)
    with locks.lock_file(mount_without_locks / "lock"):
        monkeypatch.setattr(locks, "_STALE_TIMEOUT_SECONDS", 60)
    events = []

    def hold_lock():
        with locks.lock_file(mount_without_locks / "lock"):
            events.append("acquired")
            time.sleep(0.02)
            events.append("released")

    threads = [threading.Thread(target=hold_lock) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert events == ["acquired", "released"] * 3


def test_builtin_filter_hash_matches_earlier_releases():
    filters = [{"function": "regex", "regex_pattern": "(yes|no)"}, {"function": "take_first"}]
    assert compute_version(filters) == "5fcb1734e78212979a8ab67b86c96196"
