"""Tells webhooks what has happened. A notice is committed with its cause, and sent at least once."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

import httpx
from pydantic import BaseModel
from tenacity import AsyncRetrying, retry_if_exception, stop_after_delay, wait_exponential_jitter

from outlast.background import Background
from outlast.controller.messages import JobStatus
from outlast.controller.store import Store
from outlast.records import Event

log = logging.getLogger("outlast.controller")

PATIENCE_SECONDS = 3600.0
_ATTEMPT_SECONDS = 10.0


class QuarantinedNode(BaseModel):
    identity: str
    address: str
    reason: str


class Notice(BaseModel):
    id: str
    """The same each time that this notice is sent."""
    event: Literal["finished", "failed", "quarantined"]
    time: float
    text: str
    """One line for people, which is what a chat service's webhook shows."""
    job: JobStatus | None = None
    node: QuarantinedNode | None = None


def of_job(job: JobStatus, now: float) -> Notice:
    text = f"{job.id} {'was ' * (job.state == 'CANCELLED')}{job.state.lower()}"
    text += f" ({job.failure.kind}): {job.failure.message}" if job.failure else "."
    event: Literal["finished", "failed"] = "failed" if job.state == "FAILED" else "finished"
    return Notice(id=secrets.token_hex(16), event=event, time=now, text=_inert(text), job=job)


def of_node(node: QuarantinedNode, now: float) -> Notice:
    text = f"Node {node.identity} is quarantined: {node.reason}"
    return Notice(id=secrets.token_hex(16), event="quarantined", time=now, text=_inert(text), node=node)


def _inert(text: str) -> str:
    """Chat services read `<!channel>` and `<url|label>` in a script's message as markup."""
    return " ".join(text.split())[:1000].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


class Webhooks:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sending: set[int] = set()
        self._background = Background(lambda error: log.error("A webhook could not be called: %r", error))

    @cached_property
    def _http(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(headers={"Content-Type": "application/json"}, timeout=_ATTEMPT_SECONDS)

    @property
    def is_busy(self) -> bool:
        return bool(self._sending)

    def post(self, notice: Notice, urls: Iterable[str | None]) -> None:
        job, body = notice.job and notice.job.id, notice.model_dump_json()
        with self._store.transaction() as database:
            rows = [(job, url, body) for url in dict.fromkeys(urls) if url]
            database.executemany("INSERT INTO outbox VALUES (NULL, ?, ?, ?)", rows)

    def send_new(self) -> None:
        for (number,) in self._store.query("SELECT number FROM outbox"):
            if number not in self._sending:
                self._sending.add(number)
                self._background.start(self._deliver(number))

    async def _deliver(self, number: int) -> None:
        ((job, url, body),) = self._store.query("SELECT job, url, body FROM outbox WHERE number = ?", number)
        patiently = AsyncRetrying(
            retry=retry_if_exception(_may_pass),
            wait=wait_exponential_jitter(max=60),
            stop=stop_after_delay(PATIENCE_SECONDS),
            reraise=True,
        )
        problem = ""
        try:
            await patiently(self._send, url, body)
        except httpx.HTTPStatusError as error:
            problem = f"it answered {error.response.status_code}"
        except Exception as error:  # Its text may hold the URL, which is often the secret.
            problem = f"it could not be reached ({type(error).__name__})"
        with self._store.transaction() as database:
            database.execute("DELETE FROM outbox WHERE number = ?", (number,))
            if problem:
                message = f"A webhook was not told: {problem}."
                log.warning("%s", message)
                if job:
                    self._store.add_events(
                        job, [Event(time=time.time(), type="webhook_failed", message=message)]
                    )
        self._sending.discard(number)

    async def _send(self, url: str, body: str) -> None:
        # Streamed, so that the answer's body is never read.
        async with asyncio.timeout(_ATTEMPT_SECONDS), self._http.stream("POST", url, content=body) as answer:
            answer.raise_for_status()


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code in (408, 429)
    return isinstance(error, httpx.TransportError | TimeoutError)
