"""Reads caches of format 1, and returns those of their responses that the current code would also generate.

Two versions wrote that format: release 0.1.0, and a later one with `answering_version` 2. The files are only read.
Rows of functions and of custom methods are not read: their keys were hashes that did not prove the code unchanged.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import orjson
import soundfile

from tad_eval import fingerprints
from tad_eval.answers import preamble
from tad_eval.answers.base import YES_NO
from tad_eval.answers.yes_no.parser import YesNoAnswerType, YesNoOptions
from tad_eval.audio.clip import Clip
from tad_eval.backends.base import Backend
from tad_eval.backends.local import LocalBackend
from tad_eval.backends.openai.backend import OpenAIBackend
from tad_eval.engine.request import MethodsByRequest, Request, RequestOutputs, Response, list_methods
from tad_eval.methods.base import Method
from tad_eval.methods.registry import is_builtin
from tad_eval.storage.cache_file import METADATA, RESPONSES, read_raw_rows
from tad_eval.storage.response_cache import CachedOutputs, compute_request_key
from tad_eval.storage.schema import ModelMetadata

# Release 0.1.0 did not record its version of transformers. It required this one, which was the latest at the time.
_FIRST_RELEASE_TRANSFORMERS = "5.27.1"
_KEYS_AFTER_FIRST_RELEASE = ("answering_version", "transformers", "reading")
# With any of these, release 0.1.0 could have run other weights than those named.
_ADAPTER_KEYS = {"peft", "own_adapter", "quantised"}
# A model may encode a text with more tokens than the tokenizer does, but not with this many times as many.
_RETOKENIZATION_FACTOR = 2


def read_format_1(
    directory: Path, backend: Backend, fingerprint: Mapping[str, Any], requests: MethodsByRequest
) -> CachedOutputs:
    outputs: RequestOutputs = []
    metadata = ModelMetadata()
    for old_fingerprint, is_first_release in _list_old_fingerprints(backend, fingerprint):
        stored = read_rows(directory, old_fingerprint, requests)
        migrator = _RowMigrator(backend, YesNoOptions.from_arguments(fingerprint), is_first_release)
        migrated_outputs = [
            (request, method, migrated)
            for request, method, response in stored.outputs
            if (migrated := migrator.migrate_response(request, method, response))
        ]
        if is_first_release and isinstance(backend, OpenAIBackend):
            del migrated_outputs[:1]  # one new request triggers `validate_server`, which that release lacked
        if migrated_outputs:
            outputs += migrated_outputs
            metadata = metadata.merge(stored.metadata)
    return CachedOutputs(outputs, {}, metadata)


def read_rows(directory: Path, old_fingerprint: Mapping[str, Any], requests: MethodsByRequest) -> CachedOutputs:
    """Return the stored responses to `requests`, and their metadata. Skip rows that do not parse."""
    files = sorted(directory.glob(f"{fingerprints.hash_json(old_fingerprint)}-*.sqlite"))
    if not files:
        return CachedOutputs.create_empty()
    requests_by_key = {compute_request_key(request).encode(): request for request in requests}
    methods_by_key = {method.label.encode(): method for method in list_methods(requests) if is_builtin(type(method))}
    outputs: RequestOutputs = []
    metadata = ModelMetadata()
    for file in files:
        tables = read_raw_rows(file, (RESPONSES, METADATA))
        for row in tables[RESPONSES]:
            with suppress(ValueError, TypeError, KeyError):
                request = requests_by_key[row[0]]
                method = methods_by_key[row[1]]
                text, evidence = orjson.loads(row[2])
                if isinstance(text, str) and isinstance(evidence, dict) and method in requests[request]:
                    outputs.append((request, method, Response(text, evidence)))
        for row in tables[METADATA]:
            with suppress(ValueError, TypeError):
                metadata = metadata.merge(ModelMetadata(**orjson.loads(row[0])))
    return CachedOutputs(outputs, {}, metadata)


def _list_old_fingerprints(backend: Backend, fingerprint: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield each key under which format 1 may hold this model, and whether release 0.1.0 used it."""
    candidates = [dict(fingerprint)] if isinstance(backend, LocalBackend) else []
    if isinstance(backend, OpenAIBackend):
        url = backend.options.base_url
        # The values of `weights` that the two versions recorded for a server that lists no models.
        unlisted_weights = [f"served:{fingerprints.hash_json(url)}", f"served:{fingerprints.hash_json([])}"]
        all_weights = dict.fromkeys([fingerprint["weights"], *unlisted_weights])
        candidates = [{**fingerprint, "base_url": url, "weights": weights} for weights in all_weights]
    for candidate in candidates:
        has_same_transformers = candidate.get("transformers") in (None, _FIRST_RELEASE_TRANSFORMERS)
        if has_same_transformers and not candidate.keys() & _ADAPTER_KEYS:
            yield {key: value for key, value in candidate.items() if key not in _KEYS_AFTER_FIRST_RELEASE}, True
        yield candidate | {"answering_version": 2}, False


def _was_fully_decoded(clip: Clip) -> bool:
    """Release 0.1.0 decoded with libsndfile, which trusts the length in a file's header."""
    try:
        return not isinstance(clip.source, Path) or abs(soundfile.info(clip.source).duration - clip.seconds) < 1e-3
    except soundfile.SoundFileError:
        return False


class _RowMigrator:
    def __init__(self, backend: Backend, options: YesNoOptions, is_first_release: bool) -> None:
        self._backend = backend
        self._is_first_release = is_first_release
        answer_type = YesNoAnswerType(options)
        released_answer_type = YesNoAnswerType(options.model_copy(update={"reading": "released"}))
        self._parse_answer = cache(answer_type.parse_answer)
        self._is_final = cache(answer_type.is_answer_final)
        self._was_final_in_first_release = cache(released_answer_type.is_answer_final)
        self._was_fully_decoded = cache(_was_fully_decoded)
        self._count_tokens = cache(self._count_tokens_uncached)
        any_word = "|".join(map(re.escape, (*options.yes_words, *options.no_words)))
        self._leading_answer_pattern = re.compile(rf"(?:[\W_]|<answer>)*(?:{any_word})[^a-z]", re.IGNORECASE)

    def migrate_response(self, request: Request, method: Method, response: Response) -> Response | None:
        """Return `response` as the current code would generate it, or None if it must be computed again."""
        text, evidence = response
        is_yes_no = request.sampling_params.answer_type == YES_NO
        if not text or (self._is_first_release and not self._is_valid_in_first_release(request, method, text)):
            return None
        if isinstance(self._backend, OpenAIBackend) and method.combines_branches:  # its text is not the server's
            return response
        is_final = is_yes_no and request.sampling_params.stop_at_answer and self._is_final(text)
        if not is_final and (self._was_stopped_early(request, text) or self._may_be_incomplete(request, text)):
            return None
        return Response(text, evidence | {"answer": self._parse_answer(text) if is_yes_no else None})

    def _is_valid_in_first_release(self, request: Request, method: Method, text: str) -> bool:
        """0.1.0 applied TAD's gate to free text too, and recorded the first token of a reasoning block as evidence."""
        was_wrongly_gated = request.sampling_params.answer_type != YES_NO and method.name == "tad"
        return (
            not was_wrongly_gated and not preamble.starts_with_preamble(text) and self._was_fully_decoded(request.clip)
        )

    def _was_stopped_early(self, request: Request, text: str) -> bool:
        """Return whether the old stop rule may have ended `text`, which the current rule does not consider final."""
        if not request.sampling_params.stop_at_answer:
            return False
        if self._is_first_release:
            return self._was_final_in_first_release(text)
        return self._leading_answer_pattern.match(preamble.strip_preamble(text)) is not None

    def _may_be_incomplete(self, request: Request, text: str) -> bool:
        """Format 1 did not record why a response ended: at the length limit or, on a server, by an abort."""
        if isinstance(self._backend, OpenAIBackend):
            return True
        return _RETOKENIZATION_FACTOR * self._count_tokens(text) >= request.sampling_params.max_tokens

    def _count_tokens_uncached(self, text: str) -> int:
        assert isinstance(self._backend, LocalBackend)
        return len(self._backend.prompt_builder.tokenizer.encode(text, add_special_tokens=False))
