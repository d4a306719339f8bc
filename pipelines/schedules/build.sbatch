#!/bin/bash
# Builds a dataset on one CPU node. From shardmill's folder:
#   sbatch pipelines/schedules/build.sbatch tinystories
# Finished work is kept, so after a time limit or a pre-emption the same job goes on.
#SBATCH --job-name=shards
#SBATCH --nodes=1
#SBATCH --cpus-per-task=32
#SBATCH --mem-per-cpu=2G
#SBATCH --requeue
set -euo pipefail

exec .venv/bin/prep build "$@" --keep 3
