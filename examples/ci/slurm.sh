#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8

traces=traces/$SLURM_JOB_ID # on a file system that all nodes share
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun tracerec run --timeout 900 -o "$traces/{host}-{pid}.zst" -- \
  torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
  --rdzv-backend c10d --rdzv-endpoint "$head_node:29500" train.py
status=$?

tracerec analyze "$traces" --format text --format "html=$traces.html" || exit
exit "$status"
