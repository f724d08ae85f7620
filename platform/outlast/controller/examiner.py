"""Has nodes check themselves, alone and together, and confirms what they find."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from outlast.controller import fleet
from outlast.controller.fleet import AgentAway, Node
from outlast.health import isolation, thresholds
from outlast.health.isolation import Group
from outlast.health.policy import Policy
from outlast.health.records import (
    GROUP_CHECK,
    SLOW,
    UNKNOWN,
    WRONG_ANSWER,
    Check,
    Depth,
    Figure,
    Preflight,
    Remedy,
    Seat,
    Signal,
    Status,
    combine,
)
from outlast.health.thresholds import References

AskAgent = Callable[..., Awaitable[Any]]
"""Takes a Ray node's id, a method of `NodeAgent` and its arguments. Raises `AgentAway`."""

_NETWORK = "network_gbps"
_TICK_SECONDS = 0.25
_COMPANY_SECONDS = 2.0
"""How long a node waits for others that are being checked, to be compared and paired with them."""
_CONFIRM_PAUSE_SECONDS = 0.5
_MOST_HELPERS = 3
_PREFLIGHT, _CHECKS = TypeAdapter(Preflight), TypeAdapter(list[Check])


@dataclass
class _Entry:
    node: Node
    result: Preflight
    known: References
    verdict: "asyncio.Future[Check]" = field(default_factory=asyncio.Future)


class Examiner:
    def __init__(
        self,
        ask: AskAgent,
        references: Callable[[Node, Preflight], References],
        idle_peers: Callable[[Preflight], list[tuple[Node, Preflight]]],
        on_helper_verdict: Callable[[Node, Check], None],
    ) -> None:
        self._on_helper_verdict = on_helper_verdict
        self._ask, self._references, self._idle_peers = ask, references, idle_peers
        self._alone: set[str] = set()
        self._entries: list[_Entry] = []
        self._turn = asyncio.Lock()

    async def ask(self, node: Node, method: str, *arguments: Any) -> Any:
        """Gives up when the node is lost."""
        call = asyncio.ensure_future(self._ask(node.ray.id, method, *arguments))
        try:
            while not (await asyncio.wait([call], timeout=_TICK_SECONDS))[0]:
                if fleet.is_lost(node):
                    raise AgentAway
            return call.result()
        finally:
            call.cancel()

    async def examine(self, node: Node, depth: Depth, policy: Policy, *, with_others: bool) -> Preflight:
        """Only a fault that the hardware declares, or a wrong answer, is believed the first time."""
        for attempt in range(1, 4):
            result = await self._run_alone(node, depth, policy)
            node.measured = result
            if with_others and attempt == 1:
                await self._await_company()
            result = thresholds.judge(result, self._references(node, result))
            fault = result.fault
            if fault is None or fault.certain or (attempt == 2 and fault.kind != SLOW):
                break
            await asyncio.sleep(_CONFIRM_PAUSE_SECONDS)
        if depth is Depth.KNOWN_ANSWER:
            return result
        if fault or not with_others or not result.has_all_gpus:
            why_not = "An earlier check failed." if fault else "The node is in use."
            result.checks.append(Check(GROUP_CHECK, Status.SKIPPED, why_not))
        else:
            result.checks.append(
                await self._run_together(_Entry(node, result, self._references(node, result)), policy)
            )
        return result

    async def _run_alone(self, node: Node, depth: Depth, policy: Policy) -> Preflight:
        self._alone.add(node.ray.id)
        try:
            gpus = int(node.ray.total.gpu)
            answer = await self.ask(node, "preflight", gpus, depth, policy.deadline_for(gpus=gpus > 0))
        finally:
            self._alone.discard(node.ray.id)
        result = _PREFLIGHT.validate_python(answer)
        return replace(result, checks=combine(result.checks))

    async def _await_company(self) -> None:
        until = time.monotonic() + _COMPANY_SECONDS
        while self._alone and time.monotonic() < until:
            await asyncio.sleep(0.02)

    async def _run_together(self, entry: _Entry, policy: Policy) -> Check:
        """Whoever gets the turn surveys all the nodes of its hardware that are waiting for one."""
        self._entries.append(entry)
        try:
            await asyncio.sleep(0.05)
            async with self._turn:
                if not entry.verdict.done():
                    batch = [
                        other for other in self._entries if other.result.hardware == entry.result.hardware
                    ]
                    await self._survey([other for other in batch if not other.verdict.done()], policy)
        finally:
            self._entries.remove(entry)
        return entry.verdict.result()

    async def _survey(self, batch: list[_Entry], policy: Policy) -> None:
        helpers = self._idle_peers(batch[0].result)[:_MOST_HELPERS]
        members = {node.ray.id: (node, result) for node, result in helpers}
        members |= {entry.node.ray.id: (entry.node, entry.result) for entry in batch}
        survey = _Survey(self, members, batch[0].known, policy)
        for node, _ in helpers:
            node.helping = True
        try:
            found = await survey.run(list(members))
            verdicts = [survey.verdict(entry.node.ray.id, found) for entry in batch]
            # They may have joined when there was nobody to test them with.
            for node, _ in helpers:
                self._on_helper_verdict(node, survey.verdict(node.ray.id, found))
        except AgentAway:
            # Each has passed alone, and a neighbour's death is no reason to keep it waiting.
            verdicts = [Check(GROUP_CHECK, Status.SKIPPED, "A node was lost during the test.")] * len(batch)
        finally:
            for node, _ in helpers:
                node.helping = False
        for entry, verdict in zip(batch, verdicts, strict=True):
            entry.verdict.set_result(verdict)


class _Survey:
    """Carries out the rounds of `isolation`, and says which groups were slow."""

    def __init__(
        self,
        examiner: Examiner,
        members: dict[str, tuple[Node, Preflight]],
        known: References,
        policy: Policy,
    ) -> None:
        self._ask, self._members, self._pinned = examiner.ask, members, known.pinned.get(_NETWORK)
        has_gpus = any(result.gpus for _, result in members.values())
        self._deadline = policy.deadline_for(gpus=has_gpus)
        self._share = thresholds.passing_share(_NETWORK, gpus=has_gpus)
        # A CPU node's rate depends on the hour, so there only what is measured side by side counts.
        self._peer_rates = [peer[_NETWORK].value for peer in known.peers if has_gpus and _NETWORK in peer]
        self._best_rates: dict[str, float] = {}
        self._passed: dict[Group, Figure] = {}
        self._complaints: dict[str, Signal] = {}

    async def run(self, nodes: list[str]) -> isolation.Diagnosis:
        found = await self._search(nodes)
        # A node that was in every pair that passed may have held them all to its own pace.
        pairs = {frozenset(group) for group in self._passed if len(group) == 2}
        if len(pairs) > 1 and (common := frozenset.intersection(*pairs)):
            await self._round([tuple(sorted(frozenset.union(*pairs) - common)[:2])])
        # The first pairs may all have been slow, with nothing yet to show it.
        if any(self._is_slow(group, rate) for group, rate in self._passed.items()):
            self._passed.clear()
            found = await self._search(nodes)
        return found

    async def _search(self, nodes: list[str]) -> isolation.Diagnosis:
        search = isolation.diagnose(nodes)
        try:
            groups = next(search)
            while True:
                groups = search.send(await self._round(groups))
        except StopIteration as end:
            return end.value

    async def _round(self, groups: Sequence[Group]) -> list[bool]:
        tests = [asyncio.ensure_future(self._test(group)) for group in groups]
        try:
            outcomes = await asyncio.gather(*tests)
        except AgentAway:
            stops = (self._ask(self._members[id][0], "stop_checks") for group in groups for id in group)
            await asyncio.gather(*stops, *tests, return_exceptions=True)
            raise
        for group, outcome in zip(groups, outcomes, strict=True):
            if isinstance(outcome, Figure) and len(group) == 2:
                self._best_rates |= {id: max(outcome.value, self._best_rates.get(id, 0)) for id in group}
        passed = []
        for group, outcome in zip(groups, outcomes, strict=True):
            if isinstance(outcome, Figure) and self._is_slow(group, outcome):
                evidence = (
                    f"all_reduce ran at {outcome.value:.3g} GB/s, under the mark of {self._mark():.3g}."
                )
                outcome = Signal(GROUP_CHECK, SLOW, Remedy.DRAIN, evidence, certain=False)
            if isinstance(outcome, Figure):
                self._passed[group] = outcome
            else:
                self._complaints |= dict.fromkeys(group, outcome)
            passed.append(isinstance(outcome, Figure))
        return passed

    def _mark(self) -> float:
        if self._pinned is not None:
            return self._pinned
        # One rate for each node, because suspects are tested more often than others. The upper quartile,
        # because a slow node also holds down the partner that has met no other.
        rates = sorted([*self._peer_rates, *self._best_rates.values()])
        return self._share * rates[len(rates) * 3 // 4]

    def _is_slow(self, group: Group, rate: Figure) -> bool:
        # Rates are known for pairs. A larger group crosses more switches.
        return rate.is_surely_below(self._mark() / (1 if len(group) == 2 else len(group).bit_length()))

    async def _test(self, group: Group) -> Figure | Signal:
        nodes = [self._members[id] for id in group]
        sizes = [len(result.free_gpus) or 1 for _, result in nodes]
        host, port = await self._ask(nodes[0][0], "reserve_store")
        seats = [
            Seat(host, port, sum(sizes[:n]), sum(sizes), result.free_gpus)
            for n, (_, result) in enumerate(nodes)
        ]
        answers = await asyncio.gather(
            *(
                self._ask(node, "take_seat", seat, self._deadline)
                for (node, _), seat in zip(nodes, seats, strict=True)
            )
        )
        result = Preflight(combine(check for answer in answers for check in _CHECKS.validate_python(answer)))
        return result.fault or result.figures["all_reduce_gbps"]

    def verdict(self, id: str, found: isolation.Diagnosis) -> Check:
        complaint = self._complaints.get(id)
        if complaint and id in found.bad_nodes:
            kind = "network_fabric" if complaint.kind == UNKNOWN else complaint.kind
            message = f"It failed with one good node after another: {complaint.evidence}"
            return Check.failed(GROUP_CHECK, kind, message, certain=kind == WRONG_ANSWER)
        if complaint and id in found.undecided:
            message = f"No two nodes passed together, so none can be blamed: {complaint.evidence}"
            return Check(GROUP_CHECK, Status.WARN, message)
        rates = [rate for group, rate in self._passed.items() if id in group and len(group) == 2]
        if not rates:
            return Check(GROUP_CHECK, Status.SKIPPED, "No idle node has the same hardware.")
        figures = {_NETWORK: max(rates, key=lambda rate: rate.value)}
        ends = [
            self._members[end][0].ray.name for link in found.bad_links if id in link for end in link - {id}
        ]
        if complaint and ends:
            message = f"The link to {', '.join(sorted(ends))} is bad, but neither end: {complaint.evidence}"
            return Check(GROUP_CHECK, Status.WARN, message, figures)
        message = f"Right, at a bus bandwidth of {figures[_NETWORK].value:.3g} GB/s with one other node."
        return Check(GROUP_CHECK, Status.PASS, message, figures)
