"""Derives tad_eval/benchmarks/audioset_implications.tsv from AudioSet's ontology.

python tools/derive_implications.py ontology.json > tad_eval/benchmarks/audioset_implications.tsv

ontology.json is in the repository audioset/ontology on GitHub.
"""

import json
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

HEADER = """\
# Each AudioSet class, then the classes that it implies: those on every path from it to the ontology's root.
# Derived by tools/derive_implications.py from the AudioSet ontology (Google; Gemmeke et al., ICASSP 2017),
# https://github.com/audioset/ontology. Like the ontology, this table is under CC BY-SA 4.0.
"""


def format_table(ontology: list[dict]) -> str:
    names = {node["id"]: node["name"].lower() for node in ontology}
    parents = defaultdict(list)
    for node in ontology:
        for child in node["child_ids"]:
            parents[child].append(node["id"])

    @cache
    def find_dominators(node: str) -> frozenset[str]:
        """Return the ancestors on every path to the root. Hiss is a child of cat, snake and steam, and implies none."""
        ancestor_sets = [find_dominators(parent) | {parent} for parent in parents[node]]
        return frozenset.intersection(*ancestor_sets) if ancestor_sets else frozenset()

    lines = ("\t".join([name, *sorted(map(names.get, find_dominators(node)))]) for node, name in names.items())
    return HEADER + "".join(f"{line}\n" for line in sorted(lines))


if __name__ == "__main__":
    sys.stdout.write(format_table(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))))
