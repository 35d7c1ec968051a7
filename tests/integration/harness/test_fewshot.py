"""The selection of few-shot examples."""

from random import Random

import pytest
from lm_eval.api.samplers import ContextSampler

from tad_eval.audio.clip import Clip
from tad_eval.errors import TadError
from tad_eval.harness.fewshot import ExampleSampler

# Twenty rows, four on each clip.
POOL = [(Clip(f"clip {index // 4}", f"name {index}"),) for index in range(20)]


def select_examples(name, question_clips, count=3, seed=0, pool=POOL, **options):
    sampler = ExampleSampler("task", name, count, len(pool), Random(seed))
    draws = [sampler.draw_candidates() for _ in question_clips]
    return sampler.select_examples(draws, question_clips, lambda indices: [pool[index] for index in indices], **options)


@pytest.mark.parametrize("name", ["default", "first_n", "fixed"])
def test_examples_are_distinct_and_never_share_a_clip_with_their_question(name):
    questions = [*POOL, POOL[0] + POOL[4]]
    selections, clips = select_examples(name, questions)
    for question_clips, selection in zip(questions, selections, strict=True):
        assert len(set(selection)) == 3 and not any(clips[index][0] in question_clips for index in selection)


def test_default_sampler_draws_what_lm_eval_draws():
    upstream = ContextSampler(list(range(20)), rnd=7)
    selections, _ = select_examples("default", [(Clip("other", "other"),)] * 5, seed=7)
    assert selections == [tuple(upstream.sample(3)) for _ in range(5)]


def test_fixed_examples_are_replaced_only_for_their_own_clips():
    (shared, *selections), _ = select_examples("fixed", [(Clip("other", "other"),), *POOL])
    for question_clips, selection in zip(POOL, selections, strict=True):
        kept = tuple(index for index in shared if POOL[index] != question_clips)
        assert selection[: len(kept)] == kept
    assert shared != select_examples("fixed", [(Clip("other", "other"),)], seed=1)[0][0]


def test_invalid_clips_are_skipped_only_on_request():
    pool = [(Clip.from_error("absent", "missing"),), *POOL]
    assert select_examples("first_n", POOL[-1:], pool=pool)[0] == [(0, 1, 2)]
    assert select_examples("first_n", POOL[-1:], pool=pool, skip_invalid=True)[0] == [(1, 2, 3)]


def test_too_few_examples_are_an_error():
    with pytest.raises(TadError, match="only 16 examples are about other clips"):
        select_examples("default", POOL[:1], count=17)
    with pytest.raises(TadError, match="only 20 few-shot examples"):
        select_examples("fixed", POOL[:1], count=21)
