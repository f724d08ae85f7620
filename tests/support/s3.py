"""An S3 server on loopback (MinIO if there is one, or else moto), and a proxy that makes it misbehave."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.waiting import wait_until

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "outlast",
    "AWS_SECRET_ACCESS_KEY": "outlast-tests",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
BUCKET = "checkpoints"
TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def find_minio():
    return shutil.which("minio") or shutil.which("minio", path=TOOLS)


@contextmanager
def s3_server(folder):
    """Gives the port of a server that has BUCKET."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    if minio := find_minio():
        command = [minio, "server", str(folder / "data"), "--address", f"127.0.0.1:{port}", "--quiet"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    key, secret = CREDENTIALS["AWS_ACCESS_KEY_ID"], CREDENTIALS["AWS_SECRET_ACCESS_KEY"]
    settings = {
        "MINIO_ROOT_USER": key,
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with open(folder / "server.log", "wb") as log:
        server = subprocess.Popen(
            command, env={**os.environ, **settings, "HOME": str(folder)}, stdout=log, stderr=log
        )

    def has_bucket():
        assert server.poll() is None, (folder / "server.log").read_text()
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", port)).close()
            fs = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=f"http://127.0.0.1:{port}")
            return fs.call_s3("create_bucket", Bucket=BUCKET)

    try:
        wait_until(has_bucket, "the S3 server")
        yield port
    finally:
        server.kill()
        server.wait()


class Proxy(ThreadingHTTPServer):
    """`meddle(method, path)` may block, or answer (status, S3 error code), or "drop" the connection."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.meddle = lambda method, path: None
        self.requests = []
        self.bytes_served = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        match self.server.meddle(self.command, self.path):
            case "drop":
                self.close_connection = True
                return
            case (status, code):
                data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
                headers = [("Content-Length", len(data))]
            case _:
                upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                status, data = reply.status, reply.read()
                upstream.close()
                skipped = ("connection", "transfer-encoding")
                headers = [(name, value) for name, value in reply.getheaders() if name.lower() not in skipped]
                if reply.getheader("Content-Length") is None:
                    headers.append(("Content-Length", len(data)))
        self.server.bytes_served += len(data)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data if self.command != "HEAD" else b"")

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward
