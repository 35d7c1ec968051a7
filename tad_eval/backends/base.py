"""The interface of a backend: a local model, a server or a Python function."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from tad_eval.answers.base import create_answer_types
from tad_eval.answers.yes_no.parser import YesNoOptions
from tad_eval.backends.distributed import DistributedContext
from tad_eval.engine.request import MethodsByRequest, PartialOutputs, Request, RequestOutputs
from tad_eval.options import NameOptions, Options
from tad_eval.storage.schema import ModelMetadata

# For each prompt, its first location in the user's input, for error messages.
PromptLocations = Mapping[str, str]


class Capabilities(NamedTuple):
    # See `Method.engine_features`.
    has_engine_features: bool
    has_vocabulary_logits: bool


class CachePolicy(NamedTuple):
    # Whether a later run may reuse the responses: the model is provably the same, or the user gave a `revision`.
    is_reusable: bool
    # The part of the cache key besides the fingerprint. It is hashed and never recorded.
    extra_key: Mapping[str, Any]


class LongAudioOptions(Options):
    long_audio: Literal["stop", "truncate"] = "stop"


class Backend(ABC):
    """A run calls `validate_requests`, `get_fingerprint`, `find_missing_logits_cause` and `generate_outputs`."""

    OPTIONS: ClassVar[tuple[type[Options], ...]] = (YesNoOptions, LongAudioOptions, NameOptions)
    CAPABILITIES: ClassVar[Capabilities]
    # For error messages, such as "a server".
    DESCRIPTION: ClassVar[str]
    # The user's code that the backend calls, whose version must not change with its side effects.
    custom_callables: tuple[object, ...] = ()

    def __init__(self, name: str, arguments: Mapping[str, Any], is_loaded_by_caller: bool) -> None:
        self.name = name
        self.display_name = NameOptions.from_arguments(arguments).name
        self.set_run_options(arguments)
        self.distributed_context = DistributedContext.from_environment(is_loaded_by_caller)

    def set_run_options(self, arguments: Mapping[str, Any]) -> None:
        """Set the options that a task may also give, and that may therefore differ between runs of one model."""
        self.long_audio = LongAudioOptions.from_arguments(arguments).long_audio
        self.yes_no_options = YesNoOptions.from_arguments(arguments)
        self.answer_types = create_answer_types(self.yes_no_options)

    def validate_source(self) -> None:
        """Raise TadError if the model cannot be found. This precedes the tasks' downloads, so it must be quick."""
        return None

    @abstractmethod
    def validate_requests(self, requests: MethodsByRequest, locations: PromptLocations) -> ModelMetadata:
        """Raise TadError if the model cannot take `requests`. Return what the results record about the check."""

    @abstractmethod
    def get_fingerprint(self) -> ModelMetadata:
        """Return all that is known to change a response besides the request and the method. Loads no weights."""

    @abstractmethod
    def get_cache_policy(self) -> CachePolicy:
        """Return whether the fingerprint determines the responses."""

    def find_missing_logits_cause(self, requests: Sequence[Request]) -> str | None:
        """Return why the answers' logits are unavailable for `requests`, which have one answer type, or None."""
        return None

    @abstractmethod
    def generate_outputs(
        self, requests: MethodsByRequest, partial_outputs: PartialOutputs
    ) -> Generator[RequestOutputs, None, None]:
        """Yield the finished responses every few seconds at least, even if none. May resume `partial_outputs`."""

    def get_partial_outputs(self) -> PartialOutputs:
        """Return the unfinished responses of a running `generate_outputs`."""
        return {}

    def get_runtime_metadata(self) -> ModelMetadata:
        """Return what is known only once `generate_outputs` has started."""
        return ModelMetadata()
