"""Each family gives the eager runner's results with each attention backend."""

import numpy as np
import pytest
import tiny_models
from support import assert_same_features, assert_same_responses, create_requests, run_engine_features, run_methods

from tad_eval.backends.local import LocalBackend
from tad_eval.engine.request import SamplingParams

# Nemotron's state-space layers use neither backend.
FAMILIES = [family for family in tiny_models.FAMILIES if family != "nemotron_h_omni"]
SMALL_MODE_FAMILIES = ("qwen2_audio", "gemma3n")


@pytest.mark.parametrize("attention_backend", ["triton", "sdpa"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_packed_runner_matches_the_eager_runner(family, dtype, attention_backend, device, create_tiny_checkpoint):
    if device == "cpu":
        if (attention_backend, dtype) == ("triton", "bfloat16"):
            pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
        if family not in SMALL_MODE_FAMILIES and (attention_backend, dtype) != ("triton", "float32"):
            pytest.skip("not in the small mode")
    requests = create_requests(SamplingParams(4 if dtype == "float32" else 1, stop_at_answer=False))[2:6]
    methods = ("tad:1", "avs:0.3") if dtype == "float32" else ("tad:1",)

    def run_engine(**options):
        backend = LocalBackend({"pretrained": create_tiny_checkpoint(family), "device": device} | options)
        responses = run_methods(backend, requests, methods)
        metadata = backend.get_runtime_metadata()
        assert (metadata.device, metadata.attention_backend) == (device, options.get("attention_backend"))
        return responses

    actual = run_engine(dtype=dtype, attention_backend=attention_backend)
    exact = run_engine(dtype="float32", engine="plain")
    if dtype == "float32":
        assert_same_responses(actual, exact)
        return

    def compute_mean_error(responses):
        names = "margin_audio", "margin_silent"
        return np.mean(
            [abs(responses[key].evidence[name] - exact[key].evidence[name]) for key in exact for name in names]
        )

    # In half precision it must be about as close to float32 as the eager runner is.
    assert compute_mean_error(actual) <= 4 * compute_mean_error(run_engine(dtype=dtype, engine="plain"))


@pytest.mark.parametrize("attention_backend", ["triton", "sdpa"])
def test_each_engine_feature_matches_the_eager_runner_on_the_cpu(attention_backend, device, tiny_checkpoint):
    if device == "cpu":
        pytest.skip("not in the small mode")
    actual = run_engine_features(LocalBackend({"pretrained": tiny_checkpoint, "attention_backend": attention_backend}))
    eager_backend = LocalBackend({"pretrained": tiny_checkpoint, "engine": "plain", "device": "cpu"})
    assert_same_features(actual, run_engine_features(eager_backend))
