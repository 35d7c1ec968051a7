"""Test helpers that import no torch, so that tests/unit can use them."""

import functools
import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from tad_eval.metrics.statistics.resampling import ClusterBootstrap

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests/golden"
SHARED = ROOT.parent / "shared"
DATA = SHARED / "data"
needs_shared = pytest.mark.skipif(not DATA.is_dir(), reason="the reference data in ../shared is absent")


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@functools.cache
def load_shared_rows(name):
    with gzip.open(DATA / f"{name}.jsonl.gz", "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def create_clip_names(clip_count):
    return np.array([f"{index:05}" for index in range(clip_count)])


@functools.cache
def create_bootstrap(clip_count):
    return ClusterBootstrap([create_clip_names(clip_count)])
