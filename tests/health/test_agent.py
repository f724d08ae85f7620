"""The node's agent, whose checks never get as far as a process."""

import asyncio

import pytest

from outlast.health import prober
from outlast.health.records import Depth
from outlast.worker.agent import CalledOff, NodeAgent


@pytest.fixture
def starts(monkeypatch):
    """The environment of each template that was asked for. None of them ever becomes ready."""
    environments = []

    async def start(command, *, env, **_):
        environments.append(env)
        await asyncio.Future()

    async def no_address(agent):
        return None

    monkeypatch.setattr(prober.Template, "start", start)
    monkeypatch.setattr(NodeAgent, "template_address", no_address)
    monkeypatch.setattr(prober, "_START_SECONDS", 0.05)
    return environments


def test_a_check_that_never_starts_fails(starts):
    (check,) = asyncio.run(NodeAgent("127.0.0.1").preflight(0, Depth.FULL, 30))["checks"]
    assert check["status"] == "fail" and "not ready within" in check["message"]


def test_gloo_is_checked_on_the_interface_of_the_nodes_address_unless_one_is_set(starts, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    asyncio.run(NodeAgent("127.0.0.1").preflight(0, Depth.FULL, 30))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    asyncio.run(NodeAgent("127.0.0.1").preflight(0, Depth.FULL, 30))
    assert [env["GLOO_SOCKET_IFNAME"] for env in starts] == ["lo", "ib0"]


def test_a_new_check_ends_one_that_was_given_up_on(starts):
    async def overlap():
        agent = NodeAgent("127.0.0.1")
        return await asyncio.gather(
            *(agent.preflight(0, Depth.FULL, 30) for _ in range(2)), return_exceptions=True
        )

    first, second = asyncio.run(overlap())
    assert isinstance(first, CalledOff) and "checks" in second
