"""The scheduler and the KV cache manager, driven by a simulated model runner."""

import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.kv_cache.manager import PooledKVCacheManager
from tad_eval.engine.scheduler import LengthPredictor, Scheduler
from tad_eval.engine.sequence import (
    TEMPORARY_BRANCH,
    AudioPrefix,
    AudioSegment,
    PromptPrefix,
    Sequence,
    SequenceGroup,
    SequenceOutput,
)

AUDIO_TOKEN_ID = 0


class FakeAudio:
    def __init__(self, key, token_count):
        self.key = key
        self.token_count = token_count


class FakeHiddenState(tuple):
    """A fake hidden state: all the tokens that it was computed from."""

    nbytes = 1

    def clone(self):
        return self


class Simulation:
    """Each slot stores the whole context of its token, so a read of a wrong or stale slot is detected."""

    def __init__(self, groups_by_clip, config, response_lengths, branch_probability=0):
        self.rng = random.Random(0)
        self.branch_probability = branch_probability
        self.config = config
        self.response_lengths = response_lengths
        self.pool = {}
        self.batch_sizes = []
        self.finished_prompts = []
        self.scheduler = Scheduler(iter(groups_by_clip), config, self.create_kv_cache())

    def create_kv_cache(self):
        def create_prompt_prefix(audio):
            audio_prefix = AudioPrefix(audio.token_count, (1, 2), (AUDIO_TOKEN_ID,) * audio.token_count, {})
            return PromptPrefix((1, 2, *audio_prefix.audio_token_ids), [AudioSegment(2, audio.key, audio_prefix)], ())

        return PooledKVCacheManager(self.config, create_prompt_prefix, lambda prompt, audio: tuple(prompt.encode()))

    def execute_batch(self, batch):
        model_output = {}
        for chunk in batch.chunks:
            start = len(chunk.slots) - len(chunk.token_ids)
            context = self.pool[chunk.slots[start - 1]] if start else ()
            assert [self.pool[slot] for slot in chunk.slots[:start]] == [context[: index + 1] for index in range(start)]
            for slot, token_id in zip(chunk.slots[start:], chunk.token_ids, strict=True):
                assert 0 <= slot < self.config.slot_count
                context += (chunk.audio_segment.audio_key if chunk.audio_segment else token_id,)
                self.pool[slot] = context
            model_output |= dict.fromkeys(chunk.ending_sequences, SequenceOutput(FakeHiddenState(context)))
        self.batch_sizes.append(sum(len(chunk.token_ids) for chunk in batch.chunks))
        return model_output

    def run_step(self):
        ready_groups = self.scheduler.record_model_output(self.execute_batch(self.scheduler.schedule_batch()))
        self.scheduler.admit_groups()
        self.scheduler.update_from_outputs({group: self.sample_children(group) for group in ready_groups})
        if self.scheduler.required_slot_count is not None:
            self.config = self.config._replace(slot_count=self.scheduler.required_slot_count)
            self.scheduler.reset_kv_cache(self.config, self.create_kv_cache())

    def sample_children(self, group):
        for sequence in group.sequences:
            audio_keys = (sequence.audio.key,) * sequence.audio.token_count
            expected = (1, 2, *audio_keys, *sequence.prompt.encode(), *sequence.output_token_ids)
            assert sequence.output.last_hidden_state == expected
        key = group.sequences[0].audio.key, group.request.prompt
        if TEMPORARY_BRANCH not in group.references and self.rng.random() < self.branch_probability:
            return [group.create_branching_child(group.methods[0], (400, 401))]
        if len(group.output_token_ids) + 1 == self.response_lengths[key]:
            self.finished_prompts.append(key)
            return []
        return [group.create_child(group.methods, (*group.output_token_ids, 300 + len(group.output_token_ids) % 2))]

    def run_to_completion(self):
        while self.scheduler.has_unfinished_groups():
            self.run_step()
            assert len(self.batch_sizes) < 10_000, "the scheduler makes no progress"


def create_group(audio, prompt, silence=None, max_tokens=12):
    request = SimpleNamespace(prompt=prompt, sampling_params=SimpleNamespace(max_tokens=max_tokens))
    method = SimpleNamespace(
        changes_scores=True, has_layer_logits=False, references=("silence",), resolved_references=("silence",)
    )
    if silence is None:
        return SequenceGroup(request, (method,), (), [Sequence(audio, prompt)])
    sequences = [Sequence(audio, prompt), Sequence(silence, prompt, is_cacheable=True)]
    return SequenceGroup(request, (method,), ("silence",), sequences)


@pytest.fixture
def no_length_prediction(monkeypatch):
    """Make admission fill the pool, which forces preemption."""
    monkeypatch.setattr(LengthPredictor, "predict_slot_count", lambda self, group: 0)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_workload_computes_each_response_once_from_its_own_context(seed, request):
    rng = random.Random(seed)
    if seed % 2:
        request.getfixturevalue("no_length_prediction")
    silences = {length: FakeAudio(f"silence {length}", length) for length in (3, 20)}
    groups_by_clip = []
    response_lengths = {}
    for index in range(rng.randint(1, 8)):
        audio = FakeAudio(f"clip {index}", rng.choice(list(silences)))
        prompts = rng.sample(["a", "ab", "abc", "abd", "xyz"], rng.randint(1, 5))
        groups_by_clip.append([create_group(audio, prompt, silences[audio.token_count]) for prompt in prompts])
        response_lengths |= {(audio.key, prompt): rng.choice([1, 2, 12]) for prompt in prompts}
    config = SchedulerConfig(
        max_batch_tokens=rng.choice([1, 7, 100]),
        slot_count=rng.choice([0, 70, 120, 5000]),
        max_retained_slots=rng.choice([0, 5000]),
        hidden_state_cache_bytes=rng.choice([0, 3, 1000]),
    )
    simulation = Simulation(groups_by_clip, config, response_lengths, branch_probability=0.3 * (seed % 3 == 0))
    simulation.run_to_completion()
    assert sorted(simulation.finished_prompts) == sorted(response_lengths)
    assert max(simulation.batch_sizes) <= config.max_batch_tokens


def test_a_shared_prefix_is_computed_once():
    silence = FakeAudio("silence", 10)
    clips = [FakeAudio(f"clip {index}", 10) for index in range(3)]
    groups_by_clip = [[create_group(audio, prompt, silence) for prompt in ("ab", "ac")] for audio in clips]
    response_lengths = {(audio.key, prompt): 1 for audio in clips for prompt in ("ab", "ac")}
    simulation = Simulation(groups_by_clip, SchedulerConfig(1000, 1000), response_lengths)
    simulation.run_to_completion()
    # The two tokens before the audio, and for each of four inputs its audio and the tokens a, b and c.
    assert sum(simulation.batch_sizes) == 2 + 4 * (10 + 3)


def test_the_newest_groups_are_preempted_and_resume_oldest_first(no_length_prediction):
    clips = [FakeAudio(f"clip {index}", 2) for index in range(4)]
    response_lengths = {(audio.key, "q"): 12 for audio in clips}
    simulation = Simulation([[create_group(audio, "q")] for audio in clips], SchedulerConfig(100, 24), response_lengths)
    scheduler = simulation.scheduler
    while scheduler.preemption_count < 2:
        simulation.run_step()
        arrival_indices = [group.arrival_index for group in (*scheduler.running, *scheduler.waiting)]
        assert arrival_indices == [0, 1, 2, 3]
    assert [bool(group.output_token_ids) for group in scheduler.waiting] == [True, True]
    simulation.run_to_completion()
    assert simulation.finished_prompts == list(response_lengths)


def test_the_scheduler_imports_no_torch():
    code = "import sys, tad_eval.engine.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
