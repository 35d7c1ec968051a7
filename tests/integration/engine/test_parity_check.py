"""Each fault is injected into the packed runner alone, and the parity check must reject that runner."""

from itertools import pairwise

import numpy as np
import pytest
import tiny_models
import torch
from slow_cases import mark_slow_after
from support import assert_same_responses, create_requests, create_waveform, run_cli, run_methods

from tad_eval import TadError
from tad_eval.answers.base import YES_NO, get_answer_token_ids
from tad_eval.audio.clip import Clip
from tad_eval.audio.references import AudioInput
from tad_eval.backends.local import LocalBackend
from tad_eval.engine.attention import sdpa_plan
from tad_eval.engine.attention.backend import AttentionBackend
from tad_eval.engine.attention.sdpa import SDPABackend
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.kv_cache.pool import KVCachePool
from tad_eval.engine.parity_check import ParityCheck
from tad_eval.engine.request import Request, SamplingParams
from tad_eval.engine.runners.audio_encoder import AudioEncoder
from tad_eval.engine.runners.packed import PackedRunner
from tad_eval.engine.runners.packed_forward import PackedForward
from tad_eval.models.adapter import ModelAdapter

pytestmark = pytest.mark.allows_fallback


def patch_return_value(monkeypatch, owner, name, transform):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: transform(original(*args, **kwargs)))


def offset_yes_logits(monkeypatch, model):
    yes_token_ids = torch.tensor(
        get_answer_token_ids(model.answer_types[YES_NO], model.prompt_builder.tokenizer)["yes"]
    )
    patch_return_value(
        monkeypatch,
        PackedRunner,
        "compute_logits",
        lambda logits: logits.index_add(1, yes_token_ids, torch.ones(len(logits), len(yes_token_ids)) / 2),
    )


def drop_audio_embeddings(monkeypatch, model):
    monkeypatch.setattr(PackedForward, "_insert_audio_embeddings", lambda self, embeddings: None)


def rotate_audio_embeddings(monkeypatch, model):
    patch_return_value(monkeypatch, AudioEncoder, "_compute_embeddings", lambda embeddings: embeddings.roll(3, dims=1))


def leak_between_clips(monkeypatch, model):
    """Make each tile attend also to the last key of the previous tile."""

    def add_leaked_slots(tiles):
        leaking_tiles = [
            tile._replace(
                slots=np.append(tile.slots, previous.slots[-1]),
                visible=np.pad(tile.visible, ((0, 0), (0, 1)), constant_values=True),
            )
            for previous, tile in pairwise(tiles)
        ]
        return tiles[:1] + leaking_tiles

    patch_return_value(monkeypatch, sdpa_plan, "create_tiles", add_leaked_slots)


def leak_between_questions(monkeypatch, model):
    def remove_masks(tiles):
        return [tile._replace(visible=np.ones_like(tile.visible)) for tile in tiles]

    patch_return_value(monkeypatch, sdpa_plan, "create_tiles", remove_masks)


def ignore_sliding_window(monkeypatch, model):
    attend = AttentionBackend.attend
    monkeypatch.setattr(AttentionBackend, "attend", lambda *arguments: attend(*arguments[:-1], None))


def retain_stale_values(monkeypatch, model):
    """Make a reused slot retain 5% of its previous values."""
    write = KVCachePool.write_slots
    written_slots = {}

    def write_blended(self, layer, slots, keys, values):
        used_slots = written_slots.setdefault((self, layer), set())
        if reused_rows := [row for row, slot in enumerate(slots.tolist()) if slot in used_slots]:
            values[reused_rows] = values[reused_rows].lerp(self.layers[layer].values[slots[reused_rows]], 0.05)
        used_slots.update(slots.tolist())
        return write(self, layer, slots, keys, values)

    monkeypatch.setattr(KVCachePool, "write_slots", write_blended)


def shift_positions(monkeypatch, is_shifted):
    """Add 1 to the position of each token id for which `is_shifted` is true."""
    original = ModelAdapter.compute_last_hidden_states

    def compute_shifted(self, inputs):
        return original(self, inputs | {"position_ids": inputs["position_ids"] + is_shifted(inputs["input_ids"])})

    monkeypatch.setattr(ModelAdapter, "compute_last_hidden_states", compute_shifted)


def shift_text_positions(monkeypatch, model):
    shift_positions(monkeypatch, lambda input_ids: input_ids != model.prompt_builder.audio_token_id)


def shift_last_position(monkeypatch, model):
    shift_positions(
        monkeypatch, lambda input_ids: input_ids == model.prompt_builder.dummy_prompt_tokens.suffix_token_ids[-1]
    )


FAULTS = [
    offset_yes_logits,
    drop_audio_embeddings,
    rotate_audio_embeddings,
    leak_between_clips,
    leak_between_questions,
    retain_stale_values,
    shift_text_positions,
    shift_last_position,
]


@pytest.mark.parametrize("dtype", mark_slow_after(1, ["float32", "bfloat16"]))
@pytest.mark.parametrize("inject_fault", mark_slow_after(2, FAULTS), ids=lambda inject_fault: inject_fault.__name__)
def test_an_injected_fault_is_detected(inject_fault, dtype, tiny_checkpoint, monkeypatch, caplog):
    model = LocalBackend({"pretrained": tiny_checkpoint, "dtype": dtype, "device": "cpu"})
    requests = dict.fromkeys(create_requests(), ())
    assert model.select_runner(requests).model_runner.name == "shared"
    inject_fault(monkeypatch, model)
    assert model.select_runner(requests).model_runner.name == "prefix"
    (message,) = caplog.messages
    assert message.startswith("attention_backend=sdpa failed the parity check")
    assert "pass parity_check=warn. Using engine=prefix, which is about 15 times slower" in message


@pytest.mark.slow
@pytest.mark.parametrize(("window", "faults"), [(512, FAULTS), (12, [ignore_sliding_window])], ids=["512", "12"])
def test_amplified_rounding_passes_and_faults_do_not(window, faults, tmp_path, monkeypatch):
    """Gemma-3n-E4B's 35 layers, whose sharp attention amplifies rounding errors until they rival the logits."""
    text = tiny_models.GEMMA_CONFIG | tiny_models.PER_LAYER_CONFIG | {"laurel_rank": 4, "head_dim": 32}
    text |= {"num_hidden_layers": 35, "num_kv_shared_layers": 15, "layer_types": None, "sliding_window": window}
    checkpoint = tiny_models.save_checkpoint("gemma3n", tmp_path, components=tiny_models.create_gemma3n(text))
    model = LocalBackend({"pretrained": str(checkpoint), "dtype": "bfloat16", "device": "cpu"})
    builder = model.prompt_builder
    token_ids = get_answer_token_ids(model.answer_types[YES_NO], builder.tokenizer)
    token_sets = {answer: torch.tensor(ids) for answer, ids in token_ids.items()}
    adapter = ModelAdapter(model.model, model.checkpoint.model_spec)
    audio = AudioInput.from_waveform(create_waveform())
    check = ParityCheck(adapter, builder, token_sets, audio, [request.prompt for request in create_requests()])

    @torch.inference_mode()
    def find_failure():
        return check.compare_runner(PackedRunner(adapter, builder, SDPABackend), SchedulerConfig(1024)).failure

    assert find_failure() is None
    with monkeypatch.context() as fixed_tolerances:
        fixed_tolerances.setattr("tad_eval.engine.parity_check._NOISE_FACTOR", 0)
        assert find_failure()
    for inject_fault in faults:
        with monkeypatch.context() as inner_patch:
            inject_fault(inner_patch, model)
            assert find_failure(), inject_fault.__name__


def test_an_unexpected_exception_is_logged_with_its_traceback(model, monkeypatch, caplog):
    monkeypatch.setattr(PackedForward, "_insert_audio_embeddings", lambda self, embeddings: 1 / 0)
    assert model.select_runner(dict.fromkeys(create_requests(), ())).model_runner.name == "prefix"
    assert "in <lambda>" in caplog.text and "ZeroDivisionError: division by zero" in caplog.text
    assert "parity check" not in caplog.text


@pytest.mark.slow
def test_an_overridden_failure_is_recorded_and_its_responses_are_not_reused(tiny_checkpoint, monkeypatch, tmp_path):
    model = LocalBackend({"pretrained": tiny_checkpoint, "parity_check": "warn"})
    with monkeypatch.context() as inner_patch:
        offset_yes_logits(inner_patch, model)
        faulty = run_methods(model, create_requests(), ["default"], tmp_path)
    metadata = model.get_runtime_metadata()
    assert metadata.engine == "shared"
    assert metadata.parity_failure.startswith("its margins differed from engine=plain by 0.5")
    correct = run_methods(LocalBackend({"pretrained": tiny_checkpoint}), create_requests(), ["default"], tmp_path)
    for key, response in correct.items():
        assert faulty[key].evidence["margin"] == pytest.approx(response.evidence["margin"] + 0.5, abs=1e-3)


@pytest.mark.slow
def test_a_report_marks_a_run_that_overrode_a_failure(model, tiny_checkpoint, questions, tmp_path, monkeypatch, capsys):
    offset_yes_logits(monkeypatch, model)
    options = "--methods", "default", "--questions", questions, "--gen_kwargs", "max_gen_toks=2"
    assert (
        run_cli("compare", "--model", f"{tiny_checkpoint},parity_check=warn", *options, "--output", tmp_path / "out")
        == 0
    )
    assert "failed parity check" in capsys.readouterr().out


@pytest.mark.slow
def test_the_fallback_runner_matches_the_eager_runner(model, tiny_checkpoint, monkeypatch):
    drop_audio_embeddings(monkeypatch, model)
    assert_same_responses(
        run_methods(model, create_requests()),
        run_methods(LocalBackend({"pretrained": tiny_checkpoint, "engine": "plain"}), create_requests()),
    )


@pytest.mark.slow
def test_the_eager_runner_is_selected_if_both_others_fail(model, monkeypatch, caplog):
    tokenize_suffix = model.prompt_builder.tokenize_suffix
    monkeypatch.setattr(
        model.prompt_builder, "tokenize_suffix", lambda *args, **kwargs: tokenize_suffix(*args, **kwargs)[:-1]
    )
    run_methods(model, create_requests())
    assert "differed from engine=plain" in caplog.text
    assert model.get_runtime_metadata().engine == "plain"


def test_a_model_that_ignores_audio_is_rejected_but_a_silent_clip_is_not(model):
    silence = Clip.from_array(np.zeros(8000), 16_000, "silence")
    assert run_methods(model, [Request(silence, "Is it?", SamplingParams(2))])
    model.model.model.multi_modal_projector.linear.weight.data.zero_()
    with pytest.raises(TadError, match="Audio does not change"):
        run_methods(model, create_requests())
