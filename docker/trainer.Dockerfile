# Trains from shards, on a disk or behind s3:// or https://. No Ray, and no tokenizer library.
#   docker build -f docker/trainer.Dockerfile -t shardmill-trainer .
# The torch wheel brings its own CUDA libraries; the host needs NVIDIA's driver and container toolkit.
FROM python:3.11-slim

# torch.compile needs a compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt torch numpy safetensors s3fs requests tenacity
COPY pyproject.toml README.md ./
COPY prep prep
COPY trainer trainer
COPY pipelines pipelines
RUN pip install --no-cache-dir --no-deps .

RUN useradd --create-home --uid 1000 shardmill && install -d -o shardmill /work
USER 1000
WORKDIR /work
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

ENTRYPOINT ["torchrun", "--standalone", "--shutdown-timeout", "110", "--nproc_per_node", "auto", "-m", "trainer.train"]
