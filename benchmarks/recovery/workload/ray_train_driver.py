"""The DDP script's training function, under Ray Train."""

import ray
from common import RANKS, parse_arguments
from ddp import train
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

arguments = parse_arguments()
ray.init(_node_ip_address="127.0.0.1")
TorchTrainer(
    lambda: train(arguments),
    scaling_config=ScalingConfig(num_workers=RANKS),
    run_config=RunConfig(storage_path=arguments.folder, failure_config=FailureConfig(max_failures=-1)),
).fit()
