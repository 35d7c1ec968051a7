"""The format versions, and the metadata in results files. A reader opens every earlier version and rejects a later one.

Field names are stored keys. Only the fields that were set are stored, and the cache key is a hash of them.
A default other than None is the value that the formats which predate the field imply.
"""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from tad_eval.answers.base import YES_NO
from tad_eval.errors import TadError

# The metadata in results_*.json, the samples' `evidence`, and evidence_*.parquet.
RESULTS_FORMAT = 3
SUBMISSION_FORMAT = 4
RECEIPT_FORMAT = 1

# The verification levels of a submission that was not rerun.
VERIFIED = "verified"
NOT_VERIFIED = "not verified"

# The label of a `ProtocolMetadata` without fields.
STANDARD_PROTOCOL = "standard"

# The values of `TaskMetadata.labels`.
GIVEN_LABELS = "given"
CORRECTED_LABELS = "given, and corrected by the clips' sounds and those that they imply"

# Format 1 reported every metric that applied, and did not list them.
_FORMAT_1_METRICS = [
    *("acc", "precision", "recall", "f1", "balanced_acc", "yes_rate", "unanswered", "auc"),
    *("acc_corrected", "f1_corrected", "balanced_acc_corrected", "auc_corrected"),
    *("pair_both_right", "pair_both_wrong", "pair_only_yes_right", "pair_only_no_right"),
]


class Metadata(BaseModel):
    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def merge(self, other: "Metadata") -> Self:
        """Return a copy in which the fields that are set in `other` have its values."""
        return self.model_validate(self.to_dict() | other.to_dict())


class ModelMetadata(Metadata):
    """The fields that a backend reports about its model."""

    # The source of the responses: shared, prefix or plain (the local runners), server, function or imported.
    engine: str | None = None
    answering_version: int | None = None
    # A Hub commit or a content hash each.
    weights: str | None = None
    peft: str | None = None
    processor: str | None = None
    revision: str | None = None
    sampling_rate: int | None = None
    window_seconds: int | float | None = None
    long_audio: str | None = None
    clips_truncated: int | None = None
    yes_words: list[str] | None = None
    no_words: list[str] | None = None
    reading: str | None = None
    # A local model.
    family: str | None = None
    base_model: str | None = None
    own_adapter: bool | None = None
    quantised: str | None = None
    modifications: str | None = None
    unused_weights: list[str] | None = None
    dtype: str | None = None
    device: str | None = None
    attn_implementation: str | None = None
    attention_backend: str | None = None
    # Set only for `parity_check=warn`, with what differed if the check failed.
    parity_check: str | None = None
    parity_failure: str | None = None
    transformers: str | None = None
    chat_format: str | None = None
    yes_tokens: list[str] | None = None
    no_tokens: list[str] | None = None
    # A server.
    base_url: str | None = None
    served_model: str | None = None
    top_logprobs: int | None = None
    unreported: str | None = None
    server_overrides: dict[str, int | float] | None = None
    server_temperature: str | None = None
    # Set if the audio was not sent as 16-bit samples.
    wav_subtype: str | None = None
    # Set if the answers' tokens were requested by id.
    logprob_token_ids: bool | None = None
    # The user's request fields, redacted, and the hash of the unredacted ones.
    extra_body: dict[str, Any] | None = None
    extra_body_hash: str | None = None
    # A function: "not applied".
    max_gen_toks: Any = None
    # Imported responses: the hash of their file.
    responses: str | None = None


class MethodMetadata(Metadata):
    """The fields that a run reports about one method."""

    # The hash of a custom method's code.
    method_source: str | None = None
    # The number of responses without an answer, by cause.
    failures: dict[str, int] | None = None
    gate: str | None = None


class RunMetadata(ModelMetadata, MethodMetadata):
    """`config.tad_eval` of a results file. The method's parameters, such as `alpha`, are extra fields."""

    name: str
    setting: str
    format: int | None = None
    # Set if the user chose `name`.
    published_as: str | None = None
    method: str | None = None
    other_tasks_setting: str | None = None
    # The names of a custom method's parameters and references, since a reader does not have its class.
    parameters: list[str] | None = None
    references: list[str] | None = None
    versions: dict[str, str] | None = None
    answering_version: int = 0
    reading: str = "released"

    def get_parameter(self, name: str, default: Any = None) -> Any:
        """Return the value of the method's parameter `name`."""
        return (self.model_extra or {}).get(name, default)


class ProtocolMetadata(Metadata):
    """How a task's questions were asked. A zero-shot run with greedy generation and no system prompt sets no field."""

    system_instruction: str | None = None
    description: str | None = None
    # The hash of the system prompts that those two give.
    system_prompts_fingerprint: str | None = None
    num_fewshot: int | None = None
    fewshot_sampler: str | None = None
    # Unset for `first_n`, which draws nothing.
    fewshot_seed: int | None = None
    # The hash of the pool of examples, unless it is the task's own rows in the task's own format.
    fewshot_source: str | None = None
    # The hash of the selected examples and their audio.
    examples_fingerprint: str | None = None
    # All four are set if the responses are sampled.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    sampling_seed: int | None = None
    repeats: int | None = None
    # "multiple_choice" if the options are ranked by log-likelihood.
    output_type: str | None = None
    # Set if the task's perturbation is random.
    perturbation_seed: int | None = None

    @property
    def input_seeds(self) -> tuple[int | None, int | None]:
        """Runs with different values have different inputs, and so different logits."""
        return self.fewshot_seed, self.perturbation_seed

    @property
    def is_sampled(self) -> bool:
        return self.temperature is not None

    @property
    def label(self) -> str:
        """The protocol's name in reports, without its seeds. It has no comma, so that it can select runs."""
        source = f":{self.fewshot_source[:6]}" if self.fewshot_source else ""
        parts = {
            f"system:{str(self.system_prompts_fingerprint)[:6]}": self.system_prompts_fingerprint,
            f"{self.num_fewshot}-shot:{self.fewshot_sampler}{source}": self.num_fewshot,
            f"temperature={self.temperature}": self.is_sampled,
            f"top_p={self.top_p}": self.top_p not in (None, 1),
            f"top_k={self.top_k}": self.top_k,
            f"repeats={self.repeats}": self.repeats,
            "loglikelihood": self.output_type,
        }
        return "+".join(part for part, applies in parts.items() if applies) or STANDARD_PROTOCOL

    @property
    def seed_label(self) -> str:
        """The seeds that took effect: that of sampling, then those of the examples and the audio if they differ."""
        seeds = dict.fromkeys(seed for seed in (self.sampling_seed, *self.input_seeds) if seed is not None)
        return "/".join(map(str, seeds))

    @property
    def full_label(self) -> str:
        return f"{self.label}, seed {self.seed_label}" if self.seed_label else self.label


class PerturbationMetadata(Metadata):
    label: str
    # The hash of a custom function's code.
    version: str | None = None
    # The hash of the perturbed clips. `TaskMetadata.audio_fingerprint` is that of the original ones.
    audio_fingerprint: str | None = None


class CustomMetricMetadata(Metadata):
    # Its name in reports, which is its own unless a built-in metric or a column has that.
    label: str
    higher_is_better: bool | None
    # Whether its value is the mean of its per-row values. Otherwise it has no interval and no paired test.
    is_mean: bool
    # The hash of its code and its options.
    version: str


class JudgeMetadata(Metadata):
    model: str
    revision: str | None = None
    # The hash of the served model, its settings and its prompts. Runs share a leaderboard only if it is equal.
    fingerprint: str
    # An open task's rubric, and the score of each verdict.
    rubric: str | None = None
    verdicts: dict[str, float] | None = None


class TaskMetadata(Metadata):
    """`configs.TASK.metadata.tad_eval` of a results file."""

    format: int
    answer_type: str = Field(default=YES_NO, alias="kind")
    source: dict[str, Any]
    questions_fingerprint: str
    audio_fingerprint: str | None = None
    # The template's source, or None if it is unknown.
    prompt: str | None = None
    prompts_fingerprint: str | None = None
    protocol: ProtocolMetadata = Field(default_factory=ProtocolMetadata)
    missing: str | None = None
    skipped_clips: dict[str, str] | None = None
    partial: bool | None = None
    pilot: dict[str, int] | None = None
    # The built-in metrics that the task reports.
    metrics: list[str] = _FORMAT_1_METRICS
    # The task's other metrics, by their names in the results.
    custom_metrics: dict[str, CustomMetricMetadata] = {}
    # The task's key `ranked_by`, and the metric that it is ranked by with or without that key.
    ranked_by: str | None = None
    main_metric: str | None = None
    # Whether the task has `group_by`.
    grouped: bool | None = None
    perturbation: PerturbationMetadata | None = None
    judge: JudgeMetadata | None = None
    # The `name` and `fingerprint` of the task's first filter.
    filter: dict[str, str] | None = None
    rescored_from_format: int | None = None
    # The benchmark's own rule, which `acc` follows: see answers/official_rules.py.
    official_rule: str | None = None
    # Yes/no.
    labels: str | None = None
    unanswered: str | None = None
    reading: str | None = None
    # Multiple choice.
    word_rule: bool | None = None
    rotated: bool | None = None
    reordered_questions: int | None = None
    breakdowns: dict[str, list[str]] | None = None
    by_part: dict[str, Any] | None = None
    # Captions.
    sounds: list[str] | None = None
    vocabulary: str | None = None
    human: dict[str, Any] | None = None


def validate_format_version(actual: int, supported: int, file: object) -> None:
    if actual > supported:
        raise TadError(f"{file} was written by a newer tad-eval (format {actual} > {supported}). Upgrade to read it.")
