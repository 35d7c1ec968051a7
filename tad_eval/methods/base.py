"""The base of every decoding method, and the short form that names a setting, such as `tad:0.5:tau=0.4`."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

from tad_eval.audio.perturbations import is_random_spec
from tad_eval.audio.references import SILENCE, Reference
from tad_eval.errors import TadError, is_out_of_memory
from tad_eval.methods.step import EarlierTurn, HiddenStates, ModelShape, Step
from tad_eval.options import Options

# Parameters that several methods share. In the short form they come last, and only as keywords.
_COMMON_PARAMETERS = ("reference", "seed", "plausibility")
_PURE_CLASSES: set[type] = set()


class Method(Options):
    """A subclass has a `name`, its parameters as annotated fields, and `scores`. See docs/writing-methods.md."""

    model_config = ConfigDict(extra="forbid")

    name: ClassVar[str]
    # The audio inputs besides the clip: names of built-in references, or functions of the waveform.
    references: ClassVar[tuple[str | Callable[..., Any], ...]] = ()
    # The text that a temporary branch appends to the response for one step, which gives `step.branch`.
    branch_text: ClassVar[str | None] = None
    # Whether `scores` gets `step.token_ids` and `step.state`.
    uses_history: ClassVar[bool] = False

    seed: int = Field(default=0, ge=0)
    # Masks tokens whose probability given the audio is below this fraction of the maximum (Li et al., 2023).
    plausibility: float = Field(default=0.0, ge=0, le=1)

    def scores(self, step: Step) -> Tensor:
        """Return scores of shape [batch_size, vocab_size]. Each row's argmax is its next token."""
        return step.audio

    def gate(self, step: Step) -> Tensor | None:
        """Return the mask of gated rows, for the evidence. Here `step` has only the answer tokens' logits."""
        return None

    def steering(self, states: HiddenStates) -> Tensor | None:
        """Return steering vectors of shape [layer_count, hidden_size], with which the request then runs again."""
        return None

    def select_logit_layers(self, model: ModelShape) -> Sequence[int]:
        """Return the decoder layers whose logits `scores` gets as `step.layers`."""
        return ()

    def edit_attention(self, scores: Tensor, layer: int) -> Tensor:
        """Return the last query's scores on the audio tokens, [batch_size, heads, audio_tokens], before the softmax."""
        return scores

    def select_attention_layers(self, model: ModelShape) -> Sequence[int]:
        """Return the decoder layers in which `edit_attention` is called."""
        return range(model.layer_count)

    def needs_branch(self, step: Step) -> Tensor:
        """Return the mask of the rows for which the temporary branch is computed at this step."""
        return step.audio.new_ones(len(step.audio), dtype=torch.bool)

    def create_earlier_turn(self, prompt: str) -> EarlierTurn | None:
        """Return the turn that precedes the question's `prompt`. Equal turns about one clip are generated once."""
        return None

    def validate_model(self, model: ModelShape) -> dict[str, Any]:
        """Raise TadError if the parameters do not fit `model`, before it loads. Return metadata for the results."""
        return {}

    # Custom methods do not override the members below.

    def compute_final_scores(self, step: Step) -> Tensor:
        """Return `scores`, validated and masked by `plausibility`. Callers use this and never `scores` itself."""
        # Other methods read the same logits, so one that may modify them gets a copy.
        scores = (
            self.scores(step) if self.is_pure else self.call_checked(self.scores, step.copy(), shape=step.audio.shape)
        )
        if self.plausibility:
            min_logit = step.audio.amax(dim=-1, keepdim=True) + math.log(self.plausibility)
            scores = scores.clamp_min(torch.finfo(scores.dtype).min).masked_fill(step.audio < min_logit, -torch.inf)
        return scores

    def compute_attention_scores(self, scores: Tensor, layer: int) -> Tensor:
        return self.call_checked(self.edit_attention, scores, layer, shape=scores.shape).float()

    def compute_branch_mask(self, step: Step) -> Tensor:
        return self.call_checked(self.needs_branch, step.copy(), shape=step.audio.shape[:1]).bool()

    def resolve_layers(
        self, select_layers: Callable[[ModelShape], Sequence[int]], model: ModelShape
    ) -> tuple[int, ...]:
        """Return the validated result of `select_layers`, which is one of the method's functions."""
        result = self.call_guarded(select_layers, model)
        layers = tuple(result) if isinstance(result, Sequence) else ()
        if not layers or not all(type(layer) is int and 0 <= layer < model.layer_count for layer in layers):
            expected = f"a sequence of layers from 0 to {model.layer_count - 1}"
            raise TadError(f"{self._format_location(select_layers)} must return {expected}, but returned {result!r}.")
        return layers

    def resolve_earlier_turn(self, prompt: str) -> EarlierTurn | None:
        turn = self.call_guarded(self.create_earlier_turn, prompt)
        is_valid = isinstance(turn, EarlierTurn) and tuple(map(type, turn)) == (str, int) and turn.max_tokens > 0
        if turn is not None and not is_valid:
            expected = "None or EarlierTurn(prompt, max_tokens)"
            raise TadError(
                f"{self._format_location(self.create_earlier_turn)} must return {expected}, but returned {turn!r}."
            )
        return turn

    def call_guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the method's `function`. Raise TadError, which names the method, if it fails."""
        try:
            return function(*arguments)
        except Exception as error:
            if isinstance(error, TadError) or is_out_of_memory(error):
                raise
            raise TadError(f"{self._format_location(function)} raised {type(error).__name__}: {error}") from error

    def call_checked(self, function: Callable[..., Any], *arguments: Any, shape: torch.Size) -> Tensor:
        """Like `call_guarded`, but also raise TadError unless the result is a tensor of `shape`."""
        result = self.call_guarded(function, *arguments)
        if not isinstance(result, Tensor) or result.shape != shape:
            actual = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise TadError(
                f"{self._format_location(function)} must return a tensor of shape {list(shape)}, but returned {actual}."
            )
        return result.detach() if result.dtype == torch.float64 else result.detach().float()

    def _format_location(self, function: Callable[..., Any]) -> str:
        return f"The method {self.label}: {function.__name__}()"

    @cached_property
    def is_pure(self) -> bool:
        """See `declare_pure`."""
        return type(self) in _PURE_CLASSES

    @cached_property
    def changes_scores(self) -> bool:
        """If false, the method decodes greedily, and needs its references only at the first step."""
        return type(self).scores is not Method.scores

    @property
    def combines_branches(self) -> bool:
        """If false, the response is the model's own text for one audio input, which needs no logits."""
        return self.changes_scores

    @property
    def required_branches(self) -> tuple[Reference | None, ...]:
        """The audio inputs that determine the response. None is the clip itself."""
        return (None, *self.resolved_references) if self.changes_scores else (None,)

    @cached_property
    def has_steering(self) -> bool:
        return type(self).steering is not Method.steering

    @cached_property
    def has_layer_logits(self) -> bool:
        return type(self).select_logit_layers is not Method.select_logit_layers

    @cached_property
    def has_attention_edit(self) -> bool:
        return type(self).edit_attention is not Method.edit_attention

    @cached_property
    def has_earlier_turn(self) -> bool:
        return type(self).create_earlier_turn is not Method.create_earlier_turn

    @cached_property
    def engine_features(self) -> list[str]:
        """What the method needs besides each branch's last logits. Only a local model provides these."""
        features = {
            "the model's layers": self.has_steering or self.has_layer_logits,
            "the model's attention scores": self.has_attention_edit,
            "a temporary branch": self.branch_text is not None,
            "an earlier turn": self.has_earlier_turn,
            "the tokens of each step": self.uses_history,
        }
        return [feature for feature, is_needed in features.items() if is_needed]

    @cached_property
    def resolved_references(self) -> tuple[Reference, ...]:
        """The `references` as objects. A method without any still runs silence for one step, for the evidence."""
        return tuple(Reference.from_spec(reference, self.seed) for reference in self.references) or (SILENCE,)

    @classmethod
    def list_parameter_names(cls) -> list[str]:
        """Return the parameters that can affect a response, in the order of the short form."""
        names = [name for name in cls.model_fields if name not in _COMMON_PARAMETERS]
        if cls.scores is not Method.scores:
            return names + [name for name in _COMMON_PARAMETERS if name in cls.model_fields]
        # As a property, `references` may be anything.
        may_be_random = not isinstance(cls.references, tuple | list) or any(
            isinstance(spec, str) and is_random_spec(spec) for spec in cls.references
        )
        return [*names, "seed"] if may_be_random else names

    @property
    def settings(self) -> dict[str, Any]:
        return {"method": self.name} | self.model_dump(mode="json", include=set(self.list_parameter_names()))

    @cached_property
    def label(self) -> str:
        """The short form: the first parameter is positional, and the others appear only if not at their default."""
        parts = [self.name]
        for index, name in enumerate(self.list_parameter_names()):
            value = getattr(self, name)
            text = re.sub(r"\.0$", "", str(value)) if isinstance(value, float) else str(value)
            if index == 0 and name not in _COMMON_PARAMETERS:
                parts.append(text)
            elif value != type(self).model_fields[name].default:
                parts.append(f"{name}={text}")
        return ":".join(parts)

    def __hash__(self) -> int:
        return hash(self.label)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.label == other.label


def declare_pure[M: type[Method]](method_class: M) -> M:
    """Declare that `method_class` needs no copy of the logits and no checks. A subclass does not inherit this.

    Its `scores` must not modify `step`, must compute each row from that row and the parameters alone, and must treat
    all steps after the first alike.
    """
    _PURE_CLASSES.add(method_class)
    return method_class


@declare_pure
class Default(Method):
    """Greedy decoding."""

    name = "default"
