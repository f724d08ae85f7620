# An ordinary torchrun script. After a failure or a resize, every rank restarts from its last checkpoint.
name: ddp
run: python train.py
workers: {min: 1, max: 3}
resources: {cpu: 1, gpu: auto}
