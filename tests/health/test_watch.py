"""The watcher with its real child process, on a recorded machine."""

import asyncio
import signal
from pathlib import Path

import psutil

from outlast.health import repair, watch
from outlast.health.records import Cursor
from outlast.health.watch import Watch

FAKE_NVML = "import pynvml, support.hardware as h; h.FakeNvml().install(pynvml)"


def xid(code, bus="1a"):
    return f"NVRM: Xid (PCI:0000:{bus}:00): {code}, pid=7, name=python"


async def collect(watcher, cursor, last):
    names = []
    async with asyncio.timeout(60):
        while last not in names:
            signals, cursor = await watcher.after(cursor, 1)
            names += [signal.name for signal in signals]
    return names, cursor


def samplers():
    return [child for child in psutil.Process().children() if "outlast.health.sampler" in child.cmdline()]


def test_signals_are_told_once_and_none_is_missed_between_agents(host, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAKE_NVML)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[1]}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    host.port("mlx5_0")
    host.log(xid(79))

    async def first_agent():
        watcher = Watch(host.machine, 1, Cursor())
        while not watcher._addresses:
            await asyncio.sleep(0.02)
        for line in (xid(95, bus="1b"), xid(48), xid(48), xid(43)):
            host.log(line)
        names, cursor = await collect(watcher, Cursor(), "xid 43")
        assert names == ["xid 48", "xid 43"]
        assert await watcher.after(Cursor(), 0) == await watcher.after(Cursor(), 0), (
            "a lost reply loses nothing"
        )
        host.port("mlx5_0", up=False)
        names, cursor = await collect(watcher, cursor, "port down")

        monkeypatch.setattr(watch, "_SAMPLER_PATIENCE_SECONDS", 2)
        samplers()[0].send_signal(signal.SIGSTOP)
        host.log(xid(119))
        names, cursor = await collect(watcher, cursor, "watcher")
        assert names == ["xid 119", "watcher"]
        await watcher.stop_sampling()
        assert not samplers()
        return cursor

    async def second_agent(cursor):
        watcher = Watch(host.machine, 1, cursor)
        names, _ = await collect(watcher, cursor, "xid 62")
        await watcher.stop_sampling()
        return names

    cursor = asyncio.run(first_agent())
    host.log(xid(62))
    assert asyncio.run(second_agent(cursor)) == ["xid 62"]


def test_a_repair_command_says_why_it_failed_and_takes_facts_as_text():
    def run(command, seconds=30):
        return asyncio.run(repair.run_command(command, {"OUTLAST_FAULT": "$(echo no); *"}, seconds))

    assert run("true") == ""
    assert run('echo "$OUTLAST_FAULT"; exit 3') == "it exited with code 3: $(echo no); *"
    assert run("sleep 60", 0.1) == "it did not finish within 0.1 s"
