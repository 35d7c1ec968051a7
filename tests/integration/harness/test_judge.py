"""Open questions that a judge scores, and unanswered responses that it parses."""

import json

import pytest
from custom_tasks import SOUNDS, create_yes_no_rows, get_values, read_leaderboard, run_models, write_task
from lm_eval.loggers import EvaluationTracker
from stub_judge import JudgeHandler, compare_with_reference, get_quoted_response
from stub_server import create_completion, run_stub_server
from support import get_scores, run_cli, run_lm_eval, write_json_lines

import tad_eval
from tad_eval import TadError

pytest.importorskip("openai")

OPEN_ROWS = [{"sound": sound, "question": f"What is in clip {index}?"} for index, sound in enumerate(SOUNDS)]
MODELS = {"good": lambda prompt: f"A {SOUNDS[min(int(prompt[-2]), 4)]}.", "bad": lambda prompt: "A bell."}


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.setenv("TAD_EVAL_CACHE", str(tmp_path / "cache"))
    with run_stub_server() as server:
        server.RequestHandlerClass = JudgeHandler
        server.create_reply = compare_with_reference
        server.metadata = {"judge_url": f"{server.arguments['base_url']}?key=secret-in-url"}
        yield server


def test_judgments_are_scored_logged_cached_and_reported(tmp_path, judge, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-the-model")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: key-of-the-model\nauthorization: key-of-the-model")
    monkeypatch.setenv("TAD_EVAL_JUDGE_API_KEY", "key-of-the-judge")
    write_task(tmp_path, "OpenTask", OPEN_ROWS, "doc_to_target: sound")
    scores, answers = run_models(tmp_path, MODELS, metadata=judge.metadata, log_samples=True)
    assert get_values(scores, "judge_score") == pytest.approx({"good": 5 / 6, "bad": 1 / 6})
    assert answers["judge_reply"].str.startswith("I compared").all()
    assert "Bearer key-of-the-judge" in judge.headers and "key-of-the-model" not in judge.headers
    # Both models give the same response for the bell.
    assert len(judge.requests) == 11
    run_models(tmp_path, MODELS, metadata=judge.metadata)
    assert len(judge.requests) == 11
    rows = read_leaderboard(tmp_path)
    assert rows["model"].tolist() == ["good", "bad"] and (rows["judge_score_low"] < rows["judge_score"]).all()
    files = [file for name in ("out", "report", "cache") for file in (tmp_path / name).rglob("*") if file.is_file()]
    assert not [file for file in files if b"secret-in-url" in file.read_bytes() or b"key-of" in file.read_bytes()]
    assert run_cli("submit", tmp_path / "out/good", "--output", tmp_path / "bundle") == 1


def test_an_unreadable_or_truncated_judgment_is_counted_and_not_scored(tmp_path, judge):
    replies = {"0": "Hard to say.", "1": create_completion("Verdict: correct", "length"), "2": "Verdict: no"}
    judge.create_reply = lambda prompt: replies.get(prompt[0], "Verdict: yes")
    rubric = "rubric: '{{ id }} {{ sound }} {{ response }}'\nverdicts: {yes: 2, no: 0}\ngroup_by: '{{ id // 2 }}'"
    write_task(tmp_path, "OpenTask", OPEN_ROWS, rubric)
    scores, _ = run_models(tmp_path, {"bad": MODELS["bad"]}, metadata=judge.metadata)
    values = scores.set_index("metric")["value"].to_dict()
    assert values == pytest.approx({"judge_score": 1.5, "judge_unreadable": 1 / 3, "group_acc": 0.5, "words": 2})
    assert read_leaderboard(tmp_path).loc[0, "flags"] == "unreadable judgments"


def test_runs_with_different_judges_share_no_leaderboard_test_or_cache(tmp_path, judge):
    write_task(tmp_path, "OpenTask", OPEN_ROWS, "doc_to_target: sound")
    metadata = judge.metadata | {"judge_model": "judge"}
    run_models(tmp_path, {"good": MODELS["good"]}, metadata=metadata)
    # As with llama.cpp, the requested name stays the same when the server loads another file.
    judge.model_id = "another.gguf"
    judge.create_reply = lambda prompt: "No idea."
    run_models(tmp_path, {"same": MODELS["good"]}, metadata=metadata)
    rows = read_leaderboard(tmp_path).set_index("model")
    assert rows["leaderboard"].str.startswith("mine (judge: ").all() and rows["leaderboard"].nunique() == 2
    assert rows["judge_score"].dropna().to_dict() == pytest.approx({"good": 5 / 6})
    with pytest.raises(TadError, match="same judge"):
        tad_eval.paired_test(f"{tmp_path / 'out'},model=good", f"{tmp_path / 'out'},model=same")


def test_a_failing_judge_stops_the_run_and_its_earlier_replies_are_kept(tmp_path, judge):
    write_task(tmp_path, "OpenTask", OPEN_ROWS, "doc_to_target: sound")
    judge.create_reply = lambda prompt: 401 if "clip 3" in prompt else compare_with_reference(prompt)
    metadata = judge.metadata | {"judge_concurrency": 1}
    with pytest.raises(AssertionError, match="The judge at"):
        run_models(tmp_path, {"good": MODELS["good"]}, metadata=metadata)
    judge.create_reply = compare_with_reference
    judge.requests.clear()
    run_models(tmp_path, {"good": MODELS["good"]}, metadata=metadata)
    assert len(judge.requests) == 3


def test_the_judge_parses_only_unanswered_responses_in_lm_eval(tmp_path, judge):
    write_task(tmp_path, "YesNoTask", create_yes_no_rows(), "doc_to_target: answer")
    responses = "{'siren': 'Jawohl', 'bell': 'Hmm', 'beep': 'Eh', 'knock': '', 'rain': 'No.'}"
    (tmp_path / "model.py").write_text(
        f"def answer(audio, sampling_rate, prompt):\n    return {responses}.get(prompt.split()[2], 'Yes.')"
    )
    replies = {"Jawohl": "Verdict: yes", "Hmm": "Verdict: neither", "Eh": "Unclear"}
    judge.create_reply = lambda prompt: replies[get_quoted_response(prompt)]
    arguments = {"function": f"{tmp_path / 'model.py'}:answer", "method": "default"}
    results = run_lm_eval(arguments, ["mine"], judge.metadata | {"judge_unanswered": True}, include_path=str(tmp_path))
    scores = get_scores(results, "mine")
    names = ("acc", "unanswered", "judged", "judge_unreadable")
    assert [12 * scores[name] for name in names] == pytest.approx([9, 3, 3, 1])
    assert "secret-in-url" not in str(results)


def test_the_judge_parses_unanswered_choices(tmp_path, judge):
    rows = [row | {"answer": "AB"[index > 1]} for index, row in enumerate(OPEN_ROWS)]
    write_task(tmp_path, "ChoiceTask", rows, "doc_to_target: answer\ndoc_to_choice: [dog, cat]")
    judge.create_reply = lambda prompt: "Verdict: B" if "B. cat" in prompt else "Verdict: neither"
    metadata = judge.metadata | {"judge_unanswered": True}
    scores, _ = run_models(tmp_path, {"german": lambda prompt: "Katze"}, metadata=metadata)
    assert get_values(scores, "acc") == pytest.approx({"german": 4 / 6})
    assert read_leaderboard(tmp_path).loc[0, ["acc", "judged"]].tolist() == pytest.approx([4 / 6, 1])


def test_an_open_task_is_exported_without_a_judge_and_scored_with_one(tmp_path, judge):
    write_task(tmp_path, "OpenTask", OPEN_ROWS, "doc_to_target: sound")
    assert run_cli("export", "mine", "--include_path", tmp_path, "--output", tmp_path / "export") == 0
    file = tmp_path / "export/questions.jsonl"
    write_json_lines(file, [json.loads(line) | {"response": "A bell."} for line in file.read_text().splitlines()])
    options = ["--include_path", tmp_path, "--metadata", f"judge_url={judge.arguments['base_url']}"]
    assert run_cli("score", file, "--task", "mine", "--name", "bell", "--output", tmp_path / "out", *options) == 0
    assert get_values(tad_eval.load_results(tmp_path / "out").scores, "judge_score") == pytest.approx({"bell": 1 / 6})


def test_predict_only_needs_no_judge_and_gives_no_rank(tmp_path):
    write_task(tmp_path, "OpenTask", OPEN_ROWS, "doc_to_target: sound\ngroup_by: audio")
    tracker = EvaluationTracker(output_path=str(tmp_path / "out"))
    arguments = {"function": lambda audio, sampling_rate, prompt: "A bell.", "method": "default"}
    results = run_lm_eval(
        arguments, ["mine"], include_path=str(tmp_path), evaluation_tracker=tracker, predict_only=True
    )
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    tracker.save_results_samples("mine", samples["mine"])
    assert read_leaderboard(tmp_path)["rank"].isna().all()


def test_an_open_task_without_a_judge_is_ranked_by_its_own_metric(tmp_path):
    metrics = "doc_to_target: sound\nranked_by: exact_match\nmetric_list: [{metric: exact_match}]"
    write_task(tmp_path, "OpenTask", OPEN_ROWS, metrics)
    run_models(tmp_path, {"bell": lambda prompt: "bell"})
    assert read_leaderboard(tmp_path).loc[0, "exact_match"] == pytest.approx(1 / 6)


@pytest.mark.parametrize(
    ("class_name", "extra_yaml", "metadata", "message"),
    [
        ("OpenTask", "doc_to_target: sound", {}, "needs a judge"),
        ("OpenTask", "doc_to_target: sound", {"judge_url": "user:secret@host"}, "^judge_url is invalid"),
        ("OpenTask", "", {}, "needs doc_to_target"),
        ("OpenTask", "rubric: '{{ question }} ok?'", {}, "does not show the response"),
        ("OpenTask", "rubric: '{{ response }} {{ caption }}'", {}, "'caption' is undefined"),
        ("OpenTask", "rubric: missing.jinja", {}, "cannot read rubric"),
        ("OpenTask", "rubric: '{{ response }}'\nverdicts: [good, bad]", {}, "verdicts must give a number"),
        (
            "OpenTask",
            "doc_to_target: sound\nmetric_list: [{metric: judge_score, higher_is_better: false}]",
            {},
            "the highest score",
        ),
        ("OpenTask", "metric_list: [{metric: words}]", {}, "needs ranked_by"),
        ("YesNoTask", "doc_to_target: 'yes'", {"judge_url": "http://127.0.0.1/v1"}, "None of these tasks takes"),
        ("YesNoTask", "doc_to_target: 'yes'", {"judge_unanswered": True}, "needs a judge"),
    ],
)
def test_an_invalid_setup_is_refused_before_the_model_runs(tmp_path, class_name, extra_yaml, metadata, message):
    write_task(tmp_path, class_name, OPEN_ROWS, extra_yaml)
    with pytest.raises(TadError, match=message):
        run_models(tmp_path, MODELS, metadata=metadata)
