"""The power limit, with real processes and signals, and a fake in place of NVML."""

import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from support.waiting import wait_until

USUAL, MOST = 600_000, 700_000

FAKE = f"""
import os, pathlib, pynvml
from support.hardware import H100, FakeNvml

limit = pathlib.Path(os.environ["FAKE_LIMIT"])

def set_limit(device, milliwatts):
    assert 200_000 <= milliwatts <= {MOST}
    limit.with_suffix(".new").write_text(str(milliwatts))
    limit.with_suffix(".new").rename(limit)

FakeNvml({{**H100, "PowerManagementLimitConstraints": [200_000, {MOST}]}}).install(pynvml)
pynvml.nvmlDeviceGetPowerManagementLimit = lambda device: int(limit.read_text())
pynvml.nvmlDeviceSetPowerManagementLimit = set_limit
"""
GOVERNOR = (
    "import asyncio, sys; from outlast.worker import power; asyncio.run(power.keep_governor(sys.argv[1]))"
)
AGENT = """
import asyncio, sys, types
from outlast.worker import agent

context = types.SimpleNamespace(get_node_id=lambda: sys.argv[1])
agent.ray = types.SimpleNamespace(is_initialized=lambda: True, get_runtime_context=lambda: context)
agent.NodeAgent._warm = lambda self: asyncio.Future()

async def live():
    node = agent.NodeAgent("127.0.0.1")
    while True:
        await node.heartbeat("controller")
        await asyncio.sleep(0.1)

asyncio.run(live())
"""
RESTORE = "from outlast.worker import power; power.restore_limits()"
TRAINER = """
import sys, time
from outlast.trainer.power import ask_for_power
while not (claim := ask_for_power(float(sys.argv[1]))):
    time.sleep(0.02)
sys.stdin.read()
"""


class Node:
    def __init__(self, folder):
        self.id, self._limit, self._started = uuid.uuid4().hex, folder / "limit", []
        self._limit.write_text(str(USUAL))
        (folder / "sitecustomize.py").write_text(FAKE)
        self._env = os.environ | {"PLATFORM_HOME": str(folder), "FAKE_LIMIT": str(self._limit)}
        self._path = os.pathsep.join([str(folder), str(Path(__file__).parents[1])])

    def _start(self, code, argument, **env):
        command = [sys.executable, "-c", code, str(argument)]
        self._started.append(subprocess.Popen(command, env=self._env | env, stdin=subprocess.PIPE))
        return self._started[-1]

    def agent(self, boost, code=GOVERNOR):
        return self._start(code, self.id, OUTLAST_POWER_BOOST=boost, PYTHONPATH=self._path)

    def trainer(self, factor):
        return self._start(TRAINER, factor, OUTLAST_POWER_CLAIM=f"{self.id} 1")

    def until_limit(self, milliwatts):
        wait_until(lambda: self._limit.read_text() == str(milliwatts), f"a limit of {milliwatts} mW")

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    yield node
    node.close()


def test_the_limit_stays_in_range_and_comes_back_whatever_is_killed(node):
    agent, trainer = node.agent("1.3"), node.trainer(4 / 3)
    node.until_limit(MOST)
    trainer.kill()
    node.until_limit(USUAL)

    node.trainer(8 / 7)
    node.until_limit(int(USUAL * (8 / 7)))
    _, governor = psutil.Process(agent.pid).children(recursive=True)
    governor.kill()
    node.until_limit(USUAL)

    node.trainer(2)
    node.until_limit(MOST)
    agent.kill()
    node.until_limit(USUAL)


def test_a_nodes_agent_raises_the_limit_and_it_comes_back_when_ray_ends_that(node):
    agent, _ = node.agent("1.3", AGENT), node.trainer(4 / 3)
    node.until_limit(MOST)
    agent.send_signal(signal.SIGSTOP)
    for child in psutil.Process(agent.pid).children():  # As Ray does.
        child.kill()
    agent.kill()
    node.until_limit(USUAL)


@pytest.mark.parametrize("successor", [GOVERNOR, RESTORE], ids=["the next agent", "whoever killed them"])
def test_the_limit_is_restored_after_everything_was_killed_even_without_the_opt_in(node, successor):
    agent, _ = node.agent("1.1"), node.trainer(2)
    node.until_limit(int(USUAL * 1.1))
    _, governor = psutil.Process(agent.pid).children(recursive=True)
    governor.send_signal(signal.SIGSTOP)
    agent.kill()
    governor.kill()
    assert node.agent("", successor).wait(60) == 0
    node.until_limit(USUAL)


@pytest.mark.parametrize("boost", ["", "yes"])
def test_without_the_opt_in_nothing_listens(node, boost):
    assert node.agent(boost).wait(60) == 0
