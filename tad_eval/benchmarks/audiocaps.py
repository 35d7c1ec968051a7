"""Loads the clips and sound labels of AudioCaps-Hallucination (Kuan, Huang and Lee, 2024)."""

from collections import defaultdict
from collections.abc import Collection

from tad_eval.audio.clip import Clip
from tad_eval.benchmarks.loaders import hub
from tad_eval.benchmarks.questions import parse_label
from tad_eval.benchmarks.sound_labels import normalize_sound_name

RANDOM_SPLIT_REPOSITORY = "kuanhuggingface/AudioHallucination_AudioCaps-Random"
AUDIO_REPOSITORY = "kuanhuggingface/audiocaps_hallucination"
AUDIO_REVISION = "89ecbf42744b923421e14dff2ae484d015d88391"


def clip_sounds() -> dict[str, set[str]]:
    """Return each clip's sounds from the Yes rows of the Random split, which requires no audio download."""
    columns = ("audio_index", "object", "label")
    table = hub.load_split(RANDOM_SPLIT_REPOSITORY, columns).data
    sounds = defaultdict(set)
    for clip_name, sound, label in set(zip(*(table.column(name).to_pylist() for name in columns), strict=True)):
        if parse_label(label) == "yes":
            sounds[clip_name].add(normalize_sound_name(sound))
    return dict(sounds)


def clips(names: Collection[str]) -> dict[str, Clip]:
    dataset = hub.load_split(AUDIO_REPOSITORY, ("audio", "youtube_id"), revision=AUDIO_REVISION)
    rows = zip(dataset.data.column("youtube_id").to_pylist(), hub.extract_audio(dataset, "audio"), strict=True)
    files = {name: audio.file for name, audio in rows if audio.file and name in names}
    return {name: hub.load_cached_clip(file, name, is_published=True) for name, file in files.items()}
