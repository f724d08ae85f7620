"""Hardware that the tests lack. It is written from vendors' documents, not recorded from real machines."""

import ctypes
from types import SimpleNamespace

import pynvml

from outlast.health.machine import Machine

H100 = {
    "Name": "NVIDIA H100 80GB HBM3",
    "TotalEccErrors": 0,
    "RemappedRows": (0, 0, 0, 0),
    "reserved": 500 * 2**20,
    "ComputeRunningProcesses": [],
    "CurrPcieLinkWidth": 16,
    "MaxPcieLinkWidth": 16,
    "MaxPcieLinkGeneration": 5,
    "PcieReplayCounter": 0,
    "CurrentClocksEventReasons": 0x1,
    "MarginTemperature": 50,
    "EnforcedPowerLimit": 700_000,
    "links": 18,
    "sram": 0,
    "fabric": 3,
    "inforom": None,
    "fields": {230: 0, 38: 0, 45: 0, 52: 0, 59: 0},
}
GUEST_T4 = {
    "Name": "Tesla T4",
    "TotalEccErrors": 0,
    "RetiredPages": [],
    "reserved": 300 * 2**20,
    "ComputeRunningProcesses": pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION),
    "CurrPcieLinkWidth": 8,
    "MaxPcieLinkWidth": 16,
    "CurrentClocksEventReasons": 0x4,
}


class FakeNvml:
    """Stands in for pynvml's functions. A device is a dict of answers, and what it lacks is not supported."""

    def __init__(self, model=H100, count=2):
        self.devices = [self.device(model, number) for number in range(count)]
        self.init_error = None
        self.xids = []

    @staticmethod
    def device(model, number):
        bus = SimpleNamespace(busId=f"00000000:{0x1A + number:02X}:00.0")
        return {**model, "UUID": f"GPU-{number}", "PciInfo": bus}

    def install(self, module, put=setattr):
        def answer(device, name):
            value = device.get("lost") or device.get(name, pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED))
            if isinstance(value, Exception):
                raise value
            return value

        def init():
            if self.init_error:
                raise pynvml.NVMLError(self.init_error)

        def by_index(index):
            if index >= len(self.devices):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
            return self.devices[index]

        def field_values(device, ids):
            known, values = answer(device, "fields"), (pynvml.c_nvmlFieldValue_t * len(ids))()
            for id, value in zip(ids, values, strict=True):
                value.nvmlReturn = 0 if id in known else pynvml.NVML_ERROR_NOT_SUPPORTED
                value.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
                value.value.ullVal = known.get(id, 0)
            return values

        def memory_info(device, version=None):
            reserved = 0 if version == pynvml.nvmlMemory_v2 else answer(device, "reserved")
            return SimpleNamespace(used=device.get("used", 0) + reserved)

        def fill(name, field):
            def call(device, pointer):
                assert isinstance(pointer._obj, ctypes.Structure)
                setattr(pointer._obj, field, answer(device, name))
                return pynvml.NVML_SUCCESS

            return call

        def next_event(events, timeout):
            if not self.xids:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
            return SimpleNamespace(eventData=self.xids.pop(0))

        for name in dir(module):
            if name.startswith("nvmlDeviceGet") and callable(getattr(module, name)):
                put(
                    module,
                    name,
                    lambda device, *_, name=name: answer(device, name.removeprefix("nvmlDeviceGet")),
                )
        special = {
            "Init": init,
            "Shutdown": lambda: None,
            "SystemGetDriverVersion": lambda: "580.65.06",
            "DeviceGetCount": lambda: len(self.devices),
            "DeviceGetHandleByIndex": by_index,
            "DeviceGetHandleByUUID": lambda uuid: next(d for d in self.devices if d["UUID"] == uuid),
            "DeviceGetFieldValues": field_values,
            "DeviceGetMemoryInfo": memory_info,
            "DeviceGetNvLinkState": lambda device, link: int(link < answer(device, "links")),
            "DeviceGetSramEccErrorStatus": fill("sram", "bThresholdExceeded"),
            "DeviceGetGpuFabricInfoV": fill("fabric", "state"),
            "DeviceValidateInforom": lambda device: answer(device, "inforom"),
            "EventSetCreate": object,
            "DeviceRegisterEvents": lambda *_: None,
            "EventSetWait": next_event,
        }
        for name, function in special.items():
            assert hasattr(module, f"nvml{name}")
            put(module, f"nvml{name}", function)


class RecordedMachine:
    """A folder that is laid out as /sys, /proc and /dev are."""

    def __init__(self, root):
        self.root, self.machine, self._line = root, Machine(root), 0
        self.write({"proc/sys/kernel/random/boot_id": "first", "dev/kmsg": None})

    def write(self, files, under=""):
        for name, text in files.items():
            path = self.root / under / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("" if text is None else f"{text}\n")

    def log(self, message, priority=4):
        self._line += 1
        with (self.root / "dev/kmsg").open("a") as file:
            file.write(f"{priority},{self._line},1234567,-;{message}\n SUBSYSTEM=pci\n")

    def port(self, device, up=True, rate="400 Gb/sec (4X NDR)", efa=False, **counters):
        files = {
            "ports/1/state": "4: ACTIVE" if up or efa else "1: DOWN",
            "ports/1/phys_state": "5: LinkUp" if up or efa else "3: Disabled",
            "ports/1/rate": rate,
            "ports/1/counters/port_rcv_errors": "N/A (no PMA)",
            "device/device": "0xefa1" if efa else "0x1021",
            "device/net/eth1/carrier": int(up),
        }
        counters = {"link_downed": 7, "symbol_error": 0} | counters
        files |= {f"ports/1/counters/{name}": value for name, value in counters.items()}
        self.write(files, f"sys/class/infiniband/{device}")
