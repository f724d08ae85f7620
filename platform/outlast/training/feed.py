"""Loading micro-batches, ahead of time when there are workers, for a share that can change at any step."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from outlast.training.order import Schedule
from outlast.training.seeding import reseed

Key = tuple[int, int]
"""A step, and a micro-batch's index within it."""
Collate = Callable[[list[Any]], Any]

_CPU = torch.device("cpu")


def count_samples(data: Any) -> int | None:
    """The length of a map-style dataset, or None for a stream."""
    if isinstance(data, DataLoader):
        raise TypeError("Pass the dataset, not a DataLoader: the loop decides which rank loads what")
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset):
        return len(data)
    if callable(data):
        return None
    raise TypeError(
        f"Cannot train on this {type(data).__name__}: an IterableDataset or iterator cannot be rewound or "
        "shared out again after a failure. Pass a dataset with __len__ and __getitem__, or a function "
        "fn(step, micro_index) that returns the same batch whenever it is given the same arguments"
    )


def fetch(dataset: Any, indices: Sequence[int], collate: Collate | None) -> Any:
    in_bulk = getattr(dataset, "__getitems__", None)
    return (collate or default_collate)(
        in_bulk(indices) if in_bulk else [dataset[index] for index in indices]
    )


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    # Tensors, and containers that move themselves, such as a tokenizer's output.
    return _pytree.tree_map(
        lambda leaf: leaf.to(device, non_blocking=True) if hasattr(leaf, "to") else leaf, batch
    )


class MicroBatches(Dataset[Any]):
    def __init__(self, data: Any, schedule: Schedule, collate: Collate | None) -> None:
        self._data, self._schedule, self._collate = data, schedule, collate

    def __getitem__(self, key: Key) -> Any:
        reseed(_CPU, self._schedule.seed, "data", *key)
        if self._schedule.samples is None:
            return self._data(*key)
        return fetch(self._data, self._schedule.indices(*key), self._collate)


class Feed:
    def __init__(self, source: MicroBatches, workers: int, device: torch.device) -> None:
        self._source, self._device = source, device
        self._forecast = _Forecast()
        self._loader: DataLoader[Any] | None = None
        if workers:
            self._loader = DataLoader(
                source,
                batch_size=None,
                sampler=self._forecast,
                collate_fn=_unchanged,
                num_workers=workers,
                persistent_workers=True,
                pin_memory=device.type == "cuda",
                generator=torch.Generator(),
            )
            # Starts the workers now, while a newcomer has nothing else to do.
            self._batches = iter(self._loader)

    def get(self, key: Key, forecast: Callable[[], Iterator[Key]], foreseen: bool = True) -> Any:
        """`forecast` gives `key` and those expected after it. It is asked when the last one proved wrong."""
        if self._loader is None or not foreseen:
            return to_device(self._source[key], self._device)
        requested = self._forecast.requested
        if not requested or requested[0] != key:
            requested.clear()
            self._forecast.keys = forecast()
            self._batches = iter(self._loader)
        requested.popleft()
        return to_device(next(self._batches), self._device)

    def close(self) -> None:
        if self._loader is not None:
            del self._batches
            self._loader = None


class _Forecast:
    """A sampler that remembers what the loader has asked its workers for."""

    def __init__(self) -> None:
        self.keys: Iterator[Key] = iter(())
        self.requested: deque[Key] = deque()

    def __iter__(self) -> Iterator[Key]:
        for key in self.keys:
            self.requested.append(key)
            yield key


def _unchanged(batch: Any) -> Any:
    return batch
