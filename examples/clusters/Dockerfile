# From the repository's folder: docker build -f examples/clusters/Dockerfile -t orchestrator .
# torch's wheels bring CUDA's libraries along, so the host needs only NVIDIA's container toolkit
# and its driver, in version 580 or later for CUDA 13.
FROM python:3.11-slim
# KubeRay's probes call wget, Ray's launcher calls rsync, and torch.compile needs a compiler.
# Without libibverbs and its providers, NCCL falls back from InfiniBand and RoCE to TCP.
RUN apt-get update && apt-get install --yes --no-install-recommends \
    g++ rsync wget libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/orchestrator
COPY pyproject.toml constraints.txt README.md ./
COPY conf conf
COPY strategies strategies
COPY orchestrator orchestrator
RUN pip install --no-cache-dir --constraint constraints.txt '.[lora,s3,wandb]'
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /root
