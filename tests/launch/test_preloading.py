import os
import sys

import pytest

from outlast.launch.command import PythonCommand
from outlast.launch.prologue import read_prologue


@pytest.fixture
def install(tmp_path):
    """Put a package where the job finds it, outside its own folder. It notes who imports it."""
    site = tmp_path / "site"
    site.mkdir()

    def install(name, source=""):
        (site / f"{name}.py").write_text(f"import os\nimported_by = os.getpid()\n{source}\n")
        return {"PYTHONPATH": str(site)}

    return install


REPORT = "import os; print([module.imported_by != os.getpid() for module in (first, second)])"


def test_leading_imports_are_made_once_and_their_output_is_kept(start, install):
    install("first", "print('hello from first')")
    slot = start(f"import first\nimport second\n{REPORT}", env=install("second"))

    assert slot.run() == slot.run() == (0, "hello from first\n[True, True]\n")


@pytest.mark.parametrize(
    "source",
    [
        "import threading, time; threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
        "import subprocess; child = subprocess.Popen(['sleep', '60'])",
        "import socket; pair = socket.socketpair()",
        "rank = os.environ.get('LOCAL_RANK')",
        "os.environ['RANK']",
        "'JUST_SPAWNED' in os.environ or os.abort()",
    ],
)
def test_an_import_that_is_unsafe_to_share_is_left_to_the_script(start, install, source):
    install("first")
    slot = start(f"import first, second\n{REPORT}", env=install("second", source))

    assert slot.template.from_node
    assert slot.run(RANK="0", LOCAL_RANK="0", JUST_SPAWNED="1") == (0, "[True, False]\n")


def test_an_import_that_only_copies_the_environment_depends_on_none_of_it(start, install):
    install("first", "everything = dict(os.environ), os.environ.copy(), list(os.environ.values())")
    slot = start(f"import first, second\n{REPORT}", env=install("second") | {"SHARD": "1"})

    assert slot.run(SHARD="2") == (0, "[True, True]\n")


def test_an_import_that_read_a_variable_is_redone_when_that_variable_changes(start, install):
    slot = start("import first; print(first.shard)", env=install("first", "shard = os.getenv('SHARD')"))

    assert [slot.run(), slot.run(SHARD="2")] == [(0, "None\n"), (0, "2\n")]


@pytest.fixture
def prologue_of(workdir, write, monkeypatch):
    monkeypatch.chdir(workdir)
    monkeypatch.syspath_prepend(workdir)

    def prologue_of(source, *argv):
        write("train.py", source)
        return read_prologue(PythonCommand.parse(["python", *(argv or ["train.py"])]))

    return prologue_of


def test_imports_are_followed_through_the_jobs_own_modules(prologue_of, write):
    write("app/__init__.py", "import json")
    write("app/model.py", "from . import train\nfrom yaml import safe_load\nWIDTH = 4\nclass Net: pass")
    write("app/train.py", "'''Docs.'''\nfrom .model import Net\nimport numpy as np\nsetup()\nimport httpx")

    imports = prologue_of("", "-m", "app.train").imports

    assert imports == ["import json", "from yaml import safe_load", "import numpy as np"]


def test_nothing_is_preloaded_past_a_statement_that_could_influence_it(prologue_of):
    source = "import os\nos.environ['HF_HOME'] = '/data'\nimport transformers"
    assert prologue_of(source).imports == ["import os"]


@pytest.mark.parametrize(
    ("source", "changed"),
    [
        ("os.environ['A'] = '2'\nimport torch", ["A"]),
        ("os.environ['A'] = '1'\nimport torch", []),
        ("import torch.nn\nos.environ['A'] = '2'", []),
        ("os.environ.setdefault('A', '2'); os.environ.setdefault('B', '2')", ["B"]),
        ("def main():\n  environ['B'] = str(n)\n  import torch", ["B"]),
        ("os.environ.update({'A': '1', 'B': '1'}, C='1')", ["C", "B"]),
        ("del os.environ['A']; os.environ['B'] += 'x'; os.environ.pop('C', None)", ["A", "B", "C"]),
        ("os.environ.update(settings)", [None]),
        ("os.environ[name] = '1'", [None]),
        ("dotenv.load_dotenv()", [None]),
        ("print(os.environ['A'], os.environ.get('B'))", []),
    ],
)
def test_changes_to_the_environment_before_torch_are_found(prologue_of, source, changed):
    assignments = prologue_of(source).before_torch
    assert [assignment.name for assignment in assignments if assignment.changes({"A": "1"})] == changed


@pytest.mark.parametrize(
    ("command", "forked"),
    [
        ("python train.py -c", True),
        (f"python3.{sys.version_info.minor} -uB train.py", True),
        (f"{sys.executable} -u -m app", True),
        ("python3.1 train.py", False),
        ("/opt/other/python train.py", False),
        ("python -X dev train.py", False),
        ("python -c pass", False),
        (f"python {os.curdir}", False),
        ("python", False),
        ("torchrun train.py", False),
    ],
)
def test_only_plain_runs_of_this_interpreter_are_forked(prologue_of, command, forked):
    prologue_of("")
    assert (PythonCommand.parse(command.split()) is not None) == forked
