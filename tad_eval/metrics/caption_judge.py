"""Checks the sounds that a caption mentions against the clip's labels and reference captions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from tad_eval import fingerprints
from tad_eval.answers.captions.mentions import NO_SOUND, Vocabulary, create_phrases, load_sound_table
from tad_eval.benchmarks.sound_labels import add_implied_sounds, normalize_sound_name

# Increment on any change here, in answers/captions/ or in the ontology table that can change a judgment.
RULE_VERSION = 2


class Judgment(NamedTuple):
    mentioned: tuple[str, ...]  # the distinct sounds that the response mentions, sorted
    absent: tuple[str, ...]  # those that neither the clip's labels nor its reference captions contain or imply
    covered: tuple[str, ...]  # the clip's labelled sounds that the response mentions or implies
    missed: tuple[str, ...]  # the clip's other labelled sounds


class _ClipSounds(NamedTuple):
    labeled: set[str]
    present: set[str]


class CaptionJudge:
    """`task_sounds` are a task's label names. Those that are not in the sound table are added to the vocabulary."""

    def __init__(self, task_sounds: Iterable[str] = ()) -> None:
        table = load_sound_table()
        self._sound_by_name = {name: entry.sound for entry in table for name in (entry.sound, *entry.aliases)}
        self._vocabulary = builtin_vocabulary = Vocabulary()
        names = _normalize_names(task_sounds)
        custom_sounds = self._resolve_custom_names(names)
        self._sound_by_name |= custom_sounds
        custom_phrases = {name: create_phrases(name, names) for name, sound in custom_sounds.items() if name == sound}
        if custom_phrases:
            self._vocabulary = Vocabulary(custom_phrases)

        self._implications = self._build_builtin_implications()
        for name in custom_phrases:
            # A "toy train" is also a train, and a "cello" is music.
            mentions = builtin_vocabulary.find_mentions(name)
            self._implications[name] = self._get_ontology_sounds(name) | {mention[0] for mention in mentions}
        self._get_clip_sounds = lru_cache(maxsize=2**14)(self._compute_clip_sounds)
        self.version: str = fingerprints.hash_json([RULE_VERSION, table, custom_sounds, custom_phrases])

    def judge_caption(self, response: str, sounds: Sequence[str], captions: Sequence[str]) -> Judgment:
        """Judge `response` against a clip's labels `sounds` and `captions`. Raise ValueError for an unknown label."""
        labeled, present = self._get_clip_sounds(tuple(sounds), tuple(captions))
        mentions = self._vocabulary.find_mentions(response)
        mentioned = {next((sound for sound in mention if sound in present), mention[0]) for mention in mentions}
        covered = labeled & self._compute_closure(mentioned)
        groups = mentioned, mentioned - present, covered, labeled - covered
        return Judgment(*(tuple(sorted(group)) for group in groups))

    def get_present_sounds(self, sounds: Sequence[str], captions: Sequence[str]) -> set[str]:
        """Return the sounds that a response may correctly mention, given a clip's labels `sounds` and `captions`."""
        return self._get_clip_sounds(tuple(sounds), tuple(captions)).present

    def _resolve_custom_names(self, names: set[str]) -> dict[str, str]:
        """Map each of `names` that is not in the sound table to the sound that it is a synonym of, or to itself."""
        sounds = {name: self._sound_by_name.get(name) or self._vocabulary.resolve_name(name) or name for name in names}
        # A task that has both "dog" and "puppy" distinguishes them.
        name_counts = Counter(sounds.values())
        custom_names = sorted(names - self._sound_by_name.keys())
        return {name: sounds[name] if name_counts[sounds[name]] == 1 else name for name in custom_names}

    def _get_ontology_sounds(self, name: str) -> set[str]:
        """Return the vocabulary's sounds that `name` implies in the AudioSet ontology."""
        return {self._sound_by_name.get(implied, NO_SOUND) for implied in add_implied_sounds([name])} - {NO_SOUND}

    def _build_builtin_implications(self) -> dict[str, set[str]]:
        implications: dict[str, set[str]] = defaultdict(set)
        for sound, aliases, implied_sounds, _ in load_sound_table():
            names = [sound, *aliases] if add_implied_sounds([sound]) != {sound} else aliases
            # A sound with several names implies only their intersection: a whistle need not be an alarm.
            common_sounds = set.intersection(*map(self._get_ontology_sounds, names)) if names else set()
            implications[sound] = common_sounds | set(implied_sounds)
        return implications

    def _compute_closure(self, sounds: Iterable[str]) -> set[str]:
        """Return `sounds` and all the sounds that they transitively imply."""
        closure = set(sounds)
        stack = list(closure)
        while stack:
            new_sounds = self._implications[stack.pop()] - closure
            closure |= new_sounds
            stack.extend(new_sounds)
        return closure

    def _compute_clip_sounds(self, sounds: tuple[str, ...], captions: tuple[str, ...]) -> _ClipSounds:
        names = _normalize_names(sounds)
        if unknown := names - self._sound_by_name.keys():
            raise ValueError(f"The label {min(unknown)!r} is neither in the sound table nor in task_sounds.")
        # Labels are also parsed as captions, so that a response that repeats a label is never penalized.
        mentions = set().union(*map(self._vocabulary.find_mentions, [*captions, *names]))
        unambiguous = {mention[0] for mention in mentions if len(mention) == 1}
        # For a clip without labels, coverage is measured on the sounds of its reference captions.
        labeled = ({self._sound_by_name[name] for name in names} if names else unambiguous) - {NO_SOUND}
        present = self._compute_closure(labeled.union(unambiguous, *map(self._get_ontology_sounds, names)))
        # "A girl speaks" allows both a child and a woman, unless one of them is known to be present.
        ambiguous = [sound for mention in mentions if present.isdisjoint(mention) for sound in mention]
        return _ClipSounds(labeled, present | self._compute_closure(ambiguous))


def _normalize_names(names: Iterable[str]) -> set[str]:
    return set(map(normalize_sound_name, names)) - {""}
