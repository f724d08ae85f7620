"""The real child processes on a node whose GPUs exist only in NVML, so that any load on one crashes."""

import asyncio
from pathlib import Path

from outlast.health.prober import LOADS, Prober
from outlast.health.records import Depth
from outlast.launch import NodeTemplate

FAKE_GPUS = """
import os, sys, pynvml, support.hardware

def install():
    nvml = support.hardware.FakeNvml()
    nvml.install(pynvml)
    for device in nvml.devices if os.path.exists({busy!r}) else []:
        device["ComputeRunningProcesses"] = [1]
    sys.modules["torch"].version.cuda = "13.0"

os.register_at_fork(after_in_child=install)
"""


def test_gpus_are_loaded_only_when_asked_and_free_and_one_that_cannot_be_used_fails(
    host, tmp_path, monkeypatch
):
    busy = tmp_path / "busy"
    (tmp_path / "sitecustomize.py").write_text(FAKE_GPUS.format(busy=str(busy)))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[1]}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    async def run():
        async def statuses(depth):
            result = await Prober(host.machine, "127.0.0.1").preflight(template.address, 2, depth, 60)
            return {check["name"]: check["status"] for check in result["checks"]}

        template = await NodeTemplate.start()
        try:
            passive, free = await statuses(Depth.PASSIVE), await statuses(Depth.FULL)
            busy.touch()
            return passive, free, await statuses(Depth.FULL)
        finally:
            await template.close()

    passive, free, in_use = asyncio.run(run())
    assert passive == in_use and passive["gpu_ecc"] == "pass"
    assert {passive[name] for name in LOADS} == {"skipped"}
    assert (free["cuda"], free["matmul"]) == ("fail", "skipped")
