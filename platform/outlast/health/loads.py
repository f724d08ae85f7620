"""Work with a known answer for one device, a GPU or the CPU."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from outlast.health.records import WRONG_ANSWER, Check, Figure, Remedy, Status

_PATTERNS = (0, -1, 0x5555555555555555, ~0x5555555555555555)
_CPU_MEMORY_BYTES = 8 * 2**20
_GPU_BLOCK_BYTES = 256 * 2**20


class Stopwatch:
    """Adds up the time inside its `with` blocks, and how much of that this process waited for a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds = self._waited = 0.0

    def __enter__(self) -> None:
        self._finish_work()
        self._waited_before, self._start = seconds_waited(), time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._finish_work()
        self.seconds += time.perf_counter() - self._start
        self._waited += max(0.0, seconds_waited() - self._waited_before)

    def _finish_work(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def rate(self, work: float) -> Figure:
        return Figure(work / self.seconds, min(1.0, self._waited / self.seconds))


def seconds_waited() -> float:
    if not (threads := list(Path("/proc/self/task").glob("*/schedstat"))):
        # A kernel that keeps no such account: any time off the CPU may have been a wait.
        return time.perf_counter() - time.process_time()
    waited = 0
    for thread in threads:
        with suppress(OSError):
            waited += int(thread.read_text().split()[1])
    return waited / 1e9


def wrong(name: str, device: torch.device, message: str) -> Check:
    return Check.failed(name, WRONG_ANSWER, message, Remedy.RESET if device.type == "cuda" else Remedy.DRAIN)


def memory(device: torch.device) -> Check:
    if device.type == "cuda":
        size, count = (
            _GPU_BLOCK_BYTES,
            max(1, int(torch.cuda.mem_get_info(device)[0] * 0.8) // _GPU_BLOCK_BYTES - 2),
        )
    else:
        size, count = _CPU_MEMORY_BYTES // 4, 4
    blocks = [torch.empty(size // 8, dtype=torch.int64, device=device) for _ in range(count)]
    offsets = torch.arange(size // 8, device=device)
    # The last pattern gives each word its own address, which shows two that share a cell.
    writers: list[Callable[[int], torch.Tensor | int]] = [
        *(lambda _, word=word: word for word in _PATTERNS),
        lambda number: offsets + number * len(offsets),
    ]
    for pattern in writers:
        for number, block in enumerate(blocks):
            block[:] = pattern(number)
        if bad := int(sum((block != pattern(number)).sum() for number, block in enumerate(blocks))):
            return wrong("memory", device, f"{bad} words on {device} did not hold what was written.")
    return Check("memory", Status.PASS, f"{size * count / 2**20:,.0f} MiB held {len(writers)} patterns.")


def matmul(device: torch.device, gpu_seconds: float) -> Check:
    """Entries are -1, 0 or 1, so every sum is exact in any order, even in half precision."""
    on_gpu = device.type == "cuda"
    size, dtype, batch, seconds = (
        (4096, torch.float16, 16, gpu_seconds) if on_gpu else (256, torch.float32, 8, 0.04)
    )
    random = np.random.default_rng(0)
    left, right = random.integers(-1, 2, (2, size, size), dtype=np.int8)
    a, b = (torch.from_numpy(matrix).to(device, dtype) for matrix in (left, right))
    answer = torch.matmul(a, b)
    # Integer arithmetic on the host checks it cheaply. No weight is 0, so no entry escapes.
    weights = random.integers(1, 2**16, size)
    expected = (left @ (right @ weights)).astype(np.float64)
    is_right = np.array_equal((answer.cpu().numpy().astype(np.float64) * weights).sum(1), expected)
    watch, count = Stopwatch(device), 0
    while is_right and (watch.seconds < seconds or count < 2 * batch):
        with watch:
            products = [torch.matmul(a, b) for _ in range(batch)]
        count += batch
        is_right = all(torch.equal(product, answer) for product in products)
    if not is_right:
        return wrong("matmul", device, f"A matrix product on {device} came out wrong.")
    rate = watch.rate(2 * size**3 * count / 1e12)
    return Check("matmul", Status.PASS, f"Right, at {rate.value:.3g} TFLOP/s.", {"matmul_tflops": rate})


def transfer(device: torch.device) -> Check:
    if device.type != "cuda":
        return Check("transfer", Status.SKIPPED, "No GPU to copy to.")
    sent = torch.arange(_GPU_BLOCK_BYTES // 8).pin_memory()
    returned, there, watch, trips = torch.zeros_like(sent).pin_memory(), sent.to(device), Stopwatch(device), 8
    with watch:
        for _ in range(trips):
            there.copy_(sent, non_blocking=True)
            returned.copy_(there, non_blocking=True)
    if not torch.equal(sent, returned):
        return wrong("transfer", device, f"Data came back changed from {device}.")
    rate = watch.rate(2 * trips * _GPU_BLOCK_BYTES / 1e9)
    return Check("transfer", Status.PASS, f"Right, at {rate.value:.3g} GB/s.", {"transfer_gbps": rate})
