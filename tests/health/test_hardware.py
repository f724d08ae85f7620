"""Kernel logs, NVML's answers and sysfs trees of healthy and broken machines."""

import os
import shutil
import subprocess
import sys

import pynvml
import pytest

from outlast.failures.verdicts import KINDS
from outlast.health import bind_to_gpus, inspection, kernel_log, thresholds
from outlast.health.records import Remedy
from outlast.health.sampler import Sampler
from support.hardware import GUEST_T4

XID = "NVRM: Xid (PCI:0000:1a:00): "


@pytest.mark.parametrize(
    ("line", "name", "remedy"),
    [
        ("NVRM: Xid (0000:1a:00): 14, Channel 00000001", "xid 14", "CHECK"),
        (f"[12.5] {XID}79, GPU has fallen off the bus.", "xid 79", "REBOOT"),
        (
            f"Jan  3 02:00:00 host kernel: {XID}43, pid=29, name=pt_main_thread, Ch 00000008",
            "xid 43",
            "RECORD",
        ),
        (f"{XID}13, pid='<unknown>', name=<unknown>, Graphics SM Warp Exception", "xid 13", "RECORD"),
        (f"{XID}45, pid=7, name=python, Ch 00000010", "xid 45", "RECORD"),
        ("NVRM: Xid (PCI:0000:1a:00 GPU-I:01 GPU-CI:00): 48, pid=7, name=x, DBE", "xid 48", "RESET"),
        (f"{XID}94, pid=7, name=x, Contained: SM (0x1)", "xid 94", "CHECK"),
        (
            f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)",
            "xid 154",
            "RESET",
        ),
        (f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot)", "xid 154", "REBOOT"),
        (f"{XID}154, GPU recovery action changed from 0x1 (GPU Reset) to 0x0 (None)", "xid 154", "RECORD"),
        (f"{XID}149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x004505c6 0x00000000)", "xid 149", "RESET"),
        (f"{XID}149, NETIR_LINK_EVT Nonfatal XC0 i0 Link -1 (0x004505c6 0x00000000)", "xid 149", "RECORD"),
        (f"{XID}74, NVLink: error detected on link 4(0x1, 0x0, 0x0)", "xid 74", "RECORD"),
        (f"{XID}74, NVLink: fatal error detected on link 4(0x0, 0x0, 0x10000)", "xid 74", "RESET"),
        ("NVRM: GPU 0000:1a:00.0: GPU has fallen off the bus.", "xid 79", "REBOOT"),
        (
            "NVRM: The NVIDIA GPU 0000:1a:00.0\nNVRM: (PCI ID: 10de:2330) has\nNVRM: fallen off the bus",
            "xid 79",
            "REBOOT",
        ),
        (
            "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress",
            "sxid 12028",
            "RECORD",
        ),
        (
            "nvidia-nvswitch0: SXid (PCI:0000:00:00.0): 20034, Fatal, Link 30 LTSSM Fault Up",
            "sxid 20034",
            "RESET",
        ),
        ("nvidia-nvswitch0: SXid (PCI:0000:00:00.0): 23001, Fatal, Link 30", "sxid 23001", "REBOOT"),
        ("EDAC MC0: 1 UE memory read error on CPU_SrcID#0", "host memory", "DRAIN"),
    ],
)
def test_what_a_kernel_line_asks_for(line, name, remedy):
    signal = kernel_log.parse(line)
    assert (signal.name, signal.remedy.name) == (name, remedy)
    assert signal.kind in KINDS
    assert signal.device == ("0000:1a:00.0" if name.startswith("xid") else "")


@pytest.mark.parametrize(
    "line", ["NVRM: GPU at PCI:0000:9b:00: GPU-509665ad", "EDAC MC0: 1 CE memory read error"]
)
def test_ordinary_kernel_lines_mean_nothing(line):
    assert kernel_log.parse(line) is None


def test_lines_that_a_program_wrote_to_the_kernel_log_are_not_the_kernels(host):
    host.log(f"{XID}79, from a shell", priority=12)
    host.log("from the kernel")
    assert kernel_log.messages_since_boot(host.machine) == ["from the kernel"]


def inspect(host, declared=2):
    return thresholds.judge(inspection.inspect(host.machine, declared), thresholds.References())


def statuses(result):
    return {check.name: check.status for check in result.checks}


def test_healthy_gpus_pass_and_what_is_absent_is_skipped(host, nvml):
    result = inspect(host)
    assert statuses(result) == dict.fromkeys(
        ["gpu_count", "gpu_ecc", "gpu_pcie", "gpu_nvlink", "gpu_clocks"], "pass"
    ) | {"network": "skipped"}
    assert (result.hardware, result.free_gpus) == ("2 x NVIDIA H100 80GB HBM3", ["GPU-0", "GPU-1"])
    assert (result.figures["nvlinks"].value, result.software["driver"]) == (36, "580.65.06")


def test_a_guest_with_half_the_lanes_and_few_answers_is_no_fault(host, nvml):
    nvml.devices = [nvml.device(GUEST_T4, 0)]
    result = inspect(host, 1)
    assert result.fault is None and result.free_gpus == ["GPU-0"]
    assert (statuses(result)["gpu_pcie"], statuses(result)["gpu_nvlink"]) == ("warn", "skipped")


@pytest.mark.parametrize("error", ["UNKNOWN", "NO_DATA", "VGPU_ECC_NOT_SUPPORTED", "DEPRECATED", "NOT_READY"])
def test_a_virtual_gpu_that_declines_questions_and_reserves_gigabytes_is_loaded(host, nvml, error):
    declined = pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{error}"))
    answers = dict.fromkeys(
        ["TotalEccErrors", "RemappedRows", "MarginTemperature", "fields", "links"], declined
    )
    nvml.devices = [nvml.device(answers | {"Name": "GRID A100-40C", "reserved": 4 * 2**30}, 0)]
    result = inspect(host, 1)
    assert (result.fault, result.free_gpus, statuses(result)["gpu_ecc"]) == (None, ["GPU-0"], "skipped")
    assert Sampler(host.machine, ["0"], with_events=False).look(0) == []


def test_a_gpu_that_stops_answering_a_question_is_checked(host, nvml):
    sampler = Sampler(host.machine, ["0"], with_events=False)
    sampler.look(0)
    nvml.devices[0]["TotalEccErrors"] = pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
    assert [signal.remedy for signal in sampler.look(60)] == [Remedy.CHECK]
    assert sampler.look(120) == []


@pytest.mark.parametrize(
    ("answers", "kind", "remedy"),
    [
        ({"lost": pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)}, "gpu_lost", "REBOOT"),
        ({"lost": pynvml.NVMLError(pynvml.NVML_ERROR_RESET_REQUIRED)}, "gpu_lost", "RESET"),
        ({"TotalEccErrors": 2}, "gpu_ecc", "RESET"),
        ({"RemappedRows": (0, 1, 1, 0)}, "gpu_ecc", "RESET"),
        ({"RemappedRows": (0, 9, 0, 1)}, "gpu_ecc", "REPLACE"),
        ({"RetiredPages": [0] * 32}, "gpu_ecc", "REPLACE"),
        ({"sram": 1}, "gpu_ecc", "REPLACE"),
        ({"fields": {230: 2}}, "gpu_driver", "REBOOT"),
        ({"inforom": pynvml.NVMLError(pynvml.NVML_ERROR_CORRUPTED_INFOROM)}, "gpu_driver", "RESET"),
        ({"fabric": 1}, "gpu_nvlink", "CORDON"),
    ],
)
def test_a_broken_gpu_fails(host, nvml, answers, kind, remedy):
    nvml.devices[1] |= answers
    fault = inspect(host).fault
    assert (fault.kind, fault.remedy.name) == (kind, remedy) and "GPU 1" in fault.evidence


def test_a_gpu_that_ray_counts_and_nvml_does_not_is_lost(host, nvml):
    assert inspect(host, 3).fault.kind == "gpu_lost"


def test_gpus_that_torch_cannot_use_leave_a_cpu_node(host, nvml, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", None)
    result = inspect(host)
    assert (result.fault, result.gpus, statuses(result)["gpu_count"]) == (None, 0, "warn")


@pytest.mark.parametrize(
    "answers",
    [{"ComputeRunningProcesses": [object()]}, {"used": 2 * 2**30}, {"MigMode": [1, 1]}, {"UUID": "MIG-0"}],
)
def test_a_gpu_that_is_in_use_or_sliced_is_not_offered_for_loading(host, nvml, answers):
    nvml.devices[0] |= answers
    result = inspect(host)
    assert (result.fault, result.free_gpus) == (None, ["GPU-1"])


def test_with_nvml_broken_the_kernel_log_decides(host, nvml):
    nvml.init_error = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    host.log(f"{XID}43, pid=7, name=python, Ch 00000008")
    clean = inspect(host)
    assert clean.fault is None and "pass" not in statuses(clean).values()
    host.log(f"{XID}79, GPU has fallen off the bus.")
    assert inspect(host).fault.remedy is Remedy.REBOOT
    (host.root / "dev/kmsg").unlink()
    assert inspect(host).fault.certain is False


def test_ports_are_counted_and_an_efa_link_is_not_taken_at_its_word(host):
    host.port("mlx5_0")
    host.port("mlx5_1", up=False)
    host.port("efa_0", up=False, efa=True)
    figures = inspect(host, 0).figures
    assert (figures["rdma_ports"].value, figures["rdma_gigabits"].value) == (1, 400)


def test_the_sampler_judges_changes_and_not_totals(host, nvml):
    def look(now):
        return {(signal.name, signal.remedy.name) for signal in sampler.look(now)}

    host.port("mlx5_0")
    host.port("mlx5_1")
    host.port("uncabled", up=False)
    nvml.devices[0] |= {"PcieReplayCounter": 900, "fields": {52: 40}}
    sampler = Sampler(host.machine, ["0", "1"], with_events=True)
    assert look(0) == look(60) == set()

    host.port("mlx5_0", link_downed=8)
    host.port("mlx5_1", rate="200 Gb/sec (4X HDR)", symbol_error=50)
    nvml.devices[0] |= {"PcieReplayCounter": 950, "fields": {52: 41}}
    nvml.devices[1] |= {"links": 17, "CurrentClocksEventReasons": 0x48}
    assert look(120) == {
        ("port flap", "CORDON"),
        ("port slowed", "CORDON"),
        ("port errors", "RECORD"),
        ("pcie replays", "RECORD"),
        ("nvlink errors", "CORDON"),
        ("nvlink down", "REBOOT"),
        ("hardware slowdown", "RECORD"),
    }

    # These do not wait for the next thorough look.
    shutil.rmtree(host.root / "sys/class/infiniband/mlx5_1")
    nvml.devices[1]["TotalEccErrors"] = 1
    nvml.xids.append(119)
    assert look(121) == {("port down", "CORDON"), ("ecc", "RESET"), ("xid 119", "RESET")}


@pytest.mark.parametrize(
    ("output", "code", "status"),
    [
        ('{"c": [{"tests": [{"name": "Denylist", "results": [{"status": "Pass"}]}]}]}', 0, "pass"),
        ('{"c": [{"tests": [{"name": "Inforom", "results": [{"status": "Fail"}]}]}]}', 226, "fail"),
        ('{"tests": [{"name": "Persistence Mode", "results": [{"status": "Fail"}]}]}', 226, "warn"),
        ("Segmentation fault", 139, "fail"),
        ("Error: Unable to connect to host engine.", 255, "skipped"),
    ],
)
def test_dcgm_is_run_where_it_is_installed(tmp_path, monkeypatch, output, code, status):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert inspection.dcgm_diagnostic().status == "skipped"
    (tmp_path / "dcgmi").write_text(f"#!/bin/sh\necho '{output}'\nexit {code}\n")
    (tmp_path / "dcgmi").chmod(0o755)
    assert inspection.dcgm_diagnostic().status == status


def test_a_process_is_bound_to_the_cores_next_to_its_gpu(host, nvml):
    allowed = os.sched_getaffinity(0)
    host.write({"0000:1a:00.0/numa_node": 1, "0000:1b:00.0/numa_node": -1}, "sys/bus/pci/devices")
    host.write({"sys/devices/system/node/node1/cpulist": f"{max(allowed)},9000-9003"})
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        assert bind_to_gpus(["1"], pid=child.pid, machine=host.machine) == set()
        assert bind_to_gpus(["0"], pid=child.pid, at_least=2, machine=host.machine) == set()
        assert os.sched_getaffinity(child.pid) == allowed
        assert bind_to_gpus(["0"], pid=child.pid, machine=host.machine) == {max(allowed)}
        assert os.sched_getaffinity(child.pid) == {max(allowed)}
        child.communicate(b"\n")
