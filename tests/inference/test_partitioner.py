import random
from itertools import count

import pynvml
import pytest

from outlast.inference.mig import tenancy
from outlast.inference.mig.inventory import MARK_VARIABLE
from outlast.inference.mig.partitioner import arrange
from outlast.inference.mig.planner import plan
from outlast.inference.mig.profiles import models_called
from support.mig import Crash, MigMachine

MIXED = [("2g.20gb", 0), ("1g.10gb", 2), ("1g.10gb+me", 3), ("3g.40gb", 4)]
(H100,) = models_called("H100")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(*models, marks="all"):
        machine = MigMachine(tmp_path / "gpus.json", *models)
        machine.install(pynvml, monkeypatch.setattr)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv(MARK_VARIABLE, marks)
        return machine

    return build


def give(machine, layout, gpu=0):
    return arrange(len(machine.read()["gpus"]), {machine.uuid(gpu): layout}).gpus[gpu]


def test_the_inventory_tells_whole_gpus_from_slices_of_mixed_sizes(machine):
    machine = machine("H100", "H100", "L4", marks="")
    uuids = machine.cut(1, *MIXED)
    machine.use(uuids[1])
    whole, sliced, small = arrange(3, {}).gpus
    assert (whole.is_capable, whole.is_sliced, whole.slices, whole.ray_ids) == (True, False, (), ("0",))
    assert [(each.profile, each.start) for each in sliced.slices] == MIXED
    assert [each.uuid for each in sliced.slices] == uuids
    assert [each.busy for each in sliced.slices] == [False, True, False, False]
    assert sliced.slices[0].memory == 20096 * 2**20
    assert not small.is_capable and machine.read()["changes"] == []


def test_the_tables_agree_with_the_driver_on_shapes(machine):
    machine = machine("H100")
    machine.cut(0)
    told = {(each.name, each.size, each.starts, each.most) for each in arrange(1, {}).gpus[0].profiles}
    assert told == {(each.name, each.size, each.starts, each.most) for each in H100.profiles}


def test_a_pod_uses_the_slices_that_kubernetes_made_without_any_privilege(machine):
    machine = machine("H100")
    uuids = machine.cut(0, ("1g.10gb", 1), ("3g.40gb", 4))
    machine.set(is_root=False)
    (gpu,) = arrange(0, {machine.uuid(0): []}).gpus
    assert {each.uuid: each.profile for each in gpu.slices} == {uuids[0]: "1g.10gb", uuids[1]: "3g.40gb"}
    assert (gpu.is_marked, gpu.ray_ids, gpu.problem) == (False, (), "")


def test_a_node_has_only_the_gpus_and_slices_that_are_visible_to_it(machine, monkeypatch):
    machine = machine("H100", "H100", "H100")
    _, second = machine.cut(0, ("1g.10gb", 0), ("1g.10gb", 1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{second},2")
    shared, own = arrange(2, {}).gpus
    assert [each.uuid for each in shared.slices] == [second] == list(shared.ray_ids)
    assert (shared.is_marked, own.is_marked, own.index) == (False, True, 2)


def test_a_gpu_is_cut_recut_and_given_back(machine):
    machine = machine("H100")
    give(machine, MIXED)
    before = machine.layout(0)
    assert before.keys() == set(MIXED)
    give(machine, [("4g.40gb", 0), ("3g.40gb", 4)])
    assert machine.layout(0).keys() == {("4g.40gb", 0), ("3g.40gb", 4)}
    assert machine.layout(0)["3g.40gb", 4] == before["3g.40gb", 4]
    assert not give(machine, []).is_sliced and machine.read()["gpus"][0]["mode"] == [0, 0]


def test_the_driver_accepts_any_plan_in_place_of_any_other(machine):
    machine, chance = machine("H100"), random.Random(0)
    for layout in chance.sample(plan(chance.choices(H100.profiles, k=40), H100.profiles), 6):
        wanted = [(profile.name, start) for profile, start in layout]
        assert not give(machine, wanted).problem and machine.layout(0).keys() == set(wanted)


def test_only_marked_gpus_are_changed(machine):
    machine = machine("H100", "H100", "H100", marks=" 2 ,")
    machine.cut(0, *MIXED)
    arrange(3, {machine.uuid(0): [], machine.uuid(1): MIXED, machine.uuid(2): MIXED})
    assert machine.layout(0).keys() == machine.layout(2).keys() == set(MIXED) and machine.layout(1) is None


@pytest.mark.parametrize("user", ["a process", "a process in another container", "a worker before CUDA"])
def test_a_slice_in_use_outlives_its_layout(machine, user):
    machine = machine("H100")
    kept, _ = machine.cut(0, ("1g.10gb", 0), ("3g.40gb", 4))
    lock = tenancy.try_to_hold(kept) if user == "a worker before CUDA" else None
    machine.use(kept, users=0 if lock else 1, is_visible=user == "a process")
    gpu = give(machine, [])
    assert machine.layout(0) == {("1g.10gb", 0): kept} and not gpu.problem
    assert gpu.slices[0].busy == (user != "a process in another container")
    assert "in the way" in give(machine, [("7g.80gb", 0)]).problem
    assert machine.layout(0) == {("1g.10gb", 0): kept}

    machine.use(kept, users=0)
    if lock:
        lock.close()
    assert not give(machine, []).is_sliced


def test_a_gpu_in_use_is_left_whole(machine):
    machine = machine("H100")
    machine.set(0, users=1)
    gpu = give(machine, MIXED)
    assert gpu.busy and "using it" in gpu.problem and machine.read()["changes"] == []


def test_a_change_of_mode_that_fails_is_not_left_pending(machine):
    machine = machine("A100")
    machine.set(0, is_monitored=True)
    assert "monitor" in give(machine, [("1g.5gb", 6)]).problem
    machine.reboot()
    assert machine.layout(0) is None


def test_a_refusal_names_its_cause_and_spares_the_other_gpus(machine):
    machine = machine("H100", "H100")
    machine.set(0, is_lost=True)
    lost, other = arrange(2, {machine.uuid(0): MIXED, machine.uuid(1): [("3g.40gb", 2)]}).gpus
    assert "lost" in lost.problem and "no 3g.40gb that starts at 2" in other.problem
    machine.set(is_root=False)
    assert "needs root" in arrange(2, {machine.uuid(1): MIXED}).gpus[1].problem


@pytest.mark.parametrize("before", [None, [("4g.40gb", 0), ("3g.40gb", 4)]])
@pytest.mark.parametrize("afterwards", [MIXED[2:], []])
def test_a_crash_after_any_call_is_made_good_by_the_next_run(machine, before, afterwards):
    for calls in count():
        gpus = machine("H100")
        if before:
            gpus.cut(0, *before)
        gpus.set(crash_after=calls)
        try:
            give(gpus, MIXED[2:])
        except Crash:
            gpus.set(crash_after=None)
        else:
            break
        assert not give(gpus, afterwards).problem
        assert len(gpus.read()["gpus"][0]["instances"]) == len(afterwards)
        assert (gpus.layout(0) or {}).keys() == set(afterwards)
        assert gpus.read()["gpus"][0]["mode"] == [bool(afterwards)] * 2
    assert calls >= 4


def test_slices_have_new_uuids_after_a_reboot(machine):
    machine = machine("H100")
    before = {each.uuid for each in give(machine, MIXED).slices}
    machine.reboot()
    assert arrange(1, {}).gpus[0].slices == ()
    after = {each.uuid for each in give(machine, MIXED).slices}
    assert after == set(machine.layout(0).values()) and not after & before
