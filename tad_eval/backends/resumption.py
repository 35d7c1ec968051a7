"""Verifies that the model and methods still reproduce an unfinished run's cached responses."""

import logging
import random
from collections import defaultdict
from contextlib import closing
from itertools import chain, islice, zip_longest
from statistics import fmean

from tad_eval.backends.base import Backend
from tad_eval.engine.request import Request, RequestOutputs, Response
from tad_eval.methods.base import Method
from tad_eval.storage.response_cache import compute_request_key
from tad_eval.storage.schema import ModelMetadata

log = logging.getLogger(__name__)

# For each method and answer type.
_SAMPLE_SIZE = 8
# The mean absolute difference that rounding may cause in a margin. It is low on purpose: a false mismatch costs
# time, whereas a false match gives a wrong score.
_FLOAT32_TOLERANCE = 0.005
_HALF_PRECISION_TOLERANCE = 0.1
_SCORE_NAMES = ("margin", "margin_audio", "margin_silent", "loglikelihood")


def verify_cached_outputs(backend: Backend, cached_outputs: RequestOutputs, fingerprint: ModelMetadata) -> bool:
    """Compute a sample of `cached_outputs` again, and return whether all of it is reproduced."""
    groups: dict[tuple[Method, str], RequestOutputs] = defaultdict(list)
    for request, method, response in cached_outputs:
        groups[method, request.answer_type].append((request, method, response))
    samples = [_select_sample(group) for group in groups.values()]
    requests: dict[Request, list[Method]] = defaultdict(list)
    for request, method, _ in chain.from_iterable(samples):
        requests[request].append(method)
    with closing(backend.generate_outputs(dict(requests), {})) as steps:
        actual = {(request, method): response for outputs in steps for request, method, response in outputs}

    is_float32 = fingerprint.engine == "function" or backend.get_runtime_metadata().dtype == "float32"
    tolerance = _FLOAT32_TOLERANCE if is_float32 else _HALF_PRECISION_TOLERANCE
    for sample in samples:
        _, method, _ = sample[0]
        rows = [(request, cached, actual[request, method]) for request, _, cached in sample]
        if mismatch := _find_mismatch(rows, tolerance):
            log.warning("Not resuming: %s does not reproduce its cached responses: %s.", method.label, mismatch)
            return False
    return True


def _select_sample(outputs: RequestOutputs) -> RequestOutputs:
    """Select round-robin over the distinct texts, so that the sample includes rare answers."""
    shuffled = sorted(outputs, key=lambda output: (output[0].clip.id, output[0].prompt, compute_request_key(output[0])))
    random.Random(0).shuffle(shuffled)
    by_text: dict[str, RequestOutputs] = defaultdict(list)
    for output in shuffled:
        by_text[output[2].text].append(output)
    return list(islice(filter(None, chain.from_iterable(zip_longest(*by_text.values()))), _SAMPLE_SIZE))


def _find_mismatch(rows: list[tuple[Request, Response, Response]], tolerance: float) -> str | None:
    for request, cached, actual in rows:
        if cached.text != actual.text:
            return f"for {request.clip.name} the text was {cached.text[:60]!r} and is now {actual.text[:60]!r}"
        if differing_fields := cached.evidence.keys() ^ actual.evidence.keys():
            return f"for {request.clip.name} the evidence differs in {sorted(differing_fields)}"
    for name in _SCORE_NAMES:
        errors = [abs(old.evidence[name] - new.evidence[name]) for _, old, new in rows if name in old.evidence]
        if errors and fmean(errors) > tolerance:
            return f"{name} differs by {fmean(errors):.3g} on average (tolerance {tolerance})"
    return None
