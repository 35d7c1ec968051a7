"""The multiple-choice parser, and the official word rule of MMAU and MMAR."""

import re
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from unit_support import load_shared_rows, needs_shared

from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.answers.multiple_choice.parser import parse_choice
from tad_eval.answers.multiple_choice.word_rule import passes_word_rule

ANIMALS = ["cat", "dog", "crow", "rooster"]
MOODS = ["sad", "angry", "happy", "fear"]
GENDERS = ["Male", "Female"]
LANGUAGES = ["English", "German", "Chinese", "French"]
COUNTS = ["1", "2", "12", "21"]
TEMPOS = ["120.0 beats per minute", "20.0 beats per minute", "120.5 beats per minute"]
KEYS = ["G major", "C major", "C# major", "A minor"]
NOTES = ["C", "D", "G", "A"]
PEOPLE = ["Man", "Woman", "Man and woman"]


def parse_sakura_options(instruction):
    return [text.strip() for text in re.split(r"\([a-d]\)", instruction)[1:]]


def load_desta_responses(field):
    responses = {row["entry_id"]: row[field] for row in load_shared_rows("mmau/desta25_responses")}
    return [(responses[row["id"]], row) for row in load_shared_rows("mmau/questions")]


def find_mismatches(cases):
    """Return the `cases` that parse incorrectly. Each is (choices, response, expected option text or None)."""
    mismatches = []
    for choices, response, expected in cases:
        index = parse_choice(response, choices)
        actual = None if index is None else choices[index]
        if actual != expected:
            mismatches.append((response, actual))
    return mismatches


def test_the_word_rule_compares_sets_of_words():
    choices = ["near to far", "far to near", "it stays near"]
    assert passes_word_rule("From FAR, to near!", "near to far", choices)
    assert not passes_word_rule("It goes near to far", "near to far", choices)
    assert not passes_word_rule("near", "near to far", choices)
    assert not passes_word_rule("...", "", ["", "dog"])


@needs_shared
@pytest.mark.slow
def test_the_word_rule_reproduces_the_desta_scores():
    def compute_accuracy(field, task=None):
        pairs = [(text, row) for text, row in load_desta_responses(field) if task in (None, row["task"])]
        return round(100 * fmean(passes_word_rule(text, row["answer"], row["choices"]) for text, row in pairs), 2)

    accuracies = [compute_accuracy("response", task) for task in ("sound", "music", "speech", None)]
    assert accuracies == [70.87, 56.29, 71.17, 66.10]
    assert compute_accuracy("response_with_lead_in") == 59.8


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [
        ("mmau", {"letter": 2, "letter and text": 967, "lead-in": 907, "a wrong option": 9, "every option": 1}),
        ("mmar", {"letter": 0, "a wrong option": 20, "every option": 3}),
    ],
)
def test_the_word_rule_reproduces_the_official_defects(name, expected_counts):
    def score_forms(row):
        answer = row["answer"]
        choices = row["choices"]
        letter = get_option_letters(len(choices))[choices.index(answer)]
        forms = {"letter": letter, "letter and text": f"{letter}. {answer}", "lead-in": f"The answer is {answer}"}
        distractors = [passes_word_rule(choice, answer, choices) for choice in choices if choice != answer]
        passed = {form: passes_word_rule(text, answer, choices) for form, text in forms.items()}
        return passed | {"a wrong option": any(distractors), "every option": all(distractors)}

    results = [score_forms(row) for row in load_shared_rows(f"{name}/questions")]
    assert {form: sum(result[form] for result in results) for form in expected_counts} == expected_counts


def test_an_option_is_parsed_from_its_letter_or_text():
    texts = ["B", "b", "(b)", "b)", "[B]", "B.", "**B**", "Answer: B", "answer: b", "Answer B", "option B", "B: dog"]
    texts += ["The correct answer is (B) dog", "<answer>B</answer>", r"\boxed{B}", r"$\boxed{\text{B}}$", "答案是B。"]
    texts += ["**Answer:**\n\nB", "I think it's B.", "B is correct", "dog (B)", "B - a dog", "DOG", "Dogs.", "'dog'"]
    texts += ["A dog barks", "I hear a dog.", "The answer is a dog", "A dog's bark.", "B, because it barks"]
    texts += ["(Option B)"]
    texts += ["<think>A cat? Or (c).</think>B", "A cat, maybe.\n<answer> dog </answer>", "I would go with B here."]
    assert not find_mismatches((ANIMALS, text, "dog") for text in texts)


def test_rejected_and_discussed_options_are_not_chosen():
    texts = [
        "Not a cat but a dog.",
        "Not a cat, a dog.",
        "It isn't a cat, a crow or a rooster. It is a dog.",
        "A dog rather than a cat",
        "More like a dog than a cat.",
        "A cat is not suitable. A dog fits.",
        "Although it may sound like a cat, it is a dog.",
        "No, it's a dog.",
        "There is no doubt that it is a dog.",
        "It is a dog. Cats meow, and crows caw.",
        "It is a dog, because a cat would meow.",
        "Dog. A cat would be quieter.",
        "B. A cat would meow.",
        "The answer is B. Cats meow.",
        "The answer is B. Option A is too quiet, and C is a bird.",
        "B. dog\n\nWhy:\nA. cat: meows\nC. crow: caws",
        "A. cat: meows.\nB. dog: barks.\nC. crow: caws.\nSo it is B.",
        "A. cat - incorrect\nB. dog - correct",
        "It could be a cat or a dog. Therefore it is most likely a dog.",
        "The answer is A. Wait, that is a bark. The answer is B.",
        "Answer: A\nFinal answer: B",
        "I'm not sure, but I would say a dog.",
        "If I had to guess, it is a dog.",
        "Is it a cat? It is a dog.",
        "Which animal is it? (a) cat (b) dog (c) crow (d) rooster\n(b)",
        "A. cat\nB. dog\nC. crow\nD. rooster\nAnswer with the option's letter from the given choices directly.\nB",
        "Of the options (cat, dog, crow, rooster), dog.",
        "USER: Is it a cat? A. cat B. dog C. crow D. rooster ASSISTANT: B",
    ]
    assert not find_mismatches((ANIMALS, text, "dog") for text in texts)


def test_zero_or_several_options_are_unanswered():
    texts = ["", " \n", "E", "A goat.", "A loud bang", "I think so", "Vitamin C", "Category", "None of the above."]
    texts += ["A. dog", "(a) dog", "dog (A)", "The answer is B. cat", "A\ndog"]
    texts += ["either a dog or a cat", "A or B", "A, B", "B/C", "(a) and (b)", "dog\ncat", "Either a dog or a wolf."]
    texts += ["It is a dog barking or a cat meowing.", "It is a dog. It could also be a cat.", "Dog. Or maybe a cat."]
    texts += ["Not a dog.", "Neither a cat nor a dog.", "I don't think it's a dog"]
    texts += ["Dogs bark and cats meow.", "B is incorrect.", "The answer is not B.", "Dog, cat, I can't tell."]
    texts += ["(a) cat (b) dog (c) crow (d) rooster", "A. cat\nB. dog\nC.", "A. cat: meows.\nB. dog: barks."]
    texts += ["<think>It is a dog", "Is it a dog?", "It is a dog or a cat"]
    texts += ["I cannot listen to audio. If it barks, it is a dog.", "I can't tell whether it is a dog."]
    texts += ["None of the above. A dog would bark.", "A dog? No.", "A cat and a dog are both possible."]
    texts += ["The answer is unclear, as a dog can sound like this.", "It is a goat, which is no dog."]
    texts += ["The answer is A. Dog barking."]
    texts += ["It is a dog. A cat is also possible.", "While it may be a cat, a wolf, or a dog, none fits."]
    texts += ["If it meows, (a) would fit. If it barks, (b) would be the best.", "I do not hear the sound of a dog."]
    assert not find_mismatches((ANIMALS, text, None) for text in texts)


def test_derived_forms_and_synonyms_are_matched():
    assert not find_mismatches(
        [
            (MOODS, "The voice is full of sadness.", "sad"),
            (MOODS, "anger", "angry"),
            (MOODS, "She speaks happily.", "happy"),
            (MOODS, "Fearful", "fear"),
            (MOODS, "Fearless", None),
            (MOODS, "Unhappy", None),
            (MOODS, "Sadly, there is too much noise.", None),
            (MOODS, "sad and fearful", None),
            (["Hunger", "Thirst"], "The baby is hungry.", "Hunger"),
            (["Humming", "Diving"], "It dives.", "Diving"),
            (["High", "Low"], "That is highly debatable.", None),
            (["Run", "Running"], "running", "Running"),
            (["Run", "Running"], "runs", None),
            (ANIMALS, "A rooster crowing.", "rooster"),
            (GENDERS, "female", "Female"),
            (GENDERS, "The speaker is a woman.", "Female"),
            (GENDERS, "It's a man's voice.", "Male"),
            (GENDERS, "The speaker is female, not male.", "Female"),
            (GENDERS, "It is a human, one of many.", None),
            (GENDERS, "The speaker could be male or female.", None),
            (GENDERS, "I can't tell if the speaker is male or female.", None),
            (GENDERS, "Asked whether it is male or female, I would say female.", "Female"),
            (GENDERS, "The speaker is male. Female voices are higher.", "Male"),
            (GENDERS, "The speaker is a woman. She says 'the man was a king'.", "Female"),
            (GENDERS, "A woman says: 'He is a good man.'", "Female"),
            (GENDERS, 'The speech is "the old man sat down", and the speaker is female.', "Female"),
            (LANGUAGES, "the speaker is speaking German", "German"),
            (GENDERS, "It is higher than a typical male, so it is female.", "Female"),
            (LANGUAGES, "It is German. Here is the English translation: hello.", "German"),
            (LANGUAGES, "It is Mandarin Chinese.", "Chinese"),
            (LANGUAGES, "The language is French. In English it means 'good day'.", "French"),
            (LANGUAGES, "The language is French, which translates to English as 'good day'.", "French"),
        ]
    )


def test_overlapping_options_and_stop_words_are_disambiguated():
    directions = ["near to far", "far to near"]
    assert not find_mismatches(
        [
            (PEOPLE, "Man and woman", "Man and woman"),
            (PEOPLE, "I hear a man and a woman.", "Man and woman"),
            (PEOPLE, "A woman", "Woman"),
            (directions, "It moves from far to near.", "far to near"),
            (["near to far", "still"], "far to near", None),
            (["Cm to Eb", "Eb to F"], "Cm to Eb to F", None),
            (["Soprano", "Tenor"], "Mezzo-soprano", None),
            (["Entered", "Did not enter"], "He didn't enter.", "Did not enter"),
            (["Is it you?", "Please sit", "Human"], "They would say: Is it you?", "Is it you?"),
            (["Yes", "No"], "No, there is a dog.", "No"),
            (["Yes", "No"], "Yes, and there is no echo.", "Yes"),
            (["Yes", "No"], "There is no way to tell.", None),
            (["Yes", "No"], "No it is not", "No"),
            (["Yes", "No"], "Yes or no", None),
            (["it", "fr"], "It is 'fr', as I hear it.", "fr"),
            (["it", "fr"], "The code is 'it'.", "it"),
            (["善良", "冒险"], "这个词是冒险。", "冒险"),
            (["猫", "狗"], "不是猫，是狗。", "狗"),
            (["감사", "용기"], "용기입니다", "용기"),
            (["कम", "काम"], "काम", "काम"),
            (["Собака", "Кошка"], "Это кошка.", "Кошка"),
            (["+", "-"], "-", "-"),
        ]
    )


def test_numbers_and_notes_are_normalized():
    assert not find_mismatches(
        [
            (COUNTS, "12", "12"),
            (COUNTS, "There are two speakers.", "2"),
            (COUNTS, "twenty-one", "21"),
            (COUNTS, "The one I count is 2.", "2"),
            (COUNTS, "Steps:\n1. Listen.\n2. Count.\nThere are 12.", "12"),
            *((COUNTS, text, None) for text in ("1.2", "-1", "2-3", "2 or 3", "1/2", "two hundred", "more than 2")),
            (["One", "Two"], "2", "Two"),
            *((TEMPOS, text, TEMPOS[0]) for text in ("120 beats per minute", "120", "It is 120 BPM.")),
            (TEMPOS, "120 seconds", None),
            (KEYS, "C major", "C major"),
            (KEYS, "C sharp major", "C# major"),
            (KEYS, "It is in A minor.", "A minor"),
            *((KEYS, text, None) for text in ("B minor", "The key is C.", "It is in a minor key.", "B-flat")),
            (["A#", "C#", "B:min"], "C♯", "C#"),
            (["A#", "C#", "B:min"], "B:min", "B:min"),
            (["A#", "C#", "B:min"], "B:maj", None),
            (["CM7", "Cm7"], "Cm7", "Cm7"),
            (NOTES, "G", "G"),
            (NOTES, "A", None),
            (NOTES, "(A)", "C"),
            (NOTES, "D. A", "A"),
            (NOTES, "The note is A.", "A"),
            (NOTES, "A piano plays G.", "G"),
        ]
    )


def test_duplicate_options_are_equivalent():
    choices = ["cat", "dog", "cow", "dog"]
    assert [parse_choice(text, choices) for text in ("dog", "B", "D", "(d) dog", "B or D")] == [1, 1, 3, 3, 1]


def test_option_letters_continue_after_z():
    choices = [f"sound{index}" for index in range(40)]
    texts = ["E", "I", "The answer is I.", "(z)", "AA", "Answer: AB", "I hear sound3", "I am an AI model."]
    assert [parse_choice(text, choices) for text in texts] == [4, 8, 8, 25, 26, 27, 3, None]


FRAGMENTS = [*"Aab1.,:?()\n' *#", "dog", " or ", "not ", "answer is ", "<answer>", r"\boxed{", "}", "\U00100009"]
random_texts = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(random_texts, st.lists(random_texts, min_size=2, max_size=3))
def test_any_text_parses_to_a_valid_index_or_none(text, choices):
    assert parse_choice(text, choices) in (None, *range(len(choices)))


@needs_shared
@pytest.mark.slow
def test_every_benchmark_option_round_trips():
    option_lists = [row["choices"] for name in ("mmau", "mmar") for row in load_shared_rows(f"{name}/questions")]
    for row in load_shared_rows("sakura/questions"):
        option_lists += [parse_sakura_options(row[f"{hop}_instruction"]) for hop in ("single", "multi")]
    ambiguous_lists = set()
    for choices in dict.fromkeys(map(tuple, option_lists)):
        letters = get_option_letters(len(choices))
        for letter, option in zip(letters, choices, strict=True):
            # A few of MMAR's options are empty, and can be chosen only by letter.
            for text in (option, f"The answer is {option}", letter, f"{letter}. {option}") if option else (letter,):
                index = parse_choice(text, choices)
                if index is None:
                    # The response is one option's letter and another's text.
                    answer = text.removeprefix("The answer is ")
                    assert letters.index(answer) != choices.index(answer), text
                    ambiguous_lists.add(choices)
                else:
                    assert choices[index] == option, (text, choices)
    assert len(ambiguous_lists) == 5


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("track", ["Animal", "Emotion"])
def test_the_parser_agrees_with_the_logged_sakura_judge(track):
    questions = {row["file"]: row for row in load_shared_rows("sakura/questions") if row["track"] == track}
    disagreements = []
    for row in load_shared_rows("sakura/qwen2audio_responses"):
        if (row["track"], row["hop"]) == (track, "single"):
            question = questions[row["file"]]
            index = parse_choice(row["response"], parse_sakura_options(question["single_instruction"]))
            is_correct = index == "abcd".index(question["single_answer"].strip()[1])
            disagreements.append(is_correct != (row["judge"] == "correct"))
    assert len(disagreements) == 500
    assert sum(disagreements) <= 5


@needs_shared
@pytest.mark.slow
def test_a_lead_in_does_not_change_the_parsed_option():
    def parse_responses(field):
        return [parse_choice(text, row["choices"]) for text, row in load_desta_responses(field)]

    indices = parse_responses("response")
    assert parse_responses("response_with_lead_in") == indices
    assert indices.count(None) <= 25
