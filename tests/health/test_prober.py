"""The real child processes on a node whose GPUs exist only in NVML, so that any load on one crashes."""

import asyncio
from pathlib import Path

import torch

from outlast.health import collectives, loads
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


def test_a_wait_for_a_cpu_between_two_collectives_excuses_their_rate(monkeypatch):
    waits, equal = [], torch.equal
    monkeypatch.setattr(torch, "equal", lambda *tensors: waits.append(60) or equal(*tensors))
    for module in (collectives, loads):
        monkeypatch.setattr(module, "seconds_waited", lambda: sum(waits))
    monkeypatch.setattr(collectives.dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(collectives.dist, "get_rank", lambda: 0)
    monkeypatch.setattr(collectives.dist, "all_reduce", lambda tensor: tensor.mul_(2).add_(1))
    rate = collectives.all_reduce(torch.device("cpu")).figures["all_reduce_gbps"]
    assert not rate.is_surely_below(1000 * rate.value)
