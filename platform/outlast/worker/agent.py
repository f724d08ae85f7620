"""The Ray actor that stands for a node: it answers heartbeats and keeps torch imported for the jobs to come."""

import asyncio
import os

from outlast.launch import NodeTemplate


class NodeAgent:
    def __init__(self) -> None:
        self._template: asyncio.Task[NodeTemplate] | None = None
        self._ready = False

    async def heartbeat(self) -> dict[str, int | bool]:
        if self._warm().done():
            self._ready = True
        return {"raylet_pid": os.getppid(), "ready": self._ready}

    async def template_address(self) -> str:
        return (await asyncio.shield(self._warm())).address

    def _warm(self) -> asyncio.Task[NodeTemplate]:
        if self._template is None or (self._template.done() and not self._template.result().alive):
            self._template = asyncio.create_task(NodeTemplate.start())
        return self._template
