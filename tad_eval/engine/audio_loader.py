"""Decodes clips and extracts their features in worker processes, ahead of the engine."""

import os
import pickle
from collections.abc import Callable, Generator

from torch.utils.data import Dataset

from tad_eval.audio.clip import Clip
from tad_eval.audio.references import AudioInput
from tad_eval.engine.processes import can_fork, create_data_loader
from tad_eval.engine.runners.audio_encoder import AudioEncoder
from tad_eval.errors import TadError

_MAX_WORKER_COUNT = 4
# Starting a worker takes as long as loading a few clips.
_MIN_CLIPS_PER_WORKER = 16
_PREFETCHED_CLIPS_PER_WORKER = 8


def choose_loader_count(clip_count: int) -> int:
    """Return the number of workers that load `clip_count` clips for an accelerator. It may be 0."""
    if not can_fork():
        return 0
    spare_core_count = len(os.sched_getaffinity(0)) - 1
    return min(_MAX_WORKER_COUNT, spare_core_count, clip_count // _MIN_CLIPS_PER_WORKER)


class AudioLoader:
    def __init__(
        self, load_audio: Callable[[Clip], AudioInput], audio_encoder: AudioEncoder | None, worker_count: int
    ) -> None:
        """The workers also extract the features that `audio_encoder` takes, if the model runner has one."""
        self._load_audio = load_audio
        self._audio_encoder = audio_encoder
        self._worker_count = worker_count

    def load_clips(self, clips: list[Clip]) -> Generator[AudioInput, None, None]:
        """Yield the audio of each of `clips`, in order. Without workers, a clip is decoded when it is requested."""
        if not self._worker_count:
            yield from map(self._load_audio, clips)
            return
        dataset = _ClipDataset(clips, self._load_audio, self._audio_encoder)
        for item in create_data_loader(dataset, self._worker_count, _PREFETCHED_CLIPS_PER_WORKER, in_order=True):
            if isinstance(item, TadError):
                raise item
            audio, audio_prefix = pickle.loads(item)
            if self._audio_encoder:
                self._audio_encoder.audio_prefixes[audio] = audio_prefix
            yield audio


class _ClipDataset(Dataset[bytes | TadError]):
    """Processes, unlike threads, neither compete with the engine for the GIL nor share its tokenizer."""

    def __init__(
        self, clips: list[Clip], load_audio: Callable[[Clip], AudioInput], audio_encoder: AudioEncoder | None
    ) -> None:
        self._clips = clips
        self._load_audio = load_audio
        self._audio_encoder = audio_encoder

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, index: int) -> bytes | TadError:
        try:
            audio = self._load_audio(self._clips[index])
            audio_prefix = self._audio_encoder.create_audio_prefix(audio) if self._audio_encoder else None
        except TadError as error:  # DataLoader would embed its message in a traceback
            return error
        # DataLoader would pass the tensors through /dev/shm, of which a container may have only 64 MB.
        return pickle.dumps((audio, audio_prefix))
