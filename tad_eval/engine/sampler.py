"""From a step's logits to each method's next token."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tad_eval.engine.random_sampling import compute_window_index, perturb_scores
from tad_eval.engine.runners.base import ModelRunner
from tad_eval.engine.sequence import TEMPORARY_BRANCH, Sequence, SequenceGroup, TokenIds
from tad_eval.errors import TadError
from tad_eval.methods.base import Method
from tad_eval.methods.equations import TokenSets
from tad_eval.methods.step import ModelShape, ReferenceTensors, State, Step
from tad_eval.models.devices import copy_to_device, copy_to_host

# By answer type and then by answer.
type AnswerTokenIds = Mapping[str, Mapping[str, list[int]]]
# Sequence groups with the same methods, branches, answer type, sampling and step number, which one call scores.
type SamplingGroup = list[SequenceGroup]

# Sampled by a method whose highest score is not finite.
INVALID_TOKEN_ID = -1
# Sampled by a method that needs its temporary branch first.
BRANCH_TOKEN_ID = -2
# The logits of one branch that a CPU scores at a time: few enough to stay in its cache for all the methods.
_MAX_CPU_LOGIT_COUNT = 2**19


class SamplerOutput(NamedTuple):
    """One step of a sampling group. Of the vocabulary, only the answer tokens are kept, for the evidence."""

    groups: SamplingGroup
    # [methods, groups]
    token_ids: Tensor
    # [branches + methods, groups, answer tokens], in one tensor so that it leaves the device in one copy.
    # Where continuations are scored, the only column holds each method's log-probability of their next token.
    answer_values: Tensor
    # For each group, the new state of each method that uses history.
    states: list[dict[Method, State]]

    @property
    def branch_logits(self) -> Tensor:
        return self.answer_values[: len(self.groups[0].sequences)]

    @property
    def method_scores(self) -> Tensor:
        return self.answer_values[len(self.groups[0].sequences) :]


class Sampler:
    def __init__(
        self, answer_token_ids: AnswerTokenIds, model_shape: ModelShape, tokenize_text: Callable[[str], TokenIds]
    ) -> None:
        self._answer_token_ids = answer_token_ids
        self._tokenize_text = tokenize_text
        self._get_token_sets = cache(self._copy_token_sets_to_device)
        self._get_logit_layers = cache(lambda method: method.resolve_layers(method.select_logit_layers, model_shape))

    def sample_tokens(
        self, model_runner: ModelRunner, groups: list[SequenceGroup], max_logit_rows: int
    ) -> list[SamplerOutput]:
        """Sample the next token of each of `groups` for each of its methods. Does not wait for the device."""
        outputs = []
        for batch in _batch_sampling_groups(_create_sampling_groups(groups), max_logit_rows):
            sequence_lists = list(map(_list_sequences_by_branch, batch))
            logits = model_runner.compute_logits(list(chain.from_iterable(sequence_lists)))
            for sampling_group, rows in zip(batch, logits.split(list(map(len, sequence_lists))), strict=True):
                branch_logits = rows.unflatten(0, (-1, len(sampling_group)))
                outputs.append(self._sample_in_slices(model_runner, sampling_group, branch_logits, max_logit_rows))
        return outputs

    def _sample_in_slices(
        self, model_runner: ModelRunner, groups: SamplingGroup, logits: Tensor, max_logit_rows: int
    ) -> SamplerOutput:
        size = max(1, _MAX_CPU_LOGIT_COUNT // logits.shape[-1]) if logits.is_cpu else len(groups)
        for method in groups[0].methods:
            if method.has_layer_logits:
                size = min(size, max(1, max_logit_rows // (2 * len(self._get_logit_layers(method)))))
        slices = [
            self._sample_slice(model_runner, groups[start : start + size], logits[:, start : start + size])
            for start in range(0, len(groups), size)
        ]
        return SamplerOutput(
            groups,
            torch.cat([output.token_ids for output in slices], dim=1),
            torch.cat([output.answer_values for output in slices], dim=1),
            [states for output in slices for states in output.states],
        )

    def _sample_slice(self, model_runner: ModelRunner, groups: SamplingGroup, logits: Tensor) -> SamplerOutput:
        """`logits` is [branches, groups, vocab_size]."""
        first_group = groups[0]
        params = first_group.request.sampling_params
        branch_logits = list(logits)
        token_sets, answer_columns = self._get_token_sets(params.answer_type, logits.device)
        if params.sampling:
            indices = [compute_window_index(group.request, len(group.output_token_ids)) for group in groups]
            window_indices = copy_to_device(np.array(indices), logits.device)
        is_scoring = first_group.request.continuation is not None
        if is_scoring:
            next_ids = [
                self._tokenize_text(group.request.continuation or "")[len(group.output_token_ids)] for group in groups
            ]
            next_token_ids = copy_to_device(np.array(next_ids)[:, None], logits.device)

        token_ids = []
        answer_values = list(logits.index_select(2, answer_columns[:1] if is_scoring else answer_columns))
        states: list[dict[Method, State]] = [{} for _ in groups]
        for method in first_group.methods:
            # The silence that serves only the evidence is not there at every step, so a method never sees it.
            references = (
                select_references(first_group, method, branch_logits) if method.references else ReferenceTensors()
            )
            declared = self._create_declared_values(model_runner, groups, method, branch_logits)
            step = Step(branch_logits[0], references, _get_step_index(first_group), token_sets, declared)
            needs_branch = None
            if method.branch_text and TEMPORARY_BRANCH not in first_group.references:
                needs_branch = method.compute_branch_mask(step)
            scores = method.compute_final_scores(step)
            if method.uses_history:
                for group_states, state in zip(states, _split_state(method, step), strict=True):
                    group_states[method] = state

            sampled = _find_top_tokens(
                perturb_scores(scores, params.sampling, window_indices) if params.sampling else scores
            )
            token_ids.append(sampled if needs_branch is None else sampled.masked_fill_(needs_branch, BRANCH_TOKEN_ID))
            values = (
                scores.log_softmax(dim=1).gather(1, next_token_ids)
                if is_scoring
                else scores.index_select(1, answer_columns)
            )
            answer_values.append(values.float())
        return SamplerOutput(groups, torch.stack(token_ids), torch.stack(answer_values), states)

    def _create_declared_values(
        self, model_runner: ModelRunner, groups: SamplingGroup, method: Method, branch_logits: list[Tensor]
    ) -> dict[str, Any]:
        """Return the values of `Step` that `method` has declared, as its own copies."""
        declared: dict[str, Any] = {}
        if method.has_layer_logits:
            layers = self._get_logit_layers(method)
            outputs = (group.sequences[0].get_output().hidden_states for group in groups)
            states_by_layer = torch.stack([states for states in outputs if states is not None], dim=1).unbind()
            logits = model_runner.adapter.compute_layer_logits(torch.cat([states_by_layer[layer] for layer in layers]))
            declared["layers"] = dict(zip(layers, logits.split(len(groups)), strict=True))
        if method.branch_text:
            declared["branch"] = branch_logits[-1 if TEMPORARY_BRANCH in groups[0].references else 0].clone()
        if method.uses_history:
            token_ids = np.array([group.output_token_ids for group in groups], np.int64)
            declared["token_ids"] = copy_to_device(token_ids, branch_logits[0].device)
            declared["state"] = _stack_states(method, [group.get_progress(method).state for group in groups])
        return declared

    def _copy_token_sets_to_device(self, answer_type: str, device: torch.device) -> tuple[TokenSets, Tensor]:
        """Return each answer's token ids, and all of them concatenated."""
        token_ids_by_answer = self._answer_token_ids[answer_type]
        # Free text has no answer tokens. One column still shows whether the logits are finite.
        columns = list(chain.from_iterable(token_ids_by_answer.values())) or [0]
        token_sets = {answer: copy_to_device(torch.tensor(ids), device) for answer, ids in token_ids_by_answer.items()}
        return token_sets, copy_to_device(torch.tensor(columns), device)


def select_references(group: SequenceGroup, method: Method, branches: Tensor | list[Tensor]) -> ReferenceTensors:
    """Return the tensors of the references of `method`. `branches` has one for each sequence of `group`."""
    tensors = dict(zip(group.references, branches[1:], strict=True))
    return ReferenceTensors(
        {reference.name: tensors[reference] for reference in method.resolved_references if reference in tensors}
    )


def copy_outputs_to_host(outputs: list[SamplerOutput]) -> list[SamplerOutput]:
    """Return `outputs` on the CPU, which waits for the device."""
    token_ids = copy_to_host([output.token_ids for output in outputs])
    answer_values = copy_to_host([output.answer_values for output in outputs])
    return list(
        map(
            SamplerOutput,
            [output.groups for output in outputs],
            token_ids,
            answer_values,
            [output.states for output in outputs],
        )
    )


def _stack_states(method: Method, states: list[State]) -> State:
    shapes = [{name: tensor.shape for name, tensor in state.items()} for state in states]
    if any(shape != shapes[0] for shape in shapes):
        raise TadError(f"The method {method.label}: step.state must have the same keys and shapes for every question.")
    return {name: torch.stack([state[name] for state in states]) for name in states[0]}


def _split_state(method: Method, step: Step) -> list[State]:
    row_count = len(step.audio)
    for name, value in step.state.items():
        if not isinstance(value, Tensor) or value.shape[:1] != (row_count,):
            raise TadError(
                f"The method {method.label}: step.state[{name!r}] must be a tensor with one row for each question."
            )
    # Copies, since a view would keep all the step's logits alive.
    columns = {name: value.clone().unbind() for name, value in step.state.items()}
    return [{name: rows[index] for name, rows in columns.items()} for index in range(row_count)]


def _get_step_index(group: SequenceGroup) -> int:
    """Pure methods treat all later steps alike, which lets responses of any length be scored together."""
    step_index = len(group.output_token_ids)
    if step_index > 1 and all(method.is_pure for method in group.methods):
        return 1
    return step_index


def _create_sampling_groups(groups: list[SequenceGroup]) -> list[SamplingGroup]:
    sampling_groups = defaultdict(list)
    for group in groups:
        params = group.request.sampling_params
        mode = params.answer_type, params.sampling, group.request.continuation is None
        key = group.methods, group.references, mode, _get_step_index(group), group.needs_steering
        sampling_groups[key].append(group)
    return list(sampling_groups.values())


def _batch_sampling_groups(sampling_groups: list[SamplingGroup], max_rows: int) -> Iterator[list[SamplingGroup]]:
    """Yield the sampling groups whose logits come from one call of the head. One that exceeds `max_rows` is split."""
    batch: list[SamplingGroup] = []
    free_row_count = max_rows
    for groups in sampling_groups:
        branch_count = len(groups[0].sequences)
        while groups:
            if batch and free_row_count < branch_count:
                yield batch
                batch = []
                free_row_count = max_rows
            group_count = max(1, free_row_count // branch_count)
            batch.append(groups[:group_count])
            groups = groups[group_count:]
            free_row_count -= len(batch[-1]) * branch_count
    if batch:
        yield batch


def _list_sequences_by_branch(groups: SamplingGroup) -> list[Sequence]:
    """Return all the audio sequences of `groups`, then all of each reference's."""
    return [group.sequences[branch] for branch in range(len(groups[0].sequences)) for group in groups]


def _find_top_tokens(scores: Tensor) -> Tensor:
    """Return each row's argmax. A NaN counts as the maximum, so checking the maximum finds any."""
    if not scores.is_cpu:
        max_scores, token_ids = scores.max(dim=1)
        return token_ids.masked_fill_(~max_scores.isfinite(), INVALID_TOKEN_ID)
    # numpy's argmax is vectorized, and several times faster than torch's on a CPU.
    array = scores.numpy()
    indices = array.argmax(axis=1)
    is_finite = np.isfinite(array[np.arange(len(array)), indices])
    return torch.from_numpy(np.where(is_finite, indices, INVALID_TOKEN_ID))
