import pytest


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Each test begins as a new process does, knowing no secret. `forget()` begins another."""

    def forget():
        monkeypatch.setattr("grpoctl.core.scrubbing._known", frozenset())
        monkeypatch.setattr("grpoctl.registry.secrets._held", {})

    forget()
    return forget
