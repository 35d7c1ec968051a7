"""Compares the margins of `tad-server` on a running server with those of the local engine, on one checkpoint.

python benchmarks/server_parity.py CHECKPOINT QUESTIONS --server base_url=http://127.0.0.1:8000/v1,model=NAME

The server must run CHECKPOINT in float32. The exit status is 1 if a margin differs by more than --tolerance.
On a server `default` gives only text, so `aad:0` gives its margins.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from tad_eval import compare, load_results

_METHODS = ("default", "aad:0", "tad:1")


def run_model(model: str, questions: Path) -> pd.DataFrame:
    """Return the evidence of `model`, indexed by method and question id, and print the time that the run takes."""
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        (outcome,) = compare([model], ["audio_yesno"], output_directory, _METHODS, questions=[questions])
        if outcome.error:
            sys.exit(outcome.error)
        print(f"{outcome.model}: {time.perf_counter() - start_time:.1f} s", flush=True)
        return load_results(output_directory).answers.set_index(["method", "id"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("questions", type=Path, help="a table of yes/no questions")
    parser.add_argument("--server", required=True, help="the arguments of tad-server")
    parser.add_argument("--tolerance", type=float, default=0.005)
    options = parser.parse_args()
    served = run_model(options.server, options.questions)
    local = run_model(f"{options.checkpoint},dtype=float32", options.questions)
    is_equal = True
    for method in _METHODS:
        actual, expected = (rows.loc[method].sort_index() for rows in (served, local))
        summary = f"{method}: {(actual['answer'] != expected['answer']).sum()} of {len(expected)} answers differ"
        if method != "default":
            difference = (actual["margin"] - expected["margin"]).abs().max(skipna=False)
            is_equal &= bool(difference <= options.tolerance)
            summary += f"; the largest difference between margins is {difference:.1e}"
        print(summary)
    return int(not is_equal)


if __name__ == "__main__":
    sys.exit(main())
