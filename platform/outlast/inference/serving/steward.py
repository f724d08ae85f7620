"""The one actor that manages Ray Serve for all of a cluster's services.

Serve is a single detached instance, and would outlive whoever started it. Supervisors therefore only lease
applications from here. What nobody renews is deleted, and with the last lease go Serve and this actor.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from outlast import contract
from outlast.inference.serving.messages import Application
from outlast.worker.news import LEASE_S

PREFIX = "outlast-"
"""Of the applications that are ours. Others on the same Serve are left alone."""
DEPLOYMENT = "Replica"
MESSAGE_LIMIT = {"RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1)}
"""For both ends of a request. Serve's own is 4 MiB."""

_LOOK_EVERY_S = 2.0
_MOST_AT_ONCE = 100_000
"""The gateway does the limiting."""
_QUIET = {"log_level": "WARNING", "enable_access_log": False}

log = logging.getLogger(__name__)


class Lease(NamedTuple):
    epoch: int
    until: float
    applications: Mapping[str, Application]


def find_or_start() -> Any:
    return (
        ray.remote(Steward)
        .options(
            name="outlast-serve-steward",
            namespace=contract.RAY_NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            resources={"node:__internal_head__": 0.001},
            max_restarts=-1,
            enable_task_events=False,
        )
        .remote()
    )


class Steward:
    def __init__(self) -> None:
        self._leases: dict[str, Lease] = {}
        self._changed = asyncio.Event()
        self._problem = ""
        # After a crash, the supervisors get the time to say again what they want.
        was_restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._wary_until = time.monotonic() + LEASE_S * was_restarted
        self._handle = ray.get_runtime_context().current_actor
        self._task = asyncio.ensure_future(self._run())
        self._has_had_leases = was_restarted

    async def lease(self, job: str, epoch: int, applications: Mapping[str, Application] | None) -> str:
        """Have exactly these for a while, or with None no more. Returns what is wrong with Serve."""
        self._has_had_leases = True
        earlier = self._leases.get(job)
        if earlier is None or epoch >= earlier.epoch:
            self._leases.pop(job, None)
            if applications is not None:
                self._leases[job] = Lease(epoch, time.monotonic() + LEASE_S, applications)
            if earlier is None or applications != earlier.applications:
                self._changed.set()
        return self._problem

    async def _run(self) -> None:
        began = time.monotonic()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _LOOK_EVERY_S)
            self._changed.clear()
            now = time.monotonic()
            self._leases = {job: lease for job, lease in self._leases.items() if now < lease.until}
            wanted = {name: app for each in self._leases.values() for name, app in each.applications.items()}
            may_delete = now >= self._wary_until
            try:
                if self._leases:
                    await asyncio.to_thread(_apply, wanted, may_delete)
                elif may_delete and (self._has_had_leases or now - began > LEASE_S):
                    await asyncio.to_thread(_clear_away)
                    if not self._leases:
                        ray.kill(self._handle)
                self._problem = ""
            except Exception as error:
                log.exception("Ray Serve failed")
                self._problem = f"{type(error).__name__}: {error}"


def _apply(wanted: Mapping[str, Application], may_delete: bool) -> None:
    from ray import serve

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    present = {name for name in serve.status().applications if name.startswith(PREFIX)}
    for name in present - wanted.keys() if may_delete else ():
        serve.delete(name, _blocking=False)
    if targets := [_target(name, wanted[name]) for name in wanted.keys() - present]:
        serve.run_many(
            targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
        )


def _clear_away() -> None:
    from ray import serve

    status = serve.status()
    ours = [name for name in status.applications if name.startswith(PREFIX)]
    # We start Serve without proxies, so one that has any was started by someone else.
    if len(ours) == len(status.applications) and not status.proxies:
        serve.shutdown()
    else:
        for name in ours:
            serve.delete(name, _blocking=False)


def _target(name: str, application: Application) -> Any:
    from ray import serve

    from outlast.inference.serving.replica import Replica

    # Its host holds the resources.
    options = {
        "num_cpus": 0,
        "label_selector": {"ray.io/node-id": application.node},
        "runtime_env": {"env_vars": MESSAGE_LIMIT}
        | ({"pip": list(application.pip)} if application.pip else {}),
    }
    deployment = serve.deployment(
        Replica,
        name=DEPLOYMENT,
        ray_actor_options=options,
        max_ongoing_requests=_MOST_AT_ONCE,
        health_check_period_s=application.health_every_s,
        health_check_timeout_s=application.health_patience_s,
        graceful_shutdown_wait_loop_s=0.05,
        graceful_shutdown_timeout_s=0.1,
        logging_config=_QUIET,
    )
    return serve.RunTarget(deployment.bind(application.host_address), name=name, route_prefix=None)
