import pytest
import torch


@pytest.fixture
def device(request):
    if torch.cuda.is_available():
        return "cuda"
    if not request.config.getoption("--small"):
        pytest.skip("no CUDA GPU was found; `make test-gpu SMALL=1` runs a subset in Triton's interpreter")
    return "cpu"
