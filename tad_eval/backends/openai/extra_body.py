"""The `extra_body` argument: fields that the user adds to every chat request."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tad_eval.redaction import REDACTED

# The fields that tad-eval sets, and those that would make the prompt, the decoding or the reply differ from what the
# results record. They include the names that only vLLM, SGLang and llama.cpp have.
_RESERVED_FIELDS = frozenset(
    {
        *("model", "messages", "add_generation_prompt", "continue_final_message", "truncate_prompt_tokens"),
        *("stream", "n", "best_of", "use_beam_search", "echo", "return_tokens_as_token_ids"),
        *("max_tokens", "max_completion_tokens", "n_predict", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
        *("logprobs", "top_logprobs", "logprob_token_ids", "n_probs", "post_sampling_probs"),
        *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "allowed_token_ids", "bad_words"),
        *("repetition_penalty", "repeat_penalty", "frequency_penalty", "presence_penalty"),
    }
)
# The strings under these keys are settings. Any other string may be a credential.
_SAFE_STRING_KEYS = ("reasoning_effort", "effort", "thinking_level", "verbosity", "service_tier", "modalities", "type")


def parse_extra_body(value: object) -> dict[str, Any] | None:
    """Return the fields of a mapping or of its JSON text, or None if it has none. No error quotes a value."""
    try:
        # Serializing rejects NaN and objects that a request cannot hold.
        fields = json.loads(json.dumps(json.loads(value) if isinstance(value, str) else value, allow_nan=False))
        is_valid = isinstance(fields, dict | None)
    except (ValueError, TypeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise ValueError('expected a JSON object, such as {"reasoning_effort": "low"}')
    if reserved_names := sorted(_RESERVED_FIELDS.intersection(fields or ())):
        raise ValueError(
            f"it cannot set {', '.join(reserved_names)}, on which the scores depend. "
            "Set the length and the sampling with --gen_kwargs"
        )
    return fields or None


def redact_extra_body(value: Any, key: str = "") -> Any:
    """Return `value`, which is stored under `key`, as the results record it."""
    if isinstance(value, Mapping):
        return {name: redact_extra_body(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [redact_extra_body(item, key) for item in value]
    return REDACTED if isinstance(value, str) and key not in _SAFE_STRING_KEYS else value


def iterate_secrets(value: Any, key: str = "") -> Iterator[str]:
    """Yield the strings that `redact_extra_body` replaces."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from iterate_secrets(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from iterate_secrets(item, key)
    elif redact_extra_body(value, key) != value:
        yield value


def hash_extra_body(fields: Mapping[str, Any]) -> str:
    """Hash the unredacted `fields` with a one-way function, since the results record the hash."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
