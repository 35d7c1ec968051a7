"""Each attention backend, on seeded random batches, against torch's attention over each row's own context."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from slow_cases import mark_slow_after
from support import TRITON_DEVICE

from tad_eval.engine.attention import sdpa_plan
from tad_eval.engine.attention.layout import RowLayout
from tad_eval.engine.attention.sdpa import SDPABackend
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.kv_cache.manager import Chunk
from tad_eval.engine.kv_cache.pool import KVCachePool
from tad_eval.engine.kv_cache.prefix_cache import ROOT, PrefixCache

SLOT_COUNT = 1200
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TILE_CONFIGS = {
    "cpu": sdpa_plan.CPU_TILE_CONFIG,
    "gpu": sdpa_plan.GPU_TILE_CONFIG,
    "small": sdpa_plan.TileConfig(5, 3, 2, 0),
}


def create_random_chunks(rng):
    """Return prefill and decode chunks over three audio prefixes."""
    prefix_cache = PrefixCache(SLOT_COUNT, SLOT_COUNT)
    prefix_lengths = [rng.randint(1, 90) for _ in range(3)]
    chunks = []
    for _ in range(rng.randint(1, 20)):
        prefix_index = rng.randrange(3)
        output_token_count = rng.choice([0, 0, 1, 15, 30])
        prefix = [("audio", prefix_index)] * prefix_lengths[prefix_index]
        suffix = rng.choices(range(2), k=rng.randint(1, 6) + output_token_count)
        slots, new_count = prefix_cache.insert_tokens(ROOT, prefix + suffix)
        if new_count:
            token_ids = (0,) * (1 if output_token_count else new_count)
            chunks.append(Chunk(token_ids, np.array(slots), prefix_index, None, output_token_count))
    return chunks


def create_layer(layer_index):
    layer = torch.nn.Module()
    layer.layer_idx = layer_index
    return layer


def assert_backend_matches_sdpa(backend_class, seed, dtype, shape=(4, 2, 8), device="cpu"):
    head_count, kv_head_count, head_dim = shape
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layout = RowLayout(create_random_chunks(rng), last_kv_layer_index=1)
    window = [None, 40, 7, 1][seed % 4]
    # A large mean, as in Qwen's keys, exposes scores that were rounded to half precision.
    keys = (torch.randn(SLOT_COUNT, kv_head_count, head_dim) + 30).to(dtype)
    values = torch.randn(SLOT_COUNT, kv_head_count, head_dim).to(dtype)
    unused_slots = sorted(set(range(SLOT_COUNT)) - {slot for span in layout.spans for slot in span.slots})
    keys[unused_slots] = values[unused_slots] = torch.nan
    pool = KVCachePool(SLOT_COUNT)
    layer = create_layer(0)
    pool.write_slots(layer, *(tensor.to(device) for tensor in (torch.arange(SLOT_COUNT), keys, values)))
    new_slots = np.concatenate([span.slots[-span.row_count :] for span in layout.spans])
    queries = torch.randn(len(new_slots), head_count, head_dim).to(dtype)

    backend = backend_class(pool, layout, SchedulerConfig(max_batch_tokens=rng.choice([1, 50, 2500])))
    inputs = (tensor.transpose(0, 1)[None].to(device) for tensor in (queries, keys[new_slots], values[new_slots]))
    output = backend.compute_attention(layer, *inputs, sliding_window=window)[0].cpu()

    for span in layout.spans:
        for row, position in enumerate(span.positions, span.first_row):
            visible_slots = span.slots[: position + 1][-(window or SLOT_COUNT) :]
            context = (tensor[visible_slots].double().transpose(0, 1) for tensor in (keys, values))
            query = queries[row].double()[:, None]
            expected = torch.nn.functional.scaled_dot_product_attention(query, *context, enable_gqa=True)[:, 0]
            assert (output[0, row] - expected).abs().max() < max(3e-4, 4 * torch.finfo(dtype).eps), seed


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("config_name", TILE_CONFIGS)
def test_the_sdpa_backend(config_name, dtype, monkeypatch):
    monkeypatch.setattr(sdpa_plan, "CPU_TILE_CONFIG", TILE_CONFIGS[config_name])
    for seed in range(12):
        assert_backend_matches_sdpa(SDPABackend, seed, dtype)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    mark_slow_after(
        1, [(dtype, shape) for shape in [(7, 1, 64), (2, 2, 128), (8, 2, 256), (3, 1, 80)] for dtype in DTYPES]
    ),
    ids=str,
)
def test_the_triton_backend(dtype, shape):
    if (dtype, TRITON_DEVICE) == (torch.bfloat16, "cpu"):
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    backend_class = pytest.importorskip("tad_eval.engine.attention.triton_backend").TritonBackend
    for seed in range(4):
        assert_backend_matches_sdpa(backend_class, seed + 4 * shape[0], dtype, shape, TRITON_DEVICE)


def test_a_layer_that_shares_keys_takes_no_memory_in_the_pool():
    layout = RowLayout([Chunk((0,), np.array([0]), 0, None)], last_kv_layer_index=0)
    pool = KVCachePool(1)
    backend = SDPABackend(pool, layout, SchedulerConfig())
    query, key, value = torch.randn(3, 1, 2, 1, 8)
    backend.compute_attention(create_layer(0), query, key, value)
    output, _ = backend.compute_attention(create_layer(1), query, key, value)
    assert len(pool.layers) == 1
    torch.testing.assert_close(output, value.transpose(1, 2))


def test_softcapped_attention_is_not_supported():
    backend = SDPABackend(KVCachePool(1), RowLayout(create_random_chunks(random.Random(0)), 1), SchedulerConfig())
    with pytest.raises(NotImplementedError, match="softcap"):
        backend.compute_attention(SimpleNamespace(), None, None, None, softcap=30.0)
