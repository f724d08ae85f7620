import pytest

from support.training import SCRIPTS


@pytest.fixture
def models(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    import split_models

    return split_models
