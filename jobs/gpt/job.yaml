# A small transformer on Python's standard library. For other text: python train.py --data FILE_OR_URL
name: gpt
run: python train.py
workers: {min: 1, max: 3}
resources: {cpu: 1, gpu: auto}
checkpoint: {every: 100 steps}
