"""S3 through s3fs, whose own uploads either go one part at a time or copy half a gigabyte at once."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import fsspec

from outlast_checkpoint.errors import StorageDeniedError
from outlast_checkpoint.storage.base import CHUNK_SIZE, Storage, Trouble

PARTS_AT_ONCE = 10
MAX_PARTS = 10_000

_CLIENT_SETTINGS = {
    "max_pool_connections": 32,
    # Shards carry their own checksums. Hashing each byte twice more would halve the upload's speed.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "s3": {"payload_signing_enabled": False},
}
_PASSING_CODES = {"RequestTimeout", "OperationAborted", "IncompleteBody", "InternalError", "SlowDown"}


class _Body(io.RawIOBase):
    """A part as a file. botocore takes no memoryview, and bytes would be a copy of each part in flight."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        chunk = bytes(self._data[self._position :][: size if size >= 0 else None])
        self._position += len(chunk)
        return chunk


class S3Storage(Storage):
    def open(self, **settings: Any) -> tuple[Any, str]:
        config = {**_CLIENT_SETTINGS, **settings, **self.options.get("config_kwargs", {})}
        options = {**self.options, "config_kwargs": config}
        return fsspec.url_to_fs(
            self.url, **options | {"use_listings_cache": False, "skip_instance_cache": True}
        )

    def read(self, path: str) -> bytes:
        # One request: s3fs would first ask for the size.
        return self._attempt("read", path, lambda: self._fs.cat_file(self._full(path), max_concurrency=1))

    def upload(self, path: str, data: memoryview) -> None:
        part_size = max(CHUNK_SIZE, -(-len(data) // MAX_PARTS))
        if len(data) <= part_size:
            self.write(path, bytes(data))
            return

        def call(method: str, **arguments: Any) -> Any:
            return self._attempt("write", path, lambda: self._call(method, path, **arguments))

        def send(number: int) -> dict[str, Any]:
            part = data[(number - 1) * part_size : number * part_size]
            reply = self._attempt(
                "write",
                path,
                lambda: self._call("upload_part", path, UploadId=upload, PartNumber=number, Body=_Body(part)),
            )
            return {"PartNumber": number, "ETag": reply["ETag"]}

        upload = call("create_multipart_upload")["UploadId"]
        try:
            with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
                parts = list(pool.map(send, range(1, -(-len(data) // part_size) + 1)))
            # A retry after a lost reply finds the upload gone. The commit checks that the shard is there.
            with suppress(FileNotFoundError):
                call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
        except Exception:
            with suppress(Exception):
                self._call("abort_multipart_upload", path, UploadId=upload)
            raise

    def remove_if_empty(self, folder: str) -> None:
        """S3 has no folders."""

    def _connect(self) -> tuple[Any, str]:
        # Retries are made in one place, so that `retry_for` means what it says.
        fs, root = self.open(retries={"total_max_attempts": 1})
        fs.retries = 1
        return fs, root

    def _call(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, key, _ = self._fs.split_path(self._full(path))
        return self._fs.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def _list(self, folder: str) -> dict[str, int]:
        # s3fs's listing cannot tell a missing bucket from an empty folder.
        bucket, key, _ = self._fs.split_path(self._full(folder))
        prefix = f"{key}/" if key else ""
        sizes: dict[str, int] = {}
        page_after: dict[str, str] = {}
        while True:
            page = self._fs.call_s3(
                "list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **page_after
            )
            sizes |= {item["Prefix"][len(prefix) : -1]: 0 for item in page.get("CommonPrefixes", ())}
            sizes |= {item["Key"][len(prefix) :]: item["Size"] for item in page.get("Contents", ())}
            if not page.get("IsTruncated"):
                return sizes
            page_after = {"ContinuationToken": page["NextContinuationToken"]}

    def _open_range(self, path: str, offset: int, length: int) -> io.RawIOBase | io.BytesIO:
        try:
            return super()._open_range(path, offset, length)
        except OSError as error:
            if _reply(error)[0] != 416:  # the file ends before `offset`
                raise
            return io.BytesIO()

    def _diagnose(self, error: BaseException) -> Trouble:
        from aiohttp import ClientError
        from botocore import exceptions, parsers

        status, code = _reply(error)
        if status == 507:
            return Trouble.FULL
        if status == 429 or code in _PASSING_CODES or (status >= 500 and status != 501):
            return Trouble.PASSING
        if status == 401 or code in ("NoSuchBucket", "InvalidToken", "TokenRefreshRequired"):
            return Trouble.DENIED
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return Trouble.DENIED
        network = exceptions.HTTPClientError, exceptions.ConnectionError, exceptions.IncompleteReadError
        if isinstance(error, (*network, ClientError, parsers.ResponseParserError)):
            return Trouble.PASSING
        trouble = super()._diagnose(error)
        return Trouble.UNKNOWN if status and trouble is Trouble.PASSING else trouble

    def _explain(self, trouble: Trouble, what: str, error: Exception) -> Exception:
        if _reply(error)[1] == "NoSuchBucket":
            return StorageDeniedError(f"{what}: the bucket does not exist. Create it, or correct its name")
        return super()._explain(trouble, what, error)


def _reply(error: BaseException) -> tuple[int, str]:
    """The HTTP status and S3's error code behind an error from s3fs."""
    response = getattr(error.__cause__ or error, "response", None)
    if not isinstance(response, dict):
        return 0, ""
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response["Error"].get("Code", "")
