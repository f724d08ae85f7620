"""Xid, SXid and machine-check lines: reading them, and what each one asks for."""

import os
import re
from collections.abc import Collection, Iterator

from outlast.health.machine import Machine, pci_address
from outlast.health.records import Remedy, Signal

_ADDRESS = r"(?P<address>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.\d)?"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)]*\): (?P<code>\d+),\s*(?P<rest>.*)")
_OFF_THE_BUS = re.compile(rf"NVRM: (?:The NVIDIA )?GPU {_ADDRESS}.{{0,200}}?fallen off the bus", re.DOTALL)
_SXID = re.compile(rf"SXid \(PCI:{_ADDRESS}\): (?P<code>\d+), (?P<severity>Fatal|Non-fatal)")
_HOST_MEMORY = re.compile(r"mce: Uncorrected hardware memory error|EDAC MC\d+: [1-9]\d* UE ")
_RECOVERY = re.compile(r"to 0x([0-9a-fA-F]+)")

APPLICATION = "illegal_memory_access"
_XIDS = {
    code: (kind, remedy)
    for kind, remedy, codes in [
        (APPLICATION, Remedy.RECORD, (13, 25, 31, 32, 43, 68, 69, 137)),
        # 45 follows any kill, ours included.
        ("gpu_error", Remedy.RECORD, (38, 44, 45, 121)),
        ("gpu_error", Remedy.CHECK, (8, 109, 157)),
        ("gpu_ecc", Remedy.RECORD, (92,)),
        # The check sees whether a row remap is pending.
        ("gpu_ecc", Remedy.CHECK, (63, 94)),
        ("gpu_ecc", Remedy.RESET, (48, 64, 95, 140, 171, 172)),
        ("gpu_nvlink", Remedy.RESET, (74, 136, 155)),
        ("gpu_driver", Remedy.RESET, (46, 62, 110, 119, 120, 143, 156, 158, 159)),
        ("gpu_driver", Remedy.REBOOT, (151,)),
        ("gpu_lost", Remedy.REBOOT, (79,)),
        ("host_hardware", Remedy.REPLACE, (54, 142)),
    ]
    for code in codes
}
_NVLINK_5_XIDS = range(144, 151)
_HARMLESS_NVLINK_BITS = 1 | 1 << 23 | 1 << 30
_WHOLE_FABRIC_SXIDS = {10003, 12020, 22003, 22011, *range(23001, 23018)}


def recovery_remedy(action: int) -> Remedy:
    """For the action that the driver announces, in Xid 154 or through NVML."""
    return {0: Remedy.RECORD, 2: Remedy.REBOOT, 3: Remedy.DRAIN, 5: Remedy.DRAIN, 7: Remedy.REBOOT}.get(
        action, Remedy.RESET
    )


def xid_signal(code: int, device: str, evidence: str, details: str = "") -> Signal:
    kind, remedy = _XIDS.get(code, ("gpu_error", Remedy.CHECK))
    if code == 154 and (action := _RECOVERY.search(details)):
        kind, remedy = "gpu_driver", recovery_remedy(int(action[1], 16))
    elif code in _NVLINK_5_XIDS and details:
        kind, remedy = "gpu_nvlink", Remedy.RESET if " Fatal " in details else Remedy.RECORD
    elif code == 74:
        registers = [int(word, 16) for word in re.findall(r"0x[0-9a-fA-F]+", details.rpartition("(")[2])]
        if not details:
            remedy = Remedy.CHECK
        elif registers and not registers[0] & ~_HARMLESS_NVLINK_BITS and not any(registers[1:]):
            remedy = Remedy.RECORD
    return Signal(f"xid {code}", kind, remedy, evidence, device)


def parse(message: str) -> Signal | None:
    evidence = " ".join(message.split())[:300]
    if found := _XID.search(message):
        return xid_signal(int(found["code"]), pci_address(found["address"]), evidence, found["rest"])
    if found := _OFF_THE_BUS.search(message):
        return xid_signal(79, pci_address(found["address"]), evidence)
    if found := _SXID.search(message):
        code = int(found["code"])
        remedy = Remedy.RESET if found["severity"] == "Fatal" else Remedy.RECORD
        remedy = Remedy.REBOOT if code in _WHOLE_FABRIC_SXIDS else remedy
        return Signal(f"sxid {code}", "gpu_nvlink", remedy, evidence)
    if _HOST_MEMORY.search(message):
        return Signal("host memory", "host_hardware", Remedy.DRAIN, evidence)
    return None


def concerns(signal: Signal, has_gpus: bool, addresses: Collection[str]) -> bool:
    """Nodes may share a host. With no `addresses` known, every GPU of the host counts."""
    if signal.name == "host memory":
        return True
    return has_gpus and (not signal.device or not addresses or signal.device in addresses)


class KernelLog:
    """This boot's messages, from the oldest that is still kept. Raises OSError if we may not read them."""

    def __init__(self, machine: Machine) -> None:
        self._fd = os.open(machine.path("/dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
        self._unread = b""

    def new_messages(self) -> Iterator[tuple[int, str]]:
        """Each with its sequence number."""
        while True:
            try:
                data = os.read(self._fd, 1 << 16)
            except BrokenPipeError:
                continue  # The ring has overtaken us, and the next read is of its oldest message.
            except BlockingIOError:
                return
            if not data:
                return
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                # Facility 0 is the kernel's own. Programs may write here too, but never with that.
                if record := re.match(rb"[0-7],(\d+),[^;]*;(.*)", line):
                    yield int(record[1]), record[2].decode(errors="replace").replace("\\x0a", "\n")

    def close(self) -> None:
        os.close(self._fd)


def messages_since_boot(machine: Machine) -> list[str] | None:
    """None if the log cannot be read, which is not the same as a clean one."""
    try:
        log = KernelLog(machine)
    except OSError:
        return None
    try:
        return [message for _, message in log.new_messages()]
    finally:
        log.close()
