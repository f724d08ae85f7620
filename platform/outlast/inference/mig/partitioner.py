"""`python -m outlast.inference.mig.partitioner '[GPUS, LAYOUTS]'`: applies them, and prints the inventory.

It remembers nothing. Each run compares what the driver has with what is wanted, so the next run finishes
whatever a crash or a reboot has left undone.
"""

import json
import sys
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, replace

import pynvml as nvml

from outlast.health import gpus
from outlast.inference.mig import tenancy
from outlast.inference.mig.driver import Device, Instance, read_gpus
from outlast.inference.mig.inventory import Inventory, Layouts

_ADVICE = {
    nvml.NVML_ERROR_NO_PERMISSION: " Partitioning needs root, or a privileged container.",
    nvml.NVML_ERROR_IN_USE: " Another process, such as a monitor, has the GPU open.",
    nvml.NVML_ERROR_INSUFFICIENT_RESOURCES: " A slice that is still in use lies in the way.",
    nvml.NVML_ERROR_RESET_REQUIRED: " Reset the GPU, or reboot its node.",
}


class Obstacle(Exception):
    pass


def arrange(declared: int | None, layouts: Layouts) -> Inventory:
    """Changes only GPUs that are both marked and in `layouts`. An empty layout makes a GPU whole again."""
    try:
        with gpus.session():
            found, problems = read_gpus(declared), {}
            for gpu in (due := [gpu for gpu in found if gpu.is_marked and gpu.uuid in layouts]):
                try:
                    _reconcile(Device(gpu.index), {(name, start) for name, start in layouts[gpu.uuid]})
                except Obstacle as obstacle:
                    problems[gpu.uuid] = str(obstacle)
                except nvml.NVMLError as error:
                    problems[gpu.uuid] = f"The driver refused: {error}.{_ADVICE.get(error.value, '')}"
            found = read_gpus(declared) if due else found
    except (gpus.NvmlBroken, nvml.NVMLError) as error:
        return Inventory(problem=str(error))
    return Inventory(tuple(replace(gpu, problem=problems.get(gpu.uuid, gpu.problem)) for gpu in found))


def _reconcile(device: Device, wanted: Collection[tuple[str, int]]) -> None:
    is_sliced, will_be_sliced = device.mode() or (False, False)
    if not is_sliced:
        if wanted or will_be_sliced:
            _switch(device, sliced=bool(wanted))
        if not wanted:
            return
    for instance in device.instances():
        if (instance.profile.name, instance.start) not in wanted:
            _destroy_if_idle(device, instance)
    present = {(instance.profile.name, instance.start): instance for instance in device.instances()}
    if not wanted and not present:
        _switch(device, sliced=False)
        return
    offered = {profile.name: profile for profile in device.profiles()}
    usable = {id for id, _ in device.usable_slices()}
    for name, start in sorted(wanted):
        if name not in offered or start not in offered[name].starts:
            raise Obstacle(f"The driver offers no {name} that starts at {start}.")
        instance = present.get((name, start)) or device.create(offered[name], start)
        if instance.id not in usable:
            device.complete(instance)


def _switch(device: Device, *, sliced: bool) -> None:
    if device.has_processes():
        raise Obstacle("A process is using it.")
    try:
        device.set_mode(sliced)
    finally:
        # A change that did not take effect would do so at the next reset, under whoever has the GPU then.
        if (mode := device.mode()) and mode[0] != mode[1]:
            device.set_mode(mode[0])
    if not mode or mode[0] != sliced:
        raise Obstacle("Its MIG mode changes only with a reset, which the driver could not do.")


def _destroy_if_idle(device: Device, instance: Instance) -> None:
    with ExitStack() as locks:
        for id, piece in device.usable_slices():
            if id == instance.id:
                if piece.busy or (lock := tenancy.try_to_hold(piece.uuid)) is None:
                    return
                locks.enter_context(lock)
        try:
            device.destroy(instance)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_IN_USE:
                raise


if __name__ == "__main__":
    print(json.dumps(asdict(arrange(*json.loads(sys.argv[1])))))
