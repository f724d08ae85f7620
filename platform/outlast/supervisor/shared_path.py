"""Finding out, before training starts, whether the job's nodes all see the same checkpoint folder."""

import asyncio
import secrets
from pathlib import Path
from typing import Any


class SharedPath:
    def __init__(self, url: str, *, has_run: bool) -> None:
        """`has_run`: an earlier supervisor had workers, so the folder exists wherever they were."""
        self._url, self._has_run = url, has_run
        path = url.removeprefix("file://")
        self._folder = None if "://" in path else Path(path)
        # Beside the run's folder, because scripts take whatever is inside it for a checkpoint.
        self.mark = self._folder and self._folder.with_name(f".{self._folder.name}.{secrets.token_hex(4)}")
        self._marked_from: str | None = None
        self._marking = asyncio.Lock()

    async def check(self, worker: Any, node: str) -> str | None:
        """The first worker leaves a mark, and each later one must see it. Returns what is wrong."""
        if self._url.startswith("memory://"):
            return f"{self._url} exists only inside each process"
        if self._folder is None:
            return None
        async with self._marking:
            if self._marked_from is None:
                if self._has_run and not await worker.sees_mark.remote(self._folder):
                    return (
                        f"this run's folder {self._folder} is not on node {node[:8]}, where it would start "
                        "again from nothing. If the folder was deleted on purpose, submit a new run"
                    )
                await worker.leave_mark.remote(self._folder, self.mark)
                self._marked_from = node
                return None
        if await worker.sees_mark.remote(self.mark):
            return None
        return f"{self._folder} is not the folder that node {self._marked_from[:8]} sees under that name"
