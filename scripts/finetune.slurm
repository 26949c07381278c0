#!/usr/bin/env bash
# Fine-tuning on several nodes: sbatch scripts/finetune.slurm MODEL --out DIR [finetune's options]
# MODEL, the data and DIR must be on a file system that every node sees. Submit the same line again to go on.
#SBATCH --job-name=relufy
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --requeue
# Slurm sends this to the job's steps, five minutes before the time is up. The run saves, and exits.
#SBATCH --signal=TERM@300
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --shutdown-timeout 280 \
  --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
  -m relufy.cli finetune "$@" --resume
