# Two replicas, each split over two workers. When a worker is lost, its replica goes on with one.
name: nonuniform
run: python train.py
workers: {min: 1, max: 4}
tensor_parallel: 2
resources: {cpu: 1, gpu: auto}
