"""`python -m outlast.health.sampler ROOT GPUS`: reads NVML and the RDMA ports, and prints what it finds.

A line goes out for every look, so that silence shows a call that hangs. It ends when its input closes.
"""

import json
import select
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from outlast.health import gpu_rules, gpus, kernel_log, network
from outlast.health.gpus import Gpu
from outlast.health.machine import Machine
from outlast.health.records import Remedy, Signal

LOOK_SECONDS = 1.0
THOROUGH_SECONDS = 60.0


class Sampler:
    def __init__(self, machine: Machine, gpu_ids: list[str], *, with_events: bool) -> None:
        self._machine, self._ids = machine, gpu_ids
        self._events = gpus.XidEvents(gpu_ids if with_events else [])
        self._gpus: dict[str, Gpu] = {}
        self._ports: dict[str, network.Port] = {}
        self._were_up: set[str] = set()
        self._thorough_at: float | None = None

    @property
    def addresses(self) -> list[str]:
        """Empty unless all are known."""
        addresses = [gpu.address for gpu in self._gpus.values()]
        return addresses if all(addresses) else []

    def look(self, now: float) -> list[Signal]:
        since = None if self._thorough_at is None else now - self._thorough_at
        thorough = since is None or since >= THOROUGH_SECONDS
        readings = {id: gpus.read(id, thorough=thorough) for id in self._ids}
        for id in readings.keys() & self._gpus.keys():
            readings[id] = replace(readings[id], address=readings[id].address or self._gpus[id].address)
        ports = network.read_ports(self._machine, counters=thorough)
        signals = [signal for gpu in readings.values() for signal in gpu_rules.state(gpu)]
        signals += network.outages(self._were_up, ports)
        self._were_up |= {name for name, port in ports.items() if port.up}
        for id, code in self._events.pending():
            signals.append(
                kernel_log.xid_signal(code, readings[id].address, f"GPU {id} reported Xid {code}.")
            )
        if thorough:
            if since is not None:
                signals += network.changes(self._ports, ports, since)
                for id, gpu in readings.items():
                    signals += gpu_rules.changes(self._gpus[id], gpu, since)
            self._gpus, self._ports, self._thorough_at = readings, ports, now
        return signals


def main() -> None:
    machine, declared = Machine(Path(sys.argv[1])), int(sys.argv[2])
    ids, signals = gpus.visible_ids(declared), []
    with ExitStack() as stack:
        if ids:
            try:
                stack.enter_context(gpus.session())
            except gpus.NvmlBroken as error:
                ids, signals = [], [Signal("nvml", "gpu_driver", Remedy.CHECK, str(error))]
        sampler = Sampler(
            machine, ids, with_events=bool(ids) and kernel_log.messages_since_boot(machine) is None
        )
        while True:
            signals += sampler.look(time.monotonic())
            print(
                json.dumps({"addresses": sampler.addresses, "signals": list(map(asdict, signals))}),
                flush=True,
            )
            signals = []
            if select.select([sys.stdin], [], [], LOOK_SECONDS)[0]:
                return


if __name__ == "__main__":
    main()
