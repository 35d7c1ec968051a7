import os


def answer(waveform, sampling_rate, prompt):
    assert "GOLDEN_CACHE_ONLY" not in os.environ
    margin = 2.0 if ("bell" in prompt) == bool(waveform.any()) else -1.0
    return "Yes." if margin > 0 else "No.", margin, 0.0
