"""The ladder, walked with a clock that the tests hold."""

from dataclasses import replace

import pytest

from outlast.controller import standing
from outlast.controller.standing import Occasion
from outlast.health import kernel_log, remediation
from outlast.health.node_record import NodeRecord
from outlast.health.policy import Policy
from outlast.health.records import Check, Remedy, Signal

REPAIRS = {"reset": "true", "reboot": "true", "replace": "true"}
FLAP = Signal("port flap", "network_fabric", Remedy.CORDON, "flap")
TIMEOUT = Check.failed("matmul", "unknown", "hung", certain=False).fault
WRONG = Check.failed("matmul", "silent_corruption", "wrong").fault


def xid(code):
    return kernel_log.xid_signal(code, "0000:1a:00.0", f"Xid {code}")


class Fleet:
    def __init__(self, count=10, **settings):
        self.records = [NodeRecord(identity=str(number), raylets=["r"]) for number in range(count)]
        self.policy, self.now, self.occupied, self.absent = Policy(**settings), 0.0, set(), set()

    def signal(self, signal, *numbers, **options):
        for number in numbers or [0]:
            remediation.take(self.records[number], signal, self.now, **options)
        return self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        present = {record.identity for record in self.records} - self.absent
        while steps := remediation.plan(
            self.records, self.now, self.policy, present=present, occupied=self.occupied
        ):
            for name, rung in steps.items():
                remediation.climb(self.records[int(name)], rung, self.now)
        return self.rungs()[0]

    def rungs(self):
        return [record.incident.rung.name if record.incident else None for record in self.records]

    def repaired(self, outcome="done"):
        self.records[0].incident.repair, self.records[0].incident.repaired_at = outcome, self.now

    def fails_test(self):
        self.records[0].checked_at = self.now
        self.records[0].incident.failed_tests += 1

    def occasion(self, raylet="r", jobs_wait=False):
        return standing.occasion(
            self.records[0], raylet, self.now, self.policy, occupied="0" in self.occupied, jobs_wait=jobs_wait
        )


def test_a_passing_fault_cordons_and_one_that_lasts_drains():
    fleet = Fleet()
    fleet.occupied.add("0")
    assert fleet.signal(FLAP) == fleet.wait(299) == "CORDON"
    assert fleet.occasion() is None
    assert fleet.wait(1) == "CORDON" and fleet.occasion() is Occasion.RETEST
    assert fleet.signal(FLAP) == "CORDON" and fleet.occasion() is None
    assert fleet.wait(300) == "DRAIN"


def test_nothing_is_reset_rebooted_or_replaced_unless_an_operator_says_how():
    fleet = Fleet()
    fleet.signal(xid(79))
    fleet.fails_test()
    assert fleet.wait(10**7) == "DRAIN"
    assert "Repair needed: reboot" in standing.state(fleet.records[0], "", occupied=False)[1]


def test_a_fault_that_outlasts_each_repair_climbs_the_whole_ladder():
    fleet = Fleet(repair=REPAIRS)
    fleet.occupied.add("0")
    assert fleet.signal(xid(48)) == fleet.wait(10**4) == "DRAIN"
    fleet.occupied.clear()
    assert fleet.wait(0) == "RESET" and fleet.occasion() is None
    fleet.repaired()
    assert fleet.occasion() is Occasion.RETEST
    fleet.fails_test()
    assert (fleet.wait(1499), fleet.wait(1)) == ("RESET", "REBOOT")
    fleet.repaired()
    assert fleet.occasion() is None and fleet.occasion("after the reboot") is Occasion.RETEST
    fleet.absent.add("0")
    assert (fleet.wait(1499), fleet.wait(1)) == ("REBOOT", "REPLACE")


def test_a_repair_that_fails_climbs_at_once_and_one_that_cannot_help_is_skipped():
    fleet = Fleet(repair=REPAIRS)
    assert fleet.signal(xid(48)) == "RESET"
    fleet.repaired("failed")
    assert fleet.wait(0) == "REBOOT"
    assert Fleet(repair=REPAIRS).signal(xid(79)) == "REBOOT"
    assert Fleet(repair={"replace": "true"}).signal(xid(48)) == "DRAIN"


def test_a_fault_that_comes_back_starts_higher_until_a_week_has_passed():
    fleet, rungs = Fleet(repair=REPAIRS), []
    for pause in (3600, 8 * 86400, 3600, 3600, 0):
        rungs.append(fleet.signal(xid(119)))
        remediation.close(fleet.records[0], fleet.now, "")
        fleet.wait(pause)
    assert rungs == ["RESET", "REBOOT", "RESET", "REBOOT", "REPLACE"]


def test_a_machine_is_never_replaced_for_a_timeout():
    fleet = Fleet(repair=REPAIRS)
    fleet.signal(TIMEOUT)
    fleet.fails_test()
    assert fleet.wait(900) == "REBOOT"
    fleet.repaired()
    fleet.fails_test()
    assert fleet.wait(10**7) == "REBOOT"


@pytest.mark.parametrize("code", [13, 31, 43, 45])
def test_application_xids_never_condemn_a_gpu(code):
    fleet = Fleet()
    assert {fleet.signal(xid(code)) for _ in range(50)} == {None}
    assert (fleet.records[0].suspected_at is not None) == (code in (13, 31))


def test_throttling_cordons_only_when_it_keeps_happening():
    fleet, slowdown = Fleet(), Signal("hardware slowdown", "straggler", Remedy.RECORD, "hot")
    assert [(fleet.wait(60), fleet.signal(slowdown))[1] for _ in range(6)] == [None] * 5 + ["CORDON"]


@pytest.mark.parametrize("kind", ["killed", "frozen", "hang", "straggler", "node_lost", "gpu_ecc"])
def test_what_a_job_says_of_a_cpu_node_earns_a_check_after_the_recovery_and_no_more(kind):
    fleet, signal = Fleet(), remediation.signal_of_finding(kind, "", has_gpus=False)
    fleet.wait(60)
    assert {fleet.signal(signal) for _ in range(20)} == {None}
    assert fleet.occasion() is None
    fleet.wait(3)
    assert fleet.occasion() is Occasion.SUSPECTED


@pytest.mark.parametrize(("count", "most"), [(1, 1), (2, 1), (3, 2), (10, 5), (100, 50)])
def test_a_probe_that_condemns_every_node_trips_the_breaker(count, most):
    fleet = Fleet(count)
    fleet.signal(xid(48), *range(count))
    fleet.wait(10**5)
    assert fleet.rungs().count("DRAIN") == most
    if count > 1:
        assert "breaker" in standing.state(fleet.records[-1], "", occupied=False)[1]


def test_the_breaker_counts_nodes_that_came_back_only_a_moment_ago():
    fleet = Fleet(2)
    fleet.signal(FLAP)
    remediation.close(fleet.records[0], fleet.now, "")
    fleet.signal(FLAP, 1)
    assert fleet.rungs() == [None, "RECORD"]
    fleet.wait(300)
    assert fleet.rungs() == [None, "CORDON"]


def test_a_node_that_has_returned_starts_its_count_of_a_jobs_complaints_again():
    fleet, corrupt = Fleet(), remediation.signal_of_finding("silent_corruption", "", has_gpus=False)
    for _ in range(2):
        assert [fleet.signal(corrupt) for _ in range(3)] == [None, None, "DRAIN"]
        remediation.close(fleet.records[0], fleet.now, "")


def test_a_job_that_waits_hastens_the_retest_of_a_first_doubt_only():
    fleet = Fleet()
    fleet.signal(TIMEOUT)
    fleet.wait(3)
    assert (fleet.occasion(), fleet.occasion(jobs_wait=True)) == (None, Occasion.RETEST)
    remediation.close(fleet.records[0], fleet.now, "")
    fleet.signal(TIMEOUT)
    fleet.wait(3)
    assert fleet.occasion(jobs_wait=True) is None


@pytest.mark.parametrize(("signal", "due"), [(TIMEOUT, Occasion.RETEST), (WRONG, None)])
def test_a_new_raylet_is_retested_at_once_unless_the_fault_was_certain(signal, due):
    fleet = Fleet()
    fleet.signal(signal)
    fleet.fails_test()
    assert (fleet.occasion(), fleet.occasion("new")) == (None, due)


def test_the_last_node_stays_on_doubtful_evidence():
    assert Fleet(1).signal(TIMEOUT) == "RECORD"
    assert Fleet(1).signal(replace(TIMEOUT, kind="straggler"), admitted=False) == "RECORD"
    assert Fleet(2).signal(TIMEOUT) == "DRAIN"


@pytest.mark.parametrize(("signal", "admitted"), [(WRONG, True), (TIMEOUT, False)])
def test_the_breaker_lets_no_proven_fault_in_and_has_nothing_destroyed(signal, admitted):
    fleet = Fleet(4, repair=REPAIRS)
    fleet.signal(signal, *range(4), admitted=admitted)
    fleet.fails_test()
    fleet.wait(10**5)
    assert fleet.rungs() == ["DRAIN"] * 4


def test_the_budget_limits_drains_and_repairs_under_way():
    fleet = Fleet(10, repair=REPAIRS)
    fleet.occupied = set("0123")
    fleet.signal(xid(48), 0, 1, 2, 3)
    assert fleet.rungs()[:4] == ["DRAIN", "DRAIN", "CORDON", "CORDON"]
    fleet.occupied.clear()
    fleet.wait(1)
    assert fleet.rungs()[:4] == ["RESET", "RESET", "DRAIN", "DRAIN"]
    remediation.close(fleet.records[0], fleet.now, "")
    fleet.wait(1)
    assert fleet.rungs()[:4] == [None, "RESET", "RESET", "DRAIN"]


def test_only_an_idle_node_repeats_its_tests():
    fleet = Fleet()
    assert (fleet.occasion(), fleet.occasion("new")) == (None, Occasion.JOINED)
    fleet.wait(3600)
    assert fleet.occasion() is Occasion.IDLE
    fleet.wait(86400)
    assert fleet.occasion() is Occasion.STALE
    fleet.occupied.add("0")
    assert fleet.occasion() is None
