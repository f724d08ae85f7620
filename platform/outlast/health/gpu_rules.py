"""What NVML's answers mean: a GPU's state by itself, and the change between two readings."""

import math
from collections.abc import Iterator

from outlast.health.gpus import Gpu
from outlast.health.kernel_log import recovery_remedy
from outlast.health.records import SLOW, Remedy, Signal

_HARDWARE_SLOWDOWN = 0x8 | 0x40 | 0x80
_SOFTWARE_THERMAL = 0x20
_MOST_REMAPPED_ROWS = 512
_MOST_RETIRED_PAGES = 63
_FABRIC_UNFINISHED = (1, 2)
_GIGATRANSFERS = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}


def _signal(gpu: Gpu, name: str, kind: str, remedy: Remedy, what: str) -> Signal:
    return Signal(name, kind, remedy, f"GPU {gpu.id} {what}.", gpu.address)


def presence(gpu: Gpu) -> Iterator[Signal]:
    if gpu.error:
        remedy = Remedy.RESET if gpu.needs_reset else Remedy.REBOOT
        yield _signal(gpu, "gpu lost", "gpu_lost", remedy, f"does not answer: {gpu.error}")
    if gpu.recovery_action:
        remedy = recovery_remedy(gpu.recovery_action)
        yield _signal(gpu, "recovery action", "gpu_driver", remedy, f"asks for a {remedy.name.lower()}")
    if gpu.inforom_corrupt:
        yield _signal(gpu, "inforom", "gpu_driver", Remedy.RESET, "has a corrupt InfoROM")


def memory(gpu: Gpu) -> Iterator[Signal]:
    _, uncorrected_rows, pending, failed = gpu.remapped_rows or (0, 0, 0, 0)
    for is_so, name, remedy, what in [
        (gpu.uncorrected_errors, "ecc", Remedy.RESET, f"has {gpu.uncorrected_errors} uncorrected ECC errors"),
        (pending, "row remap", Remedy.RESET, "has a row remap pending"),
        (failed, "row remap", Remedy.REPLACE, "failed to remap a row"),
        (uncorrected_rows >= _MOST_REMAPPED_ROWS, "row remap", Remedy.REPLACE, "has run out of spare rows"),
        (gpu.sram_worn_out, "sram", Remedy.REPLACE, "is past its threshold of SRAM errors"),
        (
            (gpu.retired_pages or 0) >= _MOST_RETIRED_PAGES,
            "retired pages",
            Remedy.REPLACE,
            f"has retired {gpu.retired_pages} pages",
        ),
    ]:
        if is_so:
            yield _signal(gpu, name, "gpu_ecc", remedy, what)


def fabric(gpu: Gpu) -> Iterator[Signal]:
    if gpu.fabric_state in _FABRIC_UNFINISHED:
        yield _signal(gpu, "fabric", "gpu_nvlink", Remedy.CORDON, "awaits the Fabric Manager")


def clocks(gpu: Gpu) -> Iterator[Signal]:
    """One reading proves little, so these are only recorded. `remediation` acts on repeats."""
    if (gpu.clock_reasons or 0) & _HARDWARE_SLOWDOWN:
        yield _signal(gpu, "hardware slowdown", SLOW, Remedy.RECORD, "is slowed by heat or its power brake")
    elif (gpu.clock_reasons or 0) & _SOFTWARE_THERMAL or (gpu.degrees_to_limit or 0) < 0:
        yield _signal(gpu, "heat", SLOW, Remedy.RECORD, "is at its temperature limit")


def state(gpu: Gpu) -> list[Signal]:
    return [*presence(gpu), *memory(gpu), *fabric(gpu), *clocks(gpu)]


def changes(before: Gpu, after: Gpu, seconds: float) -> Iterator[Signal]:
    def rise(counter: str) -> int:
        old, new = getattr(before, counter), getattr(after, counter)
        return 0 if old is None or new is None else new - old

    if before.uncorrected_errors is not None and after.uncorrected_errors is None and not after.error:
        yield _signal(after, "ecc unread", "gpu_error", Remedy.CHECK, "no longer reports its ECC errors")
    if (lost := -rise("nvlinks_up")) > 0:
        yield _signal(after, "nvlink down", "gpu_nvlink", Remedy.REBOOT, f"has lost {lost} NVLinks")
    crc_errors = rise("nvlink_crc_flit") + rise("nvlink_crc_data")
    if rise("nvlink_replays") > 0 or rise("nvlink_recoveries") > 0 or crc_errors >= 100 * seconds:
        yield _signal(after, "nvlink errors", "gpu_nvlink", Remedy.CORDON, "has a failing NVLink")
    elif crc_errors > 0:
        yield _signal(after, "nvlink crc", "gpu_nvlink", Remedy.RECORD, f"had {crc_errors} NVLink CRC errors")
    # What the bit error rate that PCIe allows comes to in a minute.
    allowed = math.ceil(_GIGATRANSFERS.get(after.pcie_generation or 0, 64) * 0.06 * (after.pcie_width or 16))
    if (replays := rise("pcie_replays")) > allowed * max(1, seconds / 60):
        yield _signal(after, "pcie replays", "gpu_error", Remedy.RECORD, f"had {replays} PCIe replays")
