import asyncio
import os
import textwrap

import pytest

from outlast.launch import NodeTemplate, Template


class Running:
    """A process and its output, for tests that are not themselves asynchronous."""

    def __init__(self, slot, process, output):
        self._slot, self.process, self._output = slot, process, output
        self.pid = process.pid

    def line(self):
        return self._output.readline().rstrip("\n")

    def wait(self):
        return self._slot.complete(self.process.wait())

    def finish(self):
        """The exit code and the rest of the output, which ends only when every descendant has."""
        with self._output:
            output = self._output.read()
        return self.wait(), output


class Slot:
    def __init__(self, complete, template):
        self.complete, self.template = complete, template

    def spawn(self, **env):
        reader, writer = os.pipe()
        try:
            process = self.complete(self.template.spawn(env=env, output_fd=writer))
        finally:
            os.close(writer)
        return Running(self, process, open(reader))

    def run(self, **env):
        return self.spawn(**env).finish()

    def close(self):
        self.complete(self.template.close())


@pytest.fixture(scope="package")
def complete():
    loop = asyncio.new_event_loop()
    yield loop.run_until_complete
    loop.close()


@pytest.fixture(scope="package")
def node(complete):
    node = complete(NodeTemplate.start())
    yield node
    complete(node.close())


@pytest.fixture
def workdir(tmp_path):
    (tmp_path / "job").mkdir()
    return tmp_path / "job"


@pytest.fixture
def write(workdir):
    def write(name, source):
        path = workdir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return path

    return write


@pytest.fixture
def start(complete, node, workdir, write):
    """Start a template for `argv`, with `source` as train.py. None in `env` unsets a variable."""
    slots = []

    def start(source="", argv=("python", "train.py"), env=None, address=node.address):
        write("train.py", source)
        env = {name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        template = complete(Template.start(argv, cwd=workdir, env=env, node_template=address))
        slots.append(Slot(complete, template))
        return slots[-1]

    yield start
    for slot in slots:
        slot.close()
