# A sharded model. When a node dies, the job shrinks and resumes from a partner node's copy of its shard.
name: fsdp
run: python train.py
workers: {min: 1, max: 3}
resources: {cpu: 1, gpu: auto}
