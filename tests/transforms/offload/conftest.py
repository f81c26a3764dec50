import pytest

from tests.support import fake_link


@pytest.fixture
def fake_gpu(monkeypatch):
    """On any machine: the test counts copies and bytes. Its profiles name the device cpu."""
    fake_link.install(monkeypatch)


@pytest.fixture
def gpu(device, monkeypatch):
    """The GPU, or else a fake of it."""
    if device == "cpu":
        fake_link.install(monkeypatch)
    return device
