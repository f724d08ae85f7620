"""The ladder: cordon, drain, reset, reboot, replace. Given records and a time, what is done to which node."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from outlast.failures.verdicts import HARDWARE_KINDS
from outlast.health.node_record import Incident, NodeRecord, Sighting
from outlast.health.policy import Policy
from outlast.health.records import SLOW, WRONG_ANSWER, Remedy, Signal

REPAIRS = (Remedy.RESET, Remedy.REBOOT, Remedy.REPLACE)
BREAKER_WINDOW_SECONDS = 300.0
AFTER_FAILURE_SECONDS = 3.0
"""A job's recovery has the machine to itself for so long."""
_HOUR, _DAY, _WEEK = 3600.0, 86400.0, 7 * 86400.0
_SIGHTINGS = 200
_REPEATS = {
    # So many on one device within so long, and what they then ask for.
    "xid 13": (2, _DAY, Remedy.CHECK),
    "xid 31": (2, _DAY, Remedy.CHECK),
    "xid 92": (2, _DAY, Remedy.CHECK),
    "xid 109": (3, _DAY, Remedy.RESET),
    "hardware slowdown": (6, 600.0, Remedy.CORDON),
    "heat": (10, _HOUR, Remedy.CHECK),
    "pcie replays": (3, _HOUR, Remedy.CHECK),
    "port errors": (3, _HOUR, Remedy.CORDON),
    **{f"job: {kind}": (3, _DAY, Remedy.DRAIN) for kind in (*HARDWARE_KINDS, WRONG_ANSWER)},
}
_NOT_THE_NODES = {"preempted", "network", "service_unavailable", "port_in_use", "declared_infrastructure"}


def signal_of_finding(kind: str, evidence: str, *, has_gpus: bool, episode: str = "") -> Signal:
    """A job sees its own failure, not the machine: a script can make a NaN. So it earns only a check."""
    remedy = Remedy.RECORD if kind in _NOT_THE_NODES or kind.startswith("storage") else Remedy.CHECK
    name = f"job: {kind}" if has_gpus or kind == WRONG_ANSWER else f"job on CPUs: {kind}"
    return Signal(name, kind, remedy, evidence[:500], certain=False, episode=episode)


def take(record: NodeRecord, signal: Signal, now: float, *, admitted: bool = True) -> None:
    """Enter a signal in a node's record. `plan` then says what follows."""
    incident = record.incident
    if not (incident and incident.signal.name == signal.name):
        record.log(now, "signal", f"{signal.name}: {signal.evidence}")
    if signal.name in _REPEATS and signal.remedy < Remedy.CORDON:
        if not (signal.episode and any(s.episode == signal.episode for s in record.sightings)):
            _remember(
                record, Sighting(time=now, name=signal.name, device=signal.device, episode=signal.episode)
            )
        count, seconds, remedy = _REPEATS[signal.name]
        same = [
            s for s in record.sightings if (s.name, s.device, s.reached) == (signal.name, signal.device, None)
        ]
        if sum(now - sighting.time <= seconds for sighting in same) >= count:
            signal = replace(signal, remedy=remedy)
    if signal.remedy is Remedy.CHECK:
        record.suspected_at = now
    if signal.remedy < Remedy.CORDON:
        return
    earlier = [
        s.reached for s in record.sightings if s.reached and s.name == signal.name and now - s.time <= _WEEK
    ]
    needs = max([signal.remedy, *(_above(rung, signal) for rung in earlier)])
    if incident is None:
        record.incident = Incident(signal=signal, needs=needs, last_seen=now, rung_at=now, admitted=admitted)
        return
    incident.last_seen, incident.needs = now, max(incident.needs, needs)
    incident.admitted &= admitted
    if (signal.certain, signal.remedy) > (incident.signal.certain, incident.signal.remedy):
        incident.signal = signal


def close(record: NodeRecord, now: float, why: str) -> None:
    if incident := record.incident:
        if incident.rung is Remedy.REPLACE:
            record.sightings = []
        elif incident.rung >= Remedy.CORDON:
            # The repeats that led to it are spent, or the very next one would take the node out again.
            record.sightings = [s for s in record.sightings if s.reached or s.name != incident.signal.name]
            reached = max(incident.rung, incident.needs)
            _remember(record, Sighting(time=now, name=incident.signal.name, reached=reached))
        record.incident = None
        record.log(now, "returned", why)


def climb(record: NodeRecord, rung: Remedy, now: float) -> None:
    incident = record.incident
    assert incident, "only a node with a fault is on the ladder"
    if incident.rung < Remedy.CORDON and incident.admitted:
        record.cordoned_at = now
    incident.rung, incident.rung_at, incident.failed_tests = rung, now, 0
    incident.repair = "running" if rung in REPAIRS else None
    record.log(now, rung.name.lower(), incident.signal.evidence)


def _remember(record: NodeRecord, sighting: Sighting) -> None:
    record.sightings = [*record.sightings[1 - _SIGHTINGS :], sighting]


def _above(rung: Remedy, signal: Signal) -> Remedy:
    highest = Remedy.REPLACE if signal.certain else Remedy.REBOOT
    return min(highest, next((higher for higher in Remedy if higher > rung), highest))


def _repairs(record: NodeRecord, incident: Incident, policy: Policy) -> list[Remedy]:
    """Those that are still open to this incident, mildest first."""
    has_gpus = bool(record.result and record.result.gpus) or incident.signal.kind.startswith("gpu")
    suits = {
        Remedy.RESET: has_gpus and incident.signal.kind not in ("network_fabric", "host_hardware"),
        Remedy.REBOOT: True,
        Remedy.REPLACE: incident.signal.certain,
    }
    return [
        rung
        for rung in REPAIRS
        if rung > incident.rung
        and rung >= incident.needs
        and suits[rung]
        and (policy.command_for(rung) or (policy.kubernetes and rung is Remedy.REPLACE))
    ]


def next_rung(
    record: NodeRecord, now: float, policy: Policy, *, occupied: bool, present: bool
) -> Remedy | None:
    """Where a node should go, were there no other to think of."""
    if (incident := record.incident) is None:
        return None
    if incident.rung < Remedy.CORDON:
        return Remedy.CORDON if incident.admitted else Remedy.DRAIN
    lasted = now - incident.rung_at >= policy.tolerance_of(incident.rung)
    if incident.rung is Remedy.CORDON:
        return Remedy.DRAIN if incident.needs >= Remedy.DRAIN or lasted else None
    if occupied or incident.repair == "running" or (incident.repair is None and not present):
        return None
    repairs = [rung for rung in _repairs(record, incident, policy) if present or rung is Remedy.REPLACE]
    if not repairs:
        return None
    # A repair that is not configured is no reason to hurry to a harsher one.
    called_for = incident.needs > incident.rung and (repairs[0] is incident.needs or policy.kubernetes)
    has_not_helped = lasted and (
        incident.failed_tests > 0 or incident.last_seen > incident.rung_at or not present
    )
    return repairs[0] if called_for or incident.repair == "failed" or has_not_helped else None


def plan(
    records: Sequence[NodeRecord],
    now: float,
    policy: Policy,
    *,
    present: Collection[str],
    occupied: Collection[str],
) -> dict[str, Remedy]:
    """The next rung of each node that may climb now. The sets hold identities."""
    troubled = [(record, record.incident) for record in records if record.incident]
    here = [(record, incident) for record, incident in troubled if record.identity in present]
    out = {record.identity for record, incident in here if incident.rung >= Remedy.CORDON}
    lately_out = out | {
        record.identity
        for record in records
        if record.identity in present
        and record.cordoned_at is not None
        and now - record.cordoned_at < BREAKER_WINDOW_SECONDS
    }
    held = {record.identity for record in records if record.hold}
    draining = sum(incident.rung is Remedy.DRAIN and record.identity in occupied for record, incident in here)
    # A machine that is away for its reboot still counts, until it has had its time.
    repairing = {
        record.identity
        for record, incident in troubled
        if incident.rung in REPAIRS
        and incident.repair != "failed"
        and not incident.failed_tests
        and now - incident.rung_at < policy.tolerance_of(incident.rung)
    }
    most_out = math.ceil(policy.breaker * len(present))
    budget = max(1, math.ceil(policy.budget * len(present)))
    steps = {}
    for record, incident in sorted(troubled, key=lambda pair: (-pair[1].needs, pair[1].rung_at)):
        name, signal = record.identity, incident.signal
        rung = next_rung(record, now, policy, occupied=name in occupied, present=name in present)
        if rung is None:
            continue
        if incident.rung < Remedy.CORDON:
            # A wrong answer always takes a node out, and a node that cannot pass a check is never let in.
            proven = (signal.certain and signal.kind == WRONG_ANSWER) or (
                not incident.admitted and signal.kind != SLOW
            )
            is_last = not set(present) - out - held - {name}
            if not proven and (len(lately_out - {name}) >= most_out or (is_last and not signal.certain)):
                continue
            out.add(name)
            lately_out.add(name)
        elif rung is Remedy.DRAIN and name in occupied:
            if draining >= budget:
                continue
            draining += 1
        elif rung in REPAIRS:
            # So many faults at once are more likely one broken probe. Nothing is destroyed on its word.
            if len(out) > max(1, most_out) or len(repairing - {name}) >= budget:
                continue
            repairing.add(name)
        steps[name] = rung
    return steps


def retest_is_due(
    record: NodeRecord, now: float, policy: Policy, *, occupied: bool, rejoined: bool, wanted: bool
) -> bool:
    """`rejoined`: the node has a raylet that has not been checked. `wanted`: a job is waiting for nodes."""
    if (incident := record.incident) is None or incident.repair == "running":
        return False
    if incident.rung >= Remedy.DRAIN and occupied:
        return False
    if incident.repair == "done" and record.checked_at < incident.repaired_at:
        # A machine that has been told to reboot goes on answering for a while.
        if incident.rung is Remedy.RESET or rejoined:
            return True
        return incident.rung is Remedy.REBOOT and now - incident.repaired_at >= policy.retest_after
    if incident.needs is Remedy.REPLACE or incident.rung is Remedy.REPLACE:
        return False
    if incident.needs > incident.rung and incident.needs in _repairs(record, incident, policy):
        return False
    if rejoined and not incident.signal.certain:
        return True  # A new raylet may have the environment whose lack made the check fail.
    wait = policy.retest_after * 2 ** min(incident.failed_tests, 4)
    is_first_doubt = (
        not incident.signal.certain and incident.needs is incident.signal.remedy and not incident.failed_tests
    )
    if wanted and is_first_doubt:
        wait = min(wait, AFTER_FAILURE_SECONDS)
    return now - max(incident.last_seen, record.checked_at) >= wait
