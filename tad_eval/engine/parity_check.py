"""Checks before a run that audio changes the logits, and that a fast runner gives the eager runner's results.

Rounding in half precision can move a margin further than a real bug does. So besides the margins, the check compares
values that rounding hardly moves: the first layer's keys, and a second forward of exactly the same shape.

Some models amplify rounding errors beyond any fixed tolerance. If a runner exceeds one, the check measures the model's
own rounding noise and scales the tolerances by it. It then also compares each layer's output, since the noise is still
small in the first layers, and the head alone.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tad_eval.audio.references import NO_AUDIO, AudioInput, create_silence
from tad_eval.audio.synthesis import synthesize_waveform
from tad_eval.engine.batch import BatchBuilder
from tad_eval.engine.config import SchedulerConfig
from tad_eval.engine.runners.base import ModelRunner, compute_sequences
from tad_eval.engine.runners.eager import EagerRunner
from tad_eval.engine.sequence import AttentionEdit, Sequence, SequenceOutput
from tad_eval.methods import equations
from tad_eval.methods.equations import TokenSets
from tad_eval.models.adapter import ModelAdapter
from tad_eval.models.conversation import AudioContext, PromptAudio
from tad_eval.models.prompt_builder import DUMMY_FOLLOW_UP, DUMMY_PROMPT, PromptBuilder


class _Errors(NamedTuple):
    """The differences between two computations of the test batch, or the largest that rounding may cause."""

    # The mean absolute difference of a margin.
    margin: float
    # In a row of logits, relative to the row's standard deviation.
    logits: float
    # In the keys of any text token, and of the audio tokens on average, relative to their magnitude.
    text_keys: float
    audio_keys: float


_MIN_TOLERANCES = {
    torch.float32: _Errors(2e-3, 1e-3, 1e-3, 1e-2),
    torch.float16: _Errors(0.06, 0.03, 0.01, 0.1),
    torch.bfloat16: _Errors(0.4, 0.15, 0.04, 0.3),
}
_ERROR_SUBJECTS = "its margins", "its logits", "its tokens or their positions", "its encoding of the audio"
# A runner may differ from the eager one by this multiple of the largest difference that rounding noise caused.
_NOISE_FACTOR = 3
_NOISE_SAMPLE_COUNT = 2
# A prime, so that the repeated noise does not align with the rows of an output.
_NOISE_PERIOD = 65_521
# Two forwards of the same shape round identically, except that a mixture of experts regroups its tokens.
_SAME_SHAPE_TOLERANCE = 1e-4
_MIXTURE_OF_EXPERTS_TOLERANCE_FRACTION = 0.2
MIN_AUDIO_EFFECT = 1e-6
_MAX_CLIP_SECONDS = 30
# Of a question with examples or several clips, the check keeps this much.
_MAX_CONTEXT_CLIP_SECONDS = 3
_MAX_CONTEXT_ITEMS = 2


class ParityReport(NamedTuple):
    # The mean absolute difference from the eager runner's margins.
    margin_error: float = 0.0
    # What differed by more than rounding explains, or None if the runner passed.
    failure: str | None = None


class _TestOutputs(NamedTuple):
    logits: Tensor
    first_layer_keys: list[Tensor]
    sequence_outputs: list[SequenceOutput]


class _RoundingNoise(NamedTuple):
    # The eager runner's outputs without noise, including each layer's.
    expected: _TestOutputs
    errors: _Errors
    # [layers]
    layer_errors: Tensor


def compute_relative_distances(actual: Tensor, expected: Tensor) -> Tensor:
    """Return, for each row, the standard deviation of the difference over that of `expected`."""
    return (actual - expected).std(dim=-1) / expected.std(dim=-1)


class ParityCheck:
    """Each comparison is written so that a NaN fails it."""

    def __init__(
        self,
        adapter: ModelAdapter,
        prompt_builder: PromptBuilder,
        token_sets: TokenSets,
        audio: PromptAudio,
        prompts: list[str],
        has_follow_ups: bool = False,
        attention_edits: Iterable[AttentionEdit] = (),
    ) -> None:
        """The arguments after `token_sets` are from the run itself."""
        assert audio.waveform is not None
        self._adapter = adapter
        self._prompt_builder = prompt_builder
        self._token_sets = token_sets
        self._dtype = torch.bfloat16 if getattr(adapter.model, "is_quantized", False) else adapter.model.dtype
        self._min_tolerances = _MIN_TOLERANCES.get(self._dtype, _MIN_TOLERANCES[torch.bfloat16])
        self._run_audio = _shorten_audio(audio, prompt_builder.sampling_rate)
        # The test signals differ in length from `audio`.
        seconds = 1.3 if len(audio.waveform) > 2 * prompt_builder.sampling_rate else 2.7
        self._test_audio = AudioInput.from_waveform(synthesize_waveform(["siren"], seconds, np.random.default_rng(0)))
        self._other_audio = AudioInput.from_waveform(synthesize_waveform(["knock"], seconds, np.random.default_rng(0)))
        self._first_prompt = DUMMY_FOLLOW_UP._replace(prompt=min(prompts)) if has_follow_ups else min(prompts)
        self._attention_edits = list(attention_edits)
        self._last_prompt = max(prompts)
        self._test_token_id = prompt_builder.tokenizer.encode("dog", add_special_tokens=False)[-1]
        self._other_token_id = prompt_builder.tokenizer.encode("7", add_special_tokens=False)[-1]
        self.eager_runner = EagerRunner(adapter, prompt_builder)

    def measure_audio_effect(self, will_compare: bool) -> float:
        """Return the relative distance between the logits for a test signal and for silence.

        Unless `will_compare` says that `compare_runner` follows, only those two sequences are computed.
        """
        outputs = self._expected if will_compare else self._run_eagerly(self._create_test_batch()[:2])
        if not outputs.logits.isfinite().all():
            return torch.nan
        return float(compute_relative_distances(outputs.logits[0], outputs.logits[1]))

    def compare_runner(self, runner: ModelRunner, config: SchedulerConfig) -> ParityReport:
        # Two batches of one shape, which differ in one audio input and one response.
        other_batch = self._create_batch(self._other_audio, self._other_token_id)
        test_batch = self._create_test_batch()
        # Sequences of different lengths precede them, so the second batch finds other tokens' keys in its slots.
        short_filler = Sequence(NO_AUDIO, DUMMY_PROMPT, (self._test_token_id,))
        long_filler = Sequence(NO_AUDIO, DUMMY_PROMPT, (self._test_token_id,) * 8)
        runner.configure(config._replace(slot_count=0))
        slot_count = max(0, -runner.create_kv_cache().count_free_slots([long_filler, *test_batch]))
        config = runner.configure(config._replace(slot_count=int(slot_count)))
        other = _run_test_batch(runner, config, other_batch, short_filler)
        actual = _run_test_batch(runner, config, test_batch, long_filler)

        errors = self._compute_errors(actual, self._expected)
        failure = self._find_leak(other.logits, actual.logits)
        if not failure and _find_excess(errors, self._min_tolerances):
            failure = self._compare_with_noise(runner, config, errors)
        return ParityReport(errors.margin, failure)

    def _create_batch(self, audio: AudioInput, token_id: int) -> list[Sequence]:
        """Return five sequences: two audio lengths, a silence, three prompts, and two with generated tokens.

        One more follows for each attention edit.
        """
        return [
            Sequence(audio, self._last_prompt),
            Sequence(create_silence(audio), self._last_prompt),
            Sequence(self._run_audio, self._first_prompt, (token_id, token_id)),
            Sequence(self._run_audio, self._last_prompt),
            Sequence(audio, DUMMY_PROMPT, (self._test_token_id,)),
            *(Sequence(audio, DUMMY_PROMPT, attention_edit=edit) for edit in self._attention_edits),
        ]

    def _create_test_batch(self, output_hidden_states: bool = False) -> list[Sequence]:
        sequences = self._create_batch(self._test_audio, self._test_token_id)
        for sequence in sequences:
            sequence.output_hidden_states = output_hidden_states
        return sequences

    def _run_eagerly(self, sequences: list[Sequence]) -> _TestOutputs:
        outputs = [_run_test_batch(self.eager_runner, SchedulerConfig(), [sequence]) for sequence in sequences]
        self.eager_runner.create_kv_cache()  # frees the last sequence's cache
        return _TestOutputs(
            torch.cat([output.logits for output in outputs]),
            [output.first_layer_keys[0] for output in outputs],
            [output.sequence_outputs[0] for output in outputs],
        )

    @cached_property
    def _expected(self) -> _TestOutputs:
        return self._run_eagerly(self._create_test_batch())

    @cached_property
    def _rounding_noise(self) -> _RoundingNoise:
        """Run the eager runner with each projection's output moved by up to one rounding error."""
        expected = self._run_eagerly(self._create_test_batch(output_hidden_states=True))
        generator = torch.Generator().manual_seed(0)
        errors = []
        layer_errors = []
        for _ in range(_NOISE_SAMPLE_COUNT):
            noise = (torch.rand(_NOISE_PERIOD, generator=generator) - 0.5) * torch.finfo(self._dtype).eps
            with self._adapter.add_rounding_noise(noise):
                noisy = self._run_eagerly(self._create_test_batch(output_hidden_states=True))
            errors.append(self._compute_errors(noisy, expected))
            layer_errors.append(_compute_layer_errors(noisy, expected))
        return _RoundingNoise(expected, _Errors(*np.max(errors, axis=0)), torch.stack(layer_errors).amax(dim=0))

    def _compare_with_noise(self, runner: ModelRunner, config: SchedulerConfig, errors: _Errors) -> str | None:
        """Return what differs by more than the model's rounding noise explains, or None."""
        noise = self._rounding_noise
        tolerances = _Errors(*np.maximum(self._min_tolerances, _NOISE_FACTOR * np.array(noise.errors)))
        if failure := _find_excess(errors, tolerances):
            return failure
        test_batch = self._create_test_batch(output_hidden_states=True)
        actual = _run_test_batch(runner, config, test_batch)
        layer_errors = _compute_layer_errors(actual, noise.expected).tolist()
        layer_tolerances = (_NOISE_FACTOR * noise.layer_errors).clamp_min(self._min_tolerances.text_keys).tolist()
        for layer_index, (error, tolerance) in enumerate(zip(layer_errors, layer_tolerances, strict=True)):
            if not error <= tolerance:
                return _describe_excess(f"the output of its layer {layer_index}", error, tolerance)
        if isinstance(runner, EagerRunner):  # it calls the head as the eager runner does
            return None
        with self._adapter.replace_head_input(actual.sequence_outputs[0].last_hidden_state[None]):
            head_logits = self._run_eagerly(self._create_test_batch()[:1]).logits
        error = float(((actual.logits[0] - head_logits).abs() / head_logits.std()).max())
        tolerance = self._min_tolerances.logits
        return None if error <= tolerance else _describe_excess("the output of its head", error, tolerance)

    def _find_leak(self, other_logits: Tensor, test_logits: Tensor) -> str | None:
        """Require that only the sequences which differ between the two test batches have different logits."""
        changed_audio, same_silence, _, same_audio, *_ = compute_relative_distances(other_logits, test_logits).tolist()
        tolerance = _SAME_SHAPE_TOLERANCE
        if any("expert" in name for name, _ in self._adapter.model.named_modules()):
            tolerance = _MIXTURE_OF_EXPERTS_TOLERANCE_FRACTION * self._min_tolerances.logits
            if not max(same_silence, same_audio) <= tolerance:
                tolerance = max(tolerance, self._rounding_noise.errors.logits)
        if not (same_silence <= tolerance and same_audio <= tolerance):
            return "other clips or questions changed a question's logits"
        return None if changed_audio > MIN_AUDIO_EFFECT else "audio does not change its logits"

    def _compute_errors(self, actual: _TestOutputs, expected: _TestOutputs) -> _Errors:
        margins = [equations.compute_margin(outputs.logits, self._token_sets) for outputs in (actual, expected)]
        text_errors = []
        audio_errors = [torch.tensor(0.0)]
        all_keys = zip(self._create_test_batch(), actual.first_layer_keys, expected.first_layer_keys, strict=True)
        for sequence, actual_keys, expected_keys in all_keys:
            token_errors = _compute_key_errors(actual_keys, expected_keys)
            text_length = len(self._prompt_builder.tokenize_suffix(sequence.prompt)) + len(sequence.output_token_ids)
            text_errors.append(token_errors[-text_length:].max())
            if len(token_errors) > text_length:
                audio_errors.append(token_errors[:-text_length].mean())
        return _Errors(
            margin=float((margins[0] - margins[1]).abs().mean()),
            logits=float(compute_relative_distances(actual.logits, expected.logits).max()),
            text_keys=float(torch.stack(text_errors).max()),
            audio_keys=float(torch.stack(audio_errors).max()),
        )


def _shorten_audio(audio: PromptAudio, sampling_rate: int) -> PromptAudio:
    def truncate_clips(audio_inputs: tuple[AudioInput, ...], seconds: float) -> tuple[AudioInput, ...]:
        """Each clip is shorter than the one before it, so that a processor has to pad them."""
        waveforms = [audio.waveform for audio in audio_inputs[:_MAX_CONTEXT_ITEMS] if audio.waveform is not None]
        lengths = (round(seconds * sampling_rate / (1 + index)) for index in range(len(waveforms)))
        return tuple(
            AudioInput.from_waveform(waveform[:length]) for waveform, length in zip(waveforms, lengths, strict=True)
        )

    if not isinstance(audio, AudioContext):
        return truncate_clips((audio,), _MAX_CLIP_SECONDS)[0]
    examples = tuple(
        turn._replace(audio_inputs=truncate_clips(turn.audio_inputs, _MAX_CONTEXT_CLIP_SECONDS / 3))
        for turn in audio.examples[:_MAX_CONTEXT_ITEMS]
    )
    return AudioContext(audio.system_prompt, examples, truncate_clips(audio.audio_inputs, _MAX_CONTEXT_CLIP_SECONDS))


def _compute_key_errors(actual_keys: Tensor, expected_keys: Tensor) -> Tensor:
    """Return each token's error. The first layer's keys depend only on the token or audio frame, and its position."""
    if len(actual_keys) < len(expected_keys):
        return torch.full([len(expected_keys)], torch.inf)
    # A sliding window's cache keeps only the last keys.
    difference = actual_keys[-len(expected_keys) :] - expected_keys
    relative_difference = difference / expected_keys.square().mean(dim=0).sqrt().clamp_min(1e-6)
    return relative_difference.square().mean(dim=(1, 2)).sqrt()


def _compute_layer_errors(actual: _TestOutputs, expected: _TestOutputs) -> Tensor:
    """Return the largest relative distance in each layer's output."""
    actual_states, expected_states = (
        torch.stack([states.float().cpu() for _, states in outputs.sequence_outputs if states is not None])
        for outputs in (actual, expected)
    )
    return compute_relative_distances(actual_states, expected_states).amax(dim=0)


def _find_excess(errors: _Errors, tolerances: _Errors) -> str | None:
    for subject, error, tolerance in zip(_ERROR_SUBJECTS, errors, tolerances, strict=True):
        if not error <= tolerance:
            return _describe_excess(subject, error, tolerance)
    return None


def _describe_excess(subject: str, error: float, tolerance: float) -> str:
    return f"{subject} differed from engine=plain by {error:.2g}, where rounding explains up to {tolerance:.2g}"


def _run_test_batch(
    runner: ModelRunner, config: SchedulerConfig, sequences: list[Sequence], filler: Sequence | None = None
) -> _TestOutputs:
    """Compute `sequences` in an empty KV cache whose first slots `filler` takes."""
    batch_builder = BatchBuilder(config, runner.create_kv_cache())
    if filler:
        compute_sequences(runner, batch_builder, [filler])
    compute_sequences(runner, batch_builder, sequences)
    keys = [runner.get_first_layer_keys(sequence).float().cpu() for sequence in sequences]
    outputs = [sequence.get_output() for sequence in sequences]
    return _TestOutputs(runner.compute_logits(sequences).cpu(), keys, outputs)
