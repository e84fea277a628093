# From the repository's root:
#   docker build -f deployments/kubernetes/Dockerfile --target worker -t nodestage-worker .
#   docker build -f deployments/kubernetes/Dockerfile --target node -t nodestage-node .

ARG BASE=python:3.11-slim

# For the training pods, if you have no image with torch, torchvision and DALI. It holds no nodestage.
FROM $BASE AS node
# NCCL needs the verbs providers to use RDMA, and `torch.compile` needs a compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libzstd1 openmpi-bin ibverbs-providers g++ \
    && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir -c /tmp/constraints.txt torch torchvision nvidia-dali-cuda120 pyarrow
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
USER 1000

# For the Prefect worker, which only orchestrates.
FROM $BASE AS worker
COPY pyproject.toml constraints.txt prefect.yaml README.md LICENSE /src/
COPY src /src/src
COPY flows /src/flows
COPY tasks /src/tasks
COPY trainer /src/trainer
RUN pip install --no-cache-dir -c /src/constraints.txt /src && rm -rf /src
USER 1000
