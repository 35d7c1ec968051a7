"""Loads what reports need from the tasks: the ground truth for a bundle, and the clips for a page with audio."""

from collections.abc import Collection, Mapping
from typing import Any

from tad_eval.audio.clip import Clip
from tad_eval.audio.conditions import create_condition, is_builtin_condition
from tad_eval.errors import TadError
from tad_eval.storage.reader import Run, anonymize_clip_name
from tad_eval.submissions.verify import BenchmarkUnavailableError, GroundTruth


class TaskSource:
    def __init__(self, task_options: Mapping[str, Any], include_path: str | None) -> None:
        self._task_options = task_options
        self._include_path = include_path
        # Failures are cached too, since a failed download is slow.
        self._cache: dict[tuple[str, bool], GroundTruth | BenchmarkUnavailableError] = {}

    def load_ground_truth(self, task_name: str, is_rotated: bool) -> GroundTruth:
        key = task_name, is_rotated
        if key not in self._cache:
            try:
                task = self._load_task(task_name, is_rotated, with_audio=False)
                self._cache[key] = GroundTruth(task.benchmark, task.metadata)
            except TadError as error:
                self._cache[key] = BenchmarkUnavailableError(str(error))
        if isinstance(result := self._cache[key], BenchmarkUnavailableError):
            raise result
        return result

    def load_clips(self, run: Run, stored_names: Collection[str]) -> dict[str, Clip]:
        """Return the readable clips of single-clip questions, by `stored_names`, which a bundle may have anonymized.

        They are perturbed as in `run`. A report runs no custom code, so under a custom perturbation there are none.
        """
        perturbation = run.task_metadata.perturbation
        if perturbation and not is_builtin_condition(perturbation.label):
            return {}
        task = self._load_task(run.task, is_rotated=False, with_audio=True)
        clip_names = {
            stored_name: clip_name
            for clip_name in {question.audio for question in task.benchmark.questions if not question.clip_names}
            for stored_name in (clip_name, anonymize_clip_name(clip_name))
            if stored_name in stored_names
        }
        clips = task.benchmark.load_clips(set(clip_names.values()), task.options.audio_dir)
        clips = {stored_name: clips[name] for stored_name, name in clip_names.items() if not clips[name].error}
        if condition := create_condition(perturbation.label) if perturbation else None:
            seed = run.protocol.perturbation_seed or 0
            return {name: condition.perturb_clip(clip, seed) for name, clip in clips.items()}
        return clips

    def _load_task(self, task_name: str, is_rotated: bool, with_audio: bool) -> Any:
        from tad_eval.harness.loading import load_tasks  # takes seconds, and most reports need no task

        options = dict(self._task_options) | ({"rotate": True} if is_rotated else {})
        tasks = load_tasks([task_name], options, self._include_path, with_audio)["tasks"]
        if task_name not in tasks:
            raise TadError(f"{task_name} is a group, not a task.")
        return tasks[task_name]
