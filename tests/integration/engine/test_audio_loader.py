import multiprocessing

import pytest
from support import create_changing_clip, create_clip, run_methods

from tad_eval import TadError
from tad_eval.audio.clip import Clip
from tad_eval.engine.audio_loader import AudioLoader
from tad_eval.engine.engine import Engine
from tad_eval.engine.request import Request, SamplingParams
from tad_eval.engine.runners.audio_encoder import AudioEncoder
from tad_eval.methods.registry import DEFAULT_METHOD

METHODS = ("default", "tad:1", "aad:1:reference=reverse")
REQUESTS = [
    Request(create_clip(seconds=0.5 + seed % 2 / 4, seed=seed), f"Is {index} there?", SamplingParams(3))
    for seed in range(7)
    for index in range(2)
]


@pytest.fixture
def two_loaders(monkeypatch):
    """Load clips in workers, as for an accelerator."""
    monkeypatch.setattr(
        "tad_eval.backends.local.AudioLoader", lambda load_audio, encoder, _: AudioLoader(load_audio, encoder, 2)
    )


def test_workers_give_the_responses_of_a_single_process(model, request):
    expected = run_methods(model, REQUESTS, METHODS)
    request.getfixturevalue("two_loaders")
    assert run_methods(model, REQUESTS, METHODS) == expected


def test_the_engine_neither_decodes_clips_nor_extracts_their_features(model, two_loaders, monkeypatch):
    requests = dict.fromkeys(REQUESTS, (DEFAULT_METHOD,))
    model.select_runner(requests)
    decoded_clips = []
    extracted_inputs = []
    decode = Clip.decode
    create_audio_prefix = AudioEncoder.create_audio_prefix

    def record_decode(clip, *arguments):
        decoded_clips.append(clip)
        return decode(clip, *arguments)

    def record_prefix(encoder, audio):
        if audio.waveform.any():
            extracted_inputs.append(audio)
        return create_audio_prefix(encoder, audio)

    monkeypatch.setattr(Clip, "decode", record_decode)
    monkeypatch.setattr(AudioEncoder, "create_audio_prefix", record_prefix)
    assert sum(map(len, model.generate_outputs(requests, {}))) == len(REQUESTS)
    assert decoded_clips == [] and extracted_inputs == []


def test_an_unreadable_clip_raises_after_the_others_are_cached(model, two_loaders, tmp_path, caplog):
    failing_request = REQUESTS[0]._replace(clip=create_changing_clip(tmp_path))
    with pytest.raises(TadError, match=r"^Clip changed\.wav changed during"):
        run_methods(model, [*REQUESTS, failing_request], cache=tmp_path)
    assert not multiprocessing.active_children()
    with caplog.at_level("INFO", "tad_eval"):
        run_methods(model, REQUESTS, cache=tmp_path)
    assert f"{len(REQUESTS)} of {len(REQUESTS)} answers come from the cache" in caplog.text


def test_an_interrupt_ends_the_workers(model, two_loaders, monkeypatch):
    def interrupt(engine):
        assert len(multiprocessing.active_children()) == 2
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "_run_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_methods(model, REQUESTS)
    assert not multiprocessing.active_children()
