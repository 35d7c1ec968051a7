"""The state of a response while it is generated. This module does not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from tad_eval.audio.references import Reference
    from tad_eval.engine.request import Request
    from tad_eval.methods.base import Method
    from tad_eval.methods.step import State
    from tad_eval.models.conversation import Prompt, PromptAudio

type TokenIds = tuple[int, ...]

# Besides references, a group may have these branches for one step.
# The clip without a method's attention edit or earlier turn, from which the evidence is taken.
UNMODIFIED_BRANCH = "unmodified"
TEMPORARY_BRANCH = "temporary"


@dataclass(frozen=True, eq=False)
class Steering:
    """The vectors that a steering method adds to each decoder layer's output."""

    # [layers, hidden_size]
    vectors: Tensor


@dataclass(frozen=True, eq=False)
class AttentionEdit:
    """`method` edits the attention scores of the last prompt token and of every generated token in `layers`."""

    method: Method
    layers: frozenset[int]


@dataclass(eq=False)
class AudioPrefix:
    """One audio input's tokens and embeddings, with the tokens that precede it in a prompt of its own."""

    sample_count: int
    # The tokens before the audio, which are the same for every audio input.
    prefix_token_ids: TokenIds
    audio_token_ids: TokenIds
    # The processor's output. It is dropped once the encoder has filled in `embeddings`.
    encoder_inputs: dict[str, Any]
    embeddings: Tensor | None = None
    # The length of a longer clip in the same prompt, if that changes the embeddings.
    padded_count: int = 0


class AudioSegment(NamedTuple):
    # The position of its first token.
    start: int
    audio_key: str
    audio_prefix: AudioPrefix


@dataclass(eq=False)
class PromptPrefix:
    """A prompt up to the end of its last audio, which all questions about that audio share."""

    token_ids: TokenIds
    segments: list[AudioSegment]
    # Without those of few-shot examples.
    question_audio_positions: tuple[int, ...]


class SequenceOutput(NamedTuple):
    """What a model runner returns for a sequence's last token."""

    # The input of the LM head. The eager runners, which cannot stop before the head, give the logits instead.
    last_hidden_state: Tensor
    # Each decoder layer's output, [layers, hidden_size], if the sequence has `output_hidden_states`.
    hidden_states: Tensor | None = None


@dataclass(slots=True, eq=False, weakref_slot=True)
class Sequence:
    """An audio input, a prompt and the tokens generated so far. Each decode step creates a child sequence."""

    audio: PromptAudio
    prompt: Prompt
    output_token_ids: TokenIds = ()
    steering: Steering | None = None
    # True if other clips are likely to request the same sequence, as they do for silence.
    is_cacheable: bool = False
    output_hidden_states: bool = False
    attention_edit: AttentionEdit | None = None
    # True for a temporary branch, whose parent is extended by another child too.
    is_temporary: bool = False
    # The sequence whose keys and values this one extends. It is cleared once they have been handed over.
    parent: Sequence | None = None
    # The KV cache slot of each token, set by the KV cache manager.
    slots: np.ndarray | None = None
    # None until the last token has been computed.
    output: SequenceOutput | None = None

    def create_child(self, output_token_ids: TokenIds) -> Sequence:
        return Sequence(
            self.audio,
            self.prompt,
            output_token_ids,
            self.steering,
            self.is_cacheable,
            attention_edit=self.attention_edit,
            parent=self,
        )

    def get_output(self) -> SequenceOutput:
        assert self.output is not None, "the sequence's last token has not been computed"
        return self.output


class Progress(NamedTuple):
    """One response's values that its tokens alone do not determine."""

    # Rows of `Step.state`.
    state: State = {}  # noqa: RUF012
    # Of a continuation's tokens so far.
    loglikelihood: float = 0.0
    is_greedy: bool = True


@dataclass(slots=True, eq=False)
class SequenceGroup:
    """One response, shared by `methods` until their tokens differ. It is admitted and preempted as a whole."""

    request: Request
    methods: tuple[Method, ...]
    references: tuple[Reference | str, ...]
    # The audio's sequence, then one for each of `references`.
    sequences: list[Sequence]
    # Each method's evidence from the first step.
    evidence: dict[Method, dict[str, Any]] = field(default_factory=dict)
    # The position in the order of arrival, which the scheduler sets and children inherit.
    arrival_index: int = 0
    # What each method carries from one step to the next. A step replaces the dictionary, which children share.
    progress: dict[Method, Progress] | None = None
    # If this group generates an earlier turn: the groups that wait for its response.
    dependents: list[SequenceGroup] | None = None

    @property
    def output_token_ids(self) -> TokenIds:
        return self.sequences[0].output_token_ids

    @property
    def is_ready(self) -> bool:
        """Whether the next token can be sampled."""
        return all(sequence.output is not None for sequence in self.sequences)

    @property
    def needs_steering(self) -> bool:
        """Whether this is the unsteered pass from whose hidden states a steering method computes its vectors."""
        return self.methods[0].has_steering and not self.is_steered

    @property
    def is_steered(self) -> bool:
        return self.sequences[0].steering is not None

    def create_child(self, methods: tuple[Method, ...], output_token_ids: TokenIds) -> SequenceGroup:
        """Return the group of those `methods` that chose `output_token_ids`, with only the references they need."""
        scoring_methods = (method for method in methods if method.changes_scores and method.references)
        required = [reference for method in scoring_methods for reference in method.resolved_references]
        references: list[Reference | str] = []
        sequences = [self.sequences[0].create_child(output_token_ids)]
        sequences[0].output_hidden_states = any(method.has_layer_logits for method in methods)
        for reference, sequence in zip(self.references, self.sequences[1:], strict=True):
            if reference in required:
                references.append(reference)
                sequences.append(sequence.create_child(output_token_ids))
        return SequenceGroup(
            self.request,
            methods,
            tuple(references),
            sequences,
            self.evidence,
            self.arrival_index,
            self.progress,
            self.dependents,
        )

    def create_branching_child(self, method: Method, branch_token_ids: TokenIds) -> SequenceGroup:
        """Return the group that repeats this step for `method`, with its temporary branch."""
        child = self.create_child((method,), self.output_token_ids)
        branch = self.sequences[0].create_child(self.output_token_ids + branch_token_ids)
        branch.is_temporary = True
        child.references += (TEMPORARY_BRANCH,)
        child.sequences.append(branch)
        return child

    def get_progress(self, method: Method) -> Progress:
        return self.progress[method] if self.progress else Progress()

    def create_steered_child(self, steering: Steering) -> SequenceGroup:
        """Return the group that computes the prompt again under `steering`."""
        child = self.create_child(self.methods, ())
        child.sequences[0].steering = steering
        child.discard_computation()
        return child

    def discard_computation(self) -> None:
        """Drop the slots and outputs. The generated tokens stay, and are prefilled when the group is next admitted."""
        for sequence in self.sequences:
            sequence.parent = None
            sequence.slots = None
            sequence.output = None
