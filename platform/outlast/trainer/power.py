"""Asking the node for a higher power limit on this trainer's GPU. `outlast.worker.power` answers."""

import os
import socket

POWER_VARIABLE = "OUTLAST_POWER_CLAIM"
"""The node's id and the GPU's."""


def address_on(node: str) -> str:
    return f"\0outlast-power-{node}"


def ask_for_power(factor: float) -> socket.socket | None:
    """The claim lasts while the socket is open, so the kernel ends it however this process ends."""
    if factor <= 1 or not (claim := os.environ.get(POWER_VARIABLE)):
        return None
    node, gpu = claim.split()
    line = socket.socket(socket.AF_UNIX)
    line.setblocking(False)  # Training must not wait for a governor that is stuck in the driver.
    try:
        line.connect(address_on(node))
        line.sendall(f"{gpu} {factor}\n".encode())
    except OSError:  # The node's operator has not opted in.
        line.close()
        return None
    return line
