"""Runs the hosted leaderboard's workflow steps on the commits that GitHub checks out."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from simulated_runs import simulate_runs
from support import run_cli, run_command

from tad_eval.submissions.submit import write_submission

WORKFLOW = Path(".github/workflows/leaderboard.yml")
# The commands with which GitHub runs a step, by the value of `shell`.
SHELLS = {None: ["bash", "-e"], "bash": ["bash", "--noprofile", "--norc", "-eo", "pipefail"]}


def run_git(*arguments):
    return run_command("git", "-c", "user.name=Lab", "-c", "user.email=lab@example.org", *arguments)


def commit_all():
    run_git("add", "--all")
    run_git("commit", "--message", "Change")


def write_file(name, text="{}"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def run_job(name, with_report=False):
    """Return whether the job's steps succeed. Steps that install packages are skipped."""
    workflow = yaml.safe_load(WORKFLOW.read_text())
    shell = SHELLS[workflow.get("defaults", {}).get("run", {}).get("shell")]
    for script in (step["run"] for step in workflow["jobs"][name]["steps"] if "run" in step):
        if script.startswith("tad-eval"):
            if with_report and run_cli(*script.split()[1:]):
                return False
        elif not script.startswith("pip") and subprocess.run([*shell, "-c", script]).returncode:
            return False
    return True


@pytest.fixture
def repository(tmp_path, monkeypatch):
    directory = tmp_path / "repository"
    assert run_cli("host", directory, "--install", "git+https://example.org/tad-eval.git@v1") == 0
    monkeypatch.chdir(directory)
    run_git("init", "--initial-branch", "main")
    commit_all()
    return directory


def check_out_pull_request(repository, monkeypatch, change, change_main):
    """Branch, advance main, and enter a shallow clone of the test merge, as actions/checkout leaves it."""
    run_git("switch", "--create", "submission")
    change()
    commit_all()
    run_git("switch", "main")
    change_main()
    commit_all()
    run_git("switch", "--create", "test-merge")
    run_git("merge", "--no-ff", "--no-edit", "submission")
    depth = yaml.safe_load(WORKFLOW.read_text())["jobs"]["verify"]["steps"][0]["with"]["fetch-depth"]
    run_git("clone", "--depth", depth, repository.as_uri(), repository.with_name("checkout"))
    monkeypatch.chdir(repository.with_name("checkout"))


def test_workflow_uses_current_actions(repository):
    jobs = yaml.safe_load(WORKFLOW.read_text())["jobs"].values()
    expected = ("checkout@v7", "setup-python@v7", "upload-pages-artifact@v5", "deploy-pages@v5")
    assert {step["uses"] for job in jobs for step in job["steps"] if "uses" in step} == {
        f"actions/{action}" for action in expected
    }
    if shutil.which("actionlint"):
        run_command("actionlint", WORKFLOW)


@pytest.mark.parametrize(
    ("changed_file", "is_accepted"),
    [
        ("bundles/new/results.json", True),
        ("bundles/new name/data/results.json", True),
        ("bundles/existing/results.json", False),
        ("bundles/existing/extra.json", False),
        ("bundles/merged_concurrently/extra.json", False),
        ("bundles/results.json", False),
        ("receipts/forged.json", False),
        ("requirements.txt", False),
    ],
)
def test_only_new_bundles_are_accepted_after_main_has_moved(changed_file, is_accepted, repository, monkeypatch):
    def change_main():
        for name in ("bundles/merged_concurrently/results.json", "receipts/existing.json", "README.md"):
            write_file(name)

    write_file("bundles/existing/results.json")
    commit_all()
    check_out_pull_request(repository, monkeypatch, lambda: write_file(changed_file, "changed"), change_main)
    assert run_job("verify") == is_accepted


def test_failure_of_git_diff_fails_the_job(repository):
    """The only commit has no parent. Without pipefail the loop would read no files and succeed."""
    assert not run_job("verify")


@pytest.mark.slow
def test_jobs_verify_bundles_and_build_the_page(repository, tmp_path, monkeypatch):
    simulate_runs(tmp_path / "runs", {"lab/model": 1}, methods=["tad:1"])
    check_out_pull_request(
        repository,
        monkeypatch,
        lambda: write_submission(tmp_path / "runs", Path("bundles/first")),
        lambda: write_file("NOTICE"),
    )
    assert run_job("verify", with_report=True)
    shutil.rmtree("site")
    assert run_job("build", with_report=True) and Path("site/index.html").exists()

    (file,) = Path("bundles/first").glob("results_*.json")
    results = json.loads(file.read_text())
    results["results"]["tad_demo"]["acc,none"] = 1.0
    file.write_text(json.dumps(results))
    assert not run_job("verify", with_report=True)


@pytest.mark.parametrize(
    ("requirement", "is_accepted"),
    [
        ("git+https://SECRET@example.org/tad-eval@v1", False),
        ("git+https://lab:SECRET@example.org/tad-eval", False),
        ("git+https://${TOKEN}@example.org/tad-eval@v1", True),
        ("git+https://lab:${TOKEN}@example.org/tad-eval", True),
        ("git+ssh://git@example.org/tad-eval@v1", True),
    ],
)
def test_credential_is_not_written_to_requirements(requirement, is_accepted, tmp_path, capsys):
    assert (run_cli("host", tmp_path, "--install", requirement) == 0) == is_accepted
    assert (tmp_path / "requirements.txt").exists() == is_accepted
    assert "SECRET" not in capsys.readouterr().err
