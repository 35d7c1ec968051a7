"""Applies sampled tokens to their responses: each one finishes, continues, or forks where its methods disagree."""

from collections import defaultdict
from itertools import repeat
from typing import NamedTuple

import torch

from tad_eval.engine.request import PartialOutputs, RequestOutputs, Response
from tad_eval.engine.sampler import (
    BRANCH_TOKEN_ID,
    INVALID_TOKEN_ID,
    AnswerTokenIds,
    SamplerOutput,
    copy_outputs_to_host,
    select_references,
)
from tad_eval.engine.sequence import TEMPORARY_BRANCH, UNMODIFIED_BRANCH, Progress, SequenceGroup, Steering, TokenIds
from tad_eval.engine.stop_checker import StopChecker
from tad_eval.errors import TadError
from tad_eval.methods.base import Method
from tad_eval.methods.evidence import (
    compute_finite_margin,
    create_branch_evidence,
    create_invalid_scores_error,
    create_method_evidence,
)
from tad_eval.methods.step import HiddenStates, ModelShape, State, Step, compact_token_sets
from tad_eval.models.conversation import FollowUp
from tad_eval.models.prompt_builder import PromptBuilder

_NON_FINITE_LOGITS_MESSAGE = (
    "The model gave non-finite logits. The usual cause is overflow in float16, as in Gemma: "
    "use dtype=bfloat16 or dtype=float32. Otherwise the weights are damaged."
)
# Replaces the log-probability of a token that a method forbids, since JSON has no infinity.
_MIN_LOGPROB = -10_000.0


class StepOutputs(NamedTuple):
    finished: RequestOutputs
    # For each sampled group, the groups that continue it. Empty if all its methods have finished.
    children_by_group: dict[SequenceGroup, list[SequenceGroup]]


class OutputProcessor:
    def __init__(
        self,
        answer_token_ids: AnswerTokenIds,
        stop_checker: StopChecker,
        prompt_builder: PromptBuilder,
        model_shape: ModelShape,
        partial_outputs: PartialOutputs,
    ) -> None:
        """`partial_outputs` are the tokens of an interrupted run's unfinished responses."""
        self._answer_token_ids = answer_token_ids
        self._stop_checker = stop_checker
        self._prompt_builder = prompt_builder
        self._model_shape = model_shape
        self._partial_outputs = partial_outputs

    def process_outputs(self, sampler_outputs: list[SamplerOutput]) -> StepOutputs:
        """Wait for the device, and return the finished responses and the groups of the next step."""
        outputs = StepOutputs([], {})
        for sampler_output in copy_outputs_to_host(sampler_outputs):
            _validate_finite_logits(sampler_output)
            first_group = sampler_output.groups[0]
            is_scoring = first_group.request.continuation is not None
            if not first_group.output_token_ids and not is_scoring:
                self._record_evidence(sampler_output)
            tracks_progress = is_scoring or any(method.uses_history for method in first_group.methods)
            logprobs = sampler_output.method_scores[..., 0].T.tolist() if tracks_progress else []
            rows = zip(sampler_output.groups, sampler_output.token_ids.T.tolist(), strict=True)
            for index, (group, token_ids) in enumerate(rows):
                if group.needs_steering:
                    outputs.children_by_group[group] = [group.create_steered_child(self._compute_steering(group))]
                    continue
                if tracks_progress:
                    self._record_progress(group, token_ids, logprobs[index], sampler_output.states[index])
                self._append_tokens(group, token_ids, outputs)
        return outputs

    def _record_progress(
        self, group: SequenceGroup, token_ids: list[int], logprobs: list[float], states: dict[Method, State]
    ) -> None:
        """A method that waits for its temporary branch repeats the step, and so keeps its earlier progress."""
        progress = {method: group.get_progress(method) for method in group.methods}
        for method, token_id, logprob in zip(group.methods, token_ids, logprobs, strict=True):
            if token_id == BRANCH_TOKEN_ID:
                continue
            _, loglikelihood, is_greedy = progress[method]
            if group.request.continuation is not None:
                loglikelihood += max(logprob, _MIN_LOGPROB)
                is_greedy &= token_id == self._get_continuation_ids(group)[len(group.output_token_ids)]
            progress[method] = Progress(states.get(method, {}), loglikelihood, is_greedy)
        group.progress = progress

    def _append_tokens(self, group: SequenceGroup, next_token_ids: list[int], outputs: StepOutputs) -> None:
        """Add to `outputs` what follows from `next_token_ids`, which has one token for each method of `group`."""
        request = group.request
        children = outputs.children_by_group[group] = []
        methods_by_output: dict[TokenIds, list[Method]] = defaultdict(list)
        for method, token_id in zip(group.methods, next_token_ids, strict=True):
            if token_id == BRANCH_TOKEN_ID:
                branch_token_ids = self._prompt_builder.tokenize_text(method.branch_text or "")
                children.append(group.create_branching_child(method, branch_token_ids))
            elif request.continuation is not None:
                methods_by_output[self._get_continuation_ids(group)[: len(group.output_token_ids) + 1]].append(method)
            else:
                methods_by_output[self._resume_output(group, method, (*group.output_token_ids, token_id))].append(
                    method
                )
        for output_token_ids, methods in methods_by_output.items():
            responses = self._create_responses(group, methods, output_token_ids)
            if not responses:
                children.append(group.create_child(tuple(methods), output_token_ids))
            elif group.dependents:
                children += self._release_dependents(group, responses[0].text)
            else:
                outputs.finished.extend(zip(repeat(request), methods, responses))

    def _create_responses(self, group: SequenceGroup, methods: list[Method], token_ids: TokenIds) -> list[Response]:
        """Return the response of each of `methods`, or no response if they continue after `token_ids`."""
        if (continuation := group.request.continuation) is not None:
            if token_ids != self._get_continuation_ids(group):
                return []
            return [
                Response(continuation, {"loglikelihood": progress.loglikelihood, "is_greedy": progress.is_greedy})
                for progress in map(group.get_progress, methods)
            ]
        completion = self._stop_checker.check_stop(token_ids, group.request.sampling_params)
        if completion is None:
            return []
        text, evidence = completion.response
        if isinstance(prompt := group.sequences[0].prompt, FollowUp):
            evidence = evidence | {"earlier_response": prompt.earlier_response}
        first_steps = group.evidence if completion.has_evidence else {}
        return [Response(text, evidence | first_steps.get(method, {})) for method in methods]

    def _release_dependents(self, turn_group: SequenceGroup, response: str) -> list[SequenceGroup]:
        """Return the groups that waited for the turn of `turn_group`, with that turn in their prompts."""
        assert turn_group.dependents
        # Ordinary tokens can spell a special token's text, which the tokenizer would not encode as text.
        pattern = self._prompt_builder.special_token_pattern
        while pattern.search(response):
            response = pattern.sub("", response)
        for group in turn_group.dependents:
            group.sequences[0].prompt = FollowUp(turn_group.request.prompt, response.strip(), group.request.prompt)
            group.arrival_index = turn_group.arrival_index
        return turn_group.dependents

    def _get_continuation_ids(self, group: SequenceGroup) -> TokenIds:
        return self._prompt_builder.tokenize_text(group.request.continuation or "")

    def _resume_output(self, group: SequenceGroup, method: Method, output_token_ids: TokenIds) -> TokenIds:
        """An interrupted response repeats its first step, for the evidence, and then jumps to its stored tokens."""
        # A method's state is not stored, so it must see every step again.
        if self._partial_outputs and len(output_token_ids) == 1 and not method.uses_history:
            stored_token_ids = self._partial_outputs.get((group.request, method), ())
            if stored_token_ids[:1] == output_token_ids:
                return stored_token_ids
        return output_token_ids

    def _record_evidence(self, sampler_output: SamplerOutput) -> None:
        groups = sampler_output.groups
        logits = sampler_output.branch_logits
        token_sets = compact_token_sets(self._answer_token_ids[groups[0].request.sampling_params.answer_type])
        if not token_sets:  # free text has no evidence
            return
        references = groups[0].references
        audio_logits = logits[1 + references.index(UNMODIFIED_BRANCH) if UNMODIFIED_BRANCH in references else 0]
        # Methods with the same references share the fields that describe the branches.
        branch_records = {}
        margins_by_method = compute_finite_margin(sampler_output.method_scores, token_sets)
        for method, margins in zip(groups[0].methods, margins_by_method, strict=True):
            step = Step(audio_logits, select_references(groups[0], method, logits), 0, token_sets)
            if groups[0].is_steered or TEMPORARY_BRANCH in references:  # those fields are from the step's first pass
                branch_records[method.resolved_references] = [group.evidence[method] for group in groups]
            elif method.resolved_references not in branch_records:
                branch_records[method.resolved_references] = create_branch_evidence(step)
            records = create_method_evidence(method, step, margins, branch_records[method.resolved_references])
            for group, record in zip(groups, records, strict=True):
                group.evidence[method] = record

    def _compute_steering(self, group: SequenceGroup) -> Steering:
        (method,) = group.methods
        outputs = (sequence.get_output().hidden_states for sequence in group.sequences)
        # Copies, since a custom method may modify them.
        branches = [states.to(torch.float32, copy=True) for states in outputs if states is not None]
        hidden_states = HiddenStates(branches[0], select_references(group, method, branches), self._model_shape)
        return Steering(method.call_checked(method.steering, hidden_states, shape=branches[0].shape))


def _validate_finite_logits(sampler_output: SamplerOutput) -> None:
    """Raise TadError, which names a custom method if that can be the cause, and otherwise the model."""
    group = sampler_output.groups[0]
    if not sampler_output.branch_logits.isfinite().all():
        if group.is_steered and not group.methods[0].is_pure:
            raise create_invalid_scores_error(group.methods[0])
        raise TadError(_NON_FINITE_LOGITS_MESSAGE)
    sampled = zip(group.methods, sampler_output.token_ids.tolist(), strict=True)
    failed_methods = [method for method, token_ids in sampled if INVALID_TOKEN_ID in token_ids]
    if any(method.is_pure for method in failed_methods):
        raise TadError(_NON_FINITE_LOGITS_MESSAGE)
    if failed_methods:
        raise create_invalid_scores_error(failed_methods[0])
