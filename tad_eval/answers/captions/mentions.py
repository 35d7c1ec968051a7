"""Finds the sounds of a closed vocabulary that a caption claims to be present."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from tad_eval.answers.captions.preprocessing import extract_description

NO_SOUND = "-"
_SOUND_TABLE_PATH = Path(__file__).with_name("sound_words.tsv")

# The candidate sounds of one phrase, the most likely first. Most phrases have one.
SoundMention = tuple[str, ...]


class VocabularyEntry(NamedTuple):
    """A row of sound_words.tsv, whose header documents the phrase syntax. `CaptionJudge.version` hashes the rows."""

    sound: str
    aliases: list[str]
    implied_sounds: list[str]
    phrases: list[str]


@cache
def load_sound_table() -> tuple[VocabularyEntry, ...]:
    entries = []
    for line in _SOUND_TABLE_PATH.read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            sound, *cells = [*line.split("\t"), ""][:4]
            aliases, implied_sounds, phrases = (cell.split("|") if cell else [] for cell in cells)
            entries.append(VocabularyEntry(sound, aliases, [] if sound == NO_SOUND else implied_sounds, phrases))
    return tuple(entries)


class _Role(Enum):
    WORD = auto()
    SOUND = auto()
    SUBJECT = auto()
    PRE_NEGATION = auto()
    POST_NEGATION = auto()
    TOPIC = auto()
    CONJUNCTION = auto()
    CLAUSE_BOUNDARY = auto()


_FUNCTION_PHRASES = {
    _Role.PRE_NEGATION: "=no|=not|=as if/though|never|neither|nor|without|nobody|nothing|none of"
    "|absence/lack/devoid/free/instead of"
    "|lacks/lacking|rather than|unable to"
    # A comparison or a suggested use does not claim a sound.
    "|similar to|reminiscent of|unlike|suitable/perfect/ideal/useful for|=be/often/commonly used in/as/for",
    _Role.POST_NEGATION: "absent/inaudible/missing"
    "|=not present/heard/audible/detected/detectable/there/part/included/among"
    "|=not =be/been heard/detected|: none/=no",
    _Role.TOPIC: "about|mention*|importance of",
    _Role.CONJUNCTION: ",|and",
    _Role.CLAUSE_BOUNDARY: ":|but|except|only|just|however|though|although|yet|besides|other than|apart/aside from"
    "|instead|while|whilst|=as|when|then|before|after|until|because|since|=so|due to|followed/accompanied by|with"
    "|over|amid|during|what|where|throughout|in this",
    # These contain one of the words above in another sense.
    _Role.WORD: "=not only/just/very/too/so/loud/clearly/far|=no doubt/longer|such =as|=not/never stop*"
    "|without stopping/pause/interruption|without a/any pause/break|about to|for about",
}
_AUXILIARIES = frozenset(["is", "are", "was", "were", "being", "be", "been", "can", "has", "have", "does", "do", "did"])
_PRONOUNS = frozenset(["i", "it", "there", "he", "she", "they", "we", "you", "this", "someone"])
_ARTICLES = frozenset(["a", "an", "the"])
_HUMAN_SOUNDS = ("baby", "crowd", "voice")

_SENTENCE_END = re.compile(r"[.!?;\n。()—–]| - ")
_TOKEN = re.compile(r"[^\W_]+|[,:]")


def _tokenize_text(text: str) -> list[str]:
    return _TOKEN.findall(_normalize_caption(text))


def _normalize_caption(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).lower().replace("’", "'")
    text = text.replace("can't", "can not").replace("cannot", "can not").replace("n't", " not")
    return re.sub(r"'s\b", "", text)


def _inflect_word(word: str) -> set[str]:
    """Return the forms of `word`, which is in the phrase syntax. Invalid forms such as "barkking" are harmless."""
    if word.startswith("="):
        return {word[1:]}
    stem = word.removesuffix("*")
    ends_in_y = re.search("[^aeiou]y$", stem)
    if ends_in_y:
        forms = {stem, stem[:-1] + "ies"}
    else:
        forms = {stem, stem + ("es" if stem.endswith(("s", "x", "z", "ch", "sh")) else "s")}
    if word.endswith("*"):
        bases = [stem.removesuffix("e")]
        if re.search("[^aeiou][aeiou][^aeiouwxy]$", stem):
            bases.append(stem + stem[-1])
        forms |= {base + suffix for base in bases for suffix in ("ing", "ed")}
        if ends_in_y:
            forms.add(stem[:-1] + "ied")
    return forms


def create_phrases(name: str, other_names: Collection[str]) -> list[str]:
    """Convert `name` to the phrase syntax. "zipping (clothes)" also matches "zip", unless that is in `other_names`."""
    phrases = []
    for part in re.sub(r"(?<=\S) ?\([^()]*\)", "", name).split(","):
        words = _tokenize_text(part)
        stems = [_list_candidate_stems(word) for word in words]
        if len(words) == 1:
            stems = [[stem for stem in stems[0] if stem == words[0] or stem not in other_names]]
        patterns = ["/".join(f"{stem}*" for stem in candidates) for candidates in stems]
        if patterns:
            phrases.append(" ".join(patterns))
        if len(words) == 2 and any(word.endswith("ing") for word in words):
            phrases.append(" ".join(reversed(patterns)))  # "creaking floor", "floor creaks"
    return phrases


def _list_candidate_stems(word: str) -> list[str]:
    # A stem needs a vowel and three letters, so that "string" and "gas" are not stemmed.
    match = re.fullmatch(r"(?=.*[aeiouy].*(?:ing|s)$)(.{3,}?)(ing|ies|(?<=[sxzh])es|(?<!s)s)", word)
    if not match:
        return [word]
    stem, suffix = match.groups()
    if suffix != "ing":
        return [word, stem + "y" if suffix == "ies" else stem]
    return [word, stem, stem[:-1] if stem[-1] == stem[-2] else stem + "e"]


class _Sense(NamedTuple):
    """One meaning of a phrase."""

    role: _Role
    sound: str = ""
    action: str = ""  # for a SUBJECT, the sound that must follow it: "speech" in "man>speech"
    may_be_verb: bool = False


class _Phrase(NamedTuple):
    next_word_forms: list[set[str]]  # the forms of each word after the first
    sense: _Sense
    is_custom: bool


class _Segment(NamedTuple):
    """The words of one matched phrase, or one unmatched word."""

    role: _Role
    words: list[str]
    senses: list[_Sense]


class Vocabulary:
    """Matches the phrases of the sound table, and `custom_phrases` by sound. A custom phrase has precedence."""

    def __init__(self, custom_phrases: Mapping[str, Iterable[str]] | None = None) -> None:
        self._phrases_by_first_word: dict[str, list[_Phrase]] = defaultdict(list)
        for role, alternatives in _FUNCTION_PHRASES.items():
            for phrase in alternatives.split("|"):
                self._add_phrase(phrase, _Sense(role))
        for entry in load_sound_table():
            for phrase in entry.phrases:
                self._add_phrase(phrase.partition(">")[0].removesuffix("?"), _parse_sense(entry.sound, phrase))
        for sound, phrases in (custom_phrases or {}).items():
            for phrase in phrases:
                self._add_phrase(phrase, _Sense(_Role.SOUND, sound), is_custom=True)
        # Models repeat their sentences, within a response and across clips.
        self._parse_sentence = lru_cache(maxsize=2**16)(self._parse_sentence_uncached)

    def find_mentions(self, text: str) -> set[SoundMention]:
        """Return the sounds that `text` claims. Exclude negations, reasoning blocks, and a speaker's words or topic."""
        description = _normalize_caption(extract_description(text))
        return set().union(*map(self._parse_sentence, _SENTENCE_END.split(description)))

    def find_named_sounds(self, text: str) -> frozenset[str]:
        """Return the sounds that `text` names, whether it claims or denies them."""
        segments = self._segment_words(_tokenize_text(text))
        return frozenset(mention[0] for mention in _extract_mentions(segments) if mention)

    def resolve_name(self, name: str) -> str | None:
        """Return the single sound that all words of `name` denote, as in "dog barking" and "sea waves", or None."""
        segments = self._segment_words(_tokenize_text(name))
        if any(segment.role not in (_Role.SOUND, _Role.SUBJECT) for segment in segments):
            return None
        mentions = self.find_mentions(name)
        return mentions.pop()[0] if len(mentions) == 1 else None

    def _add_phrase(self, phrase: str, sense: _Sense, is_custom: bool = False) -> None:
        word_forms = [set().union(*map(_inflect_word, word.split("/"))) for word in phrase.split()]
        for form in word_forms[0]:
            self._phrases_by_first_word[form].append(_Phrase(word_forms[1:], sense, is_custom))

    def _parse_sentence_uncached(self, sentence: str) -> frozenset[SoundMention]:
        clauses = _split_segments(self._segment_words(_TOKEN.findall(sentence)), _Role.CLAUSE_BOUNDARY)
        return frozenset(mention for clause in clauses for mention in _extract_mentions(_remove_negated_spans(clause)))

    def _segment_words(self, words: list[str]) -> Iterator[_Segment]:
        """Segment `words` by greedy longest match, from left to right."""
        start = 0
        while start < len(words):
            best_rank = (start + 1, False)
            senses = []
            for phrase in self._phrases_by_first_word.get(words[start], ()):
                rank = (_match_phrase(phrase, words, start), phrase.is_custom)
                if rank > best_rank:
                    best_rank = rank
                    senses = [phrase.sense]
                elif rank == best_rank:
                    senses.append(phrase.sense)
            end = best_rank[0]
            yield _Segment(senses[0].role if senses else _Role.WORD, words[start:end], senses)
            start = end


def _parse_sense(sound: str, phrase: str) -> _Sense:
    if sound == NO_SOUND:
        return _Sense(_Role.WORD)
    if ">" in phrase:
        return _Sense(_Role.SUBJECT, sound, action=phrase.partition(">")[2])
    return _Sense(_Role.SOUND, sound, may_be_verb=phrase.endswith("?"))


def _match_phrase(phrase: _Phrase, words: list[str], start: int) -> int:
    """Return the end index of `phrase` at `words[start]`, or 0. "birds singing" also matches "birds are singing"."""
    end = start + 1
    for forms in phrase.next_word_forms:
        if end + 1 < len(words) and words[end] in ("is", "are", "was", "were") and words[end + 1].endswith("ing"):
            end += 1
        if end == len(words) or words[end] not in forms:
            return 0
        end += 1
    return end


def _split_segments(segments: Iterable[_Segment], role: _Role) -> list[list[_Segment]]:
    """Split `segments` before each one that has `role`."""
    parts: list[list[_Segment]] = [[]]
    for segment in segments:
        if segment.role is role:
            parts.append([])
        parts[-1].append(segment)
    return parts


def _remove_negated_spans(clause: list[_Segment]) -> list[_Segment]:
    """Remove each negation's scope from `clause`: up to the next comma or "and", and any list items that follow."""
    parts = _split_segments(clause, _Role.CONJUNCTION)
    affirmed_parts: list[list[_Segment]] = []
    is_negated = False
    for part, is_list_item in zip(parts, _flag_list_items(parts), strict=True):
        if is_negated and is_list_item:
            continue
        cue_index = _find_negation_cue(part)
        is_negated = False
        if cue_index is None:
            affirmed_parts.append(part)
        elif _is_subject_negated(part, cue_index):
            # "Speech and music are absent" negates both nouns; "rain, and music is absent" only the second.
            if any(segment.words in (["are"], ["were"], ["or"]) for segment in part[:cue_index]):
                while affirmed_parts and _is_bare_phrase(affirmed_parts[-1]):
                    affirmed_parts.pop()
        else:
            affirmed_parts.append(part[:cue_index])
            is_negated = cue_index + 1 < len(part)  # "No, rain" negates nothing
    return [segment for part in affirmed_parts for segment in part]


def _find_negation_cue(part: list[_Segment]) -> int | None:
    """Return the index of the first negation or speech topic: "he talks about a dog", not "it is about a dog"."""
    has_speaker = False
    for index, (role, words, senses) in enumerate(part):
        if role in (_Role.PRE_NEGATION, _Role.POST_NEGATION) or (role is _Role.TOPIC and has_speaker):
            return index
        if words[0] in ("he", "she", "speaker") or any("speech" in sense.sound for sense in senses):
            has_speaker = True
    return None


def _is_subject_negated(part: list[_Segment], cue_index: int) -> bool:
    """Return True for "speech is absent" and "a dog is not barking", but not "a man speaks with inaudible words"."""
    cue = part[cue_index]
    if cue.words == ["never"] and part[-1].words[0].startswith(("come", "came", "arriv", "start", "appear")):
        return True
    follows_auxiliary = cue_index > 0 and part[cue_index - 1].words[0] in _AUXILIARIES
    is_last = cue_index + 1 == len(part)
    if cue.role is _Role.POST_NEGATION:
        return follows_auxiliary or is_last
    return follows_auxiliary and cue.words == ["not"] and not is_last and part[cue_index + 1].role is _Role.SOUND


def _flag_list_items(parts: list[list[_Segment]]) -> list[bool]:
    """Return for each of `parts` whether it is a list item ("no speech, music or birds") rather than a statement."""
    flags: list[bool] = []
    precedes_or = False
    for part in reversed(parts):
        words = [word for segment in part if segment.role is not _Role.CONJUNCTION for word in segment.words]
        or_index = next((index for index, word in enumerate(words) if word in ("or", "nor")), None)
        precedes_or = (or_index is not None or precedes_or) and not _is_statement(words[:or_index])
        flags.append(precedes_or or _is_bare_phrase(part) or words[:1] in (["such"], ["like"], ["including"]))
    return flags[::-1]


def _is_bare_phrase(part: list[_Segment]) -> bool:
    """Return whether `part` has at most one word or phrase, which is not a subject with its verb."""
    separators = (_Role.CONJUNCTION, _Role.CLAUSE_BOUNDARY)
    phrases = [words for role, words, _ in part if role not in separators and words != ["any"]]
    return len(phrases) < 2 and all(len(words) == 1 or not _has_verb(words) for words in phrases)


def _has_verb(words: list[str]) -> bool:
    return words[0].endswith("s") or not _AUXILIARIES.isdisjoint(words)


def _is_statement(words: list[str]) -> bool:
    if not words:
        return False
    has_singular_verb = words[0] in _ARTICLES and len(words) > 2 and any(word.endswith("s") for word in words[2:])
    return words[0] in _PRONOUNS or has_singular_verb or not _AUXILIARIES.isdisjoint(words)


def _extract_mentions(clause: Iterable[_Segment]) -> Iterator[SoundMention]:
    subjects: set[tuple[_Sense, ...]] = set()
    has_predicate = False  # if True, the next subject replaces `subjects` instead of extending it
    follows_sound_source = False
    for role, words, senses in clause:
        if role is _Role.SUBJECT:
            if has_predicate:
                subjects = set()
                has_predicate = False
            subjects.add(tuple(senses))
        elif role is _Role.SOUND:
            has_predicate = True
            sounds = tuple(dict.fromkeys(sense.sound for sense in senses if sense.sound))
            mentions = [tuple(sense.sound for sense in subject if sense.action in sounds) for subject in subjects]
            if any(mentions):
                yield from filter(None, mentions)
            elif not (senses[0].may_be_verb and follows_sound_source):
                yield sounds
        if senses or not (words[0] in _AUXILIARIES or words[0].endswith("ly")):
            # "sing" and "scream" are literal after a human source, and figurative after "birds" or "tires".
            follows_sound_source = role is _Role.SOUND and senses[0].sound not in _HUMAN_SOUNDS
