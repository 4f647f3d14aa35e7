import pytest


@pytest.fixture
def example_environment(steerq_server, monkeypatch):
    """Points `steerq.Client()` at the test server, here and in child processes."""
    monkeypatch.setenv("STEERQ_ADDRESS", steerq_server.address)
    monkeypatch.setenv("STEERQ_TOKEN", steerq_server.create_token("example", "service"))
