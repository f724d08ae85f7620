"""Tensors that are not DTensors: which each rank saves for itself, and a check that the rest are the same."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from outlast_checkpoint.parts import part_of
from outlast_checkpoint.tree.encoding import Encoder
from outlast_checkpoint.tree.objects import is_dense, local_part

OWN_BUFFER_BYTES = 16 << 20
OWN_OTHER_BYTES = 64 << 10
SAMPLED_FOR_STORAGE, SAMPLED_FOR_MEMORY = 2048, 32
SAMPLES_PER_TENSOR = 32
LEAST_TOLERANCE = 1e-5
"""Replicas on different hardware drift apart by rounding, which is no reason to refuse a save."""

# In a state dict that comes without its module, only their names show that these are buffers.
_STATISTICS = ("running_mean", "running_var")


def own_tensors(encoder: Encoder) -> set[str]:
    """Buffers and small tensors such as counters, which ranks change without telling each other."""
    in_optimizers = tuple(f"{path}/" for path in encoder.optimizers)
    parameters = _addresses(parameter for module in encoder.modules for parameter in module.parameters())
    in_buffers = _addresses(buffer for module in encoder.modules for buffer in module.buffers())
    buffers: list[tuple[int, str]] = []
    others: list[tuple[int, str]] = []
    for name, tensor in encoder.tensors.items():
        is_trained = part_of(tensor) or name.startswith(in_optimizers)
        if is_dense(tensor) and tensor.data_ptr() not in parameters and not is_trained:
            is_buffer = tensor.data_ptr() in in_buffers or name.endswith(_STATISTICS)
            (buffers if is_buffer else others).append((tensor.nbytes, name))
    return {*_smallest(buffers, OWN_BUFFER_BYTES), *_smallest(others, OWN_OTHER_BYTES)}


def _addresses(tensors: Iterable[Any]) -> set[int]:
    return {tensor.data_ptr() for tensor in tensors if is_dense(tensor)}


def _smallest(sized: list[tuple[int, str]], budget: int) -> Iterator[str]:
    for size, name in sorted(sized):
        if (budget := budget - size) < 0:
            return
        yield name


class Samples:
    """A few elements of tensors that all ranks should share. Reading them whole would undo the division."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        replicated: Sequence[tuple[str, str]],
        turn: int,
        durable: bool,
    ) -> None:
        """If too many are `replicated`, successive turns take different ones. Does not wait for a GPU."""
        turns = len(replicated) // (SAMPLED_FOR_STORAGE if durable else SAMPLED_FOR_MEMORY) + 1
        alike: dict[Any, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, label in replicated[turn % turns :: turns]:
            tensor = local_part(tensors[name])
            alike[tensor.dtype, tensor.device][label] = _diagonal(tensor)
        self._groups = [(lines, torch.cat([*lines.values()])) for lines in alike.values()]

    def sums(self) -> dict[str, list[float]]:
        """For each tensor: by how much another rank's sums may differ, and the sums."""
        found: dict[str, list[float]] = {}
        for lines, joined in self._groups:
            counts = [line.numel() for line in lines.values()]
            starts = np.cumsum(counts) - counts
            values = np.nan_to_num(joined.real.double().numpy(force=True)).clip(-1e30, 1e30)
            signs = 1 - (np.arange(len(values)) - starts.repeat(counts)) % 2 * 2
            sizes, signed = np.add.reduceat(abs(values), starts), np.add.reduceat(values * signs, starts)
            rows = np.stack([sizes * _tolerance(joined.dtype), sizes, signed], axis=1)
            found.update(zip(lines, rows.tolist(), strict=True))
        return found


def _diagonal(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements whatever the strides."""
    shape = tensor.shape
    count = min(SAMPLES_PER_TENSOR, max(shape, default=1))
    gaps = max(1, count - 1)
    stride = sum((size - 1) // gaps * step for size, step in zip(shape, tensor.stride(), strict=True))
    line = tensor.as_strided((count,), (stride,))
    return line.view(torch.uint8) if tensor.itemsize == 1 else line  # packed dtypes have no arithmetic


def _tolerance(dtype: torch.dtype) -> float:
    is_rounded = dtype.is_floating_point or dtype.is_complex
    return max(torch.finfo(dtype).eps, LEAST_TOLERANCE) if is_rounded else 1e-12
