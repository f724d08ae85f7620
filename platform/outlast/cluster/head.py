"""Following the head of somebody else's Ray cluster, so that the controller can be renewed with it.

A Ray driver cannot outlive its head or join the next one, and takes a minute to find that out.
"""

import socket
import time
from dataclasses import dataclass

import grpc  # type: ignore[import-untyped]
from ray._common.network_utils import parse_address
from ray._private import services
from ray._private.gcs_utils import create_gcs_channel
from ray.core.generated.gcs_service_pb2 import GetClusterIdRequest  # type: ignore[attr-defined]
from ray.core.generated.gcs_service_pb2_grpc import NodeInfoGcsServiceStub

_ANSWER_SECONDS = 2.0
_SILENCE_SECONDS = 60.0
"""As long as Ray's own nodes wait for their head. Until then it may only be slow, and jobs may be running."""


class TokenRefused(Exception):
    pass


@dataclass(frozen=True)
class Head:
    address: str
    cluster_id: str
    """New at each start, unless Ray keeps its state."""


class HeadWatch:
    def __init__(self, address: str) -> None:
        self._given = address
        self._head: Head | None = None
        self._heard_at = time.monotonic()

    def first_look(self) -> Head | None:
        """Waits out a silence, so that a slow head is not taken for one that has gone."""
        while True:
            try:
                return self._ask()
            except TimeoutError:
                if self._is_long_silent():
                    return None
                time.sleep(0.25)

    def look(self) -> Head | None:
        """The head, or None if there is none."""
        try:
            return self._ask()
        except TimeoutError:
            if self._is_long_silent():
                self._head = None
            return self._head

    def _is_long_silent(self) -> bool:
        return time.monotonic() - self._heard_at >= _SILENCE_SECONDS

    def _ask(self) -> Head | None:
        """Raises TimeoutError if it cannot tell."""
        address = self._head.address if self._head else self._resolve()
        cluster_id = address and _cluster_id(address)
        self._head = Head(address, cluster_id) if address and cluster_id else None
        self._heard_at = time.monotonic()
        return self._head

    def _resolve(self) -> str | None:
        services.find_gcs_addresses.cache_clear()  # type: ignore[attr-defined]
        try:
            return services.canonicalize_bootstrap_address(self._given)
        except ConnectionError:  # `auto` found none.
            return None


def _cluster_id(address: str) -> str | None:
    host, port = parse_address(address) or (address, 0)
    try:
        # gRPC has one error for a closed port, which is proof, and for a failed look-up, which is not.
        socket.create_connection((host, int(port)), _ANSWER_SECONDS).close()
        with create_gcs_channel(address) as channel:
            ask = NodeInfoGcsServiceStub(channel).GetClusterId
            return ask(GetClusterIdRequest(), timeout=_ANSWER_SECONDS).cluster_id.hex()
    except ConnectionRefusedError:
        return None
    except (OSError, grpc.RpcError) as error:
        if isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.UNAUTHENTICATED:
            raise TokenRefused(
                f"Cannot join the Ray cluster at {address}: it refused the token. Give the controller the "
                "RAY_AUTH_MODE, and the RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, that the head has."
            ) from None
        raise TimeoutError from error
