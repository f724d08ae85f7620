"""Makes the checks of one node go wrong, for as long as a file says so: `$HEALTH_FAULTS/NODE.FAULT`."""

import os
import signal
import sys
import time
from pathlib import Path


def _file(name):
    return Path(os.environ["HEALTH_FAULTS"], f"{os.environ.get('OUTLAST_NODE_NAME')}.{name}")


def _fires(fault):
    if "OUTLAST_PROBE" not in os.environ or not _file(fault).exists():
        return False
    _file(f"{fault}.fired").touch()
    if _file(fault).read_text() == "once":
        _file(fault).unlink()
    return True


def _break_torch():
    if "torch.distributed" not in sys.modules or hasattr(sys.modules["torch"], "is_broken"):
        return
    torch = sys.modules["torch"]
    torch.is_broken, matmul, all_reduce = True, torch.matmul, torch.distributed.all_reduce

    def broken_matmul(*arguments):
        product = matmul(*arguments)
        if _fires("hang"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if _fires("crash"):
            os.kill(os.getpid(), signal.SIGKILL)
        if _fires("slow"):
            time.sleep(0.05)
        if _fires("wrong"):
            product[3, 5] += 1
        return product

    def broken_all_reduce(tensor, *arguments, **options):
        across_nodes = "gpu_seconds" not in os.environ.get("OUTLAST_PROBE", "")
        if across_nodes and tensor.numel() > 10_000 and _fires("slow_network"):
            time.sleep(0.5)
        if across_nodes and _fires("wrong_network"):
            tensor[7] += 1
        return all_reduce(tensor, *arguments, **options)

    torch.matmul, torch.distributed.all_reduce = broken_matmul, broken_all_reduce


def _open(path, *arguments, real=os.open, **options):
    if str(path) == "/dev/kmsg":
        path = _file("kmsg")
        path.touch()
    return real(path, *arguments, **options)


os.register_at_fork(after_in_child=_break_torch)
os.open = _open
