"""Selects the fastest model runner that passes the parity check, and reports each fallback."""

import logging
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from pydantic import Field, ValidationInfo, field_validator

from tad_eval.audio.references import AudioInput
from tad_eval.engine.attention.sdpa import SDPABackend
from tad_eval.engine.memory import MemoryPlanner
from tad_eval.engine.parity_check import MIN_AUDIO_EFFECT, ParityCheck, ParityReport
from tad_eval.engine.runners.base import ModelRunner
from tad_eval.engine.runners.eager import PrefixCopyRunner
from tad_eval.engine.runners.packed import PackedRunner
from tad_eval.errors import TadError, is_out_of_memory
from tad_eval.models.adapter import ModelAdapter
from tad_eval.models.prompt_builder import PromptBuilder
from tad_eval.options import Options

log = logging.getLogger(__name__)

_MIN_TRITON_CAPABILITY = 8, 0
# From benchmarks/device_counts.py, and from `--only popular,paths` of benchmarks/speed.py.
_FALLBACK_COSTS = {
    "attention_backend=sdpa": "takes up to twice the device time",
    "engine=prefix": "is about 15 times slower than engine=shared",
    "engine=plain": "is about 50 times slower than engine=shared",
}


class EngineOptions(Options):
    # Selects the model runner: the packed one with its fallbacks, or the eager one.
    engine: Literal["shared", "plain"] = "shared"
    attention_backend: Literal["auto", "triton", "sdpa"] = "auto"
    # With "warn", a runner is used even if its results differ from the eager runner's.
    parity_check: Literal["strict", "warn"] = "strict"
    batch_tokens: int | None = Field(None, ge=1)

    @field_validator("attention_backend", "parity_check")
    @classmethod
    def _validate_engine(cls, value: str, info: ValidationInfo) -> str:
        if info.data.get("engine") == "plain" and value != cls.model_fields[str(info.field_name)].default:
            raise ValueError("it has no effect with engine=plain")
        return value


class RunnerCandidate(NamedTuple):
    label: str
    # Raises NotImplementedError if the runner does not support the model or the machine.
    create_runner: Callable[[ModelAdapter, PromptBuilder], ModelRunner]


class RunnerSelection(NamedTuple):
    model_runner: ModelRunner
    memory_planner: MemoryPlanner
    # The relative distance between the logits for a test signal and for silence.
    audio_effect: float
    parity_report: ParityReport = ParityReport()


def create_triton_runner(adapter: ModelAdapter, prompt_builder: PromptBuilder) -> ModelRunner:
    try:
        from tad_eval.engine.attention.triton_backend import TritonBackend
    except ImportError as error:  # torch includes Triton only on Linux
        raise NotImplementedError(f"Triton cannot be imported: {error}") from error
    runner = PackedRunner(adapter, prompt_builder, TritonBackend)
    TritonBackend.validate_driver()
    return runner


def create_sdpa_runner(adapter: ModelAdapter, prompt_builder: PromptBuilder) -> ModelRunner:
    return PackedRunner(adapter, prompt_builder, SDPABackend)


_TRITON = RunnerCandidate("attention_backend=triton", create_triton_runner)
_SDPA = RunnerCandidate("attention_backend=sdpa", create_sdpa_runner)
_PREFIX = RunnerCandidate("engine=prefix", PrefixCopyRunner)


def supports_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _MIN_TRITON_CAPABILITY


def list_candidates(options: EngineOptions, device: torch.device) -> list[RunnerCandidate]:
    """Return the runners to try before the eager one, fastest first."""
    if options.engine == "plain":
        return []
    if options.attention_backend != "auto":
        return [_TRITON if options.attention_backend == "triton" else _SDPA]
    return [_TRITON, _SDPA, _PREFIX] if supports_triton(device) else [_SDPA, _PREFIX]


def select_runner(
    candidates: list[RunnerCandidate],
    create_adapter: Callable[[], ModelAdapter],
    prompt_builder: PromptBuilder,
    parity_check: ParityCheck,
    longest_audio: AudioInput,
    options: EngineOptions,
) -> RunnerSelection:
    """Return the first of `candidates` that agrees with the eager runner, or else the eager runner."""
    audio_effect = parity_check.measure_audio_effect(will_compare=bool(candidates))
    if audio_effect < MIN_AUDIO_EFFECT:
        raise TadError("Audio does not change this model's logits: it would answer from the text alone.")
    eager_planner = MemoryPlanner(parity_check.eager_runner.profile_memory(longest_audio), options.batch_tokens)
    eager_selection = RunnerSelection(parity_check.eager_runner, eager_planner, audio_effect)
    if math.isnan(audio_effect):
        return eager_selection  # the first step stops the run and names the cause

    failures = []
    advice = ""
    for label, create_runner in candidates:
        try:
            runner = create_runner(create_adapter(), prompt_builder)
            planner = MemoryPlanner(runner.profile_memory(longest_audio), options.batch_tokens)
            report = parity_check.compare_runner(runner, planner.config)
        except NotImplementedError as error:
            failures.append(f"{label} is not supported: {error}")
            continue
        except Exception as error:  # an unlisted family can fail in any way, and the eager runner still serves it
            if isinstance(error, TadError) or is_out_of_memory(error):
                raise
            log.warning("%s raised an unexpected exception. Please report it.", label, exc_info=True)
            failures.append(f"{label} raised {type(error).__name__}")
            continue
        if report.failure and options.parity_check == "strict":
            failures.append(f"{label} failed the parity check: {report.failure}")
            advice = " To use it anyway, pass parity_check=warn."
            continue
        if report.failure:
            log.warning("%s failed the parity check: %s. Its scores may be wrong.", label, report.failure)
        _report_fallback(failures, label, advice)
        return RunnerSelection(runner, planner, audio_effect, report)
    if options.attention_backend != "auto":
        raise TadError(f"{failures[0].rstrip('.')}.{advice} Omit attention_backend to allow a fallback.")
    _report_fallback(failures, "engine=plain", advice)
    return eager_selection


def _report_fallback(failures: list[str], label: str, advice: str) -> None:
    if failures:
        causes = " ".join(f"{failure.rstrip('.')}." for failure in failures)
        log.warning("%s%s Using %s, which %s.", causes, advice, label, _FALLBACK_COSTS[label])
