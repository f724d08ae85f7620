"""The same training as one torchft replica group, of one rank."""

import os
import socket
import time
from datetime import timedelta

import torch
import torch.nn.functional as F
import torchft
from common import BATCH_SIZE, RANKS, batch, build, log_step, parse_arguments
from torch.distributed import TCPStore
from torchft.checkpointing import http_transport


def listen_on_loopback_only() -> None:
    """torchft has no setting for this."""
    manager_server, http_server = torchft.manager.ManagerServer, http_transport._IPv6HTTPServer
    torchft.manager.ManagerServer = lambda **options: manager_server(**options | {"bind": "127.0.0.1:0"})
    http_server.address_family = socket.AF_INET
    http_transport._IPv6HTTPServer = lambda _, handler: http_server(("127.0.0.1", 0), handler)
    socket.gethostname = lambda: "127.0.0.1"


def load_state(state: dict) -> None:
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


arguments = parse_arguments()
replica, timeout = int(os.environ["REPLICA"]), timedelta(seconds=arguments.timeout)
model, optimizer = build(arguments.model)
parameters = list(model.parameters())

listen_on_loopback_only()
listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(timeout),
    load_state_dict=load_state,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    min_replica_size=RANKS - 1,
    timeout=timeout,
    rank=0,
    world_size=1,
    store_addr=host,
    store_port=port,
    replica_id=f"replica_{replica}",
    hostname=host,
    heartbeat_interval=timedelta(milliseconds=50),
    init_sync=False,
)

while True:
    manager.start_quorum()
    optimizer.zero_grad()
    time.sleep(arguments.pad)
    inputs, targets = batch(manager.current_step(), replica, BATCH_SIZE // RANKS)
    F.cross_entropy(model(inputs), targets).backward()
    # Its DDP wrapper does not survive a lost peer on gloo.
    gradients = torch.cat([parameter.grad.flatten() for parameter in parameters])
    manager.allreduce(gradients).wait()
    if manager.should_commit():
        for parameter, part in zip(parameters, gradients.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter)
        optimizer.step()
        log_step(arguments, manager.current_step(), replica, manager.num_participants())
