"""What encoding and decoding both need to know about live objects."""

import random
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch


class Accessors(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def accessors(value: Any) -> Accessors | None:
    """How to read and write the state of an object that has one."""
    if hasattr(value, "state_dict"):
        return Accessors(value.state_dict, lambda state: value.load_state_dict(state))
    if isinstance(value, torch.Generator | np.random.RandomState):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Accessors(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside DDP and torch.compile, so that a checkpoint fits with or without them."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrap(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else unwrap(compiled)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_dtensor(value: Any) -> bool:
    # Importing DTensor takes a second, and there can be none until someone else has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def is_dense(value: Any) -> TypeGuard[torch.Tensor]:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are simply the bytes at its address."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory, as tied weights are."""
    local = local_part(tensor)
    memory = local.data_ptr() if local.numel() else local.untyped_storage()._cdata
    return memory, tensor.shape, local.stride(), local.dtype, local.device, local.is_conj(), local.is_neg()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype


def bytes_of_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor.resolve_conj()
        .resolve_neg()
        .clone(memory_format=torch.contiguous_format)
        .view(-1)
        .view(torch.uint8)
    )


def bytes_of(array: np.ndarray) -> torch.Tensor:
    """A contiguous array's memory as a tensor, whatever its dtype."""
    return torch.from_numpy(array.reshape(-1).view(np.uint8))
