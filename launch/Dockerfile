# From the repository's root: docker build -f launch/Dockerfile -t jaxllm .
# JAX's wheels bring CUDA 13, cuDNN and NCCL. The host brings the driver.
FROM python:3.12-slim-bookworm

# NCCL loads these to use InfiniBand or RoCE between nodes.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv

# The dependencies have a layer of their own, which a change to the code leaves alone.
WORKDIR /opt/jaxllm
COPY pyproject.toml requirements.txt ./
RUN uv pip install --system --no-cache --compile-bytecode \
    -c requirements.txt -r pyproject.toml --extra cuda
COPY README.md ./
COPY configs configs
COPY jaxllm jaxllm
RUN uv pip install --system --no-cache --compile-bytecode --no-deps .

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1 XDG_CACHE_HOME=/shared/cache
WORKDIR /shared
ENTRYPOINT ["python", "-m", "jaxllm.train"]
