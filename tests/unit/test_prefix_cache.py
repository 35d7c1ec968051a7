import random

import pytest

from tad_eval.engine.kv_cache.prefix_cache import ROOT, PrefixCache


def list_prefixes(tokens):
    return [tokens[: index + 1] for index in range(len(tokens))]


@pytest.mark.parametrize("seed", range(20))
def test_a_referenced_slot_is_never_evicted_and_matches_only_its_own_prefix(seed):
    rng = random.Random(seed)
    slot_count = rng.randint(9, 60)
    prefix_cache = PrefixCache(slot_count, max_retained_slots=rng.choice([0, 5, slot_count]))
    prefix_by_slot = {}
    live_sequences = []
    for _ in range(300):
        # Either start a sequence, or extend a live one.
        context, context_nodes = rng.choice([((), []), *live_sequences])
        tokens = tuple(rng.choices(range(2), k=rng.randint(1, 9)))
        if len(tokens) <= prefix_cache.free_slot_count and rng.random() < 0.6:
            parent = context_nodes[-1] if context else ROOT
            nodes, new_count = prefix_cache.insert_tokens(parent, tokens, is_cacheable=rng.random() < 0.3)
            prefixes = [context + prefix for prefix in list_prefixes(tokens)]
            hit_count = len(nodes) - new_count
            assert [prefix_by_slot[node] for node in nodes[:hit_count]] == prefixes[:hit_count]
            prefix_by_slot.update(zip(nodes[hit_count:], prefixes[hit_count:], strict=True))
            live_sequences.append((context + tokens, context_nodes + nodes))
        elif live_sequences:
            _, nodes = live_sequences.pop(rng.randrange(len(live_sequences)))
            prefix_cache.release_node(nodes[-1])

        assert all(0 <= node < slot_count for node in prefix_by_slot)
        live_prefixes = {prefix for tokens, _ in live_sequences for prefix in list_prefixes(tokens)}
        assert prefix_cache.free_slot_count == slot_count - len(live_prefixes)
        for tokens, nodes in live_sequences:
            assert [prefix_by_slot[node] for node in nodes] == list_prefixes(tokens)


def test_a_cacheable_sequence_is_evicted_last_and_only_as_far_as_needed():
    prefix_cache = PrefixCache(6, max_retained_slots=6)
    prefix_cache.release_node(prefix_cache.insert_tokens(ROOT, "abc", is_cacheable=True)[0][-1])
    for tokens in ("xyz", "uvw", "rst", "nopq"):
        prefix_cache.release_node(prefix_cache.insert_tokens(ROOT, tokens)[0][-1])
    assert prefix_cache.insert_tokens(ROOT, "abc")[1] == 1


@pytest.mark.parametrize(("is_cacheable", "expected_slot_count"), [(False, 5), (True, 15)])
def test_evictable_slots_are_reused_before_new_ones(is_cacheable, expected_slot_count):
    prefix_cache = PrefixCache(1000, max_retained_slots=10)
    used_slots = set()
    for token_id in range(100):
        nodes, _ = prefix_cache.insert_tokens(ROOT, [token_id] * 5, is_cacheable)
        prefix_cache.release_node(nodes[-1])
        used_slots.update(nodes)
    assert used_slots == set(range(expected_slot_count))
