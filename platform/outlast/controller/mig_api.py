"""The route about MIG slices."""

from fastapi import APIRouter

from outlast.controller import fleet
from outlast.controller.dependencies import Core
from outlast.inference.mig.inventory import NodeSlices

routes = APIRouter(prefix="/api")


@routes.get("/mig")
async def slices(core: Core) -> list[NodeSlices]:
    """Each node's GPUs and slices, read afresh unless that takes more than a few seconds."""
    await core.wait_for_nodes()
    await core.surveyor.look_again(node for node in core.nodes.values() if not fleet.is_lost(node))
    jobs = {
        uuid: job.run.id
        for job in core.jobs.active.values()
        for uuids in (*job.run.slices.values(), job.run.held_slices)
        for uuid in uuids
    }
    found = []
    for node in sorted(core.nodes.values(), key=lambda node: (len(node.ray.name), node.ray.name)):
        if node.inventory and not fleet.is_lost(node):
            here = (piece.uuid for gpu in node.inventory.gpus for piece in gpu.slices)
            users = {uuid: jobs[uuid] for uuid in here if uuid in jobs}
            found.append(NodeSlices(node.ray.id, node.ray.name, node.inventory, users))
    return found
