"""Turns requests into sequence groups, one clip at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Hashable
from contextlib import closing
from functools import cache, lru_cache, partial
from itertools import starmap
from typing import NamedTuple
from weakref import WeakValueDictionary

from tad_eval.answers.base import FREE_TEXT
from tad_eval.audio.clip import Clip
from tad_eval.audio.references import AudioInput, Reference
from tad_eval.engine.request import Context, MethodsByRequest, Request, SamplingParams, group_by_clip
from tad_eval.engine.sequence import UNMODIFIED_BRANCH, AttentionEdit, Sequence, SequenceGroup
from tad_eval.methods.base import Method
from tad_eval.methods.registry import DEFAULT_METHOD
from tad_eval.methods.step import ModelShape
from tad_eval.models.conversation import AudioContext, PromptAudio, Turn

type ClipLoader = Callable[[list[Clip]], Generator[AudioInput, None, None]]

# The clips of examples, and a question's further clips, stay decoded and encoded while they are among this many.
_MAX_RETAINED_CLIPS = 64


class _MethodGroup(NamedTuple):
    """Methods that share one audio sequence, and the union of their other branches."""

    methods: tuple[Method, ...]
    references: tuple[Reference | str, ...]


class InputProcessor:
    def __init__(
        self,
        load_clips: ClipLoader,
        load_audio: Callable[[Clip], AudioInput],
        sampling_rate: int,
        model_shape: ModelShape,
        answer_types_with_evidence: Collection[str],
    ) -> None:
        """For `answer_types_with_evidence`, a method without references still computes silence at the first step."""
        self._load_clips = load_clips
        self._load_audio = lru_cache(_MAX_RETAINED_CLIPS)(lambda clip: self._intern_audio(load_audio(clip)))
        self._sampling_rate = sampling_rate
        self._answer_types_with_evidence = answer_types_with_evidence
        # One object for each distinct content, since the caches look these up by identity.
        self._audio_inputs: WeakValueDictionary[str, AudioInput] = WeakValueDictionary()
        self._audio_contexts: WeakValueDictionary[Hashable, AudioContext] = WeakValueDictionary()
        self._get_attention_edit = cache(partial(create_attention_edit, model_shape=model_shape))
        self._group_methods = lru_cache(_group_methods)

    def iterate_groups(self, requests: MethodsByRequest) -> Generator[list[SequenceGroup], None, None]:
        """Yield each clip's groups."""
        requests_by_clip = group_by_clip(requests)
        with closing(self._load_clips([clip_requests[0].clip for clip_requests in requests_by_clip])) as audio_inputs:
            for clip_requests, audio in zip(requests_by_clip, audio_inputs, strict=True):
                yield self._create_groups(self._intern_audio(audio), clip_requests, requests)

    def create_prompt_audio(self, context: Context, audio_inputs: tuple[AudioInput, ...]) -> PromptAudio:
        """Return `audio_inputs`, which are a question's, after the turns of `context`."""
        if len(audio_inputs) == 1 and context == Context():
            return audio_inputs[0]
        audio_context = self._audio_contexts.get((context, audio_inputs))
        if audio_context is None:
            turns = tuple(Turn(tuple(map(self._load_audio, clips)), *texts) for clips, *texts in context.examples)
            audio_context = AudioContext(context.system_prompt, turns, audio_inputs)
            self._audio_contexts[context, audio_inputs] = audio_context
        return audio_context

    def _create_groups(
        self, first_audio: AudioInput, clip_requests: list[Request], requests: MethodsByRequest
    ) -> list[SequenceGroup]:
        """`first_audio` is the first clip of all of `clip_requests`."""
        get_reference_input = cache(self._create_reference_input)

        @cache
        def get_audio(context: Context, further_clips: tuple[Clip, ...], reference: Reference | str) -> PromptAudio:
            audio_inputs = first_audio, *map(self._load_audio, further_clips)
            if isinstance(reference, Reference):
                audio_inputs = tuple(get_reference_input(reference, audio) for audio in audio_inputs)
            return self.create_prompt_audio(context, audio_inputs)

        groups = []
        dependents_by_turn: dict[Request, list[SequenceGroup]] = defaultdict(list)
        for request in clip_requests:
            is_generated = request.continuation is None
            has_evidence = is_generated and request.sampling_params.answer_type in self._answer_types_with_evidence
            get_branch_audio = partial(get_audio, request.context, request.further_clips)
            for method_group in self._group_methods(tuple(requests[request]), has_evidence):
                group = self._create_question_group(request, method_group, get_branch_audio)
                if turn_request := create_turn_request(request, method_group.methods[0]):
                    dependents_by_turn[turn_request].append(group)
                else:
                    groups.append(group)
        return [*starmap(_create_turn_group, dependents_by_turn.items()), *groups]

    def _create_question_group(
        self, request: Request, method_group: _MethodGroup, get_audio: Callable[[Reference | str], PromptAudio]
    ) -> SequenceGroup:
        methods, references = method_group
        sequences = [
            Sequence(
                get_audio(reference),
                request.prompt,
                is_cacheable=isinstance(reference, Reference) and reference.is_shared_across_clips,
                output_hidden_states=methods[0].has_steering,
            )
            for reference in (UNMODIFIED_BRANCH, *references)
        ]
        sequences[0].output_hidden_states |= any(method.has_layer_logits for method in methods)
        sequences[0].attention_edit = self._get_attention_edit(methods[0]) if methods[0].has_attention_edit else None
        return SequenceGroup(request, methods, references, sequences)

    def _create_reference_input(self, reference: Reference, audio: AudioInput) -> AudioInput:
        return self._intern_audio(reference.create_audio_input(audio, self._sampling_rate))

    def _intern_audio(self, audio: AudioInput) -> AudioInput:
        return self._audio_inputs.setdefault(audio.key, audio)


def create_attention_edit(method: Method, model_shape: ModelShape) -> AttentionEdit:
    return AttentionEdit(method, frozenset(method.resolve_layers(method.select_attention_layers, model_shape)))


def create_turn_request(request: Request, method: Method) -> Request | None:
    """Return the request for the turn that `method` puts before `request`, if it has one."""
    turn = method.resolve_earlier_turn(request.prompt) if method.has_earlier_turn else None
    if turn is None:
        return None
    params = SamplingParams(turn.max_tokens, stop_at_answer=False, answer_type=FREE_TEXT)
    return Request(request.clip, turn.prompt, params, further_clips=request.further_clips, context=request.context)


def _create_turn_group(turn_request: Request, dependents: list[SequenceGroup]) -> SequenceGroup:
    """Return the group that generates the earlier turn of `dependents`, which have the same audio."""
    sequence = Sequence(dependents[0].sequences[0].audio, turn_request.prompt)
    return SequenceGroup(turn_request, (DEFAULT_METHOD,), (), [sequence], dependents=dependents)


def _group_methods(methods: tuple[Method, ...], has_evidence: bool) -> list[_MethodGroup]:
    """Return one group for all the methods that leave the audio's sequence as it is, and one for each other method."""
    modifying = [
        method for method in methods if method.has_steering or method.has_attention_edit or method.has_earlier_turn
    ]
    sharing = tuple(method for method in methods if method not in modifying)
    method_tuples: list[tuple[Method, ...]] = [sharing] if sharing else []
    method_tuples += [(method,) for method in modifying]
    method_groups = []
    for members in method_tuples:
        references: list[Reference | str] = [
            reference
            for method in members
            if method.references or has_evidence
            for reference in method.resolved_references
        ]
        if has_evidence and (members[0].has_attention_edit or members[0].has_earlier_turn):
            references.append(UNMODIFIED_BRANCH)
        method_groups.append(_MethodGroup(members, tuple(dict.fromkeys(references))))
    return method_groups
