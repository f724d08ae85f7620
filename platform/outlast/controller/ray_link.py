"""Everything that the controller asks of Ray."""

import asyncio
import logging
import secrets
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import httpx
import ray
from ray._private import services, state
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.autoscaler.sdk import request_resources
from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from outlast import contract
from outlast.controller.capacity import Amount
from outlast.controller.demand import MOST_BUNDLES, NodeGroup
from outlast.controller.fleet import AgentAway, RayNode
from outlast.controller.supervision import RayJob
from outlast.inference.mig.inventory import RESOURCE_PREFIX
from outlast.worker.agent import CalledOff, NodeAgent

log = logging.getLogger("outlast.controller")

_HEAD_RESOURCE = "node:__internal_head__"


class AgentCannotStart(Exception):
    pass


class RayLink:
    """Methods that are not coroutines block on Ray's head: call them from a thread."""

    def __init__(self, address: str) -> None:
        ray.init(address, namespace=contract.RAY_NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
        self.address: str = ray.get_runtime_context().gcs_address
        self.own_host: str = ray.util.get_node_ip_address()
        self.dashboard: str | None = None
        self._id = secrets.token_hex(8)
        self._agent_class = ray.remote(NodeAgent)
        self._http = httpx.AsyncClient(
            headers=get_auth_headers_if_auth_enabled({}), timeout=10, trust_env=False
        )

    def head_host(self) -> str:
        heads = (node for node in ray.nodes() if node["Alive"] and _HEAD_RESOURCE in node["Resources"])
        return next((head["NodeManagerAddress"] for head in heads), self.own_host)

    def find_dashboard(self) -> None:
        if address := services.get_webui_url_from_internal_kv():
            self.dashboard = f"http://{address}"

    def nodes(self) -> list[RayNode]:
        available, draining = state.available_resources_per_node(), state.state.get_draining_nodes()
        nodes = []
        for node in ray.nodes():
            id, total = node["NodeID"], _amount(node["Resources"])
            nodes.append(
                RayNode(
                    id=id,
                    name=node["NodeName"],
                    address=node["NodeManagerAddress"],
                    total=total,
                    used=total.plus(_amount(available[id]), -1) if id in available else Amount(),
                    death=None if node["Alive"] else f"Ray reports it dead: {node['DeathReasonMessage']}",
                    draining=id in draining,
                    labels=node["Labels"],
                    retired=node["DeathReason"] == NodeDeathInfo.AUTOSCALER_DRAIN_IDLE,
                    declares_slices=any(name.startswith(RESOURCE_PREFIX) for name in node["Resources"]),
                )
            )
        return nodes

    def node_groups(self) -> list[NodeGroup]:
        """What the autoscaler may start. Empty without one, or with its first version."""
        config = state.state.get_cluster_config()
        return [
            (_amount(dict(group.resources)), group.max_count if group.max_count >= 0 else MOST_BUNDLES)
            for group in (config.node_group_configs if config else ())
        ]

    def slice_supply(self) -> Counter[str]:
        """By profile, how many MIG slices the autoscaler could provide."""
        config, supply = state.state.get_cluster_config(), Counter[str]()
        for group in config.node_group_configs if config else ():
            most = group.max_count if group.max_count >= 0 else MOST_BUNDLES
            for name, count in group.resources.items():
                if name.startswith(RESOURCE_PREFIX):
                    supply[name.removeprefix(RESOURCE_PREFIX)] += int(count) * most
        return supply

    def request_capacity(self, workers: Counter[Amount], slices: Sequence[tuple[Amount, str]] = ()) -> None:
        """It takes the place of the last request, whoever made that."""
        on_slices = [_resources(need) | {RESOURCE_PREFIX + profile: 1} for need, profile in slices]
        request_resources(bundles=[*map(_resources, workers.elements()), *on_slices])

    def agent(self, node: str, host: str) -> Any:
        """The node's agent, started if need be."""
        return self._agent_class.options(
            name=contract.agent_name(node),
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            max_restarts=-1,
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote(host)

    async def heartbeat(self, agent: Any) -> tuple[int, bool, str]:
        """The raylet's pid, whether the node is ready for workers, and the machine's identity."""
        try:
            answer = await agent.heartbeat.remote(self._id)
        except (ray.exceptions.ActorUnavailableError, ray.exceptions.ActorUnschedulableError) as error:
            raise AgentAway from error
        except ray.exceptions.RayError as error:
            raise AgentCannotStart(str(error).strip().splitlines()[-1]) from error
        return answer["raylet_pid"], answer["ready"], answer["identity"]

    async def ask(self, agent: Any, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(agent, method).remote(*arguments)
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) and not isinstance(error.cause, CalledOff):
                log.error("A node's agent failed in %s: %s", method, error)
            raise AgentAway from error

    def end_agent(self, agent: Any) -> None:
        ray.kill(agent)

    async def start_supervisor(self, job: str, name: str, epoch: int, environment: dict[str, str]) -> None:
        """Safe to repeat. Whether it worked shows in `supervisor_state`."""
        request = {
            "submission_id": _submission_id(job, epoch),
            "entrypoint": "exec " + shlex.join([sys.executable, "-m", "outlast.supervisor", job, str(epoch)]),
            "metadata": {"name": name, "outlast_job": job},
            "runtime_env": {"env_vars": environment | {contract.RAY_ADDRESS_VARIABLE: self.address}},
        }
        await self._call("POST", "", request)

    async def stop_supervisor(self, job: str, epoch: int) -> None:
        await self._call("POST", f"{_submission_id(job, epoch)}/stop")

    async def supervisor_state(self, job: str, epoch: int) -> tuple[RayJob, str]:
        """Its state, and a sentence about it."""
        response = await self._call("GET", _submission_id(job, epoch))
        if response is not None and response.status_code == httpx.codes.NOT_FOUND:
            return RayJob.ABSENT, "Ray has no record of it, as after a restart of the cluster."
        if response is None or response.is_error:
            return RayJob.UNREACHABLE, "It is silent, and so is Ray's job API."
        details = response.json()
        ray_job, code = RayJob(details["status"]), details.get("driver_exit_code")
        if ray_job in (RayJob.PENDING, RayJob.RUNNING):
            return ray_job, "It stopped answering."
        if code is not None and code < 0:
            return ray_job, f"It was killed by signal {-code}."
        last_words = "".join((details.get("message") or "").strip().splitlines()[-1:])
        return ray_job, last_words if code is None else f"It exited with code {code}: {last_words}"

    async def _call(self, method: str, path: str, body: object = None) -> httpx.Response | None:
        try:
            response = await self._http.request(method, f"{self.dashboard}/api/jobs/{path}", json=body)
        except httpx.TransportError as error:
            log.warning("Ray's job API at %s does not answer: %r", self.dashboard, error)
            await asyncio.to_thread(self.find_dashboard)
            return None
        if response.is_error and response.status_code != httpx.codes.NOT_FOUND:
            log.warning("Ray's job API answered %d: %s", response.status_code, response.text[-500:])
        return response


def _submission_id(job: str, epoch: int) -> str:
    return f"{job}-{epoch}"


def _resources(amount: Amount) -> dict[str, Any]:
    return {name: value for name, value in zip(("CPU", "GPU", "memory"), amount, strict=True) if value}


def _amount(resources: dict[str, float]) -> Amount:
    return Amount(resources.get("CPU", 0.0), resources.get("GPU", 0.0), resources.get("memory", 0.0))
