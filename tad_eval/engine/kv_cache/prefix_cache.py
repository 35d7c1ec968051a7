"""A token-level prefix cache: a trie of all sequences in flight, in which a common prefix is stored once."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

ROOT = -1


class PrefixCache:
    """A node is one token after one exact context. Its index is also its slot in the KV cache pool.

    A node is referenced while a sequence ends at or below it. After that it is evictable, but can still be found.
    A new node evicts before it takes an unused slot. Nodes of cacheable sequences, such as silence, are retained
    instead, until the pool is full or more than `max_retained_slots` of them are unreferenced.
    """

    def __init__(self, slot_count: int, max_retained_slots: int) -> None:
        self._slot_count = slot_count
        self._max_retained_slots = max_retained_slots
        self._children: dict[tuple[int, Hashable], int] = {}
        # By node: its parent and token, and the number of sequences and children that refer to it.
        self._edges: list[tuple[int, Hashable]] = []
        self._ref_counts: list[int] = []
        self._cacheable_nodes: set[int] = set()
        # Unreferenced nodes, oldest first. A node is released before its parent, so the first is always a leaf.
        self._evictable_nodes: OrderedDict[int, None] = OrderedDict()
        self._retained_nodes: OrderedDict[int, None] = OrderedDict()

    @property
    def free_slot_count(self) -> int:
        return self._slot_count - len(self._edges) + len(self._evictable_nodes) + len(self._retained_nodes)

    def insert_tokens(self, node: int, tokens: Sequence[Hashable], is_cacheable: bool = False) -> tuple[list[int], int]:
        """Follow `tokens` from `node`, and reference the last. Return their nodes, and how many of those are new."""
        nodes = []
        for token in tokens:
            child = self._children.get((node, token))
            if child is None:
                break
            node = child
            nodes.append(node)
        # Referenced first, so that the new nodes cannot evict their own context.
        self._reference_node(node)
        new_tokens = tokens[len(nodes) :]
        for token in new_tokens:
            node = self._create_node(node, token)
            nodes.append(node)
        while is_cacheable and node != ROOT and node not in self._cacheable_nodes:
            self._cacheable_nodes.add(node)
            node = self._edges[node][0]
        return nodes, len(new_tokens)

    def release_node(self, node: int) -> None:
        while node != ROOT:
            self._ref_counts[node] -= 1
            if self._ref_counts[node]:
                return
            (self._retained_nodes if node in self._cacheable_nodes else self._evictable_nodes)[node] = None
            node = self._edges[node][0]

    def _reference_node(self, node: int) -> None:
        while node != ROOT:
            self._ref_counts[node] += 1
            if self._ref_counts[node] > 1:
                return
            del (self._retained_nodes if node in self._cacheable_nodes else self._evictable_nodes)[node]
            node = self._edges[node][0]

    def _create_node(self, parent: int, token: Hashable) -> int:
        edge = parent, token
        is_pool_full = len(self._edges) == self._slot_count
        if self._evictable_nodes or is_pool_full or len(self._retained_nodes) > self._max_retained_slots:
            node, _ = (self._evictable_nodes or self._retained_nodes).popitem(last=False)
            self._cacheable_nodes.discard(node)
            del self._children[self._edges[node]]
            self._edges[node] = edge
            self._ref_counts[node] = 1
        else:
            node = len(self._edges)
            self._edges.append(edge)
            self._ref_counts.append(1)
        self._children[edge] = node
        return node
