"""Files under one URL, with retries, and with every failure turned into one of this library's errors."""

import copy
import errno
import io
import posixpath
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, TypeVar

import fsspec
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

from outlast_checkpoint.errors import CheckpointError, StorageDeniedError, StorageUnavailableError

T = TypeVar("T")

RETRY_FOR_S = 30.0
IMPATIENT_RETRY_FOR_S = 1.0
CHUNK_SIZE = 8 << 20


class Trouble(Enum):
    PASSING = auto()
    FULL = auto()
    DENIED = auto()
    MISSING = auto()
    UNKNOWN = auto()


class Storage:
    """Paths are relative to the URL. A missing file is FileNotFoundError."""

    def __init__(self, url: str, options: dict[str, Any], retry_for: float) -> None:
        self.url = url
        self.options = options
        self.retry_for = retry_for
        self._connection: tuple[Any, str] | None = None
        self._has_worked: set[str] = set()

    def open(self) -> tuple[Any, str]:
        return fsspec.url_to_fs(self.url, **{"use_listings_cache": False, **self.options})

    def impatient(self) -> "Storage":
        """The same storage with few retries, for work that can be left undone."""
        twin = copy.copy(self)
        twin.retry_for = min(self.retry_for, IMPATIENT_RETRY_FOR_S)
        return twin

    def disconnect(self) -> None:
        """Have the next call look for credentials again."""
        self._connection = None

    def list(self, folder: str = "") -> dict[str, int]:
        """The names in a folder, and their sizes."""
        return self._attempt("list", folder, lambda: self._list(folder))

    def read(self, path: str) -> bytes:
        return self._attempt("read", path, lambda: self._fs.cat_file(self._full(path)))

    def open_range(self, path: str, offset: int, length: int) -> io.RawIOBase | io.BytesIO:
        """A stream that is at `offset` and good for `length` bytes, if the file has them."""
        return self._attempt("read", path, lambda: self._open_range(path, offset, length))

    def write(self, path: str, data: bytes) -> None:
        """A file that appears whole or not at all, where the filesystem allows."""
        self._attempt("write", path, lambda: self._write(path, data))

    def upload(self, path: str, data: memoryview) -> None:
        self._attempt("write", path, lambda: self._upload(path, data))

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._attempt("delete", path, lambda: self._fs.rm_file(self._full(path)))

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            self._fs.rmdir(self._full(folder))

    @property
    def _fs(self) -> Any:
        return self._connected()[0]

    def _full(self, path: str) -> str:
        root = self._connected()[1]
        return posixpath.join(root, path) if path else root

    def _connected(self) -> tuple[Any, str]:
        connection = self._connection = self._connection or self._connect()
        return connection

    def _connect(self) -> tuple[Any, str]:
        return self.open()

    def _list(self, folder: str) -> dict[str, int]:
        try:
            entries = self._fs.ls(self._full(folder), detail=True)
        except FileNotFoundError:
            return {}
        return {posixpath.basename(entry["name"].rstrip("/")): entry.get("size") or 0 for entry in entries}

    def _open_range(self, path: str, offset: int, length: int) -> io.RawIOBase | io.BytesIO:
        return io.BytesIO(self._fs.cat_file(self._full(path), start=offset, end=offset + length))

    def _write(self, path: str, data: bytes) -> None:
        self._fs.pipe_file(self._full(path), data)

    def _upload(self, path: str, data: memoryview) -> None:
        self._fs.makedirs(posixpath.dirname(self._full(path)), exist_ok=True)
        with self._fs.open(self._full(path), "wb") as file:
            for start in range(0, len(data), CHUNK_SIZE):
                file.write(bytes(data[start : start + CHUNK_SIZE]))

    def _diagnose(self, error: BaseException) -> Trouble:
        if not isinstance(error, OSError):
            return Trouble.UNKNOWN
        if isinstance(error, FileNotFoundError):
            return Trouble.MISSING
        if isinstance(error, PermissionError | NotADirectoryError) or error.errno == errno.EROFS:
            return Trouble.DENIED
        return Trouble.FULL if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else Trouble.PASSING

    def _trouble(self, verb: str, error: BaseException) -> Trouble:
        trouble = self._diagnose(error)
        # Being refused what was allowed before means expired credentials, which are usually renewed.
        return Trouble.PASSING if trouble is Trouble.DENIED and verb in self._has_worked else trouble

    def _before_retry(self, error: BaseException | None) -> None:
        if error is not None and self._diagnose(error) is Trouble.DENIED:
            self.disconnect()

    def _attempt(self, verb: str, path: str, action: Callable[[], T]) -> T:
        retrying = Retrying(
            retry=retry_if_exception(lambda error: self._trouble(verb, error) is Trouble.PASSING),
            wait=wait_random_exponential(multiplier=0.05, max=3),
            stop=stop_after_delay(self.retry_for),
            before_sleep=lambda state: self._before_retry(
                state.outcome.exception() if state.outcome else None
            ),
            reraise=True,
        )
        try:
            result = retrying(action)
        except CheckpointError:
            raise
        except Exception as error:
            self._before_retry(error)
            what = f"Could not {verb} {posixpath.join(self.url, path)}"
            raise self._explain(self._trouble(verb, error), what, error) from error
        self._has_worked.add(verb)
        return result

    def _explain(self, trouble: Trouble, what: str, error: Exception) -> Exception:
        match trouble:
            case Trouble.MISSING:
                return FileNotFoundError(f"{what}: it is missing")
            case Trouble.DENIED:
                return StorageDeniedError(f"{what}: {error}. Check the path, and the right to use it")
            case Trouble.FULL:
                return StorageUnavailableError(f"{what}: {error}. Free some space, or keep fewer checkpoints")
            case Trouble.PASSING:
                return StorageUnavailableError(f"{what} in {self.retry_for:g} s of trying: {error}")
        return CheckpointError(f"{what}: {type(error).__name__}: {error}")
