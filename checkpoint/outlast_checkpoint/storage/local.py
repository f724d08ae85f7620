"""A local or network filesystem, where nothing is durable until it has been synced."""

import io
import os
from contextlib import suppress

from outlast_checkpoint.storage.base import CHUNK_SIZE, Storage, Trouble


class LocalStorage(Storage):
    def _list(self, folder: str) -> dict[str, int]:
        sizes = {}
        with suppress(FileNotFoundError), os.scandir(self._full(folder)) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def _open_range(self, path: str, offset: int, length: int) -> io.RawIOBase:
        file = io.FileIO(self._full(path))
        file.seek(offset)
        return file

    def _write(self, path: str, data: bytes) -> None:
        self._upload(f"{path}.partial", memoryview(data))
        os.rename(self._full(f"{path}.partial"), self._full(path))
        folder = os.path.dirname(self._full(path))
        _sync_folder(folder)
        _sync_folder(os.path.dirname(folder))

    def _upload(self, path: str, data: memoryview) -> None:
        os.makedirs(os.path.dirname(self._full(path)), exist_ok=True)
        with open(self._full(path), "wb") as file:
            for start in range(0, len(data), CHUNK_SIZE):
                file.write(data[start : start + CHUNK_SIZE])
                # Starts the disk on this chunk while the next is copied. Its pages are dirty, so they stay.
                os.posix_fadvise(file.fileno(), start, CHUNK_SIZE, os.POSIX_FADV_DONTNEED)
            file.flush()
            os.fsync(file.fileno())

    def _trouble(self, verb: str, error: BaseException) -> Trouble:
        return self._diagnose(error)  # no credentials to renew


def _sync_folder(path: str) -> None:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
