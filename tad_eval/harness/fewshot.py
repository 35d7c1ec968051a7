"""Selects each question's few-shot examples from a pool, by index. No example shares a clip with its question."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from random import Random
from typing import Any, get_args

from tad_eval.audio.clip import Clip
from tad_eval.benchmarks.questions import FewshotSampler
from tad_eval.errors import TadError, create_unknown_name_error

# Takes indices into the pool, and returns those examples' clips in the same order.
ExampleClipLoader = Callable[[Sequence[int]], Iterable[tuple[Clip, ...]]]


def validate_sampler_name(task_name: str, name: Any) -> None:
    if not isinstance(name, str):
        raise TadError(f"{task_name}: fewshot_config.sampler must be a name. A sampler class cannot compare clips.")
    if name not in get_args(FewshotSampler):
        raise create_unknown_name_error(f"fewshot_config.sampler in {task_name}:", name, get_args(FewshotSampler))


def validate_turn_format(num_fewshot: int, apply_chat_template: bool, fewshot_as_multiturn: bool) -> None:
    if num_fewshot and apply_chat_template and not fewshot_as_multiturn:
        raise TadError("fewshot_as_multiturn=False is unsupported: each example is a turn with its own audio.")


def select_pool_rows[Row](task_name: str, rows: list[Row], fewshot_indices: Any) -> list[Row]:
    if not fewshot_indices:
        return rows
    is_list = isinstance(fewshot_indices, list)
    if not is_list or not all(type(index) is int and 0 <= index < len(rows) for index in fewshot_indices):
        raise TadError(f"{task_name}: fewshot_indices must be a list of row indices from 0 to {len(rows) - 1}.")
    return [rows[index] for index in fewshot_indices]


class ExampleSampler:
    """`default` draws what lm-eval's sampler draws from `rng`, `first_n` takes the first, and `fixed` draws once."""

    def __init__(
        self, task_name: str, name: str, count: int, pool_size: int, rng: Random, is_test_split: bool = False
    ) -> None:
        """With `is_test_split`, lm-eval draws one more example, in case it draws the question itself."""
        if count > pool_size:
            raise TadError(f"{task_name}: num_fewshot={count}, but it has only {pool_size:,} few-shot examples.")
        self._task_name = task_name
        self._count = count
        self._rng = rng
        self._draw_size = min(count + is_test_split, pool_size) if name == "default" else 0
        # The candidates that follow a draw.
        self._order = list(range(pool_size))
        if name != "first_n":
            copy.copy(rng).shuffle(self._order)

    def draw_candidates(self) -> tuple[int, ...]:
        """Return the next question's first candidates. They are empty if all questions have the same candidates."""
        return tuple(self._rng.sample(range(len(self._order)), self._draw_size)) if self._draw_size else ()

    def select_examples(
        self,
        draws: Sequence[tuple[int, ...]],
        clips_by_question: Sequence[tuple[Clip, ...]],
        load_clips: ExampleClipLoader,
        skip_invalid: bool = False,
    ) -> tuple[list[tuple[int, ...]], dict[int, tuple[Clip, ...]]]:
        """Return the examples of each question, and the clips of those examples.

        Clips are compared by content. They are loaded in batches, and only for the candidates that are reached.
        """
        questions = list(zip(draws, clips_by_question, strict=True))
        clips: dict[int, tuple[Clip, ...]] = {}
        selections: dict[tuple[tuple[int, ...], tuple[Clip, ...]], tuple[int, ...]] = {}
        pending = list(dict.fromkeys(questions))
        while pending:
            for draw, question_clips in pending:
                candidates = self._iterate_eligible(draw, question_clips, clips, skip_invalid)
                selections[draw, question_clips] = selection = tuple(islice(candidates, self._count))
                if len(selection) < self._count:
                    raise TadError(
                        f"{self._task_name}: num_fewshot={self._count}, but only {len(selection)} examples are about "
                        f"other clips than {question_clips[0].name}. Add examples, or lower num_fewshot."
                    )
            pending = [key for key in pending if not all(index in clips for index in selections[key])]
            if new_indices := sorted({index for key in pending for index in selections[key]} - clips.keys()):
                clips.update(zip(new_indices, load_clips(new_indices), strict=True))
        used_indices = sorted(set().union(*selections.values()))
        return [selections[key] for key in questions], {index: clips[index] for index in used_indices}

    def _iterate_eligible(
        self,
        draw: tuple[int, ...],
        question_clips: Collection[Clip],
        clips: Mapping[int, tuple[Clip, ...]],
        skip_invalid: bool,
    ) -> Iterator[int]:
        """A candidate whose clips are not loaded yet counts as eligible."""
        # Starting at an offset from the draw gives different questions different replacements.
        offset = draw[0] if draw else 0
        replacements = (self._order[position] for position in range(offset - len(self._order), offset))
        for index in chain(draw, (index for index in replacements if index not in draw)):
            if not any(clip in question_clips or (skip_invalid and clip.error) for clip in clips.get(index, ())):
                yield index
