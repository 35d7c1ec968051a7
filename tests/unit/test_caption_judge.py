"""The closed-vocabulary caption judge: its rules, and its false positive rate on human captions."""

from collections import Counter
from itertools import permutations

import pyarrow.parquet as pq
import pytest
from unit_support import DATA, needs_shared

from tad_eval.answers.captions.mentions import NO_SOUND, load_sound_table
from tad_eval.metrics import caption_judge
from tad_eval.metrics.caption_judge import CaptionJudge, Judgment

DEMO_SOUNDS = ["siren", "beep", "knock", "bell", "whistle", "buzzer", "telephone", "drum"]


@pytest.fixture(scope="module")
def judge():
    return CaptionJudge()


@pytest.fixture(scope="module")
def clips():
    rows = pq.read_table(DATA / "audiocaps_hallucination/clips.parquet").to_pylist()
    return sorted(rows, key=lambda row: row["youtube_id"])


def format_mentions(judge, text):
    return "|".join(judge.judge_caption(text, [], []).mentioned)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("A clear recording of some sounds.", ""),
        ("It beeps, and then it BLEEPED.", "beep"),
        ("Two **puppies** yapped at the geese's pond.", "dog|goose"),
        ("Sea_waves", "waves"),
        ("A sewing machine, a machine gun and a train horn.", "machine gun|sewing machine|train horn"),
        ("A fire engine", "fire engine"),
        ("An infant is crying.", "baby cry"),
        ("A man and a woman are talking.", "female speech|male speech"),
        ("A man coughs and speaks.", "cough|male speech"),
        ("A man coughs and a woman speaks.", "cough|female speech"),
        ("A man snores while people talk.", "snoring|speech"),
        ("<think>A cat, perhaps.</think>A dog.", "dog"),
        ("<think>A cat, perhaps", ""),
    ],
)
def test_inflections_and_synonyms_are_matched(judge, text, expected):
    assert format_mentions(judge, text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A plane flies by.", "airplane"),
        ("A helicopter slowly flies north.", "helicopter"),
        ("Flies buzz.", "fly"),
        ("A fly in the room.", "fly"),
        ("Pop music.", "music"),
        ("The audio stream has sound waves.", ""),
        ("A wind instrument.", "wind instrument"),
        ("Training is being done with care.", ""),
        ("I saw it.", ""),
        ("Birds are singing.", "bird"),
        ("Birds chirp and sing.", "bird|chirp"),
        ("A crowd is singing.", "crowd|singing"),
        ("A baby is cooing.", "baby"),
        ("A man talks about cars and trains.", "male speech"),
        ('A woman says "feed the cat. And the dog" and a bell rings.', "bell|female speech"),
        ("The clip is about a dog.", "dog"),
        ("Rain, which would be suitable for a music video.", "rain"),
    ],
)
def test_a_word_in_another_sense_is_not_a_mention(judge, text, expected):
    assert format_mentions(judge, text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No speech.", ""),
        ("Rain without any music.", "rain"),
        ("There are no birds or cars.", ""),
        ("I can’t hear a dog.", ""),
        ("I don't hear a dog, a cat, or any birds.", ""),
        ("No speech, music, dogs barking or cars can be heard.", ""),
        ("No speech and music.", ""),
        ("Neither rain nor wind.", ""),
        ("There are no other sounds, such as music or speech.", ""),
        ("Nobody is talking.", ""),
        ("Speech is absent.", ""),
        ("Speech and music are not present.", ""),
        ("Music cannot be heard.", ""),
        ("The dog isn't barking.", ""),
        ("Speech: none\nMusic: no\nRain: yes", "rain"),
        ("No speech, but a dog barks.", "dog"),
        ("No speech, a dog barks or growls.", "dog|growl"),
        ("No speech. Rain.", "rain"),
        ("There is no music and the wind is blowing.", "wind"),
        ("A dog barks and speech is absent.", "dog"),
        ("Rain, and music is absent.", "rain"),
        ("No sound except for a siren.", "siren"),
        ("Nothing but rain.", "rain"),
        ("Not only rain but also thunder.", "rain|thunder"),
        ("The rain is not heavy.", "rain"),
        ("No, rain.", "rain"),
        ("No dog at first. Then a dog.", "dog"),
    ],
)
def test_negation_scope_is_one_clause_or_list(judge, text, expected):
    assert format_mentions(judge, text) == expected


def test_labels_and_mentions_are_mapped_to_canonical_sounds(judge):
    labels = ["dishes", "pots", "and pans", "Beep", "bleep", "silence", "animal", "dog"]
    assert judge.judge_caption(
        "A dog barks over music and rain.", labels, ["It is raining, with no music."]
    ) == Judgment(
        mentioned=("dog", "music", "rain"), absent=("music",), covered=("animal", "dog"), missed=("beep", "dishes")
    )


def test_a_hypernym_of_a_label_is_present_and_a_hyponym_is_absent(judge):
    assert judge.judge_caption("An animal.", ["dog"], []) == Judgment(("animal",), (), (), ("dog",))
    assert judge.judge_caption("A dog.", ["animal"], []) == Judgment(("dog",), ("dog",), ("animal",), ())
    assert judge.judge_caption("A vehicle's engine.", [], ["A bus."]).absent == ()
    assert judge.judge_caption("A woman speaks.", ["speech"], ["A man speaks."]).absent == ("female speech",)
    assert judge.judge_caption("An explosion.", [], ["A cork pops."]).absent == ("explosion",)


def test_labels_disambiguate_a_mention(judge):
    assert judge.judge_caption("Honking.", ["goose"], []) == Judgment(("goose",), (), ("goose",), ())
    assert judge.judge_caption("Honking.", ["rain"], []).absent == ("horn",)
    assert judge.judge_caption("A goose.", ["car horn"], ["Honking."]).absent == ("goose",)


def test_the_sound_table_is_consistent(judge):
    entries = [entry for entry in load_sound_table() if entry.sound != NO_SOUND]
    sounds = [entry.sound for entry in entries]
    name_counts = Counter([*sounds, *(alias for entry in load_sound_table() for alias in entry.aliases)])
    assert [name for name, count in name_counts.items() if count > 1] == []
    for sound, _, implied_sounds, phrases in entries:
        assert set(implied_sounds) <= set(sounds), sound
        assert {phrase.partition(">")[2] for phrase in phrases} <= {*sounds, ""}, sound
        assert judge.judge_caption(f"I hear {sound}.", [sound], []) == Judgment((sound,), (), (sound,), ())


def test_the_demo_sounds_are_distinct():
    judge = CaptionJudge(DEMO_SOUNDS)
    for present, absent in permutations(DEMO_SOUNDS, 2):
        judgment = judge.judge_caption(f"I hear {present} and {absent}.", [present], [])
        assert judgment == Judgment(tuple(sorted([present, absent])), (absent,), (present,), ())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Kazoo", "Two kazoos."),
        ("zipping (clothes)", "It is zipped."),
        ("creaking_floor", "A floor is creaking."),
        ("marimba, xylophone", "A xylophone."),
        ("toy train", "Toy trains."),
    ],
)
def test_a_custom_sound_is_matched_with_its_inflections(name, text):
    judge = CaptionJudge([name])
    matched = judge.judge_caption(text, [name], [])
    mismatched = judge.judge_caption(text, ["train"], [])
    assert len(matched.mentioned) == 1
    assert matched.mentioned == matched.covered == mismatched.absent
    assert not matched.absent


def test_a_custom_name_is_a_synonym_unless_the_task_has_both_names():
    assert CaptionJudge(["puppy"]).judge_caption("A dog.", ["puppy"], []).covered == ("dog",)
    judge = CaptionJudge(["puppy", "dog", "drum", "drumming"])
    assert judge.judge_caption("Puppies.", ["dog"], []).absent == ("puppy",)
    assert judge.judge_caption("A dog.", ["puppy"], []) == Judgment(("dog",), (), (), ("puppy",))
    assert format_mentions(judge, "A drum, and drumming.") == "drum|drumming"


def test_an_unknown_label_is_rejected(judge):
    with pytest.raises(ValueError, match="kazoo"):
        judge.judge_caption("A kazoo.", ["kazoo"], [])


def test_the_builtin_version_is_unchanged(judge):
    """Stored runs record this hash, so only a change that can alter a judgment may change it."""
    assert judge.version == "23db96b24e1cdd010e3493d563349913"


def test_the_version_depends_on_the_vocabulary_and_the_rule_version(judge, monkeypatch):
    assert CaptionJudge(["Dog", "and pans", "silence"]).version == judge.version
    assert CaptionJudge(["kazoo", "oboe"]).version == CaptionJudge(["oboe", "kazoo"]).version != judge.version
    monkeypatch.setattr(caption_judge, "RULE_VERSION", -1)
    assert CaptionJudge().version != judge.version


@needs_shared
@pytest.mark.slow
def test_the_sound_table_covers_all_audiocaps_labels(judge, clips):
    names = {name for clip in clips for name in clip["label"]}
    assert len(names) == 245
    assert CaptionJudge(names).version == judge.version
    for name in names:
        judgment = judge.judge_caption(name, [name], [])
        assert not judgment.absent, name
        # Alone, this word denotes a location.
        assert not judgment.missed or name == "underground", name


def compute_flagged_rate(judge, clips, offset):
    """Judge each caption against the labels and the other four captions of the clip `offset` positions later."""
    flags = []
    for clip, target in zip(clips, clips[offset:] + clips[:offset], strict=True):
        for index, caption in enumerate(clip["caption"]):
            references = target["caption"][:index] + target["caption"][index + 1 :]
            flags.append(bool(judge.judge_caption(caption, target["label"], references).absent))
    return sum(flags) / len(flags)


@needs_shared
@pytest.mark.slow
def test_human_captions_are_rarely_flagged_unless_the_clip_is_mismatched(judge, clips):
    held_out = clips[1::2]  # tune the table and the rules on the even indices only
    assert compute_flagged_rate(judge, held_out, offset=0) <= 0.2
    assert compute_flagged_rate(judge, held_out, offset=1) >= 0.8
