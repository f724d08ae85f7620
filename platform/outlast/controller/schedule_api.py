"""The routes about schedules."""

import time

from fastapi import APIRouter

from outlast.controller.dependencies import Core
from outlast.controller.messages import ScheduleStatus, SpecWithCode

routes = APIRouter(prefix="/api/schedules")


@routes.get("")
async def list_schedules(core: Core) -> list[ScheduleStatus]:
    return [schedule.status() for _, schedule in sorted(core.schedules.by_name.items())]


@routes.post("")
async def put_schedule(core: Core, submission: SpecWithCode) -> ScheduleStatus:
    """Run a spec by its `schedule` from now on, in place of any schedule of the same name."""
    spec, root = core.accept(submission)
    return core.schedules.put(spec, time.time(), code=submission.code, checkpoint_root=root).status()


@routes.get("/{name}")
async def schedule_status(core: Core, name: str) -> ScheduleStatus:
    return core.schedules.find(name).status()


@routes.post("/{name}/pause")
async def pause(core: Core, name: str) -> ScheduleStatus:
    core.schedules.pause(schedule := core.schedules.find(name))
    return schedule.status()


@routes.post("/{name}/resume")
async def resume(core: Core, name: str) -> ScheduleStatus:
    core.schedules.resume(schedule := core.schedules.find(name), time.time())
    return schedule.status()


@routes.delete("/{name}", status_code=204)
async def remove(core: Core, name: str) -> None:
    """Runs that it has started go on. Safe to repeat."""
    core.schedules.remove(name)
