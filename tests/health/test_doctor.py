import json

import pytest

from outlast.health import doctor, drift
from outlast.health.audit import Host, audit
from outlast.health.records import Check, Figure, Preflight, Status
from support.cluster import Cluster

GUEST = {"sys/class/dmi/id/sys_vendor": "QEMU", "sys/class/iommu/smmu3.0x1/uevent": ""}
CMDQV = GUEST | {"sys/bus/acpi/devices/NVDA200C:00/hid": ""}
CPU = "sys/devices/system/cpu/cpu0"
STATES = {f"{CPU}/cpuidle/state{number}/name": name for number, name in enumerate(["POLL", "C1", "C6"])}
SOCKETS = {
    "sys/devices/system/node/node0/cpulist": "0-3",
    "sys/devices/system/node/node1/cpulist": "4-7",
    "sys/bus/pci/devices/0000:1a:00.0/numa_node": 1,
    "proc/self/status": "Cpus_allowed_list:\t0-7\nMems_allowed_list:\t0-1",
}
FAST_PORT = {
    f"sys/class/infiniband/mlx5_0/ports/1/{name}": text
    for name, text in {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "800 Gb/sec (4X XDR)"}.items()
}
TOPOLOGY = {"NCCL_TOPO_FILE": "/opt/topo.xml"}


@pytest.mark.parametrize(
    ("name", "files", "env", "status"),
    [
        ("smmu_cmdqv", {}, {}, "skipped"),
        ("smmu_cmdqv", GUEST, {}, "warn"),
        ("smmu_cmdqv", CMDQV, {}, "pass"),
        ("smmu_cmdqv", CMDQV | {"dev/kmsg": "4,1,0,-;smmu: Falling back to standard SMMU CMDQ"}, {}, "warn"),
        ("cpu_power", {}, {}, "skipped"),
        ("cpu_power", STATES, {}, "pass"),
        ("cpu_power", STATES | {f"{CPU}/cpuidle/state2/disable": 1}, {}, "warn"),
        ("cpu_power", STATES | {"proc/cmdline": "quiet idle=poll"}, {}, "warn"),
        ("cpu_power", STATES | {f"{CPU}/cpufreq/scaling_governor": "powersave"}, {}, "warn"),
        ("numa_binding", {}, {}, "skipped"),
        ("numa_binding", SOCKETS, {}, "pass"),
        ("numa_binding", SOCKETS, {"OUTLAST_NUMA_BINDING": "0"}, "warn"),
        ("numa_binding", SOCKETS | {"sys/bus/pci/devices/0000:1a:00.0/numa_node": -1}, {}, "warn"),
        ("numa_binding", SOCKETS | {"proc/self/status": "Cpus_allowed_list:\t0-3"}, {}, "warn"),
        ("nccl_queue_pairs", {}, {}, "skipped"),
        ("nccl_queue_pairs", FAST_PORT, {}, "warn"),
        ("nccl_queue_pairs", FAST_PORT | {"etc/nccl.conf": "NCCL_IB_QPS_PER_CONNECTION=4"}, {}, "pass"),
        ("nccl_topo_file", {}, {}, "skipped"),
        ("nccl_topo_file", {}, TOPOLOGY, "fail"),
        ("nccl_topo_file", {"opt/topo.xml/mounted as a folder": ""}, TOPOLOGY, "fail"),
        ("nccl_topo_file", {"opt/topo.xml": "<system>"}, TOPOLOGY, "fail"),
        ("nccl_topo_file", {"opt/topo.xml": '<system version="1"/>'}, TOPOLOGY, "pass"),
        ("locked_memory", {}, {}, "skipped"),
        ("locked_memory", FAST_PORT, {}, "warn"),
        ("shared_memory", {}, {}, "warn"),
    ],
)
def test_each_finding_comes_with_its_cost_and_fix(host, name, files, env, status):
    host.write(files)
    checks = audit(Host(host.machine, env, ["0000:1a:00.0"], "aarch64", locked_memory=2**16))
    (check,) = (check for check in checks if check.name == name)
    assert check.status == status
    assert bool(check.cost and check.fix) == (status in ("warn", "fail"))


def node(rate=600.0, hardware="8 x H100", audit=(), **software):
    matmul = Check("matmul", Status.PASS, "", {"matmul_tflops": Figure(rate)})
    return Preflight([matmul], hardware, 8, {"driver": "580"} | software, list(audit))


def test_a_node_that_differs_from_its_peers_is_named():
    unmounted = Check("nccl_topo_file", Status.FAIL, "It cannot be read.")
    fleet = {
        "a": node(),
        "b": node(571),
        "c": node(569, driver="570", NCCL_ALGO="Tree", audit=[unmounted]),
        "d": node(),
        "other": node(100, "8 x T4", driver="535"),
    }
    messages = {check.name: check.message for check in doctor.report(node(), fleet, None)}
    assert messages["fleet_drift"] == "c has NCCL_ALGO Tree, not unset. c has driver 570, not 580."
    assert messages["reference_rate"].startswith("c reaches 9") and "b " not in messages["reference_rate"]
    assert messages["fleet_nccl_topo_file"] == "On c: It cannot be read."


def test_a_recipe_shows_what_a_whole_fleet_has_lost():
    recipe = drift.recipe_of({"a": node(NCCL_TOPO_FILE="/topo.xml")})
    fleet = {"a": node(500), "b": node(500)}
    assert drift.across_fleet(fleet).status == drift.rates(fleet, None).status == "pass"
    assert "b has NCCL_TOPO_FILE unset, not /topo.xml" in drift.against_recipe(fleet, recipe).message
    assert "a reaches 83%" in drift.rates(fleet, recipe).message


def test_the_command_needs_no_cluster_and_names_the_path(tmp_path):
    recipe = tmp_path / "recipe.json"
    with Cluster(nodes=0, env={"NCCL_TOPO_FILE": "/nowhere/topo.xml"}) as cluster:
        assert cluster.run("doctor", "--recipe", recipe, check=False).returncode == 2
        ran = cluster.run("doctor", "--json", "--recipe", recipe, "--save-recipe", check=False)
        assert not cluster.home.exists() and not cluster.processes()
    checks = {check["name"]: check for check in json.loads(ran.stdout)["checks"]}
    assert ran.returncode == 1 and "/nowhere/topo.xml" in checks["nccl_topo_file"]["message"]
    assert [checks[name]["status"] for name in ("nccl_topo_file", "matmul", "recipe")] == [
        "fail",
        "pass",
        "pass",
    ]
    assert json.loads(recipe.read_text())["software"]["NCCL_TOPO_FILE"] == "/nowhere/topo.xml"
