#!/bin/bash
# Trains on two nodes of eight GPUs. From shardmill's folder, on a file system that they share:
#   sbatch pipelines/schedules/train.sbatch --shards data/fineweb --model 350m --tokens 7e9
# Two minutes before the time limit the run saves a checkpoint. The same command resumes it.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

# This script runs on the first node. Each node fills in its own SLURM_NODEID.
export FIRST_NODE=$SLURMD_NODENAME
srun bash -c 'exec .venv/bin/torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
  --nproc_per_node auto --master-addr "$FIRST_NODE" --shutdown-timeout 110 \
  trainer/train.py "$@"' torchrun "$@"
