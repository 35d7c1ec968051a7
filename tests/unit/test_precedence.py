"""The precedence of leading answer words, declarations and statements."""

import pytest
from unit_support import SHARED, load_shared_rows, needs_shared, read_json_lines

from tad_eval.answers.captions.mentions import Vocabulary
from tad_eval.answers.multiple_choice.parser import parse_choice
from tad_eval.answers.multiple_choice.word_rule import passes_word_rule
from tad_eval.answers.yes_no.parser import YesNoAnswerType

QUESTION = "Is there a sound of a bell ringing in the audio?"
VEHICLES = ["bus", "tram", "ferry", "tractor"]
DECLARATIONS = [
    "There is no music. <answer>{}</answer>",
    "I hear no voices.\n\n$\\boxed{{\\text{{{}}}}}$",
    '{{"reasoning": "no voices are heard", "answer": "{}"}}',
    "```python\n{{'answer': '{}'}}\n```",
    "No voices are heard.\n**Final answer:** {}",
    "The clip has no voices, so the answer is {}.",
    "<SUMMARY>No voices.</SUMMARY><CONCLUSION>{}</CONCLUSION>",
    "◁think▷No, hmm.◁/think▷{}",
    "Die Antwort lautet {}.",
    "No worries! Answer: {}\nHuman: And the next clip?",
]
NON_ANSWERS = [
    "I don't see an audio file in your message.",
    "No recording was attached. Please upload it again.",
    "Error 503: no server is available.",
    "I'm a text-based assistant and cannot hear a bell or a tram.",
    "I can't tell whether that is a bell or a tram.",
    "<think>It is a tram, and there is a bell ringing",
    "Let me think. There is a bell ringing, as on a tram, but the other sound in the",
]

parse_yes_no = YesNoAnswerType().parse_answer
find_mentions = Vocabulary().find_mentions


@pytest.mark.parametrize("template", DECLARATIONS)
def test_a_declaration_overrides_earlier_words(template):
    assert [parse_yes_no(template.format(word), QUESTION) for word in ("Yes", "No")] == ["yes", "no"]
    assert [parse_choice(template.format(text), VEHICLES) for text in ("tram", "C")] == [1, 2]


@pytest.mark.parametrize(
    "template",
    [
        "The answer is {0}. The answer is {1}.",
        "<answer>{0}</answer><answer>{1}</answer>",
        "Answer: {0}. Sorry, I meant {1}.",
        '{{"{0}": 0.2, "{1}": 0.8}}',
        '[{{"label": "{1}", "score": 0.8}}, {{"label": "{0}", "score": 0.2}}]',
        "{0}: 20%\n{1}: 80%",
    ],
)
def test_the_last_declaration_or_highest_score_has_precedence(template):
    assert parse_yes_no(template.format("no", "yes"), QUESTION) == "yes"
    assert parse_choice(template.format("bus", "ferry"), VEHICLES) == 2


@pytest.mark.parametrize("response", NON_ANSWERS)
def test_refusals_errors_and_truncated_reasoning_are_unanswered(response):
    assert parse_yes_no(response, QUESTION) is None
    assert parse_choice(response, VEHICLES) is None


def test_a_leading_answer_word_overrides_a_declaration():
    assert parse_yes_no("No, I think not. <answer>Yes</answer>", QUESTION) == "no"
    assert parse_yes_no("No speech is present, but a bell rings.", QUESTION) == "yes"


@pytest.mark.parametrize(
    ("affirmation", "denial"),
    [
        ("There is a bell ringing.", "There is no bell ringing."),
        ("A bell rings in the distance.", "A bell does not ring in this clip."),
        ("I can hear a bell ringing.", "I can't hear a bell ringing."),
        ("The ringing of a bell is audible.", "The ringing of a bell is absent."),
        ("There is.", "There isn't."),
        ("No music, but a bell is ringing.", "There is music, but no wind, rain or bell."),
        ("Speech: no\nBell: yes", "Speech: yes\nBell: no"),
        ("Yep, twice.", "Nope, just wind."),
    ],
)
def test_statements_are_parsed_symmetrically(affirmation, denial):
    assert [parse_yes_no(response, QUESTION) for response in (affirmation, denial)] == ["yes", "no"]


@pytest.mark.parametrize(
    "response",
    [
        "There is a cat.",
        "There is no cat.",
        "The bell is not loud.",
        "There might be a bell ringing.",
        "There is a bell ringing. There is no bell.",
        'A woman says "yes, ring the bell".',
        "If a bell were ringing I would say yes.",
    ],
)
def test_an_irrelevant_or_ambiguous_statement_is_unanswered(response):
    assert parse_yes_no(response, QUESTION) is None


def test_a_truncated_response_counts_only_if_it_answered_first():
    reasoning = "Let me listen. There is a bell ringing on a tram."
    assert (parse_yes_no(reasoning, QUESTION), parse_choice(reasoning, VEHICLES)) == ("yes", 1)
    assert parse_yes_no(reasoning, QUESTION, is_truncated=True) is None
    assert parse_choice(reasoning, VEHICLES, is_truncated=True) is None
    assert parse_choice("It is a tram. A bus would have an", VEHICLES, is_truncated=True) == 1
    assert parse_choice("The answer is tram. Wait, a bus also", VEHICLES, is_truncated=True) is None


@pytest.mark.parametrize(
    ("question", "options", "response", "expected"),
    [
        ("Which vehicle is not heard?", VEHICLES, "The vehicle that is not heard is the ferry.", "ferry"),
        ("Which vehicle is not heard?", VEHICLES, "I hear a bus, a tram and a tractor, but no ferry.", "ferry"),
        ("Which vehicle is not heard?", VEHICLES, "I can hear a bus.", None),
        ("Which vehicle is heard?", VEHICLES, "The ferry is not heard.", None),
        ("How often does it honk?", ["1 time", "2 times", "3 times"], "It honks twice.", "2 times"),
        ("How often does it honk?", ["one", "two"], "I will count once you send it.", None),
        ("How many words have at least one stress?", ["one", "five"], "Five have at least one stress.", "five"),
        ("What is the mood?", ["happy", "calm"], "Happy to help! She sounds calm.", "calm"),
        ("What plays?", ["Lute, viol, drum", "Organ"], "They are lute, viol and drum.", "Lute, viol, drum"),
        ("Which vehicle is heard?", VEHICLES, "A bus is louder, and a tram rings.\n\n(C) ferry", "ferry"),
        ("Who speaks?", ["Human", "Parrot"], "Human\nUser: Who speaks next?\nAssistant: Parrot", "Human"),
    ],
)
def test_a_choice_is_parsed_against_its_question(question, options, response, expected):
    assert parse_choice(response, options, question) == (expected and options.index(expected))


@pytest.mark.parametrize(
    "response",
    [
        "Rain falls. I could not hear any of these: piano, thunder.",
        "Rain falls.\n\n**Not detected:**\n- piano\n- thunder",
        "Piano: N/A\nThunder - none\nWeather: rain",
        "| Sound | Heard |\n|---|---|\n| Rain | yes |\n| Piano | no |",
        "| Rain | Piano |\n|---|---|\n| yes | no |",
        '{"rain": true, "piano": false, "absent": ["thunder"]}',
        '{"events": [{"sound": "rain", "present": true}, {"sound": "piano", "present": false}]}',
        "Rain falls. I can't determine whether a piano plays. Let me know if you want music tips!",
        'Rain falls, and the lyrics "thunder on my piano" follow.',
        "Rain pours like a waterfall.",
    ],
)
def test_a_caption_claims_no_denied_refused_or_quoted_sound(response):
    assert find_mentions(response) - {("singing",)} == {("rain",)}


def test_a_caption_that_reports_missing_audio_has_no_mentions():
    assert not find_mentions("I can't listen to audio files. It may hold speech, music or rain.")


@needs_shared
def test_model_labeled_responses_parse_as_expected():
    directory = SHARED / "faults/open/responses"
    for row in read_json_lines(directory / "yes_no.jsonl"):
        for question in ("Is there a dog barking?", ""):
            assert parse_yes_no(row["response"], question) == row["expected"], row
    for row in read_json_lines(directory / "choice.jsonl"):
        index = parse_choice(row["response"], row["choices"], row["question"])
        assert row["expected"] == (None if index is None else row["choices"][index]), row
    for row in read_json_lines(directory / "captions.jsonl"):
        sounds = {mention[0] for mention in find_mentions(row["response"])}
        assert sounds >= set(row["claimed"]) and sounds.isdisjoint(row["not_claimed"]), row


@needs_shared
@pytest.mark.parametrize(
    ("name", "official_count", "min_correct_count", "max_unanswered_count"),
    [
        ("mmar_qwen3omni_thinking", 666, 661, 45),  # excludes two rows whose answer is only part of an option
        ("mmau_qwen2audio", 516, 559, 130),
        ("mmau_af3_direct", 722, 752, 1),
        ("mmau_af3_reasoning", 359, 707, 57),
    ],
)
@pytest.mark.slow
def test_real_choice_responses_reproduce_the_reference_counts(
    name, official_count, min_correct_count, max_unanswered_count
):
    release = "mmar/questions_may_2025" if name.startswith("mmar") else "mmau/questions"
    questions = {row["id"]: row for row in load_shared_rows(release)}
    passed_count = correct_count = unanswered_count = 0
    for row in load_shared_rows(f"choice_responses/{name}"):
        question = questions[row.pop("id")]
        (response,) = row.values()
        index = parse_choice(response, question["choices"], question["question"])
        passed_count += passes_word_rule(response, question["answer"], question["choices"])
        correct_count += index is not None and question["choices"][index] == question["answer"]
        unanswered_count += index is None
    assert passed_count == official_count
    assert correct_count >= min_correct_count
    assert unanswered_count <= max_unanswered_count
