import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True, scope="session")
def assert_torch_is_not_imported(pytestconfig):
    """Fail `make test-unit` if a test imports torch. In any other invocation, tests/conftest.py has imported it."""
    yield
    cutoff_directory = pytestconfig.getoption("confcutdir")
    is_unit_run = cutoff_directory and Path(cutoff_directory).resolve() == Path(__file__).resolve().parent
    if is_unit_run and "torch" in sys.modules:
        pytest.fail("A test in tests/unit imports torch. Move it to tests/integration.")
