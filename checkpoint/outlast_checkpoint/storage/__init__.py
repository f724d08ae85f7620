"""The storage tier: any fsspec URL, with faster and safer paths for local disks and S3."""

import os
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.core import split_protocol, strip_protocol
from fsspec.registry import known_implementations, registry

from outlast_checkpoint.storage.base import RETRY_FOR_S, Storage
from outlast_checkpoint.storage.local import LocalStorage
from outlast_checkpoint.storage.s3 import S3Storage

__all__ = ["RETRY_FOR_S", "Storage", "Url", "is_process_local", "open_storage", "storage_at"]

Url = str | os.PathLike[str]


def storage_at(url: Url, options: Mapping[str, Any] | None = None, retry_for: float = RETRY_FOR_S) -> Storage:
    """Connects to nothing until it is used."""
    url = os.fspath(url)
    if not url:
        raise ValueError("The checkpoint path is empty")
    protocol = split_protocol(url)[0] or "file"
    options = {**fsspec.config.conf.get(protocol, {}), **(options or {})}
    if protocol in ("file", "local"):
        return LocalStorage(os.path.abspath(strip_protocol(url)), options, retry_for)
    if protocol in ("s3", "s3a"):
        return S3Storage(url.rstrip("/"), options, retry_for)
    fsspec.get_filesystem_class(protocol.partition("::")[0])
    return Storage(url.rstrip("/"), options, retry_for)


def open_storage(url: Url, storage_options: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    """An fsspec filesystem for `url` that caches no listings, and the path on it."""
    return storage_at(url, storage_options).open()


def is_process_local(url: str) -> bool:
    """Whether another process would fail to reach `url`: memory://, or a filesystem registered here."""
    protocol = split_protocol(url)[0]
    installed = known_implementations.get(protocol, {}).get("class", "")
    return protocol == "memory" or (
        protocol in registry and not installed.endswith(registry[protocol].__name__)
    )
