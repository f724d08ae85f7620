import pytest

from outlast.health import gpus
from support.hardware import FakeNvml, RecordedMachine


@pytest.fixture
def host(tmp_path):
    return RecordedMachine(tmp_path / "root")


@pytest.fixture
def nvml(monkeypatch):
    """Two healthy H100s."""
    fake = FakeNvml()
    fake.install(gpus.nvml, monkeypatch.setattr)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    return fake
