# From the repository's root:
#   docker build -f deployments/kubernetes/Dockerfile --target worker -t nodestage-worker .
#   docker build -f deployments/kubernetes/Dockerfile --target node -t nodestage-node .

# For the training pods, if you have no image with torch, torchvision and DALI. It holds no nodestage.
FROM python:3.11-slim AS node
RUN apt-get update && apt-get install -y --no-install-recommends libzstd1 openmpi-bin \
    && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir -c /tmp/constraints.txt torch torchvision nvidia-dali-cuda120 pyarrow
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
USER 1000

# For the Prefect worker, which only orchestrates.
FROM python:3.11-slim AS worker
COPY pyproject.toml constraints.txt prefect.yaml README.md LICENSE /src/
COPY src /src/src
COPY flows /src/flows
COPY tasks /src/tasks
COPY trainer /src/trainer
RUN pip install --no-cache-dir -c /src/constraints.txt /src && rm -rf /src
USER 1000
