# Builds shards, alone or as a Ray node. No torch.
#   docker build -f docker/prep.Dockerfile -t shardmill-prep .
FROM python:3.11-slim

WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY prep prep
COPY trainer trainer
COPY pipelines pipelines
# `ray job submit` needs Ray's `default` extra, on the head and on the machine that submits.
RUN pip install --no-cache-dir -c constraints.txt ".[s3,curate,html]" "ray[default]"

RUN useradd --create-home --uid 1000 shardmill && install -d -o shardmill /work
USER 1000
WORKDIR /work
# With this file present, `ray start` does not ask the cloud metadata addresses where it is.
RUN echo '{}' > ~/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0

ENTRYPOINT ["prep"]
