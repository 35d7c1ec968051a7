"""Builds balanced question sets from labelled clips, with AudioCaps-Hallucination's negative sampling."""

import json
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path

from tad_eval.audio.directories import find_files
from tad_eval.benchmarks.loaders.tables import read_table, validate_row_count
from tad_eval.benchmarks.question_templates import QUESTION_TEMPLATES
from tad_eval.benchmarks.questions import Question, normalize_clip_name
from tad_eval.benchmarks.sound_labels import add_implied_sounds, parse_sounds
from tad_eval.errors import TadError, format_first_items
from tad_eval.paths import write_atomically

_SAMPLING_METHODS = ("random", "popular", "adversarial")
_COLUMNS = {
    "audio": ("audio", "file", "file_name", "filename", "path", "youtube_id", "audio_index"),
    "sound": ("sound", "sounds", "label", "labels", "category", "class"),
}
# A class index or an AudioSet id would produce a question about "the sound of 3".
_CLASS_ID = re.compile(r"[\d.]+|/\w/.*")


def read_labels(file: Path) -> dict[str, list[str]]:
    """Return each clip's sounds. A clip may have several rows, and a cell several sounds."""
    labels: dict[str, list[str]] = defaultdict(list)
    invalid_locations = []
    for location, values in read_table(file, _COLUMNS):
        try:
            names = parse_sounds(values["sound"])
        except ValueError:
            names = []
        if not names or not values["audio"] or any(map(_CLASS_ID.fullmatch, names)):
            invalid_locations.append(location)
        else:
            sounds = labels[normalize_clip_name(str(values["audio"]))]
            sounds += [name for name in names if name not in sounds]
    if invalid_locations:
        locations = format_first_items(invalid_locations)
        raise TadError(f"{file.name}: every row requires a clip and sound names (such as dog|rain); see {locations}.")
    if not labels:
        raise TadError(f"{file.name} lists no clips.")
    return labels


def create_questions(labels: Mapping[str, Sequence[str]], sampling: str, seed: int) -> list[Question]:
    """Return a question for each template and each of a clip's sounds, and as many about absent sounds."""
    validate_row_count(2 * len(QUESTION_TEMPLATES) * sum(map(len, labels.values())), "The question set")
    rng = random.Random(f"{seed}-{sampling}")
    frequencies = Counter(sound for sounds in labels.values() for sound in sounds)
    vocabulary = sorted(frequencies)
    co_occurrences: dict[str, Counter[str]] = defaultdict(Counter)
    for sounds in labels.values():
        for sound, other_sound in permutations(sounds, 2):
            co_occurrences[sound][other_sound] += 1

    questions: list[Question] = []
    for clip_name, sounds in labels.items():
        present = add_implied_sounds(sounds)
        absent = [sound for sound in vocabulary if sound not in present]
        if not absent:
            raise TadError(f"Clip {clip_name} has or implies every labelled sound, so no negative can be sampled.")
        rng.shuffle(absent)  # the sorts below are stable, so this breaks their ties
        if sampling == "popular":
            absent.sort(key=frequencies.__getitem__, reverse=True)
        elif sampling != "random":
            absent.sort(key=sum((co_occurrences[sound] for sound in sounds), Counter[str]()).__getitem__, reverse=True)
        count = min(len(sounds), len(absent))
        for template in QUESTION_TEMPLATES:
            for sound in (*sounds[:count], *absent[:count]):
                label = "yes" if sound in sounds else "no"
                questions.append(Question(len(questions), clip_name, template.format(sound), label, sound))
    return questions


def build_question_sets(
    labels_file: Path, output_directory: Path, seed: int = 0, audio_dir: Path | None = None
) -> dict[Path, int]:
    """Write a JSON Lines file for each sampling method, and return each file's row count."""
    labels = read_labels(labels_file)
    directories = [audio_dir] if audio_dir else [labels_file.parent, labels_file.parent / "audio"]
    matches_by_directory = [find_files(directory, labels) for directory in directories]
    audio_paths = {}
    for name in labels:
        if file := next((matches[name][0] for matches in matches_by_directory if matches[name]), None):
            relative_path = os.path.relpath(file.parent.resolve() / file.name, output_directory.resolve())
            audio_paths[name] = Path(relative_path).as_posix()
    sets = {output_directory / f"{name}.jsonl": create_questions(labels, name, seed) for name in _SAMPLING_METHODS}
    if existing_files := [file for file in sets if file.exists()]:
        raise TadError(f"{existing_files[0]} already exists. Remove it, or choose another --output.")
    for file, questions in sets.items():
        with write_atomically(file) as temporary_file, temporary_file.open("w", encoding="utf-8") as stream:
            for row in questions:
                record = {"audio": audio_paths.get(row.audio, row.audio), "question": row.question, "answer": row.label}
                extra_fields = {"object": row.object, "clip_sounds": "|".join(labels[row.audio])}
                print(json.dumps(record | extra_fields, ensure_ascii=False), file=stream)
    return {file: len(questions) for file, questions in sets.items()}
