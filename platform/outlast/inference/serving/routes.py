"""Serve's handle on one replica."""

import asyncio
import logging
import os
from contextlib import suppress
from typing import Any

from outlast.inference.serving.messages import Answer
from outlast.inference.serving.steward import DEPLOYMENT, MESSAGE_LIMIT

# The router's own thread would cost each request two hand-overs. Serve's proxy does without it too.
os.environ.update(MESSAGE_LIMIT, RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP="0")

from ray import serve

_REACH_PATIENCE_S = 120.0

log = logging.getLogger(__name__)


class Route:
    def __init__(self, application: str) -> None:
        self._application = application
        self._handle: Any = None

    async def reach(self) -> bool:
        """Waits until Serve routes to the replica."""
        try:
            handle = await asyncio.to_thread(serve.get_deployment_handle, DEPLOYMENT, self._application)
            # By reference, a large body would pass through Ray's object store.
            self._handle = handle.options(_by_reference=False)
            return await asyncio.wait_for(self.send(0, b"", b""), _REACH_PATIENCE_S) is not None
        except Exception:
            log.exception("%s cannot be reached", self._application)
            return False

    async def send(self, number: int, content_type: bytes, body: bytes) -> Answer | None:
        try:
            return Answer(*await self._handle.remote(number, content_type, body))
        except Exception as error:
            log.warning("A request to %s got no answer: %r", self._application, error)
            return None

    async def close(self) -> None:
        if self._handle:
            with suppress(Exception):
                await self._handle.shutdown_async()
