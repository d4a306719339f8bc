# A Ray head and two workers build into a bucket, and a trainer reads from it. They share no disk,
# and no port is published. Set AWS's credentials, and then:
#
#   export SHARDS=s3://tokens/tinystories DATASET=tinystories RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml run build                # on a CPU machine
#   docker compose -f docker/compose.yaml run --no-deps trainer    # on a GPU machine
#
# On one machine, `docker compose -f docker/compose.yaml up` does both in turn.

x-bucket: &bucket
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:

x-ray-node: &ray-node
  build: {context: .., dockerfile: docker/prep.Dockerfile}
  entrypoint: ["sh", "-c"]
  init: true
  shm_size: 1gb
  environment:
    <<: *bucket
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to any long secret}
    HF_TOKEN: ${HF_TOKEN:-}
    DATASET: ${DATASET:-tinystories}
    SHARDS: ${SHARDS:?set it to s3://BUCKET/NAME}
  volumes: ["sources:/work"]  # For a recipe or an input that is not at a URL.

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
        && exec prep build "$$DATASET" --out "$$SHARDS" --address ray-head:6379
    depends_on: [ray-worker]

  trainer:
    build: {context: .., dockerfile: docker/trainer.Dockerfile}
    command: ["--shards", "${SHARDS}", "--cache-dir", "/work/cache"]
    environment: *bucket
    init: true
    shm_size: 2gb
    stop_grace_period: 2m  # To finish the step and write a checkpoint.
    volumes: ["training:/work"]
    depends_on: {build: {condition: service_completed_successfully}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  sources:
  training:
