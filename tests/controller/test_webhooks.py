import time

import pytest

from outlast.health import remediation
from outlast.health.records import Remedy, Signal
from support.hook import Hook
from support.waiting import wait_until

BUG = {"class": "application", "kind": "exception", "message": "KeyError: <!channel>"}


@pytest.fixture
def hook():
    with Hook() as hook:
        yield hook


def deliver(served):
    served.act(served.core.webhooks.send_new)
    wait_until(lambda: not served.core.webhooks.is_busy, "the webhooks")


def test_an_end_is_told_across_a_restart_and_a_503_and_then_no_more(served, hook):
    job = served.submit(webhook=hook.url, env={"KEY": "hunter2"})
    served.supervisor(job.id).report(state="FAILED", failure=BUG)
    served.restart()
    hook.answers.append(503)
    deliver(served)
    served.restart()
    deliver(served)
    first, second = hook.notices
    assert first == second
    assert (first["event"], first["job"]["id"], first["job"]["failure"]["kind"]) == (
        "failed",
        job.id,
        "exception",
    )
    assert "<" not in first["text"] and "hunter2" not in str(first)


def test_a_refusal_shows_in_the_jobs_events_without_the_url(served, hook):
    hook.answers.append(404)
    job = served.submit(webhook=hook.url, workers=9)
    job.cancel()
    deliver(served)
    assert [notice["event"] for notice in hook.notices] == ["finished"]
    assert job.events()[-1].message == "A webhook was not told: it answered 404."


def test_a_quarantine_is_told_once_to_the_operator_and_to_the_jobs_on_the_node(served, hook):
    (served.home.root / "settings.yaml").write_text(f"webhook: {hook.url}/operator\n")
    warden = served.core.warden
    for _ in "ab":
        served.submit(webhook=hook.url)
    for name, node in served.nodes.items():
        served.act(lambda name=name, node=node: warden.meet(node, name))
        warden.records[name].has_met(name)
    signal = Signal(
        name="xid 79", kind="gpu_lost", remedy=Remedy.DRAIN, evidence="Off the bus.", certain=True
    )
    served.act(lambda: remediation.take(warden.records["a"], signal, time.time()))
    served.act()
    deliver(served)
    assert [(each["event"], each["node"]["identity"]) for each in hook.notices] == [("quarantined", "a")] * 2
