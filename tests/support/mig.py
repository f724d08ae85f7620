"""A stateful stand-in for NVML's MIG calls. Written from NVIDIA's documents, not recorded from a GPU.

It shares no table with the planner. Its state is a file, so that a whole cluster sees one machine.
"""

import ctypes
import fcntl
import json
import os
import uuid
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pynvml

STATE_VARIABLE = "FAKE_MIG_STATE"

# By the NVML_GPU_INSTANCE_PROFILE_ constant: id, compute slices, memory slices, starts, most, suffix.
SHAPES = {
    0: (19, 1, 1, range(7), 7, ""),
    7: (20, 1, 1, range(7), 1, "+me"),
    9: (15, 1, 2, (0, 2, 4, 6), 4, ""),
    1: (14, 2, 2, (0, 2, 4), 3, ""),
    2: (9, 3, 4, (0, 4), 2, ""),
    3: (5, 4, 4, (0,), 1, ""),
    4: (0, 7, 8, (0,), 1, ""),
}
BY_ID = {shape[0]: shape for shape in SHAPES.values()}
# The driver's name; by memory slices, the gigabytes in a profile's name and its MiB.
MODELS = {
    "H100": ("NVIDIA H100 80GB HBM3", {1: (10, 9984), 2: (20, 20096), 4: (40, 40448), 8: (80, 81152)}),
    "A100": ("NVIDIA A100-SXM4-40GB", {1: (5, 4864), 2: (10, 9984), 4: (20, 20096), 8: (40, 40448)}),
    "L4": ("NVIDIA L4", {}),
}
COMPUTE_SLICES = {0: 1, 1: 2, 2: 3, 3: 4, 4: 7}
MUTATIONS = ("SetMigMode", "CreateGpuInstanceWithPlacement", "CreateComputeInstance", "Destroy")


class Crash(BaseException):
    """The calling process dies here."""


def fail(name):
    raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{name}"))


def profile_name(gpu, id):
    _, compute, size, _, _, suffix = BY_ID[id]
    return f"{compute}g.{MODELS[gpu['model']][1][size][0]}gb{suffix}"


def is_legal(placements):
    """For pairs of a profile's id and a start."""
    cells = [start + cell for id, start in placements for cell in range(BY_ID[id][2])]
    ids = [id for id, _ in placements]
    return (
        all(start in BY_ID[id][3] and ids.count(id) <= BY_ID[id][4] for id, start in placements)
        and len(cells) == len(set(cells))
        and sum(BY_ID[id][1] for id in ids) <= 7
    )


class MigMachine:
    """What a test does to the machine, and sees of it."""

    def __init__(self, path, *models):
        self.path = Path(path)
        if models:
            gpus = [
                {"model": model, "uuid": f"GPU-{uuid.uuid4()}", "mode": [0, 0], "instances": [], "users": 0}
                for model in models
            ]
            self.path.write_text(json.dumps({"gpus": gpus, "changes": [], "is_root": True, "next_id": 1}))

    @contextmanager
    def state(self):
        with open(f"{self.path}.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = json.loads(before := self.path.read_text())
            yield state
            if (after := json.dumps(state)) != before:
                self.path.with_suffix(".new").write_text(after)
                self.path.with_suffix(".new").rename(self.path)

    def read(self):
        return json.loads(self.path.read_text())

    def set(self, gpu=None, **values):
        """Of the machine: `is_root`, `crash_after`. Of a GPU: `users`, `is_monitored`, `is_lost`."""
        with self.state() as state:
            (state if gpu is None else state["gpus"][gpu]).update(values)

    def uuid(self, gpu):
        return self.read()["gpus"][gpu]["uuid"]

    def cut(self, gpu, *placements):
        """As an operator would have. Returns the slices' UUIDs."""
        with self.state() as state:
            device = state["gpus"][gpu]
            device["mode"] = [1, 1]
            ids = {profile_name(device, id): id for id in BY_ID}
            made = [_add_instance(state, device, ids[name], start) for name, start in placements]
            for instance in made:
                instance["uuid"] = f"MIG-{uuid.uuid4()}"
            return [instance["uuid"] for instance in made]

    def use(self, slice_uuid, users=1, is_visible=True):
        with self.state() as state:
            instances = (each for gpu in state["gpus"] for each in gpu["instances"])
            found = next(each for each in instances if each["uuid"] == slice_uuid)
            found.update(users=users, is_visible=is_visible)

    def layout(self, gpu):
        """Of usable slices. None for a GPU that is whole."""
        device = self.read()["gpus"][gpu]
        usable = [each for each in device["instances"] if each["uuid"]]
        found = {(profile_name(device, each["profile"]), each["start"]): each["uuid"] for each in usable}
        return found if device["mode"][0] else None

    def reboot(self):
        with self.state() as state:
            for gpu in state["gpus"]:
                mode = gpu["mode"][1] if gpu["model"] == "A100" else 0
                gpu.update(instances=[], users=0, mode=[mode, mode])

    def install(self, module, put=setattr):
        def bound(name, function):
            def call(*arguments):
                with self.state() as state:
                    if name.endswith(MUTATIONS):
                        if not state["is_root"]:
                            fail("NO_PERMISSION")
                        if state.get("crash_after") == len(state["changes"]):
                            raise Crash
                        state["changes"].append(name)
                    return function(Driver(state), *arguments)

            return call

        for name in dir(module):
            if name.startswith(("nvmlDevice", "nvmlEventSet")) and callable(getattr(module, name)):
                put(module, name, lambda *_: fail("NOT_SUPPORTED"))
        for name, function in vars(Driver).items():
            if name[0].isupper() and hasattr(module, f"nvml{name}"):
                put(module, f"nvml{name}", bound(name, function))


def install_from_environment(*modules):
    for module in modules:
        MigMachine(os.environ[STATE_VARIABLE]).install(module)


def _add_instance(state, gpu, id, start):
    if not is_legal([*((each["profile"], each["start"]) for each in gpu["instances"]), (id, start)]):
        fail("INSUFFICIENT_RESOURCES")
    state["next_id"] += 1
    instance = {"id": state["next_id"], "profile": id, "start": start, "uuid": "", "users": 0}
    gpu["instances"].append(instance)
    return instance


def _fill(array, count, items):
    assert isinstance(array, ctypes.Array) and len(items) <= len(array)
    for at, item in enumerate(items):
        array[at] = item
    count._obj.value = len(items)
    return pynvml.NVML_SUCCESS


def _number(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value


class Driver:
    """A device's handle is (GPU, instance or None). The handles of instances are pointers, as in pynvml."""

    def __init__(self, state):
        self.state = state

    def gpu(self, handle):
        gpu = self.state["gpus"][handle[0]]
        return fail("GPU_IS_LOST") if gpu.get("is_lost") else gpu

    def sliced(self, handle, *, privileged=False):
        if not self.gpu(handle)["mode"][0]:
            fail("NOT_SUPPORTED")
        return fail("NO_PERMISSION") if privileged and not self.state["is_root"] else self.gpu(handle)

    def instance(self, id):
        pairs = ((gpu, each) for gpu in self.state["gpus"] for each in gpu["instances"] if each["id"] == id)
        return next(pairs, None) or fail("INVALID_ARGUMENT")

    def Init(self):
        pass

    Shutdown = Init

    def SystemGetDriverVersion(self):
        return "580.65.06"

    def DeviceGetCount(self):
        return len(self.state["gpus"])

    def DeviceGetHandleByIndex(self, index):
        return (index, None) if index < len(self.state["gpus"]) else fail("INVALID_ARGUMENT")

    def DeviceGetUUID(self, handle):
        return self.instance(handle[1])[1]["uuid"] if handle[1] else self.gpu(handle)["uuid"]

    def DeviceGetName(self, handle):
        name = MODELS[self.gpu(handle)["model"]][0]
        if not handle[1]:
            return name
        gpu, instance = self.instance(handle[1])
        return f"{name} MIG {profile_name(gpu, instance['profile']).removesuffix('+me')}"

    def DeviceGetComputeRunningProcesses(self, handle):
        user = self.instance(handle[1])[1] if handle[1] else self.gpu(handle)
        return [SimpleNamespace(pid=4242)] * user["users"] * user.get("is_visible", True)

    def DeviceGetMigMode(self, handle):
        gpu = self.gpu(handle)
        return gpu["mode"] if MODELS[gpu["model"]][1] else fail("NOT_SUPPORTED")

    def DeviceSetMigMode(self, handle, mode):
        gpu = self.gpu(handle)
        self.DeviceGetMigMode(handle)
        if mode != gpu["mode"][0] and gpu["instances"]:
            fail("IN_USE")
        gpu["mode"][1] = mode
        # An A100 needs a reset, which any other client prevents. The change then stays pending.
        if mode != gpu["mode"][0] and (gpu["users"] or (gpu["model"] == "A100" and gpu.get("is_monitored"))):
            return pynvml.NVML_ERROR_IN_USE
        gpu["mode"][0] = mode
        return pynvml.NVML_SUCCESS

    def DeviceGetGpuInstanceProfileInfo(self, handle, constant):
        gpu = self.sliced(handle)
        id, compute, size, _, most, _ = SHAPES.get(constant) or fail("NOT_SUPPORTED")
        info = pynvml.c_nvmlGpuInstanceProfileInfo_v2_t()
        info.id, info.sliceCount, info.instanceCount = id, compute, most
        info.name, info.memorySizeMB = f"MIG {profile_name(gpu, id)}", MODELS[gpu["model"]][1][size][1]
        return info

    def DeviceGetGpuInstancePossiblePlacements(self, handle, id, array, count):
        self.sliced(handle)
        _, _, size, starts, _, _ = BY_ID.get(id) or fail("INVALID_ARGUMENT")
        return _fill(array, count, [pynvml.c_nvmlGpuInstancePlacement_t(start, size) for start in starts])

    def DeviceGetGpuInstances(self, handle, id, array, count):
        found = [each for each in self.sliced(handle, privileged=True)["instances"] if each["profile"] == id]
        return _fill(array, count, [ctypes.cast(each["id"], pynvml.c_nvmlGpuInstance_t) for each in found])

    def DeviceCreateGpuInstanceWithPlacement(self, handle, id, pointer):
        gpu, place = self.sliced(handle), pointer._obj
        if id not in BY_ID or place.start not in BY_ID[id][3] or place.size != BY_ID[id][2]:
            fail("INVALID_ARGUMENT")
        return ctypes.cast(_add_instance(self.state, gpu, id, place.start)["id"], pynvml.c_nvmlGpuInstance_t)

    def GpuInstanceGetInfo(self, pointer):
        _, instance = self.instance(_number(pointer))
        place = pynvml.c_nvmlGpuInstancePlacement_t(instance["start"], BY_ID[instance["profile"]][2])
        return pynvml.c_nvmlGpuInstanceInfo_t(None, instance["id"], instance["profile"], place)

    def GpuInstanceDestroy(self, pointer):
        gpu, instance = self.instance(_number(pointer))
        if instance["uuid"]:
            fail("IN_USE")
        gpu["instances"].remove(instance)

    def GpuInstanceGetComputeInstanceProfileInfo(self, pointer, constant, engine):
        _, instance = self.instance(_number(pointer))
        if engine != 0 or COMPUTE_SLICES.get(constant, 8) > BY_ID[instance["profile"]][1]:
            fail("NOT_SUPPORTED")
        info = pynvml.c_nvmlComputeInstanceProfileInfo_v2_t()
        info.id, info.sliceCount = constant, COMPUTE_SLICES[constant]
        info.multiprocessorCount = 16 * info.sliceCount
        return info

    def GpuInstanceCreateComputeInstance(self, pointer, id):
        _, instance = self.instance(_number(pointer))
        assert COMPUTE_SLICES[id] == BY_ID[instance["profile"]][1], "part of the instance would sit idle"
        if instance["uuid"]:
            fail("INSUFFICIENT_RESOURCES")
        instance["uuid"] = f"MIG-{uuid.uuid4()}"
        return ctypes.cast(instance["id"], pynvml.c_nvmlComputeInstance_t)

    def GpuInstanceGetComputeInstances(self, pointer, id, array, count):
        _, instance = self.instance(_number(pointer))
        exists = instance["uuid"] and COMPUTE_SLICES[id] == BY_ID[instance["profile"]][1]
        return _fill(
            array, count, [ctypes.cast(instance["id"], pynvml.c_nvmlComputeInstance_t)] * bool(exists)
        )

    def ComputeInstanceDestroy(self, pointer):
        _, instance = self.instance(_number(pointer))
        if instance["users"]:
            fail("IN_USE")
        instance["uuid"] = ""

    def DeviceGetMaxMigDeviceCount(self, handle):
        return 7

    def DeviceGetMigDeviceHandleByIndex(self, handle, index):
        """The indices have gaps."""
        found = [each for each in self.sliced(handle)["instances"] if each["uuid"] and each["start"] == index]
        return (handle[0], found[0]["id"]) if found else fail("NOT_FOUND")

    def DeviceGetGpuInstanceId(self, handle):
        return handle[1] or fail("NOT_SUPPORTED")

    def DeviceGetAttributes(self, handle):
        gpu, instance = self.instance(handle[1]) if handle[1] else fail("NOT_SUPPORTED")
        memory = MODELS[gpu["model"]][1][BY_ID[instance["profile"]][2]][1]
        return pynvml.c_nvmlDeviceAttributes(memorySizeMB=memory)
