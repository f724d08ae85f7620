"""Hands a node to Kubernetes' repair controller, and takes it back, with the pod's service account."""

import os
import ssl
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import httpx

CONDITION = "OutlastHealthy"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def in_cluster_client() -> httpx.AsyncClient:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not host:
        raise OSError("the controller does not run in a Kubernetes pod")
    return httpx.AsyncClient(
        base_url=httpx.URL(scheme="https", host=host, port=int(port)),
        headers={"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}"},
        verify=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt"),
        timeout=30,
        trust_env=False,
    )


async def mark(node: str, fault: str | None, now: float) -> str:
    """Cordon the node and set its condition; with no `fault`, undo both. Returns why it failed, if so."""
    stamp = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    condition = {
        "type": CONDITION,
        "status": "False" if fault else "True",
        "reason": "NeedsRepair" if fault else "PreflightPassed",
        "message": fault or "",
        "lastHeartbeatTime": stamp,
        "lastTransitionTime": stamp,
    }
    patches = {
        "": {"spec": {"unschedulable": bool(fault)}},
        "/status": {"status": {"conditions": [condition]}},
    }
    # A strategic merge matches conditions by their type, and so leaves the kubelet's alone.
    headers = {"Content-Type": "application/strategic-merge-patch+json"}
    try:
        async with in_cluster_client() as client:
            for part, patch in patches.items():
                path = f"/api/v1/nodes/{quote(node, safe='')}{part}"
                (await client.patch(path, json=patch, headers=headers)).raise_for_status()
    except (OSError, httpx.HTTPError) as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return ""
