import pytest

from tenspan.testing.servers import transport
from tests.support.common import needs


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(transport, "RETRY_WAITS", (0.0, 0.0, 0.0))
    monkeypatch.delenv("TENSPAN_API_KEY", raising=False)


@pytest.fixture(scope="session")
def tiny():
    """A tiny model of the scoreboard, by its family."""
    needs("transformers")
    return needs("benchmarks.verdicts.serving.models").model


@pytest.fixture(scope="session")
def faults():
    needs("transformers")
    return needs("benchmarks.verdicts.serving.faults")
