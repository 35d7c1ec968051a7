"""The question and benchmark records that every loader returns, and the options that every task accepts."""

import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from tad_eval import fingerprints, limits
from tad_eval.answers.base import CAPTION, MULTIPLE_CHOICE, OPEN, YES_NO
from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.audio.clip import Clip
from tad_eval.audio.directories import search_clips
from tad_eval.benchmarks.sound_labels import add_implied_sounds, is_audioset_name, normalize_sound_name, parse_sounds
from tad_eval.errors import TadError, format_first_items
from tad_eval.options import CoercedString, Options, convert_none_to_string

AnswerFormat = Literal["text", "letter", "index", "number"]
FewshotSampler = Literal["default", "first_n", "fixed"]
# Returns a question's location in its source, such as "line 3", for error messages.
GetLocation = Callable[["Question"], str]

_LABELS = dict.fromkeys(("yes", "true", "1", "1.0"), "yes") | dict.fromkeys(("no", "false", "0", "0.0"), "no")


class TaskOptions(Options):
    """The options that `--metadata` sets."""

    # Overrides the task's prompt.
    prompt: Annotated[CoercedString | None, BeforeValidator(convert_none_to_string)] = None
    # The size of a random subset of the clips, and the seed that samples it.
    clips: int | None = Field(default=None, ge=1)
    seed: int = 0
    unanswered: Literal["wrong", "drop"] = "wrong"
    missing: Literal["stop", "skip"] = "stop"
    audio_dir: CoercedString | None = None
    questions: CoercedString | None = None
    questions_config: CoercedString | None = None
    questions_split: CoercedString | None = None
    audio_column: CoercedString | None = None
    question_column: CoercedString | None = None
    answer_column: CoercedString | None = None
    choices_column: CoercedString | None = None
    # How an answer identifies its option, if that cannot be inferred. `index` is 0-based, and `number` is 1-based.
    answer_format: AnswerFormat | None = None
    # Repeats a multiple-choice question with each cyclic rotation of its options.
    rotate: bool = False
    # These override the task's `output_type` and `fewshot_config.sampler`.
    output_type: Literal["generate_until", "multiple_choice"] | None = None
    fewshot_sampler: FewshotSampler | None = None
    # A specification for `create_condition`.
    perturbation: Annotated[str | Callable[..., Any], BeforeValidator(convert_none_to_string)] = "none"
    # The judge's server. Any part of `judge_url` may be a secret.
    judge_url: str | None = Field(default=None, repr=False)
    judge_model: CoercedString | None = None
    judge_revision: CoercedString | None = None
    judge_max_tokens: int = Field(default=1024, ge=1)
    judge_concurrency: int = Field(default=8, ge=1)
    # Has the judge parse the responses in which the rules find no answer.
    judge_unanswered: bool = False


class Question(NamedTuple):
    id: int
    # The clip's name, or that of the set of `clip_names`. Questions with one name are a cluster for standard errors.
    audio: str
    question: str
    # "yes" or "no", or the correct option's letter. Empty for a caption or an open question.
    label: str = ""
    # The queried sound, and the label that follows from the clip's list of sounds, if the source has them.
    object: str | None = None
    label_corrected: str | None = None
    # The id shared by a Yes question and a No question that are scored together.
    pair: int | None = None
    # True if `label_corrected` is "yes" only because one of the clip's sounds implies `object`.
    implied: bool | None = None
    # Multiple choice: the options, the source's text for the correct one, and the offset of their rotation.
    # An open question has only `target`: its reference answer, which may be empty.
    choices: tuple[str, ...] | None = None
    target: str | None = None
    rotation: int | None = None
    # One value for each of `Benchmark.breakdowns`.
    groups: tuple[str, ...] | None = None
    # Captioning: the clip's sounds and its reference captions.
    sounds: tuple[str, ...] | None = None
    captions: tuple[str, ...] | None = None
    # The clips of a question that has several, in order.
    clip_names: tuple[str, ...] | None = None
    # Set by the task key `group_by`: the index of the question's group, and the number of questions in it.
    group_id: int | None = None
    group_size: int | None = None

    def list_clip_names(self) -> tuple[str, ...]:
        return self.clip_names or (self.audio,)

    @property
    def answer_type(self) -> str:
        if self.choices is not None:
            return MULTIPLE_CHOICE
        if self.sounds is not None:
            return CAPTION
        return YES_NO if self.label or self.target is None else OPEN

    @property
    def has_valid_label(self) -> bool:
        if self.answer_type == YES_NO:
            return self.label in ("yes", "no")
        return self.label in ("", *get_option_letters(len(self.choices or ())))


@dataclass(frozen=True)
class Benchmark:
    questions: Sequence[Question]
    # Loads clips by name from the source. It may download, so it is called only if audio is required.
    fetch: Callable[[Collection[str]], Mapping[str, Clip]]
    # Recorded in the results: `name`, and `hub` if that is the id of a Hub data set.
    source: Mapping[str, Any]
    # Each question's id in the source, if that is not `Question.id`. Imported responses are matched by it.
    entry_ids: Sequence[str] | None = None
    # For a data set: each question's row, and its raw `doc_to_target`.
    rows: Sequence[Mapping[str, Any]] | None = None
    targets: Sequence[Any] | None = None
    # The names of the items of `Question.groups`.
    breakdowns: Sequence[str] = ()
    # A published benchmark's release names, keyed by `compute_content_hash`.
    releases: Mapping[str, str] | None = None
    # For a data set: the names of each `ClassLabel` column.
    classes: Mapping[str, Sequence[str]] | None = None

    def __post_init__(self) -> None:
        if not self.questions:
            raise TadError(f"{self.source['name']} has no questions.")
        if len({row.id for row in self.questions}) < len(self.questions):
            raise TadError(f"{self.source['name']} has duplicate question ids.")
        if ids := [row.id for row in self.questions if not row.has_valid_label]:
            raise TadError(f"The label of questions {format_first_items(ids)} is not 'yes', 'no' or an option letter.")

    def load_clips(self, names: Collection[str], audio_dir: str | None) -> dict[str, Clip]:
        return load_named_clips(names, audio_dir, self.fetch)

    def list_entry_ids(self) -> Sequence[str]:
        return self.entry_ids or [str(row.id) for row in self.questions]

    def compute_fingerprint(self) -> str:
        """Hash the source's content, excluding the labels that the ontology implies."""
        is_yes_no = self.questions[0].answer_type == YES_NO
        field_count = Question._fields.index("implied" if is_yes_no else "clip_names")
        questions = remove_implied_labels(self.questions)
        rows: list[Any] = [row[:field_count] + (row.clip_names or ()) for row in questions]
        if questions[0].group_id is not None:
            rows.append([row.group_id for row in questions])
        return fingerprints.hash_json(rows)


def load_named_clips(
    names: Collection[str], audio_dir: str | None, fetch: Callable[[Collection[str]], Mapping[str, Clip]]
) -> dict[str, Clip]:
    """Return a clip, which may be invalid, for each of `names`. `audio_dir` replaces `fetch`."""
    clips = search_clips(Path(audio_dir).expanduser(), names) if audio_dir else fetch(names)
    return {name: clips.get(name) or Clip.from_error(name, "missing from the data set") for name in names}


def create_audio_fields(clip_names: tuple[str, ...]) -> dict[str, Any]:
    """Return the fields of a `Question` about `clip_names`. `audio` is empty if one of them is."""
    if len(clip_names) == 1:
        return {"audio": clip_names[0]}
    return {"audio": " + ".join(sorted(set(clip_names))) if all(clip_names) else "", "clip_names": clip_names}


def remove_implied_labels(questions: Sequence[Question]) -> list[Question]:
    """Reset `label_corrected` to "no" where it is "yes" only by the ontology."""
    return [row._replace(label_corrected="no") if row.implied else row for row in questions]


def add_corrected_labels(questions: Sequence[Question], sounds: Mapping[str, Collection[str]]) -> list[Question]:
    """Set `label_corrected` from each clip's `sounds`. A question without an `object` keeps its label."""
    if missing := sorted({row.audio for row in questions} - sounds.keys()):
        raise TadError(f"clip_sounds has no entry for {len(missing):,} clips: {format_first_items(missing)}.")
    normalize_name = cache(normalize_sound_name)
    listed = {clip_name: set(map(normalize_name, names)) for clip_name, names in sounds.items()}
    implied = {clip_name: add_implied_sounds(names) for clip_name, names in listed.items()}
    corrected = []
    for row in questions:
        if row.object is None:
            corrected.append(row._replace(label_corrected=row.label))
        elif normalize_name(row.object) in listed[row.audio]:
            corrected.append(row._replace(label_corrected="yes"))
        elif normalize_name(row.object) in implied[row.audio]:
            corrected.append(row._replace(label_corrected="yes", implied=True))
        else:
            corrected.append(row._replace(label_corrected="no"))
    return corrected


def validate_object_names(
    questions: Sequence[Question],
    sounds: Mapping[str, Collection[str]],
    source: str,
    get_location: GetLocation,
    trust_audioset_names: bool = False,
) -> None:
    """Raise if a Yes label was corrected to No only because `object` and `sounds` name a sound differently.

    That is assumed if no clip has or implies the object, or if its words are a subset or a superset of those of one of
    the clip's sounds ("dog barking" and "dog"). With `trust_audioset_names`, an AudioSet class need not be in any clip.
    """
    vocabulary = add_implied_sounds(map(normalize_sound_name, set().union(*sounds.values())))

    @cache
    def is_mismatch(object_name: str, clip_name: str) -> bool:
        name = normalize_sound_name(object_name)
        if name not in vocabulary and not (trust_audioset_names and is_audioset_name(name)):
            return True
        words = set(name.split())
        clip_sounds = map(normalize_sound_name, sounds[clip_name])
        similar = [sound for sound in clip_sounds if words <= set(sound.split()) or words >= set(sound.split())]
        return any(not (is_audioset_name(name) and is_audioset_name(sound)) for sound in similar)

    mismatches = [
        f"{get_location(row)} ({row.object!r} against {'|'.join(sorted(sounds[row.audio]))!r})"
        for row in questions
        if (row.label, row.label_corrected) == ("yes", "no") and is_mismatch(row.object, row.audio)
    ]
    if mismatches:
        raise TadError(
            f"{source}: in {len(mismatches):,} rows labelled Yes, object does not match clip_sounds: "
            f"{format_first_items(mismatches)}. Use the same names in both, correct the labels, or remove clip_sounds."
        )


def apply_clip_sounds(
    questions: list[Question], cells: Sequence[Any], source: str, get_location: GetLocation
) -> list[Question]:
    """Set `label_corrected` from `cells`, the column clip_sounds. A clip's sounds are the union over its rows."""
    sounds: dict[str, set[str]] = {row.audio: set() for row in questions}
    for row, cell in zip(questions, cells, strict=True):
        try:
            sounds[row.audio].update(parse_sounds(cell))
        except ValueError:
            raise TadError(f"{source}, {get_location(row)}: clip_sounds={cell!r:.40} is a malformed list.") from None
    if not any(sounds.values()) or not any(row.object for row in questions):
        return questions
    if locations := [get_location(row) for row in questions if row.label == "yes" and not sounds[row.audio]]:
        raise TadError(f"{source}: clip_sounds is empty, but the answer is yes, in {format_first_items(locations)}.")
    questions = add_corrected_labels(questions, sounds)
    validate_object_names(questions, sounds, source, get_location)
    return questions


def shuffle_clips(names: Iterable[str], seed: int) -> list[str]:
    """Sort `names` by a seeded hash, so that tasks with the same clips sample the same subset."""
    return sorted(names, key=lambda name: fingerprints.hash_json([seed, name]))


def normalize_entry_id(value: object) -> str:
    """Return "7" for 007, 7 and 7.0, since spreadsheets convert between them."""
    text = str(value).strip()
    digits, _, decimals = text.partition(".")
    return str(int(digits)) if digits.isdecimal() and not decimals.strip("0") else text


@lru_cache(maxsize=2**12)
def normalize_clip_name(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def parse_label(value: object) -> str | None:
    return _LABELS.get(str(value).strip().lower())


def validate_questions(questions: Sequence[Question], source: str, get_location: GetLocation) -> list[Question]:
    """Return `questions` with their labels normalized to "yes" and "no". Raises one error for all invalid rows."""
    errors = []
    labeled = []
    for row in questions:
        if message := find_question_error(row):
            errors.append((row, message))
        elif label := parse_label(row.label):
            labeled.append(row if type(row.label) is str and row.label == label else row._replace(label=label))
        else:
            errors.append((row, f"has the answer {str(row.label)[:40]!r}, not yes or no"))
    raise_row_errors(errors, source, get_location)
    return labeled


def find_question_error(row: Question) -> str | None:
    """Check the fields that all answer types have."""
    if not isinstance(row.audio, str) or not row.audio:
        return "has no audio"
    if not isinstance(row.question, str) or not row.question.strip():
        return "has no question"
    if len(row.question) > limits.MAX_QUESTION_CHARACTERS:
        return f"has a question of over {limits.MAX_QUESTION_CHARACTERS:,} characters"
    return None


def raise_row_errors(errors: Sequence[tuple[Question, str]], source: str, get_location: GetLocation) -> None:
    """Raise unless `errors` is empty."""
    if messages := [f"{get_location(row)} {message}" for row, message in errors]:
        raise TadError(f"{source} has {len(messages):,} invalid rows: {format_first_items(messages)}.")
