"""The class that Serve runs. It takes its code, its environment and its device from its host."""

import asyncio
import faulthandler
import fcntl
import mmap
import os
import signal
import socket
import sys
import time
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address
from ray.serve._private import replica as serve_replica

from outlast.failures import capture
from outlast.inference.serving.messages import Answer, Gauge
from outlast.inference.serving.model import Model, without_own_frames
from outlast.launch import channel
from outlast.spec.service import ServiceSpec

_KNOCK_EVERY_S = 0.05


class Replica:
    async def __init__(self, host_address: str) -> None:  # type: ignore[misc]  # Serve awaits it
        listen_only_where_ray_does()
        self._host, (settings, (output, gauge, lifeline)) = await _meet_host(host_address)
        _die_with(lifeline)
        _take_on(settings, output)
        spec, began = ServiceSpec.model_validate_json(settings["service"]), time.monotonic()
        self._model = Model(
            spec, Gauge.from_buffer(mmap.mmap(gauge, 0)), lambda error: self._give_up("request", error)
        )
        try:
            await self._model.load()
        except BaseException as error:
            self._give_up("loading", error)
            await asyncio.Future()  # Were this to raise, Serve would try again.
        batch = spec.batch
        self._answer = self._batcher(batch.size, batch.wait) if batch else self._model.answer
        # Twice what it can work on, so that the next is at hand when one ends.
        at_once = 2 * batch.size if batch else spec.concurrency if self._model.is_async else 2
        channel.send(self._host, {"loaded": [time.monotonic() - began, at_once]})

    def _batcher(self, size: int, wait_s: float) -> Any:
        @serve.batch(max_batch_size=size, batch_wait_timeout_s=wait_s)
        async def answer(numbered: list[tuple[int, Any]]) -> list[Answer]:
            return await self._model.answer_batch(numbered)

        return answer

    async def __call__(self, number: int, content_type: bytes, body: bytes) -> tuple[int, bytes, bytes]:
        """Number 0 only shows that requests get through."""
        if number == 0:
            return 200, b"", b""
        return (await self._model.respond(number, content_type, body, self._answer))[:]

    async def check_health(self) -> None:
        """Never raises: it is for the supervisor, and not for Serve, to decide on another replica."""
        try:
            await self._model.check_health()
        except Exception as error:
            self._give_up("health", error)

    def _give_up(self, how: str, error: BaseException) -> None:
        channel.send(self._host, {"how": how, "exception": capture(without_own_frames(error))})


def listen_only_where_ray_does() -> None:
    """Serve would open each replica's gRPC port on every interface, and has no setting for that."""
    add_port, address = (
        serve_replica.add_port_to_grpc_server,
        build_address(ray.util.get_node_ip_address(), 0),
    )
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


async def _meet_host(address: str) -> tuple[socket.socket, channel.Message]:
    """A host admits one replica. Any that Serve starts after it waits here until Serve removes it."""
    while True:
        host = channel.new_socket()
        is_there = host.connect_ex(channel.socket_name(address)) == 0 and channel.is_same_user(host)
        if is_there and (welcome := await asyncio.to_thread(channel.receive, host)):
            return host, welcome
        host.close()
        await asyncio.sleep(_KNOCK_EVERY_S)


def _die_with(lifeline: int) -> None:
    """The kernel kills this process and its children once the pipe's other end closes, GIL or no GIL."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        return
    os._exit(1)


def _take_on(settings: dict[str, Any], output: int) -> None:
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.stdout = sys.stderr = open(output, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    faulthandler.register(signal.SIGUSR1, output)
    os.environ.update(settings["env"])
    os.chdir(settings["workdir"])
    os.sched_setaffinity(0, settings["cpus"])
    own_paths = filter(None, settings["env"].get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = [settings["workdir"], *map(os.path.abspath, own_paths)]
