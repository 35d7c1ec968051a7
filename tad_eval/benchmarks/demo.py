"""Questions about synthetic clips that are not in the demo model's training data."""

from collections.abc import Collection
from itertools import product

import numpy as np

from tad_eval.answers.multiple_choice.letters import get_option_letters
from tad_eval.audio.clip import Clip
from tad_eval.audio.synthesis import SAMPLING_RATE, SOUND_GENERATORS, synthesize_waveform
from tad_eval.benchmarks.builder import create_questions
from tad_eval.benchmarks.question_templates import CAPTION_PROMPTS
from tad_eval.benchmarks.questions import Benchmark, Question, TaskOptions

_SEED = 0
_CLIP_COUNT = 24
_CLIP_SECONDS = 4.0
_OPTION_COUNT = 4
# Larger than in any training clip.
_OVERLAP = 0.4
_SOURCE = {"name": "tad-eval's synthetic clips", "release": "2"}


def _sample_labels() -> dict[str, list[str]]:
    """Return each sound alone, then uniformly sampled mixtures of two or three. In training, sounds co-occur."""
    sounds = list(SOUND_GENERATORS)
    rng = np.random.default_rng(_SEED)
    mixtures = [[sound] for sound in sounds]
    for index in range(_CLIP_COUNT - len(sounds)):
        mixtures.append(rng.choice(sounds, 2 + index % 2, replace=False).tolist())
    return {f"{index:02}-{'-'.join(mixture)}": mixture for index, mixture in enumerate(mixtures)}


def _synthesize_clips(names: Collection[str]) -> dict[str, Clip]:
    clips = {}
    for index, (name, sounds) in enumerate(_sample_labels().items()):
        waveform = synthesize_waveform(sounds, _CLIP_SECONDS, np.random.default_rng([_SEED, index]), _OVERLAP)
        clips[name] = Clip.from_array(waveform, SAMPLING_RATE, name)
    return clips


def load(options: TaskOptions, with_audio: bool) -> Benchmark:
    return Benchmark(create_questions(_sample_labels(), "random", _SEED), _synthesize_clips, _SOURCE)


def load_choices(options: TaskOptions, with_audio: bool) -> Benchmark:
    """Create a question for each of a clip's sounds, with absent sounds as the distractors."""
    rng = np.random.default_rng(_SEED)
    letters = get_option_letters(_OPTION_COUNT)
    questions: list[Question] = []
    for name, sounds in _sample_labels().items():
        absent = [sound for sound in SOUND_GENERATORS if sound not in sounds]
        for sound in sounds:
            choices = rng.choice(absent, _OPTION_COUNT - 1, replace=False).tolist()
            target_index = len(questions) % _OPTION_COUNT
            choices.insert(target_index, sound)
            row = Question(len(questions), name, "Which of these sounds is in the audio?", letters[target_index])
            questions.append(row._replace(choices=tuple(choices), target=sound, groups=(str(len(sounds)),)))
    return Benchmark(questions, _synthesize_clips, _SOURCE, breakdowns=["sounds in the clip"])


def load_captions(options: TaskOptions, with_audio: bool) -> Benchmark:
    questions = [
        Question(index, name, prompt, sounds=tuple(sounds), captions=())
        for index, ((name, sounds), prompt) in enumerate(product(_sample_labels().items(), CAPTION_PROMPTS[:2]))
    ]
    return Benchmark(questions, _synthesize_clips, _SOURCE)
