"""From a node's record: whether jobs may use it, and which check it is owed."""

from enum import Enum

from outlast.controller.messages import NodeState
from outlast.health import remediation
from outlast.health.node_record import Incident, NodeRecord
from outlast.health.policy import Policy
from outlast.health.records import GROUP_CHECK, Depth, Preflight, Remedy, Status

BETWEEN_CHECKS_SECONDS = 30.0
"""However many failures there are."""


class Occasion(Enum):
    JOINED = "It has joined"
    STALE = "Its last preflight is old"
    SUSPECTED = "A failure implicates it"
    RETEST = "It has had a fault"
    IDLE = "It is idle"
    ASKED = "It was asked to"


def occasion(
    record: NodeRecord, raylet: str, now: float, policy: Policy, *, occupied: bool, jobs_wait: bool
) -> Occasion | None:
    is_new = raylet not in record.raylets
    if record.incident:
        if remediation.retest_is_due(
            record, now, policy, occupied=occupied, rejoined=is_new, wanted=jobs_wait
        ):
            return Occasion.RETEST
        if record.incident.rung >= Remedy.CORDON:
            return None
    if is_new:
        return Occasion.JOINED
    if record.hold or record.incident:  # Someone may be working on it.
        return None
    since_check = now - record.checked_at
    if not occupied and now - record.passed_at >= policy.stale_after:
        return Occasion.STALE
    if record.suspected_at is not None:
        if occupied and record.checked_at > record.suspected_at:
            return None  # It has been read beside its job. The loads follow once it is empty.
        is_settled = now - record.suspected_at >= remediation.AFTER_FAILURE_SECONDS
        return Occasion.SUSPECTED if is_settled and since_check >= BETWEEN_CHECKS_SECONDS else None
    return Occasion.IDLE if not (occupied or jobs_wait) and since_check >= policy.idle_test_every else None


def may_return(incident: Incident, passed: Preflight, depth: Depth, asked: str | None) -> bool:
    """Whether a check that has passed is enough to end an incident. An operator's `check` ends none."""
    if incident.rung >= Remedy.DRAIN and depth is not Depth.FULL:
        return False
    if asked:
        return asked == "release"
    if incident.rung >= Remedy.DRAIN and not passed.has_all_gpus:
        return False
    # What was seen with other nodes is cleared only with other nodes.
    with_others = any(check.name == GROUP_CHECK and check.status is Status.PASS for check in passed.checks)
    return with_others or incident.signal.name != GROUP_CHECK


def state(record: NodeRecord, checking: str, *, occupied: bool) -> tuple[NodeState, str, bool]:
    """The state, its reason, and whether workers must leave. `checking` is why it takes none just now."""
    incident = record.incident
    rung, fault = (incident.rung, incident.signal.evidence) if incident else (Remedy.RECORD, "")
    held = record.hold_reason if record.hold else ""
    if rung >= Remedy.DRAIN:
        assert incident
        if occupied:
            return NodeState.DRAINING, fault, True
        if incident.repair:
            fault += f" Repair: {rung.name.lower()}, {incident.repair}."
        elif incident.needs > rung:
            fault += f" Repair needed: {incident.needs.name.lower()}."
        return NodeState.QUARANTINED, fault, True
    if record.hold == "drain":
        return NodeState.DRAINING if occupied else NodeState.CORDONED, f"{held} {fault}".strip(), True
    if record.hold or rung is Remedy.CORDON:
        return NodeState.CORDONED, f"{held} {fault}".strip(), False
    if checking:
        return NodeState.CHECKING, checking, False
    if incident:
        return (
            NodeState.HEALTHY,
            f"The breaker keeps it in service, or too few nodes would be left: {fault}",
            False,
        )
    return NodeState.HEALTHY, record.note, False
