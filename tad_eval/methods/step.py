"""The arguments and results of a method's functions."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from tad_eval.audio.references import get_reference_name, is_builtin_reference
from tad_eval.errors import TadError
from tad_eval.methods import equations
from tad_eval.methods.equations import TokenSets
from tad_eval.options import convert_number_to_string

# The type of a parameter such as `layers=10-20`, which `ModelShape.parse_layers` reads.
LayerRange = Annotated[str, Field(pattern=r"^(auto|\d+(-\d+)?)$"), BeforeValidator(convert_number_to_string)]
# The tensors that a method keeps between the steps of a response.
type State = dict[str, Tensor]


class ReferenceTensors(dict[str, Tensor]):
    """Tensors by reference name. A reference is also accepted as the method declared it."""

    def __missing__(self, reference: Any) -> Tensor:
        if (callable(reference) or is_builtin_reference(str(reference))) and get_reference_name(reference) in self:
            return self[get_reference_name(reference)]
        raise KeyError(f"{reference!r} is not among its references: {', '.join(self) or 'it has none'}")


@dataclass(frozen=True, slots=True)
class Step:
    # Logits of shape [batch_size, vocab_size], in float32.
    audio: Tensor
    references: Mapping[str, Tensor]
    # The number of output tokens so far.
    number: int
    # Each answer's token ids, under "yes" and "no". Empty where the answer is free text.
    tokens: TokenSets
    # The values of those of the properties below that the method has declared.
    declared: Mapping[str, Any] = field(default_factory=dict)

    @property
    def layers(self) -> Mapping[int, Tensor]:
        """The logits of each selected layer."""
        return self._get_declared("layers", "define select_logit_layers")

    @property
    def branch(self) -> Tensor:
        """The logits after `branch_text`. A row that did not ask for the branch has those of `audio`."""
        return self._get_declared("branch", "set branch_text")

    @property
    def token_ids(self) -> Tensor:
        """The tokens generated so far: [batch_size, number]."""
        return self._get_declared("token_ids", "set uses_history = True")

    @property
    def state(self) -> State:
        """Tensors with one row for each response. It is empty at the first step, and `scores` may change it."""
        return self._get_declared("state", "set uses_history = True")

    def margin(self, logits: Tensor) -> Tensor:
        """Return each row's pooled Yes logit minus its pooled No logit."""
        return equations.compute_margin(logits, self.tokens)

    def copy(self) -> "Step":
        """Copy the tensors that other methods read too."""
        references = ReferenceTensors({name: logits.clone() for name, logits in self.references.items()})
        token_sets = {answer: token_ids.clone() for answer, token_ids in self.tokens.items()}
        return Step(self.audio.clone(), references, self.number, token_sets, self.declared)

    def _get_declared(self, name: str, declaration: str) -> Any:
        if name not in self.declared:
            raise AttributeError(f"step.{name} needs the class to {declaration}, and is not available in gate()")
        return self.declared[name]


class EarlierTurn(NamedTuple):
    """A prompt that the model answers greedily before the question is asked."""

    prompt: str
    max_tokens: int = 64


class ModelShape(NamedTuple):
    """The properties of a model that are known before its weights load."""

    layer_count: int
    # The layers that AVS's authors boost in this model, if they specify any.
    raised_layers: range | None = None

    def parse_layers(self, text: str, auto: range) -> range:
        """Return the layers of the `LayerRange` `text`, whose ends are inclusive and count from 0."""
        layers = auto
        if text != "auto":
            first, _, last = text.partition("-")
            layers = range(int(first), int(last or first) + 1)
        if not layers or layers[-1] >= self.layer_count:
            raise TadError(f"layers={text} is out of range: this model's layers are 0-{self.layer_count - 1}.")
        return layers


class HiddenStates(NamedTuple):
    """Each decoder layer's output at one prompt's last token, of shape [layer_count, hidden_size], in float32."""

    audio: Tensor
    references: Mapping[str, Tensor]
    model: ModelShape


def compact_token_sets(token_sets: Mapping[str, Sized]) -> TokenSets:
    """Return each set's column indices in logits that have only the concatenated tokens of `token_sets`."""
    sizes = list(map(len, token_sets.values()))
    return dict(zip(token_sets, torch.arange(sum(sizes)).split(sizes), strict=True)) if token_sets else {}


def create_step(
    branch_logits: Iterable[Tensor], reference_names: Iterable[str], number: int, tokens: TokenSets
) -> Step:
    """`branch_logits` has the audio's logits, followed by those of each of `reference_names`."""
    audio, *references = branch_logits
    return Step(audio, ReferenceTensors(zip(reference_names, references, strict=False)), number, tokens)
