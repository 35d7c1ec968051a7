"""Counts the FLOPs, bytes and launches of the operations on `meta` tensors, as a GPU would run them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# An ideal H100. Each operation costs the larger of its FLOPs and its bytes at these rates.
FLOPS_PER_SECOND = 700e12
BYTES_PER_SECOND = 3e12

CATEGORIES = "linear", "attention", "copies", "elementwise"
# CUDA has one kernel for each of these, where `meta` would decompose them.
_FUSED_OPERATIONS = {"linear", "conv1d", "conv2d", "rms_norm", "layer_norm", "scaled_dot_product_attention"}
_PRODUCTS = {"linear", "mm", "addmm", "addmm_", "bmm"}
_GATHERS = {"index_select", "index", "embedding", "gather"}
_SCATTERS = {"index_copy_", "index_put_"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided"}


@dataclass
class Counts:
    flop_count: float = 0
    byte_count: float = 0
    launch_count: int = 0
    seconds: float = 0


def _count_bytes(values: Any) -> int:
    """A broadcast dimension is read once."""
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in tree_leaves(values)
        if isinstance(tensor, Tensor)
    )


class OperationCounter(TorchDispatchMode):
    def __init__(self, create_token_ids: Callable[[int], Tensor]) -> None:
        """`meta` tensors have no values, so `create_token_ids` supplies the integers that are copied to the host."""
        super().__init__()
        self._create_token_ids = create_token_ids
        self.counts: dict[str, Counts] = defaultdict(Counts)
        self.counts_by_operation: dict[str, Counts] = defaultdict(Counts)
        self.synchronization_count = 0

    @property
    def launch_count(self) -> int:
        return sum(counts.launch_count for counts in self.counts.values())

    def count_triton_kernel(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: int) -> None:
        """Replaces `launch_kernel`. Attention is charged for every block that it loads or multiplies, masked or not."""
        name = kernel.__name__
        if name == "attention_kernel":
            query, keys, _, output, tiles = arguments[:5]
            key_counts = np.diff(tiles.host_tensor[:, 2:].numpy())
            block_count = int(np.ceil(key_counts / constants["BLOCK_N"]).sum()) * constants["KV_HEAD_COUNT"]
            flop_count = 4 * block_count * constants["BLOCK_M"] * constants["BLOCK_N"] * constants["BLOCK_D"]
            byte_count = _count_bytes([query, output, arguments[4:]]) + 2 * int(key_counts.sum()) * keys[0].nbytes
            self._add_operation("attention", name, flop_count, byte_count)
        elif name == "rotary_kernel":  # it reads and writes the query, key and value
            self._add_operation("elementwise", name, 0, _count_bytes([arguments[:6], arguments[:3]]))
        else:  # it writes into its first argument
            self._add_operation("elementwise", name, 0, _count_bytes([arguments, arguments[0]]))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        has_device_input = any(tensor.is_meta for tensor in inputs)
        if name not in _FUSED_OPERATIONS and (has_device_input or name == "to"):
            with self:
                if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if has_device_input and name == "_local_scalar_dense":  # one of transformers' assertions
            self.synchronization_count += 1
            return True
        if has_device_input and name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            self.synchronization_count += 1
            if args[0].is_floating_point():
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
            return self._create_token_ids(args[0].numel()).view(args[0].shape)

        result = operation(*args, **kwargs)
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor) and value.is_meta]
        is_free = operation.is_view or name in _ALLOCATIONS or name == "_unsafe_view"
        if not is_free and any(tensor.numel() for tensor in outputs):
            if name == "_to_copy" and not has_device_input:
                result.host_tensor = args[0]
            self._count_operation(name, inputs, outputs)
        return result

    def _count_operation(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        byte_count = _count_bytes([inputs, outputs])
        output_size = outputs[0].numel()
        if name in _PRODUCTS:
            inner_size = inputs[name.startswith("addmm")].shape[-1]
            self._add_operation("linear", name, 2 * output_size * inner_size, byte_count)
        elif name.startswith("conv"):
            self._add_operation("linear", name, 2 * output_size * math.prod(inputs[1].shape[1:]), byte_count)
        elif name == "scaled_dot_product_attention":
            self._add_operation("attention", name, 4 * output_size * inputs[1].shape[-2], byte_count)
        elif name in _GATHERS:
            self._add_operation("copies", name, 0, 2 * _count_bytes(outputs))
        elif name in _SCATTERS or name == "copy_":
            self._add_operation("copies", name, 0, 2 * _count_bytes(inputs[-1]))
        else:
            self._add_operation("copies" if name in ("cat", "stack", "clone") else "elementwise", name, 0, byte_count)

    def _add_operation(self, category: str, name: str, flop_count: float, byte_count: float) -> None:
        for counts in (self.counts[category], self.counts_by_operation[name]):
            counts.flop_count += flop_count
            counts.byte_count += byte_count
            counts.launch_count += 1
            counts.seconds += max(flop_count / FLOPS_PER_SECOND, byte_count / BYTES_PER_SECOND)
