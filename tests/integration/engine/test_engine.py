import functools
import random

import pytest
import torch
from slow_cases import mark_slow_after
from support import assert_same_responses, create_clip, create_requests, fix_scheduler_config, parse_method, run_methods

from tad_eval import TadError
from tad_eval.backends.local import LocalBackend
from tad_eval.engine import memory
from tad_eval.engine.attention import sdpa_plan
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.kv_cache.pool import KVCachePool
from tad_eval.engine.memory import MemoryPlanner, MemoryProfile
from tad_eval.engine.request import Request, SamplingParams
from tad_eval.engine.runners.packed_forward import PackedForward

METHODS = ("default", "aad:0.5", "tad:1:tau=0.1:gamma=6", "aad:1:reference=noise", "avs:0.3")
LONG_RESPONSE_PARAMS = SamplingParams(20, stop_at_answer=False)
GIB = 2**30


@functools.cache
def create_workload(checkpoint):
    """Return short and long requests on clips of three lengths, and the eager runner's responses."""
    rng = random.Random(0)
    clips = [create_clip("siren"), create_clip("bell"), create_clip("beep", 0.8), create_clip("drum", 2.0)]
    prompts = ["Is there a dog?", "Is there a dog? Or a bell?", "Is there", "Can you hear a siren in the audio?"]
    sampling_params = [
        SamplingParams(1),
        SamplingParams(8),
        LONG_RESPONSE_PARAMS,
        SamplingParams(16, until=("e",), stop_at_answer=False),
    ]
    requests = list(
        dict.fromkeys(Request(rng.choice(clips), rng.choice(prompts), rng.choice(sampling_params)) for _ in range(10))
    )
    return requests, run_methods(LocalBackend({"pretrained": checkpoint, "engine": "plain"}), requests, METHODS)


@pytest.mark.parametrize("seed", mark_slow_after(1, range(8)))
def test_any_scheduler_config_and_order_match_the_eager_runner(seed, tiny_checkpoint, monkeypatch):
    rng = random.Random(seed)
    requests, expected = create_workload(tiny_checkpoint)
    field_values = [(9, 40, 500), (0, 250, 400, 5000), (0, 5000), (1, 3), (2, 7, 100), (0, 2**20)]
    fix_scheduler_config(monkeypatch, SchedulerConfig(*map(rng.choice, field_values)))
    monkeypatch.setattr(
        sdpa_plan, "CPU_TILE_CONFIG", rng.choice([sdpa_plan.CPU_TILE_CONFIG, sdpa_plan.GPU_TILE_CONFIG])
    )
    model = LocalBackend({"pretrained": tiny_checkpoint})
    assert_same_responses(run_methods(model, rng.sample(requests, len(requests)), METHODS), expected)
    assert model.get_runtime_metadata().engine == "shared"


def test_preemption_does_not_change_responses(model, monkeypatch):
    requests = create_requests(SamplingParams(30, stop_at_answer=False))
    expected = run_methods(model, requests)
    assert not model.engine.scheduler.preemption_count
    fix_scheduler_config(monkeypatch, SchedulerConfig(64, 300, max_logit_rows=32))
    monkeypatch.setattr("tad_eval.engine.scheduler.LengthPredictor.predict_slot_count", lambda self, group: 0)
    assert_same_responses(run_methods(model, requests), expected)
    assert model.engine.scheduler.preemption_count


def test_admission_reserves_slots_for_long_responses(model, monkeypatch):
    fix_scheduler_config(monkeypatch, SchedulerConfig(64, 400, max_logit_rows=32))
    model.prompt_builder.get_eos_token_ids = lambda model: frozenset()
    run_methods(model, create_requests(SamplingParams(30, stop_at_answer=False)))
    assert not model.engine.scheduler.preemption_count


@pytest.fixture
def forwards(monkeypatch):
    """The chunks of each forward."""
    chunk_lists = []
    initialize = PackedForward.__init__

    def record_chunks(self, layout):
        chunk_lists.append(layout.chunks)
        initialize(self, layout)

    monkeypatch.setattr(PackedForward, "__init__", record_chunks)
    return chunk_lists


def test_a_batch_mixes_prefill_and_decode_within_batch_tokens(tiny_checkpoint, forwards):
    model = LocalBackend({"pretrained": tiny_checkpoint, "batch_tokens": 100})
    requests = [
        Request(create_clip(seed=seed), "Is it?", LONG_RESPONSE_PARAMS if seed < 2 else SamplingParams(1))
        for seed in range(40)
    ]
    model.prompt_builder.get_eos_token_ids = lambda model: frozenset()
    model.select_runner(dict.fromkeys(requests, ()))
    forwards.clear()
    run_methods(model, requests)
    assert max(sum(len(chunk.token_ids) for chunk in chunks) for chunks in forwards) == 100
    assert any(
        any(chunk.output_token_count for chunk in chunks) and any(chunk.audio_segment for chunk in chunks)
        for chunks in forwards
    )


def test_a_silence_is_prefilled_once_for_all_its_clips(tiny_checkpoint, forwards):
    model = LocalBackend({"pretrained": tiny_checkpoint, "batch_tokens": 1024})
    requests = [Request(create_clip(seed=seed), f"Is {seed % 3} there?", SamplingParams(1)) for seed in range(200)]
    model.select_runner(dict.fromkeys(requests, ()))
    forwards.clear()
    run_methods(model, requests)
    assert len(forwards) > 2
    assert len({chunk.prompt_prefix for chunks in forwards for chunk in chunks if chunk.audio_segment}) == 200 + 1
    assert sum(bool(chunk.ending_sequences) for chunks in forwards for chunk in chunks) == 200 + 3


def inject_write_errors(monkeypatch, should_fail, error=torch.OutOfMemoryError):
    """Raise `error` at each call that `should_fail` selects by number. Return the token count of each call."""
    write = KVCachePool.write_slots
    token_counts = []

    def write_or_raise(self, layer, slots, keys, values):
        token_counts.append(len(slots))
        if should_fail(len(token_counts)):
            raise error
        return write(self, layer, slots, keys, values)

    monkeypatch.setattr(KVCachePool, "write_slots", write_or_raise)
    return token_counts


@pytest.mark.parametrize(
    "error", mark_slow_after(1, [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")]), ids=repr
)
def test_out_of_memory_at_any_step_does_not_change_responses(error, model, tiny_checkpoint, monkeypatch):
    requests, expected = create_workload(tiny_checkpoint)
    model.select_runner(dict.fromkeys(requests, ()))
    token_counts = inject_write_errors(monkeypatch, lambda call_number: call_number in (2, 7, 20, 33), error)
    assert_same_responses(run_methods(model, requests, METHODS), expected)
    assert len(token_counts) > 33


def test_the_batch_size_recovers_after_out_of_memory(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(memory, "_INITIAL_BACKOFF_STEPS", 1)
    model = LocalBackend({"pretrained": tiny_checkpoint, "batch_tokens": 64})
    requests = [Request(create_clip(seed=seed), "Is it?", SamplingParams(1)) for seed in range(30)]
    model.select_runner(dict.fromkeys(requests, ()))
    token_counts = inject_write_errors(monkeypatch, lambda call_number: call_number == 1)
    run_methods(model, requests)
    assert token_counts[:2] == [64, 32]
    assert 64 in token_counts[2:]


@pytest.mark.parametrize(("is_runner_selected", "cause"), [(True, "minimum batch size"), (False, "parity check")])
def test_persistent_out_of_memory_raises_with_advice(is_runner_selected, cause, model, monkeypatch):
    if is_runner_selected:
        model.select_runner(dict.fromkeys(create_requests(), ()))
    inject_write_errors(monkeypatch, lambda call_number: True, RuntimeError("CUDA error: out of memory"))
    with pytest.raises(TadError, match=f"Out of memory .*{cause}.*device_map=auto"):
        run_methods(model, create_requests())


def test_another_runtime_error_is_not_retried(model, monkeypatch):
    model.select_runner(dict.fromkeys(create_requests(), ()))
    inject_write_errors(monkeypatch, lambda call_number: True, RuntimeError("device-side assert"))
    with pytest.raises(RuntimeError, match="device-side"):
        run_methods(model, create_requests())


def test_the_gpu_with_the_least_free_memory_determines_the_config(monkeypatch):
    first_gpu = torch.device("cuda:0")
    second_gpu = torch.device("cuda:1")
    # Qwen2-Audio-7B, with half of its layers on each.
    profile = MemoryProfile(
        {first_gpu: 2**18, second_gpu: 2**18}, {first_gpu: 2**18, second_gpu: 2**18}, {first_gpu: 2**26}, 4 * 156_032
    )
    configs = []
    for free_bytes in (
        {first_gpu: 5 * GIB, second_gpu: 5 * GIB},
        {first_gpu: 60 * GIB, second_gpu: 5 * GIB},
        {first_gpu: 60 * GIB, second_gpu: 2 * GIB},
    ):
        monkeypatch.setattr(memory, "get_usable_bytes", free_bytes.get)
        config = MemoryPlanner(profile, None).config
        configs.append(config)
        working_bytes = max(config.max_batch_tokens * 2**18, 4 * config.max_logit_rows * profile.bytes_per_logit_row)
        assert 0.9 * free_bytes[second_gpu] < config.slot_count * 2**18 + working_bytes <= free_bytes[second_gpu]
    assert configs[0][:2] == configs[1][:2]
    assert configs[2].slot_count < configs[1].slot_count / 2


@pytest.mark.parametrize("engine", mark_slow_after(1, ["shared", "plain"]))
def test_a_response_resumes_from_its_partial_output(engine, tiny_checkpoint):
    def index_responses(outputs):
        return {(request, method): response for request, method, response in outputs}

    model = LocalBackend({"pretrained": tiny_checkpoint, "engine": engine})
    model.prompt_builder.get_eos_token_ids = lambda model: frozenset()
    requests = dict.fromkeys(create_requests(LONG_RESPONSE_PARAMS)[:1], tuple(map(parse_method, METHODS)))
    expected = {}
    partial_outputs = {}
    for outputs in model.generate_outputs(requests, {}):
        expected |= index_responses(outputs)
        partial_outputs |= {key: ids for key, ids in model.get_partial_outputs().items() if len(ids) == 15}
    assert partial_outputs.keys() == expected.keys()
    steps = list(model.generate_outputs(requests, partial_outputs))
    assert_same_responses(index_responses(output for outputs in steps for output in outputs), expected)
    assert len(steps) < (10 if engine == "shared" else 25)
