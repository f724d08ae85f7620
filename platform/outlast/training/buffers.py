"""Forward passes change buffers. Each micro-batch starts from the step's, and micro-batch 0's are kept."""

import torch
from torch import nn

from outlast.training.channel import Channel, Pending
from outlast_checkpoint.tree.objects import is_dtensor


class StepBuffers:
    def __init__(self, modules: list[nn.Module]) -> None:
        # Looked up by name each time, because a forward pass may replace a buffer rather than update it.
        self._places = [
            (module._buffers, name)
            for module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None
            and name not in module._non_persistent_buffers_set
            and not is_dtensor(buffer)
        ]
        self._initial: list[torch.Tensor] = []
        self._kept: list[torch.Tensor] = []

    def begin(self) -> None:
        self._initial = self._kept = self._pack()

    def after_micro_batch(self, first: bool) -> None:
        if first:
            self._kept = self._pack()
        self.reset()

    def reset(self) -> None:
        self._unpack(self._initial)

    def share(self, channel: Channel, owner: int) -> list[Pending]:
        if channel.rank != owner:
            self._kept = [torch.empty_like(flat) for flat in self._initial]
        return [each for flat in self._kept for each in channel.broadcast(flat.view(torch.uint8), owner)]

    def commit(self) -> None:
        self._unpack(self._kept)

    def _groups(self) -> list[list[torch.Tensor]]:
        groups: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
        for buffers, name in self._places:
            buffer = buffers[name]
            if buffer is not None and buffer.numel():
                groups.setdefault((buffer.dtype, buffer.device), []).append(buffer.detach())
        return list(groups.values())

    def _pack(self) -> list[torch.Tensor]:
        return [torch.cat([buffer.reshape(-1) for buffer in group]) for group in self._groups()]

    def _unpack(self, flats: list[torch.Tensor]) -> None:
        for group, flat in zip(self._groups(), flats, strict=True):
            pieces = flat.split([buffer.numel() for buffer in group])
            torch._foreach_copy_(
                group, [piece.view_as(buffer) for piece, buffer in zip(pieces, group, strict=True)]
            )
