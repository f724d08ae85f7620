"""Hands a node to Kubernetes' repair controller, and takes it back, with the pod's service account."""

import os
import ssl
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

CONDITION = "OutlastHealthy"
_OUR_CORDON = "NeedsRepair"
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
    path = f"/api/v1/nodes/{quote(node, safe='')}"
    # A strategic merge matches conditions by their type, and so leaves the kubelet's alone.
    headers = {"Content-Type": "application/strategic-merge-patch+json"}
    try:
        async with in_cluster_client() as client:
            found = (await client.get(path)).raise_for_status().json()
            for part, patch in _patches(found, fault, now):
                (await client.patch(path + part, json=patch, headers=headers)).raise_for_status()
    except httpx.HTTPStatusError as error:
        with suppress(ValueError, KeyError):
            return str(error.response.json()["message"])
        return f"Kubernetes answered {error.response.status_code} {error.response.reason_phrase}"
    except (OSError, httpx.HTTPError) as error:
        return str(error) or type(error).__name__
    return ""


def _patches(node: dict[str, Any], fault: str | None, now: float) -> list[tuple[str, dict[str, Any]]]:
    """A cordon that somebody else made, as for maintenance, is not ours to lift."""
    conditions = node.get("status", {}).get("conditions", [])
    is_ours = any((each["type"], each.get("reason")) == (CONDITION, _OUR_CORDON) for each in conditions)
    if not fault:
        reason = "PreflightPassed"
    elif is_ours or not node.get("spec", {}).get("unschedulable"):
        reason = _OUR_CORDON
    else:
        reason = "NeedsRepairAlreadyCordoned"
    stamp = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    condition = {
        "type": CONDITION,
        "status": "False" if fault else "True",
        "reason": reason,
        "message": fault or "",
        "lastHeartbeatTime": stamp,
        "lastTransitionTime": stamp,
    }
    record = ("/status", {"status": {"conditions": [condition]}})
    cordon = ("", {"spec": {"unschedulable": bool(fault)}})
    # In these orders, a failure between the two never leaves a cordon of ours that is not on record.
    if fault:
        return [record, cordon]
    return [cordon, record] if is_ours else [record]
