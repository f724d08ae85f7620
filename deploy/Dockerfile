# One image for the head, the controller and the workers. From the repository's root:
#   docker build --file deploy/Dockerfile --tag outlast:0.1.0 .
# PyPI's torch brings CUDA and NCCL with it, and NVIDIA's container toolkit brings the driver.
ARG PYTHON_VERSION=3.11

FROM python:${PYTHON_VERSION}-slim-bookworm AS build
# The extras of pyproject.toml that jobs need, such as `huggingface`.
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY platform platform
COPY checkpoint checkpoint
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m venv /opt/outlast \
    && /opt/outlast/bin/pip install --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM python:${PYTHON_VERSION}-slim-bookworm
# NCCL loads libibverbs for InfiniBand and RoCE, and torch.compile calls a compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/outlast /opt/outlast
# A login shell, which some versions of KubeRay start, resets PATH.
# Without ray_bootstrap_config.yaml, Ray asks three clouds' metadata services where it is.
RUN useradd --uid 1000 --create-home outlast \
    && install --directory --owner outlast --group outlast --mode 700 /var/lib/outlast \
    && echo 'PATH=/opt/outlast/bin:$PATH' > /etc/profile.d/outlast.sh \
    && echo '{}' > /home/outlast/ray_bootstrap_config.yaml
ENV PATH=/opt/outlast/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PLATFORM_HOME=/var/lib/outlast \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_worker_niceness=0
USER 1000:1000
WORKDIR /home/outlast
EXPOSE 8400
CMD ["platform", "up", "--foreground"]
