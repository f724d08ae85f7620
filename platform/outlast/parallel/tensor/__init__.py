"""Tensor parallelism whose replicas may differ in degree. `run.parallelize` is the way in."""
