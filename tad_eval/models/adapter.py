"""Every hook into a transformers model. Each is removed on exit, so a caller's model is left unmodified.

A partial forward is the model's own forward with the other modules replaced by stubs. That leaves each family's audio
merging and logit transforms, such as Gemma's soft cap and Granite's scaling, to its own code.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import sdpa_mask

from tad_eval.errors import TadError
from tad_eval.models import kernels
from tad_eval.models.devices import copy_to_device
from tad_eval.models.model_utils import get_decoder, get_lm_head, move_inputs_to_device
from tad_eval.models.modifications import is_custom_code
from tad_eval.models.registry import ModelSpec

# From a tensor and the dimension of its rows.
type RowTransform = Callable[[Tensor, int], Tensor]

# transformers selects the attention function and the mask by one name, and builds no mask for a name that has none.
_UNMASKED_IMPLEMENTATION = "tad_unmasked"
_MASKED_IMPLEMENTATION = "tad_masked"
_attention_function: ContextVar[Callable[..., Any]] = ContextVar("attention_function")


def _dispatch_attention(*args: Any, **kwargs: Any) -> Any:
    return _attention_function.get()(*args, **kwargs)


transformers.AttentionInterface.register(_UNMASKED_IMPLEMENTATION, _dispatch_attention)
transformers.AttentionInterface.register(_MASKED_IMPLEMENTATION, _dispatch_attention)
transformers.AttentionMaskInterface.register(_MASKED_IMPLEMENTATION, sdpa_mask)


class _DummyForward(NamedTuple):
    inputs: dict[str, Tensor]
    # Returns the decoder's real output for `inputs`, whose class depends on the family.
    decoder_stub: kernels.Forwards


class ModelAdapter:
    """It caches copies of weights, so create a new one after `model` has changed."""

    def __init__(self, model: Any, spec: ModelSpec | None = None) -> None:
        self.model = model
        self.spec = spec or ModelSpec()
        self._head = get_lm_head(model)

    @cached_property
    def _decoder(self) -> Any:
        return get_decoder(self.model)

    @property
    def decoder_config(self) -> Any:
        return self._decoder.config

    @property
    def last_kv_layer_index(self) -> int:
        """The last decoder layer that computes keys and values. Gemma's later layers reuse earlier ones."""
        return len(self._decoder.layers) - 1 - getattr(self.decoder_config, "num_kv_shared_layers", 0)

    @property
    def rope_switch_length(self) -> float:
        """The length beyond which the rotary scale changes for a whole sequence (LongRoPE, dynamic scaling)."""
        rope_parameters = getattr(self.decoder_config, "rope_parameters", None) or {}
        if rope_parameters.get("rope_type") not in ("longrope", "dynamic"):
            return math.inf
        return rope_parameters.get("original_max_position_embeddings") or self.decoder_config.max_position_embeddings

    def run_forward(self, inputs: Mapping[str, Any]) -> Any:
        """Return the model's output, with its KV cache and the logits of the last position only."""
        if self._can_use_logits_to_keep:
            return self.model(**inputs, use_cache=True, logits_to_keep=1)
        with self._head.register_forward_pre_hook(lambda _, args: (args[0][:, -1:],)):
            return self.model(**inputs, use_cache=True)

    def compute_audio_embeddings(self, inputs: Mapping[str, Any], batch_size: int, positions: range) -> Tensor:
        """Return the decoder's input at the audio tokens' `positions`: [batch_size, positions, hidden_size]."""
        inputs = move_inputs_to_device(inputs, self.model)
        if self.spec.unpadded_encoder:
            return self.spec.unpadded_encoder.compute_embeddings(self.model, inputs)
        if self.spec.audio_features_field:
            get_audio_features = self.model.base_model.get_audio_features
            names = inspect.signature(get_audio_features).parameters.keys() & inputs.keys()
            output = get_audio_features(**{name: inputs[name] for name in names}, return_dict=True)
            embeddings = getattr(output, self.spec.audio_features_field)
            return embeddings.reshape(batch_size, len(positions), embeddings.shape[-1])
        return self.compute_merged_embeddings(inputs, positions)

    def compute_merged_embeddings(self, inputs: Mapping[str, Any], positions: range) -> Tensor:
        """Like `compute_audio_embeddings`, through the model's forward, whose `inputs` may have further clips."""
        inputs = move_inputs_to_device(inputs, self.model)
        stubs: kernels.Forwards = {self._head: _create_empty_logits}
        if self.spec.embeddings_module:  # the decoder itself merges the audio, before its first layer
            stubs |= dict.fromkeys(self._decoder.layers, lambda hidden_states, *_, **__: hidden_states[:, :1])
        else:
            stubs |= self._dummy_forward.decoder_stub
        decoder_inputs: list[Tensor] = []
        with self.hook_decoder_input(decoder_inputs.append), _replace_forwards(stubs, needs_weights=False):
            self.model(**inputs, use_cache=False)
        return decoder_inputs[0][:, positions.start : positions.stop]

    def compute_last_hidden_states(self, inputs: Mapping[str, Any]) -> Tensor:
        """Run the model without its LM head, and return the head's input: [batch, tokens, hidden_size]."""
        head_inputs = []

        def record_head_input(hidden_states: Tensor) -> Tensor:
            head_inputs.append(hidden_states)
            return _create_empty_logits(hidden_states)

        with _replace_forwards({self._head: record_head_input}, needs_weights=False):
            self.model(**move_inputs_to_device(inputs, self.model), use_cache=False)
        return head_inputs[0]

    def compute_logits(self, last_hidden_states: Tensor) -> Tensor:
        """Run the model without its decoder, and return one row of float32 logits for each hidden state."""
        with (
            _replace_forwards(self._dummy_forward.decoder_stub, needs_weights=False),
            self.use_float32_logits(self._packed_head),
            self.replace_head_input(last_hidden_states),
        ):
            return self.model(**self._dummy_forward.inputs, use_cache=False).logits[0]

    def compute_layer_logits(self, hidden_states: Tensor) -> Tensor:
        """Pass rows of a decoder layer's output through the final norm and the head."""
        final_norm = getattr(self._decoder, "norm", None) or getattr(self._decoder, "norm_f", None)
        if final_norm is None:
            raise TadError(f"The layers' logits are not available: {type(self._decoder).__name__} has no final `norm`.")
        return self.compute_logits(final_norm(hidden_states))

    def replace_head_input(self, last_hidden_states: Tensor) -> AbstractContextManager[Any]:
        return self._head.register_forward_pre_hook(lambda _, args: (last_hidden_states[None],))

    def use_float32_logits(self, head_forward: Callable[[Tensor], Tensor] | None = None) -> AbstractContextManager[Any]:
        """Make the LM head return float32: bfloat16 rounds a logit near 20 in steps about the size of `tau`."""
        if kernels.is_unmodified_linear(self._head) and not is_custom_code(nn.Linear.forward):
            return _replace_forwards({self._head: head_forward or partial(kernels.compute_float32_logits, self._head)})
        return self._head.register_forward_hook(lambda _, args, logits: logits.float())

    def use_fast_kernels(self) -> AbstractContextManager[None]:
        return _replace_forwards(self._fast_forwards)

    @contextmanager
    def use_attention_implementation(self, function: Callable[..., Any], needs_mask: bool = False) -> Iterator[None]:
        """Make the decoder's attention layers call `function`. With `needs_mask`, it receives SDPA's mask."""
        # The public setter would also switch the audio encoder, where the decoder's config contains it.
        previous_name = self.decoder_config._attn_implementation_internal
        name = _MASKED_IMPLEMENTATION if needs_mask else _UNMASKED_IMPLEMENTATION
        self.decoder_config._attn_implementation_internal = name
        token = _attention_function.set(function)
        try:
            yield
        finally:
            _attention_function.reset(token)
            self.decoder_config._attn_implementation_internal = previous_name

    def hook_decoder_input(self, callback: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
        """Call `callback` with the input embeddings, [batch, tokens, hidden_size], which it may modify in place."""

        def run_callback(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            callback(args[0] if args else kwargs["inputs_embeds"])

        path = self.spec.embeddings_module
        module = self.model.get_submodule(path) if path else self._decoder
        return module.register_forward_pre_hook(run_callback, with_kwargs=True)

    @contextmanager
    def hook_layer_outputs(self, callback: Callable[[int, Tensor], None]) -> Iterator[None]:
        """Call `callback` with each layer's index and output, [tokens, hidden_size], which it may modify in place."""

        def run_callback(layer_index: int, module: nn.Module, args: Any, output: Any) -> None:
            hidden_states = output[0] if isinstance(output, tuple) else output
            if hidden_states.ndim == 4:  # Gemma-3n's AltUp streams
                hidden_states = hidden_states[self.decoder_config.altup_active_idx]
            callback(layer_index, hidden_states[0])

        with ExitStack() as stack:
            for layer_index, layer in enumerate(self._decoder.layers):
                stack.enter_context(layer.register_forward_hook(partial(run_callback, layer_index)))
            yield

    @contextmanager
    def prune_rows(self, row_count: int, gather_rows: RowTransform, scatter_rows: RowTransform) -> Iterator[None]:
        """Drop rows of `row_count` with `gather_rows`: in the last KV layer's MLP, and from that layer's output on."""

        def gather_output(module: nn.Module, args: Any, output: Any) -> Any:
            return (gather_rows(output[0], -2), *output[1:]) if isinstance(output, tuple) else gather_rows(output, -2)

        def gather_argument(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(gather_argument, value))
            return gather_rows(value, 1) if torch.is_tensor(value) and value.shape[:2] == (1, row_count) else value

        def gather_arguments(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return gather_argument(args), {name: gather_argument(value) for name, value in kwargs.items()}

        last_kv_layer, *later_layers = self._decoder.layers[self.last_kv_layer_index :]
        with ExitStack() as stack:
            if mlp := getattr(last_kv_layer, "mlp", None):
                stack.enter_context(mlp.register_forward_pre_hook(lambda _, args: gather_argument(args)))
                stack.enter_context(mlp.register_forward_hook(lambda _, args, output: scatter_rows(output, 1)))
            stack.enter_context(last_kv_layer.register_forward_hook(gather_output, prepend=True))
            for layer in later_layers:  # their position embeddings and per-layer inputs
                stack.enter_context(layer.register_forward_pre_hook(gather_arguments, with_kwargs=True))
            yield

    def replace_llama_layers(self, run_layer: Callable[..., Tensor]) -> AbstractContextManager[None]:
        """Run the layers that compute what Llama's do as `run_layer(layer, ...)`, except for the last KV layer."""
        return _replace_forwards({layer: partial(run_layer, layer) for layer in self._llama_layers})

    @contextmanager
    def add_rounding_noise(self, relative_noise: Tensor) -> Iterator[None]:
        """Multiply each projection's output by `1 + relative_noise`, a vector that is repeated to the output's size."""
        get_factors = cache(partial(copy_to_device, 1 + relative_noise))

        def perturb_output(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            factors = get_factors(output.device).repeat(1 + output.numel() // len(relative_noise))
            return (output * factors[: output.numel()].view(output.shape)).to(output.dtype)

        with ExitStack() as stack:
            for module in self.model.modules():
                if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d) and module is not self._head:
                    stack.enter_context(module.register_forward_hook(perturb_output))
            yield

    @cached_property
    def _llama_layers(self) -> list[nn.Module]:
        return list(filter(kernels.is_llama_layer, self._decoder.layers[: self.last_kv_layer_index]))

    @cached_property
    def _can_use_logits_to_keep(self) -> bool:
        """A decoder that accepts it too, as Gemma 4's does, drops positions between layers and rounds differently."""
        return _accepts_logits_to_keep(self.model) and not _accepts_logits_to_keep(self._decoder)

    @cached_property
    def _fast_forwards(self) -> kernels.Forwards:
        return kernels.create_fast_forwards(self.model)

    @cached_property
    def _packed_head(self) -> kernels.PackedLinear | None:
        can_pack = kernels.supports_onednn(self._head) and kernels.is_small_model(self.model)
        return kernels.PackedLinear(self._head, torch.float32) if can_pack else None

    @cached_property
    def _dummy_forward(self) -> _DummyForward:
        """A real forward of one token."""
        inputs = {name: torch.zeros((1, 1), dtype=torch.long) for name in ("input_ids", "position_ids")}
        outputs = []
        with self._decoder.register_forward_hook(lambda _, args, output: outputs.append(output)):
            self.compute_last_hidden_states(inputs)
        decoder_output = type(outputs[0])(last_hidden_state=outputs[0].last_hidden_state)
        return _DummyForward(
            move_inputs_to_device(inputs, self.model), {self._decoder: lambda *_, **__: decoder_output}
        )


def _accepts_logits_to_keep(module: nn.Module) -> bool:
    return "logits_to_keep" in inspect.signature(module.forward).parameters


def _create_empty_logits(hidden_states: Tensor) -> Tensor:
    """Return logits over an empty vocabulary, for which the rest of the forward computes nothing."""
    return hidden_states[..., :0]


@contextmanager
def _replace_forwards(forwards: kernels.Forwards, needs_weights: bool = True) -> Iterator[None]:
    """Replace each module's forward. Unless `needs_weights` is set, its offloaded weights are not loaded."""
    replaced = []
    try:
        for module, forward in forwards.items():
            attributes = vars(module)
            # accelerate's wrapper loads offloaded weights and then calls `_old_forward`.
            name = "_old_forward" if needs_weights and "_old_forward" in attributes else "forward"
            replaced.append((attributes, name, attributes.get(name)))
            attributes[name] = forward
        yield
    finally:
        for attributes, name, previous_forward in replaced:
            if previous_forward is None:
                del attributes[name]
            else:
                attributes[name] = previous_forward
