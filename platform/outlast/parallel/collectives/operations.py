"""Each collective's checks, what its members must agree on, and its calls to gloo or NCCL."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from outlast.parallel.collectives.order import Signature

Tensors = Tensor | Sequence[Tensor]

_FOLDS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_REDUCTIONS = {getattr(dist.ReduceOp, name): name for name in _FOLDS}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_WHOLE = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_COMPLEX = {torch.complex64, torch.complex128}
_GATHER_BY_BROADCAST_BYTES = 64 << 10
_GATHER_BY_BROADCAST_RANKS = 16


@dataclass
class Operation:
    signature: Signature
    device: torch.device
    launch: Callable[[Any], list[dist.Work]] = field(init=False)
    """Given the group's backend."""
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    """Run last to first, by the first thread to wait."""
    scratch: list[Tensor] = field(default_factory=list)

    def flat(self, given: Tensors, *, read: bool = False, written: bool = False) -> Tensor:
        """One run of memory: the tensor's own if it is that, and otherwise a stand-in."""
        if isinstance(given, Tensor) and given.is_contiguous() and not (given.is_conj() or given.is_neg()):
            # Each call into torch costs tens of microseconds once a transfer has emptied the caches.
            given = given.detach() if given.requires_grad else given
            return given if given.dim() == 1 else given.view(-1)
        parts = [part.detach() for part in ([given] if isinstance(given, Tensor) else given)]
        stand_in = parts[0].new_empty(len(parts), *parts[0].shape)
        self.scratch.append(stand_in)
        if read:
            torch.stack(parts, out=stand_in)
        if written:
            self.afterwards.append(lambda: torch._foreach_copy_(parts, list(stand_in)))
        return stand_in.view(-1)


def all_reduce(tensor: Tensor, op: Any, size: int) -> Operation:
    operation = _begin("all_reduce", tensor)
    data = _as_real(operation.flat(tensor, read=True, written=True))
    options = dist.AllreduceOptions()
    options.reduceOp = _reduction(operation, op, tensor.dtype, data, size)
    operation.launch = lambda backend: [backend.allreduce([data], options)]
    return operation


def broadcast(tensor: Tensor, source: int, members: Sequence[int], rank: int) -> Operation:
    operation = _begin("broadcast", tensor)
    if source not in members:
        raise ValueError(f"src is rank {source!r}, which is not in the group")
    operation.signature["source"] = int(source)
    data = operation.flat(tensor, read=rank == source, written=rank != source)
    data = data if data.dtype in _FLOATS else _as_bytes(data)
    operation.launch = lambda backend: [_broadcast(backend, data, members.index(source))]
    return operation


def all_gather(output: Tensors, tensor: Tensor, size: int) -> Operation:
    operation = _begin("all_gather", tensor)
    _check_whole("output", output, tensor, size)
    whole = _as_bytes(operation.flat(output, written=True))
    part = _as_bytes(operation.flat(tensor, read=True))

    def launch(backend: Any) -> list[dist.Work]:
        if part.is_cuda or len(part) <= _GATHER_BY_BROADCAST_BYTES or size > _GATHER_BY_BROADCAST_RANKS:
            with torch.inference_mode():
                return [backend._allgather_base(whole, part)]
        # Gloo's own goes through a scratch copy of the whole.
        rows = whole.view(size, -1)
        with torch.inference_mode():
            rows[backend.rank()].copy_(part)
        return [_broadcast(backend, row, source) for source, row in enumerate(rows)]

    operation.launch = launch
    return operation


def reduce_scatter(output: Tensor, tensors: Tensors, op: Any, size: int) -> Operation:
    operation = _begin("reduce_scatter", output)
    _check_whole("input", tensors, output, size)
    part = _as_real(operation.flat(output, written=True))
    whole = _as_real(operation.flat(tensors, read=True))
    options = dist.ReduceScatterOptions()
    options.reduceOp = _reduction(operation, op, output.dtype, part, size)
    if part.is_cuda:
        operation.launch = lambda backend: [backend._reduce_scatter_base(part, whole, options)]
        return operation
    # Gloo's own is an all-reduce of a copy, which sends twice as much.
    rows, fold = whole.new_empty(size, len(part)), _FOLDS[operation.signature["reduction"]]

    def add_up() -> None:
        part.copy_(rows[0]) if size == 1 else fold(rows[0], rows[1], out=part)
        for row in rows[2:]:
            fold(part, row, out=part)

    operation.afterwards.append(add_up)
    received, sent = _as_bytes(rows.view(-1)), _as_bytes(whole)
    operation.launch = lambda backend: [backend.alltoall_base(received, sent, [], [])]
    return operation


def all_to_all(
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int] | None,
    input_splits: Sequence[int] | None,
    size: int,
) -> Operation:
    operation = _begin("all_to_all", tensor)
    _check_alike("output", output, tensor)
    if not (tensor.dim() and output.dim()) or output.shape[1:] != tensor.shape[1:]:
        raise ValueError(
            f"output {list(output.shape)} and input {list(tensor.shape)} must have a first dimension, "
            "and be alike in the others"
        )
    splits = _splits("input", tensor, input_splits, size), _splits("output", output, output_splits, size)
    row = tensor.shape[1:]
    operation.signature.update(shape=f"rows of {list(row)}", splits=splits)
    sent = _as_bytes(operation.flat(tensor, read=True))
    received = _as_bytes(operation.flat(output, written=True))
    if abs(sent.data_ptr() - received.data_ptr()) < max(sent.nbytes, received.nbytes):
        operation.scratch.append(sent := sent.clone())  # Or what arrives could overwrite what has yet to go.
    row_bytes = row.numel() * tensor.itemsize
    sent_bytes, received_bytes = ([rows * row_bytes for rows in each] for each in splits)
    operation.launch = lambda backend: [backend.alltoall_base(received, sent, received_bytes, sent_bytes)]
    return operation


def _begin(name: str, tensor: Tensor) -> Operation:
    _check_plain(tensor)
    device = tensor.device
    signature = {"operation": name, "dtype": str(tensor.dtype), "shape": tensor.shape, "device": device.type}
    return Operation(signature, device)


def _check_plain(tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Expected a tensor, not {type(tensor).__name__}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"Expected a plain tensor, not {type(tensor).__name__}. For a DTensor, use to_local()"
        )
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"Expected a dense CPU or CUDA tensor, not {tensor.layout} on {tensor.device}")


def _check_alike(role: str, tensor: Tensor, model: Tensor) -> None:
    _check_plain(tensor)
    if (tensor.dtype, tensor.device) != (model.dtype, model.device):
        raise ValueError(
            f"{role} is {tensor.dtype} on {tensor.device}, but must be {model.dtype} on {model.device}"
        )


def _check_whole(role: str, whole: Tensors, part: Tensor, size: int) -> None:
    pieces: Sequence[Any] = whole if isinstance(whole, list | tuple) else [whole]
    for piece in pieces:
        _check_alike(role, piece, part)
    if isinstance(whole, Tensor):
        fits, found = whole.numel() == size * part.numel(), str(list(whole.shape))
    else:
        shapes = [list(piece.shape) for piece in whole]
        fits, found = shapes == [list(part.shape)] * size, f"a list of {shapes}"
    if not fits:
        raise ValueError(f"{role} must hold {list(part.shape)} for each of {size} ranks, but is {found}")


def _splits(role: str, tensor: Tensor, given: Sequence[int] | None, size: int) -> list[int]:
    total = tensor.shape[0]
    splits = [total // size] * size if given is None else [int(rows) for rows in given]
    if len(splits) != size or sum(splits) != total or min(splits) < 0:
        how = "evenly" if given is None else f"as {splits}"
        raise ValueError(f"The {total} rows of {role} cannot be split {how} among {size} ranks")
    return splits


def _reduction(operation: Operation, op: Any, dtype: torch.dtype, result: Tensor, size: int) -> Any:
    """Refuses here what a backend would refuse only after the other ranks had started."""
    name = _REDUCTIONS.get(getattr(op, "op", op))
    if name is None:
        raise ValueError(f"op must be one of torch.distributed.ReduceOp.{', '.join(_FOLDS)}, not {op!r}")
    if name.startswith("B"):
        is_defined = dtype in _WHOLE and result.is_cpu
    elif dtype in _COMPLEX:
        is_defined = name in ("SUM", "AVG")
    else:
        is_defined = dtype in _FLOATS or (dtype in _WHOLE and name != "AVG")
    if not is_defined:
        raise ValueError(f"{name} cannot reduce {dtype} on {result.device.type}")
    operation.signature["reduction"] = name
    if name == "AVG":
        operation.afterwards.append(lambda: result.div_(size))
    if dtype is torch.bool and name == "SUM":
        return dist.ReduceOp.MAX  # The backends add bytes, and 2 is no boolean.
    return dist.ReduceOp.SUM if name == "AVG" else op


def _broadcast(backend: Any, data: Tensor, source: int) -> dist.Work:
    options = dist.BroadcastOptions()
    options.rootRank = source
    return backend.broadcast([data], options)


def _as_real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _as_bytes(flat: Tensor) -> Tensor:
    """So that every dtype can be moved. A tensor of one element or none is contiguous at any stride."""
    return (flat if flat.numel() > 1 else flat.as_strided(flat.shape, (1,))).view(torch.uint8)
