import pytest
from stub_server import API_KEY, run_stub_server


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("openai", reason="tad-server needs the server extra")
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.setattr("tad_eval.backends.openai.client._INITIAL_BACKOFF_SECONDS", 0)
    with run_stub_server() as stub_server:
        yield stub_server


@pytest.fixture
def skip_server_check(monkeypatch):
    """For tests that count the run's requests, to which `validate_server` would add its own."""
    monkeypatch.setattr("tad_eval.backends.openai.backend.validate_server", lambda *_: None)
