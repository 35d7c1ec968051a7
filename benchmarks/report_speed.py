"""Times `tad-eval report`, `test`, `tune`, `submit` and `verify` on simulated runs.

python benchmarks/report_speed.py [DATA]

With DATA (a directory with local copies of the Hub's data sets, or . for the Hub itself) there are 20 models
and five settings on all of AudioCaps-Hallucination, which takes 2 GB of disk. Without, one model on the demo task.
"""

import os
import shutil
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from browsers import Browser
from interfaces import time_command
from simulated_runs import simulate_runs


def create_runs(runs_directory: Path, model_count: int, task: str) -> None:
    """Simulate two models, and copy them under other names, which takes a report just as long."""
    simulate_runs(runs_directory, {f"model-{index}": 0.5 + index / 10 for index in range(min(model_count, 2))}, task)
    for index in range(2, model_count):
        source_name = f"model-{index % 2}"
        copy = shutil.copytree(runs_directory / source_name, runs_directory / f"model-{index}")
        for file in copy.rglob("results_*"):
            file.write_text(file.read_text().replace(f'"{source_name}"', f'"{copy.name}"'))


def format_total_size(*files: Path) -> str:
    return f"{sum(file.stat().st_size for file in files) / 1e6:.1f} MB"


def time_page_interactions(report_directory: Path) -> None:
    browser = Browser("chromium", report_directory)
    steps = {
        "opens": (lambda: browser.open_view(report_directory), "tbody tr"),
        "shows a run": (lambda: browser.follow_link(".name a"), '[data-name="outcomes"]'),
        "lists its answers": (lambda: browser.follow_link(".tabs a", "Answers"), ".answers li"),
    }
    with browser.driver:
        for title, (action, expected_selector) in steps.items():
            start_time = time.perf_counter()
            action()
            browser.find_element(expected_selector)
            print(f"  it {title} in {time.perf_counter() - start_time:.2f} s")


if __name__ == "__main__":
    task = "audiocaps_hall" if sys.argv[1:] else "tad_demo"
    model_count = 20 if sys.argv[1:] else 1
    os.chdir(sys.argv[1] if sys.argv[1:] else ".")
    program = Path(sys.executable).with_name("tad-eval")
    with tempfile.TemporaryDirectory() as directory:
        runs, report, bundle = (Path(directory, name) for name in ("runs", "report", "bundle"))
        # A subprocess keeps this process small, since a child's peak memory starts at its parent's.
        with get_context("spawn").Pool(1) as pool:
            pool.apply(create_runs, (runs, model_count, task))
        time_command(
            f"report of {model_count} models and 5 settings on {task}", program, "report", runs, "--output", report
        )
        page_size = format_total_size(report / "index.html")
        print(f"  its page: {page_size}; its directory: {format_total_size(*report.rglob('*'))}")
        time_page_interactions(report)
        time_command("test of two models", program, "test", runs / "model-0", runs / f"model-{model_count - 1}/tad_1")
        time_command("tune of one model", program, "tune", runs / "model-0")
        time_command("submit of one model", program, "submit", runs / "model-0", "--output", bundle)
        print(f"  its bundle: {format_total_size(*bundle.rglob('*'))}")
        time_command("verify", program, "verify", bundle)
