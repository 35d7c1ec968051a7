"""Parses sound labels, and expands them by the AudioSet ontology."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from tad_eval.benchmarks.loaders.tables import parse_list

_IMPLICATIONS_FILE = Path(__file__).with_name("audioset_implications.tsv")
# The comma-separated parts of an AudioSet class name.
_MAX_CLASS_NAME_PARTS = 4


def normalize_sound_name(text: object) -> str:
    """Map "Sea_waves" and "sea waves" to the same name, so that neither is a negative for the other."""
    words = unicodedata.normalize("NFKC", str(text)).replace("_", " ").replace("’", "'").lower().split()
    return re.sub(" ?, ?", ", ", " ".join(words)).rstrip(".")


@cache
def _load_classes() -> dict[str, list[str]]:
    lines = _IMPLICATIONS_FILE.read_text(encoding="utf-8").splitlines()
    rows = (line.split("\t") for line in lines if not line.startswith("#"))
    return {name: implied for name, *implied in rows}


def _get_aliases(name: str) -> set[str]:
    """AudioCaps-Hallucination uses each part of a class name as a label, as in "chicken, rooster"."""
    return {name, *name.split(", ")}


@cache
def _load_implications() -> dict[str, set[str]]:
    implied_sets = defaultdict(list)
    for name, implied in _load_classes().items():
        for alias in _get_aliases(name):
            implied_sets[alias].append(set().union(*map(_get_aliases, [name, *implied])))
    # A part of several class names, such as "inside", implies the intersection of their sets.
    return {alias: set.intersection(*sets) for alias, sets in implied_sets.items()}


def is_audioset_name(name: str) -> bool:
    return name in _load_implications()


def add_implied_sounds(sounds: Iterable[str]) -> set[str]:
    """Return `sounds` and their ancestors ("bird" implies "animal"). A name outside AudioSet implies nothing."""
    return set().union(*(_load_implications().get(sound, {sound}) for sound in sounds))


def parse_sounds(cell: object) -> list[str]:
    """Parse a list, a list literal, or names separated by | ; or commas. Raises ValueError on a malformed list."""
    cell = parse_list(cell)
    items = cell if isinstance(cell, list | tuple) else [cell]
    texts = (text for item in items if item is not None for text in re.split(r"[|;\n]", str(item)))
    return list(dict.fromkeys(name for text in texts for name in _split_at_commas(normalize_sound_name(text)) if name))


def _split_at_commas(text: str) -> list[str]:
    """Split `text` at commas, except inside an AudioSet class name."""
    parts = [part.strip() for part in text.split(",")]
    names = []
    while parts:
        count = next(
            (end for end in range(_MAX_CLASS_NAME_PARTS, 1, -1) if ", ".join(parts[:end]) in _load_classes()), 1
        )
        names.append(", ".join(parts[:count]))
        parts = parts[count:]
    return names
