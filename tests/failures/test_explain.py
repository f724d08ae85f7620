import re
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.failures import FailureClass, explain, explain_file, verdict_for
from outlast.failures.phrases import kinds_in, read_phrases
from outlast.failures.verdicts import KINDS

PEER_CLOSED = (
    "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer"
)
WATCHDOG = "[rank0]:[E314 ProcessGroupNCCL.cpp:629] [Rank 0] Watchdog caught collective operation timeout\n"
XID_79 = "kernel: NVRM: Xid (PCI:0000:03:00): 79, pid=1, GPU has fallen off the bus.\n"
STEPS = "step 11 loss 2.3\nstep 12 loss 2.2\nstep 13 loss 2.1\n"
CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"


def traceback(last_line, *, prefix="", source="main()", file="/app/train.py"):
    lines = ["Traceback (most recent call last):", f'  File "{file}", line 3, in <module>', f"    {source}"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, last_line])


def torchrun_report(root_exit_code):
    return (
        "W0314 09:26:55.118 4021 api.py:897] Sending process 4101 closing signal SIGTERM\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "Failures:\n[1]:\n  exitcode  : -15 (pid: 4101)\n"
        + "  traceback : Signal 15 (SIGTERM) received by PID 4101\n"
        + f"Root Cause (first observed failure):\n[0]:\n  exitcode  : {root_exit_code} (pid: 4100)\n"
    )


@pytest.mark.parametrize(
    ("exit_code", "kind"),
    [
        *[(-9, "killed"), (137, "killed"), (-15, "preempted"), (143, "preempted"), (-11, "crashed")],
        *[(134, "crashed"), (-1, "signal"), (1, "nonzero_exit"), (255, "nonzero_exit"), (124, "timeout")],
        *[(127, "command_not_found"), (None, "unknown"), (0, "unknown")],
    ],
)
def test_a_log_without_errors_is_judged_by_the_exit_code(exit_code, kind):
    assert explain(STEPS, exit_code).kind == explain("", exit_code).kind == kind


@pytest.mark.parametrize(
    ("last_line", "kind"),
    [
        (
            "google.api_core.exceptions.ServiceUnavailable: 503 GET https://example.com/b: Backend Error",
            "service_unavailable",
        ),
        ("azure.core.exceptions.HttpResponseError: The server is busy.", "storage_transient"),
        (
            "botocore.exceptions.ClientError: An error occurred (SlowDown) when calling PutObject",
            "storage_transient",
        ),
        ("OSError: [Errno 116] Stale file handle: '/mnt/data/0.bin'", "storage_transient"),
        ("urllib.error.HTTPError: HTTP Error 429: Too Many Requests", "service_unavailable"),
        ("urllib.error.HTTPError: HTTP Error 404: Not Found", "missing_file"),
        ("http.client.IncompleteRead: IncompleteRead(10 bytes read)", "network"),
        ("ConnectionError: Server Disconnected", "network"),
        ("socket.gaierror: [Errno -3] Temporary failure in name resolution", "network"),
        (
            "requests.exceptions.SSLError: Max retries exceeded with url: / (certificate verify failed)",
            "bad_config",
        ),
        ("botocore.exceptions.NoCredentialsError: Unable to locate credentials", "credentials"),
        ("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable", "gpu_driver"),
        (
            "RuntimeError: CUDA error: no kernel image is available for execution on the device",
            "incompatible_software",
        ),
        ("RuntimeError: No CUDA GPUs are available", "gpu_unavailable"),
        (
            "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes",
            "host_oom",
        ),
        ("MemoryError", "host_oom"),
        ("OSError: [Errno 122] Disk quota exceeded", "disk_full"),
        (
            "RuntimeError: unable to write to file </torch_41_7>: No space left on device (28)",
            "shared_memory",
        ),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed. ", "killed"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated. ", "preempted"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Segmentation fault. ", "crashed"),
        ("RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly", "child_died"),
        (
            "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL",
            "killed",
        ),
        ("subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGSEGV: 11>.", "crashed"),
        (
            "torch.distributed.elastic.multiprocessing.api.SignalException: Process 4 got signal: 15",
            "preempted",
        ),
        ("torch.distributed.DistNetworkError: Connection reset by peer", "peer_lost"),
        (
            "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients.",
            "collective_timeout",
        ),
        ("torch.distributed.DistNetworkError: failed to listen: address already in use", "port_in_use"),
        ("TimeoutError", "timeout"),
        ("FloatingPointError: Loss is NaN at step 40", "nan_loss"),
        ("ModuleNotFoundError: No module named 'timm'", "missing_module"),
        ("Oops: the vocabulary is empty", "exception"),
    ],
)
def test_kinds_of_exception(last_line, kind):
    assert explain(STEPS + traceback(last_line), 1).kind == kind


@pytest.mark.parametrize(
    ("log", "exit_code", "kind"),
    [
        (
            "slurmstepd: error: *** JOB 6 ON n1 CANCELLED AT 2026-01-01 DUE TO PREEMPTION ***\n",
            1,
            "preempted",
        ),
        (
            "slurmstepd: error: *** JOB 6 ON n1 CANCELLED AT 2026-01-01 DUE TO TIME LIMIT ***\n",
            -15,
            "time_limit",
        ),
        (
            "slurmstepd: error: *** JOB 6 ON n1 CANCELLED AT 2026-01-01 DUE TO NODE FAILURE ***\n",
            -9,
            "node_lost",
        ),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=6.0.\n", 137, "host_oom"),
        ("Memory cgroup out of memory: Killed process 41 (python)\n", -9, "host_oom"),
        ("    Last State: Terminated\n      Reason: OOMKilled\n      Exit Code: 137\n", 137, "host_oom"),
        (
            "submitit WARNING - Caught signal SIGUSR2 on n1: this job is preempted.\nstep 14 loss 2.0\n",
            1,
            "preempted",
        ),
        ("Reason: Evicted\nMessage: The node was low on resource: memory.\n", 137, "preempted"),
        ("Reason: Evicted\nPod ephemeral local storage usage exceeds the total limit\n", 137, "disk_full"),
        ("Reason: Evicted\nWarning: connection reset by peer\n", 137, "preempted"),
        ("NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast memory\n", 1, "gpu_nvlink"),
        (
            "wandb: Network error, entering retry loop.\nCommError: init has timed out after 9 s\n",
            1,
            "network",
        ),
        ("curl: (56) Recv failure\n", 56, "network"),
        ("train.py: error: unrecognized arguments: --lr\n", 2, "bad_config"),
        ("run.sh: line 3:  41 Killed    python train.py\n", 1, "killed"),
        (torchrun_report(-9), 1, "killed"),
        (torchrun_report(-15), 1, "preempted"),
        (torchrun_report(1), 1, "exception"),
    ],
)
def test_what_schedulers_and_launchers_say(log, exit_code, kind):
    assert explain(STEPS + log, exit_code).kind == kind


@pytest.mark.parametrize(
    "log",
    [
        traceback("KeyError: 'Connection reset by peer'"),
        traceback("AssertionError: expected an uncorrectable ECC error"),
        traceback("RuntimeError: bad header", source='raise RuntimeError("GPU has fallen off the bus")'),
        traceback("RuntimeError: bad header", file="/runs/node died/uncorrectable ecc.py"),
        traceback("OSError: cannot identify image file '/data/service unavailable/1.png'"),
        traceback(
            "RuntimeError: bad header", prefix="ERROR 03-14 [core.py:9] ", source="log('connection reset')"
        ),
        "UserWarning: Failed to initialize NVML\n" + traceback("RuntimeError: failed to parse the config"),
        "UserWarning: Failed to initialize NVML\nno such dataset\n",
        "WARNING: 503 Service Unavailable\n" + traceback("RuntimeError: bad header"),
        "ERROR: Connection reset by peer, retrying in 2 s\nno such dataset\n",
        "INFO: the job was preempted earlier\n" + traceback("RuntimeError: bad header"),
        "Health check: no NVLink error, 0 uncorrectable ECC errors\nno such dataset\n",
        XID_79 + traceback("TypeError: forward() takes 2 arguments"),
        traceback("ConnectionResetError: [Errno 104]") + traceback("ZeroDivisionError: division by zero"),
        traceback("ConnectionResetError: [Errno 104]")
        + HANDLING
        + traceback("NameError: name 'log' is not defined"),
        traceback("ConnectionResetError: [Errno 104]") + "Trying again\nno such dataset\n",
        traceback("ConnectionResetError: [Errno 104]") + STEPS + "no such dataset\n",
        "Exception ignored in: <function __del__>\n"
        + traceback("ConnectionResetError: x")
        + "no such dataset\n",
        traceback("KeyError: 'x'") + HANDLING + traceback(PEER_CLOSED),
        traceback("KeyError: 'x'") + STEPS + torchrun_report(1),
    ],
)
def test_alarming_words_do_not_excuse_a_bug(log):
    assert explain(log, 1).failure_class is FailureClass.APPLICATION


@pytest.mark.parametrize(
    "log",
    [
        traceback("ConnectionResetError: x") + CAUSED + traceback("ValueError: no data"),
        traceback("KeyError: 'cached'") + HANDLING + traceback("ConnectionResetError: x"),
        traceback("aiohttp.ClientConnectorError: x")
        + CAUSED
        + traceback("FileNotFoundError: https://example.com/a"),
        "503 Service Unavailable, retrying in 8 s\n" + traceback("RuntimeError: no luck after 5 attempts"),
        "skipped a sample, ValueError: empty\n" + traceback("OSError: [Errno 5] Input/output error"),
        traceback("ImportError: no apex", prefix="[rank0]: ")
        + traceback("ConnectionError: x", prefix="[rank0]: "),
        "Exception in thread plots:\n" + traceback("KeyError: 'x'") + traceback("ConnectionResetError: x"),
        " 5%|#| 5/99 [00:01<00:09]" + traceback("ConnectionResetError: x") + " 5%|#| 5/99 [00:02<00:09]\n",
        "." * 100_000 + "ConnectionResetError: x\n".rjust(30),
        traceback("RuntimeError: CUDA error: an illegal memory access was encountered") + XID_79,
    ],
)
def test_an_outage_is_found_behind_other_errors(log):
    assert explain(log, 1).failure_class is FailureClass.INFRASTRUCTURE


def test_interleaved_ranks_blame_the_one_with_a_cause():
    ranks = [traceback(PEER_CLOSED, prefix="[rank0]: "), traceback("IndexError: too far", prefix="[rank1]: ")]
    mixed = "".join(a + b for a, b in zip(*(log.splitlines(True) for log in ranks), strict=True))
    verdict = explain(mixed + "[rank2]: step 14 loss 2.0\n" + torchrun_report(-6), 1)
    assert (verdict.evidence, verdict.echo) == ("IndexError: too far", False)


def test_only_echoes_are_ambiguous_whatever_the_launcher_then_does():
    verdict = explain(WATCHDOG + "launch.py exits with return code = -15\n" + torchrun_report(-6), 1)
    assert (verdict.failure_class, verdict.kind, verdict.echo) == ("ambiguous", "collective_timeout", True)


def test_a_refusal_from_a_bucket_that_worked_is_transient():
    denied = traceback("PermissionError: Access Denied")
    assert explain(denied, 1).kind == "storage_denied"
    assert explain("saved checkpoint to s3://bucket/100\n" + denied, 1).kind == "storage_transient"


def test_memory_does_not_grow_with_the_log(tmp_path):
    with open(tmp_path / "log", "w") as log:
        log.write(traceback("IndexError: too far", prefix="[rank1]: ") + "x" * 20_000_000 + "\n")
        log.writelines(traceback(PEER_CLOSED, prefix=f"[rank{rank}]: ") for rank in range(2, 3000))
    tracemalloc.start()
    verdict = explain_file(tmp_path / "log", 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert verdict.evidence == "IndexError: too far"
    assert peak < 8_000_000


FRAGMENTS = [*traceback(PEER_CLOSED).splitlines(True), WATCHDOG, XID_79, CAUSED, HANDLING, STEPS, "[rank1]: "]
FRAGMENTS += ["KeyError: 1\n", "retrying\n", "Exception ignored in x\n", "got signal: 15\n", "\r", "\x1b["]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5)), st.none() | st.integers(-70, 300))
def test_any_text_gets_a_verdict(fragments, exit_code):
    verdict = explain("".join(fragments), exit_code)
    assert verdict.evidence and verdict.advice


def test_every_phrase_has_a_known_kind_and_starts_with_a_whole_word():
    for phrase, kind in read_phrases():
        assert kind in KINDS
        assert re.match(r"[a-z0-9_]++(?:$|:\? |[ :/'=>-](?![?*])|\\[b.(\]]|\[[- ]+\])", phrase), phrase
        if re.fullmatch(r"[\w ]+", phrase):
            assert kind in kinds_in(phrase.upper())


def test_the_kinds_that_a_supervisor_observes_have_their_classes():
    observed = {
        "infrastructure": "node_lost worker_lost preempted silent_corruption straggler",
        "ambiguous": "hang frozen replicas_diverged",
        "application": "collective_mismatch nan_loss checkpoint_path_not_shared environment_setup "
        "command_not_found bad_config",
    }
    for failure_class, kinds in observed.items():
        assert {verdict_for(kind, "seen").failure_class for kind in kinds.split()} == {failure_class}


def test_importing_needs_only_the_standard_library():
    code = "import sys; before = set(sys.modules); import outlast.failures; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names == {"outlast"}
