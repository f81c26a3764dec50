import pytest

from tests.support import fake_graphs


@pytest.fixture
def graph_device(device, monkeypatch):
    """The GPU, or quick fakes of its graphs and its decoding kernel."""
    if device == "cpu":
        fake_graphs.attend_by_places(monkeypatch)
        fake_graphs.refuse_host_reads(monkeypatch)
    return device
