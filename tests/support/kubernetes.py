"""A real kube-apiserver and etcd on loopback, with RBAC. There is no kubelet, so no pod runs."""

import json
import secrets
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.s3 import TOOLS
from support.waiting import wait_until

MANIFESTS = Path(__file__).parents[2] / "deploy" / "kubernetes"


def program(name):
    return shutil.which(name) or shutil.which(name, path=TOOLS) or pytest.skip(f"{name} is not installed")


def _free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


class ApiServer:
    def __init__(self, folder, port):
        self.folder, self.port, self.admin_token = folder, port, secrets.token_hex(16)
        self.certificate = folder / "apiserver.crt"

    def kubectl(self, *args, token=None, given=None, check=True):
        """`given` goes to its input as JSON."""
        command = [
            program("kubectl"),
            "--kubeconfig=/dev/null",
            f"--cache-dir={self.folder / 'cache'}",
            f"--server=https://127.0.0.1:{self.port}",
            f"--certificate-authority={self.certificate}",
            f"--token={token or self.admin_token}",
        ]
        result = subprocess.run([*command, *args], input=json.dumps(given), capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stderr
        return result

    def create(self, *objects):
        self.kubectl("create", "-f", "-", given={"apiVersion": "v1", "kind": "List", "items": objects})

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "-o", "json").stdout)


@contextmanager
def api_server(folder):
    port, etcd_port, peer_port = _free_ports(3)
    server, key = ApiServer(folder, port), folder / "accounts.key"
    subprocess.run([program("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{server.admin_token},admin,admin,system:masters\n")
    etcd = [
        program("etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls=http://127.0.0.1:{etcd_port}",
        f"--advertise-client-urls=http://127.0.0.1:{etcd_port}",
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        "--unsafe-no-fsync",
    ]
    apiserver = [
        program("kube-apiserver"),
        f"--etcd-servers=http://127.0.0.1:{etcd_port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    ]
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "servers.log", "wb"))
        started = [
            stack.enter_context(subprocess.Popen(each, stdout=log, stderr=log)) for each in (etcd, apiserver)
        ]
        for process in started:
            stack.callback(process.kill)

        def is_ready():
            assert all(process.poll() is None for process in started), (folder / "servers.log").read_text()
            return server.kubectl("get", "--raw=/readyz", check=False).returncode == 0

        wait_until(is_ready, "kube-apiserver")
        yield server
