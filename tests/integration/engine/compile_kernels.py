"""Compiles each Triton kernel for several GPUs, without one. Prints each one's shared memory as a line of JSON."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tad_eval.engine.attention import triton_kernels
from tad_eval.engine.kv_cache.pool import LayerKVCache

CAPABILITIES = 80, 89, 90


def compile_kernel(kernel, grid, *arguments, **constants):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    # A launch tells the compiler that the pointers are aligned, which lets it pipeline loads through shared memory.
    aligned = {(index,): [["tt.divisibility", 16]] for index, value in enumerate(arguments) if torch.is_tensor(value)}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    for capability in CAPABILITIES:
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options | {"enable_fp_fusion": True})
        record = {"kernel": kernel.__name__, "capability": capability, "shared_bytes": compiled.metadata.shared}
        print(json.dumps(record | constants))


triton_kernels.launch_kernel = compile_kernel
for dtype, head_count, kv_head_count, head_dim in (
    (torch.bfloat16, 32, 32, 128),  # Qwen2-Audio
    (torch.bfloat16, 8, 2, 256),  # Gemma-3n
    (torch.bfloat16, 8, 1, 512),  # Gemma 4's global layers
    (torch.float16, 9, 3, 64),
    (torch.float32, 28, 4, 128),
    (torch.float32, 8, 2, 256),
):
    query = torch.empty(2, head_count, head_dim, dtype=dtype)
    keys = torch.empty(2, kv_head_count, head_dim, dtype=dtype)
    kv_cache = LayerKVCache(keys, keys)
    triton_kernels.attend_in_place(query, kv_cache, (torch.empty(1, 4, dtype=torch.int32),) * 3, 1.0)
    if head_dim == 128:
        triton_kernels.rotate_and_store((query, keys, keys), (keys, keys), torch.arange(2), kv_cache)
        triton_kernels.compute_swiglu(*torch.empty(2, 2, 11_008, dtype=dtype))
