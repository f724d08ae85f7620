import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A job's folder with a script in it, which is not the current one."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text("print('training')\n")
    return tmp_path / "job"
