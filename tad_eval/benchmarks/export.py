"""Writes a task's prompts and clips as JSON Lines and WAV files, for a model that runs outside tad-eval."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tad_eval import fingerprints
from tad_eval.audio.clip import Clip
from tad_eval.audio.references import encode_wav
from tad_eval.audio.validation import validate_clips
from tad_eval.errors import TadError
from tad_eval.paths import sanitize_file_name, write_atomically

QUESTIONS_FILE_NAME = "questions.jsonl"


class ExportedQuestion(NamedTuple):
    task: str
    entry_id: str
    audio: str
    prompt: str
    clip: Clip


def get_exported_path(clip_name: str) -> str:
    """Return a sanitized relative path, which a hash of `clip_name` makes unique."""
    return f"audio/{sanitize_file_name(Path(clip_name).stem)[:40]}-{fingerprints.hash_json(clip_name)[:10]}.wav"


def write_export(questions: Iterable[ExportedQuestion], output_directory: Path, sampling_rate: int) -> None:
    """The export contains no labels, so it can be shared with whoever runs the model."""
    rows = list(questions)
    if output_directory.exists() and any(output_directory.iterdir()):
        raise TadError(f"The output directory {output_directory} is not empty.")
    validate_clips((row.clip for row in rows), window_seconds=None, truncate=False)
    clips: dict[str, Clip] = {}
    if conflicts := [row.audio for row in rows if clips.setdefault(row.audio, row.clip) != row.clip]:
        raise TadError(f"Two tasks have different clips named {conflicts[0]}. Export the tasks separately.")
    with write_atomically(output_directory.resolve()) as directory:
        (directory / "audio").mkdir(parents=True)
        for name, clip in clips.items():
            # Float samples are identical to the local backend's input.
            content = encode_wav(clip.decode(sampling_rate), sampling_rate, "FLOAT")
            (directory / get_exported_path(name)).write_bytes(content)
        with (directory / QUESTIONS_FILE_NAME).open("w", encoding="utf-8") as stream:
            for task, raw_id, clip_name, prompt, _ in rows:
                entry_id = int(raw_id) if raw_id.isascii() and raw_id.isdigit() else raw_id
                record = {"task": task, "entry_id": entry_id, "audio": get_exported_path(clip_name), "prompt": prompt}
                print(json.dumps(record, ensure_ascii=False), file=stream)
