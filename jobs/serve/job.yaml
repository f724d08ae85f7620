# Serves the model that jobs/gpt trained. Submit that first, then this, and then:
#   platform service call serve '{"prompt": "def "}'
name: serve
kind: inference
service: {class: writer.py:Writer, batch: 16}
replicas: {min: 1, max: 2}
# A MIG slice if the cluster has any, or else a whole GPU, or else the CPU.
resources: {cpu: 1, gpu: auto, gpu_memory: 2GB}
checkpoint: {load: gpt}
