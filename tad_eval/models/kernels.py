"""Faster or more precise forwards for a few standard modules. `ModelAdapter` installs them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.activations import ACT2FN

from tad_eval.models.model_utils import get_lm_head, has_hooks, has_replaced_forward

type Forwards = dict[nn.Module, Callable[..., Any]]

_MAX_PACKED_BYTES = 2**32
# oneDNN selects a weight layout for this many rows. The layout is valid for any row count.
_TYPICAL_ROW_COUNT = 512
# The elements of a half-precision LM head that are upcast at a time, which avoids a float32 copy of all of it.
_MAX_UPCAST_ELEMENTS = 2**21
# These compute down(silu(gate(x)) * up(x)) when their activation is SiLU.
_GATED_MLP_CLASS_NAMES = {"LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "GraniteMLP"}
_LLAMA_LAYER_CLASS_NAMES = {"LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen2_5OmniDecoderLayer"}
# These scale by `weight` itself, where earlier Gemmas scale by `1 + weight`.
_GEMMA_NORM_CLASS_NAMES = {"Gemma3nRMSNorm", "Gemma4RMSNorm", "Gemma4UnifiedRMSNorm"}


@contextmanager
def use_fp32_precision(backend: Any, precision: str) -> Iterator[None]:
    previous_precision = backend.fp32_precision
    backend.fp32_precision = precision
    try:
        yield
    finally:
        backend.fp32_precision = previous_precision


@contextmanager
def enter_inference_mode() -> Iterator[None]:
    """Disable gradients, and cuDNN's attention, which builds a new execution plan for every shape."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]
    # By default cuDNN rounds a float32 convolution's operands to TF32, differently for each shape.
    convolution_precision = use_fp32_precision(torch.backends.cudnn.conv, "ieee")  # type: ignore[attr-defined]
    with torch.inference_mode(), sdpa_kernel(backends), convolution_precision:
        yield


def is_unmodified_linear(module: nn.Module) -> bool:
    """Return whether `module` is a linear layer that is not quantized, wrapped by PEFT or patched."""
    if type(module) is not nn.Linear or has_replaced_forward(module):
        return False
    return type(module.weight) is nn.Parameter and module.weight.is_floating_point()


def is_llama_layer(layer: Any) -> bool:
    """Return whether `layer` is attention with rotary embeddings and then SwiGLU, each after a norm."""
    return type(layer).__name__ in _LLAMA_LAYER_CLASS_NAMES and _is_swiglu_mlp(layer.mlp)


def add_projection(residual: Tensor, linear: Any, x: Tensor) -> None:
    """Add `linear(x)` to `residual`, within the matrix product where possible."""
    # accelerate's hook loads an offloaded weight only while the module is called.
    if is_unmodified_linear(linear) and linear.bias is None and not hasattr(linear, "_hf_hook"):
        residual.addmm_(x, linear.weight.T)
    else:
        residual.add_(linear(x))


def supports_onednn(module: Any) -> bool:
    if not (is_unmodified_linear(module) and module.weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    dtype = module.weight.dtype
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def is_small_model(model: Any) -> bool:
    """Return whether a second, packed copy of the weights is worth its memory."""
    return sum(weight.nbytes for weight in model.parameters()) <= _MAX_PACKED_BYTES


def compute_float32_logits(head: nn.Linear, hidden_states: Tensor) -> Tensor:
    weight = head.weight
    if weight.dtype == torch.float32:
        return nn.functional.linear(hidden_states.float(), weight, head.bias)
    rows = hidden_states.flatten(0, -2)
    try:
        logits = torch.mm(rows.to(weight.dtype), weight.T, out_dtype=torch.float32)
    except RuntimeError:  # only recent CUDA GPUs support `out_dtype`
        logits = rows.new_empty((len(rows), len(weight)), dtype=torch.float32)
        chunk_size = max(1, _MAX_UPCAST_ELEMENTS // weight.shape[1])
        for start in range(0, len(weight), chunk_size):
            logits[:, start : start + chunk_size] = rows.float() @ weight[start : start + chunk_size].float().T
    if head.bias is not None:
        logits += head.bias
    return logits.unflatten(0, hidden_states.shape[:-1])


class PackedLinear:
    """A linear layer with its weight in oneDNN's layout, to which oneDNN would otherwise reorder it at every call.

    In float32 it also bypasses MKL, which has half of oneDNN's throughput on AMD processors.
    """

    def __init__(self, module: Any, dtype: torch.dtype | None = None, reorder_weight: bool = True) -> None:
        self._dtype = dtype or module.weight.dtype
        self._weight = module.weight.detach().to(self._dtype)
        if reorder_weight:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROW_COUNT)
        self._bias = None if module.bias is None else module.bias.detach().to(self._dtype)

    def __call__(self, x: Tensor, post_op: str = "none") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x.to(self._dtype), self._weight, self._bias, post_op, [], "")

    def multiply_output(self, x: Tensor, factor: Tensor) -> Tensor:
        """Return `self(x) * factor`, in one fused call."""
        return torch.ops.mkldnn._linear_pointwise.binary(x, factor, self._weight, self._bias, "mul")


def create_fast_forwards(model: Any) -> Forwards:
    """Return equivalent forwards for the linear layers, gated MLPs and RMS norms of `model`."""
    head = get_lm_head(model)
    reorder_weight = is_small_model(model)
    linears = {
        module: PackedLinear(module, reorder_weight=reorder_weight)
        for module in model.modules()
        if module is not head and supports_onednn(module)
    }
    forwards: Forwards = dict(linears)
    for module in model.modules():
        if has_replaced_forward(module):
            continue
        if _is_swiglu_mlp(module):
            gate, up, down = map(linears.get, (module.gate_proj, module.up_proj, module.down_proj))
            # The fused MLP does not call its children, so their hooks would not run.
            if gate and up and down and not any(map(has_hooks, module.children())):
                forwards[module] = partial(_run_gated_mlp, gate, up, down)
        elif _is_standard_rms_norm(module) and all(weight.dtype == model.dtype for weight in module.parameters()):
            forwards[module] = partial(_run_rms_norm, module)
    return forwards


def _is_swiglu_mlp(module: Any) -> bool:
    return type(module).__name__ in _GATED_MLP_CLASS_NAMES and type(module.act_fn) is type(ACT2FN["silu"])


def _run_gated_mlp(gate: PackedLinear, up: PackedLinear, down: PackedLinear, x: Tensor) -> Tensor:
    return down(up.multiply_output(x, gate(x, post_op="swish")))


def _is_standard_rms_norm(module: nn.Module) -> bool:
    # transformers sets `kernel_layer_name` on the norms that a common kernel may replace.
    is_marked = getattr(module, "kernel_layer_name", None) == "RMSNorm"
    return (is_marked or type(module).__name__ in _GEMMA_NORM_CLASS_NAMES) and hasattr(module, "variance_epsilon")


def _run_rms_norm(module: Any, x: Tensor) -> Tensor:
    weight = getattr(module, "weight", None)
    # Gemma's audio encoder passes float32 to some norms.
    return nn.functional.rms_norm(
        x, x.shape[-1:], weight if weight is None else weight.to(x.dtype), module.variance_epsilon
    )
