"""MIG through NVML. A call can hang for ever, so a node's agent leaves these to a child process."""

import ctypes
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pynvml as nvml

from outlast.health import gpus
from outlast.inference.mig import tenancy
from outlast.inference.mig.inventory import MARK_VARIABLE, Gpu, Slice
from outlast.inference.mig.profiles import Profile, models_called

_DECLINED = (
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_NO_PERMISSION,
    nvml.NVML_ERROR_INVALID_ARGUMENT,  # A profile that is newer than the driver.
    nvml.NVML_ERROR_NOT_FOUND,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)
_MOST_OF_ANYTHING = 16
"""Placements or instances on one GPU."""
_IDLE_MEMORY_BYTES = 200 * 2**20
"""A CUDA context takes more, which shows a process that a container cannot list."""


@dataclass(frozen=True)
class Instance:
    """A GPU instance. CUDA can use it once it has a compute instance."""

    handle: Any
    id: int
    profile: Profile
    start: int


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = nvml.nvmlDeviceGetUUID(self._handle)
        self._profiles: dict[Profile, int] = {}

    def mode(self) -> tuple[bool, bool] | None:
        """Whether MIG is on, and whether it will be after a reset. None for a GPU without MIG."""
        modes = _ask(nvml.nvmlDeviceGetMigMode, self._handle)
        return None if modes is None else (bool(modes[0]), bool(modes[1]))

    def set_mode(self, sliced: bool) -> None:
        mode = nvml.NVML_DEVICE_MIG_ENABLE if sliced else nvml.NVML_DEVICE_MIG_DISABLE
        if (activation := nvml.nvmlDeviceSetMigMode(self._handle, mode)) != nvml.NVML_SUCCESS:
            raise nvml.NVMLError(activation)

    def has_processes(self) -> bool:
        return _has_processes(self._handle)

    def profiles(self) -> dict[Profile, int]:
        """Each with the id that the driver knows it by. Some drivers tell only while MIG is on."""
        self._profiles = self._profiles or dict(self._ask_for_profiles())
        return self._profiles

    def _ask_for_profiles(self) -> Iterator[tuple[Profile, int]]:
        for constant in range(nvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
            if info := _ask(nvml.nvmlDeviceGetGpuInstanceProfileInfo, self._handle, constant):
                places = _list(
                    nvml.nvmlDeviceGetGpuInstancePossiblePlacements,
                    nvml.c_nvmlGpuInstancePlacement_t,
                    self._handle,
                    info.id,
                )
                if places:
                    name, memory = _profile_name(info.name), info.memorySizeMB * 2**20
                    size, starts = places[0].size, tuple(place.start for place in places)
                    yield Profile(name, info.sliceCount, size, memory, starts, info.instanceCount), info.id

    def instances(self) -> list[Instance]:
        found = []
        for profile, id in self.profiles().items():
            for handle in _list(nvml.nvmlDeviceGetGpuInstances, nvml.c_nvmlGpuInstance_t, self._handle, id):
                info = nvml.nvmlGpuInstanceGetInfo(handle)
                found.append(Instance(handle, info.id, profile, info.placement.start))
        return found

    def usable_slices(self) -> Iterator[tuple[int, Slice]]:
        """Each with the id of its GPU instance. A container sees these even if it may not list instances."""
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(self._handle)):
            if handle := _ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, self._handle, index):
                yield (
                    nvml.nvmlDeviceGetGpuInstanceId(handle),
                    Slice(
                        uuid=nvml.nvmlDeviceGetUUID(handle),
                        profile=_profile_name(nvml.nvmlDeviceGetName(handle)),
                        memory=nvml.nvmlDeviceGetAttributes(handle).memorySizeMB * 2**20,
                        busy=_has_processes(handle),
                    ),
                )

    def create(self, profile: Profile, start: int) -> Instance:
        place = ctypes.byref(nvml.c_nvmlGpuInstancePlacement_t(start, profile.size))
        handle = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(self._handle, self.profiles()[profile], place)
        return Instance(handle, nvml.nvmlGpuInstanceGetInfo(handle).id, profile, start)

    def complete(self, instance: Instance) -> None:
        """Give it one compute instance with all of its multiprocessors."""
        whole = max(_compute_profiles(instance), key=lambda info: (info.sliceCount, info.multiprocessorCount))
        nvml.nvmlGpuInstanceCreateComputeInstance(instance.handle, whole.id)

    def destroy(self, instance: Instance) -> None:
        for info in _compute_profiles(instance):
            listing = nvml.nvmlGpuInstanceGetComputeInstances
            for handle in _list(listing, nvml.c_nvmlComputeInstance_t, instance.handle, info.id):
                nvml.nvmlComputeInstanceDestroy(handle)
        nvml.nvmlGpuInstanceDestroy(instance.handle)

    def read(self) -> Gpu:
        name, mode = nvml.nvmlDeviceGetName(self._handle), self.mode()
        gpu = Gpu(self.index, self.uuid, name, is_capable=mode is not None)
        if mode is None:
            return gpu
        profiles = tuple(self.profiles())
        if not mode[0]:
            # Enough to choose a GPU by. What is made on it is checked with the driver once MIG is on.
            known = models_called(name)
            profiles = profiles or (known[0].profiles if len(known) == 1 else ())
            return replace(gpu, profiles=profiles, busy=self.has_processes())
        return replace(gpu, is_sliced=True, profiles=profiles, slices=tuple(self._slices()))

    def _slices(self) -> list[Slice]:
        instances, held = {each.id: each for each in self.instances()}, tenancy.held()
        usable, slices = list(self.usable_slices()), []
        for id, piece in usable:
            piece = replace(piece, busy=piece.busy or piece.uuid in held)
            if instance := instances.get(id):
                # The device's name leaves out a variant such as +me, but shows a share such as 1c.3g.40gb.
                name = piece.profile if "c." in piece.profile else instance.profile.name
                piece = replace(piece, profile=name, start=instance.start, size=instance.profile.size)
            slices.append(piece)
        for id in instances.keys() - {id for id, _ in usable}:
            profile = instances[id].profile
            slices.append(Slice("", profile.name, profile.memory, instances[id].start, profile.size))
        return sorted(slices, key=lambda piece: (piece.start or 0, piece.uuid))


def read_gpus(declared: int | None) -> list[Gpu]:
    """This node's GPUs, in a session. `declared` is how many Ray gives it; None where no cluster says."""
    ray_ids = gpus.visible_ids(declared)
    # A node with only slices declares no GPU, and has whatever its container shows.
    visible = ray_ids or gpus.visible_ids(None)
    marks = {mark.strip().lower() for mark in os.environ.get(MARK_VARIABLE, "").split(",")}
    found = []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            gpu = Device(index).read()
        except nvml.NVMLError as error:
            gpu = Gpu(index, "", problem=f"It cannot be read: {error}.")
        as_whole = [
            id for id in visible if id == str(index) or (id[:4] == "GPU-" and gpu.uuid.startswith(id))
        ]
        as_slices = [piece for piece in gpu.slices if piece.uuid in visible]
        if as_whole or as_slices:
            own_ids = [*as_whole, *(piece.uuid for piece in as_slices)]
            is_named = bool(marks & {"all", str(index), gpu.uuid.lower() or "?"})
            found.append(
                replace(
                    gpu,
                    ray_ids=tuple(id for id in own_ids if id in ray_ids),
                    is_marked=is_named and gpu.is_capable and any(id in ray_ids for id in as_whole),
                    slices=gpu.slices if as_whole else tuple(as_slices),
                )
            )
    return found


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if error.value not in _DECLINED:
            raise
        return None


def _list(function: Callable[..., Any], item: Any, *arguments: Any) -> list[Any]:
    items, count = (item * _MOST_OF_ANYTHING)(), ctypes.c_uint(_MOST_OF_ANYTHING)
    return [] if _ask(function, *arguments, items, ctypes.byref(count)) is None else items[: count.value]


def _has_processes(handle: Any) -> bool:
    listings = (nvml.nvmlDeviceGetComputeRunningProcesses, nvml.nvmlDeviceGetGraphicsRunningProcesses)
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    return any(_ask(each, handle) for each in listings) or bool(memory and memory.used > _IDLE_MEMORY_BYTES)


def _compute_profiles(instance: Instance) -> list[Any]:
    shared = nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    infos = (
        _ask(nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo, instance.handle, constant, shared)
        for constant in range(nvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
    )
    return [info for info in infos if info]


def _profile_name(text: str) -> str:
    """From `MIG 1g.10gb`, or `NVIDIA H100 80GB HBM3 MIG 1g.10gb`."""
    return text.rpartition(" ")[2]
