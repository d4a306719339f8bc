# A Ray head, two workers, a build and then a trainer, on one volume. No port is published.
#   RAY_AUTH_TOKEN=$(openssl rand -hex 32) DATASET=tinystories docker compose -f docker/compose.yaml up

x-ray-node: &ray-node
  build: {context: .., dockerfile: docker/prep.Dockerfile}
  entrypoint: ["sh", "-c"]
  init: true
  shm_size: 1gb
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to any long secret}
    HF_TOKEN: ${HF_TOKEN:-}
    DATASET: ${DATASET:-demo}
  volumes: ["work:/work"]

services:
  ray-head:
    <<: *ray-node
    command:
      - exec ray start --block --head --port 6379 --num-cpus 0 --include-dashboard false
        --resources '{"TPU":0}' --object-store-memory 200000000
    healthcheck:
      test: ["CMD", "ray", "health-check", "--address", "ray-head:6379"]
      interval: 5s
      retries: 24

  ray-worker:
    <<: *ray-node
    command:
      - exec ray start --block --address ray-head:6379
        --resources '{"TPU":0}' --object-store-memory 200000000
    depends_on: {ray-head: {condition: service_healthy}}
    deploy: {replicas: 2}

  # A driver has to be on a Ray node, so this joins as one with no CPUs.
  build:
    <<: *ray-node
    command:
      - ray start --address ray-head:6379 --num-cpus 0
        --resources '{"TPU":0}' --object-store-memory 200000000
        && exec prep build "$$DATASET" --address ray-head:6379
    depends_on: [ray-worker]

  trainer:
    build: {context: .., dockerfile: docker/trainer.Dockerfile}
    command: ["--shards"]
    init: true
    shm_size: 2gb
    volumes: ["work:/work"]
    depends_on: {build: {condition: service_completed_successfully}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  work:
