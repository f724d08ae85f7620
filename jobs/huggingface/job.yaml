# A Hugging Face Trainer script, with the Trainer's own checkpoints. Needs `pip install "outlast[huggingface]"`.
name: huggingface
run: python train.py
workers: {min: 1, max: 2}
resources: {cpu: 1, gpu: auto}
