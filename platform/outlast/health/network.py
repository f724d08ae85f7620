"""InfiniBand, RoCE and EFA ports as sysfs shows them, and what a change in one means."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from outlast.health.machine import Machine
from outlast.health.records import Remedy, Signal

_KIND = "network_fabric"
_LIMITS = {
    # The rise that is allowed in a minute, and what a greater one asks for.
    "counters/link_downed": (0, Remedy.CORDON),
    "counters/local_link_integrity_errors": (0, Remedy.CORDON),
    "counters/excessive_buffer_overrun_errors": (0, Remedy.CORDON),
    "hw_counters/rnr_nak_retry_err": (0, Remedy.CHECK),  # A peer that dies can cause it.
    "../../hw_counters/no_completion_cmds": (0, Remedy.CORDON),
    "counters/symbol_error": (2, Remedy.RECORD),
    "counters/link_error_recovery": (5, Remedy.RECORD),
    "counters/port_rcv_errors": (600, Remedy.RECORD),
    "counters/port_xmit_discards": (6000, Remedy.RECORD),
    "hw_counters/local_ack_timeout_err": (60, Remedy.RECORD),
    "hw_counters/roce_slow_restart": (600, Remedy.RECORD),
    "hw_counters/rx_drops": (100, Remedy.RECORD),
    "hw_counters/rdma_read_wr_err": (100, Remedy.RECORD),
    "hw_counters/rdma_write_wr_err": (100, Remedy.RECORD),
    "hw_counters/retrans_timeout_events": (100, Remedy.RECORD),
    "hw_counters/unresponsive_remote_events": (100, Remedy.RECORD),
    "hw_counters/impaired_remote_conn_events": (100, Remedy.RECORD),
}
_CARRIER = "carrier_changes"


@dataclass(frozen=True)
class Port:
    name: str
    is_efa: bool
    up: bool
    gigabits: float
    counters: dict[str, int] = field(default_factory=dict)


def read_ports(machine: Machine, *, counters: bool = False) -> dict[str, Port]:
    ports = (_read(machine, folder, counters) for folder in machine.glob("/sys/class/infiniband/*/ports/*"))
    return {port.name: port for port in ports}


def _read(machine: Machine, folder: Path, with_counters: bool) -> Port:
    device = folder.parents[1]
    is_efa = machine.text(device / "device/device").startswith("0xefa")
    up = machine.text(folder / "state").endswith(" ACTIVE") and "LinkUp" in machine.text(
        folder / "phys_state"
    )
    interfaces = sorted((device / "device/net").glob("*")) if is_efa or with_counters else []
    if is_efa:  # Its driver says ACTIVE whatever has happened.
        up = all(machine.text(interface / "carrier") != "0" for interface in interfaces)
    rate = re.match(r"\d+(\.\d+)?", machine.text(folder / "rate"))
    files = {name: folder / name for name in _LIMITS}
    if interfaces:
        files[_CARRIER] = interfaces[0] / _CARRIER
    readings = {name: machine.number(file) for name, file in files.items()} if with_counters else {}
    counters = {name: value for name, value in readings.items() if value is not None}
    return Port(f"{device.name}:{folder.name}", is_efa, up, float(rate[0]) if rate else 0.0, counters)


def outages(were_up: set[str], ports: Mapping[str, Port]) -> Iterator[Signal]:
    """A port that was never up is taken to be uncabled."""
    for name in sorted(were_up):
        if name not in ports or not ports[name].up:
            what = "is down" if name in ports else "has vanished"
            yield Signal("port down", _KIND, Remedy.CORDON, f"The RDMA port {name} {what}.", name)


def changes(before: Mapping[str, Port], after: Mapping[str, Port], seconds: float) -> Iterator[Signal]:
    limits = _LIMITS | {_CARRIER: (2, Remedy.CORDON)}
    for name in sorted(before.keys() & after.keys()):
        old, new = before[name], after[name]
        if old.up and new.up and new.gigabits < old.gigabits:
            evidence = f"The RDMA port {name} fell from {old.gigabits:g} to {new.gigabits:g} Gb/s."
            yield Signal("port slowed", _KIND, Remedy.CORDON, evidence, name)
        for counter in sorted(old.counters.keys() & new.counters.keys()):
            allowed, remedy = limits[counter]
            if (rise := new.counters[counter] - old.counters[counter]) > allowed * max(1, seconds / 60):
                evidence = f"On the RDMA port {name}, {Path(counter).name} rose by {rise}."
                yield Signal(
                    "port errors" if remedy < Remedy.CORDON else "port flap", _KIND, remedy, evidence, name
                )
