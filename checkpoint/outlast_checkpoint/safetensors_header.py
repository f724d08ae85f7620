"""The safetensors library writes only whole files from whole tensors, so the header is built here."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch

from outlast_checkpoint.manifest import compact_json
from outlast_checkpoint.tree.objects import dtype_name

ALIGNMENT = 4096

_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}


def build(tensors: Sequence[tuple[str, torch.dtype, Sequence[int]]]) -> tuple[bytes, list[int]]:
    """The header for tensors laid end to end, and each one's offset in the file, followed by its size."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offsets = [0]
    for name, dtype, shape in tensors:
        offsets.append(offsets[-1] + math.prod(shape) * dtype.itemsize)
        code = _CODES.get(dtype_name(dtype))
        # A dtype that the format lacks appears as its bytes. The manifest has the truth.
        stored_shape = list(shape) if code else [*shape, dtype.itemsize]
        table[name] = {"dtype": code or "U8", "shape": stored_shape, "data_offsets": offsets[-2:]}
    text = compact_json(table)
    text += b" " * (-(len(text) + 8) % ALIGNMENT)
    header = struct.pack("<Q", len(text)) + text
    return header, [len(header) + offset for offset in offsets]
