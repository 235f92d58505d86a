#!/usr/bin/env bash
# One fold per array task; the last to finish scores the run. Give your account and partition to sbatch:
#   sbatch slurm/train.sbatch configs/lstm.yaml towers=towers.zarr run=runs/lstm
#SBATCH --job-name=fluxnets-train
#SBATCH --array=0-7
#SBATCH --time=04:00:00
#SBATCH --mem=8G
exec fluxnets train "$@" --task "$SLURM_ARRAY_TASK_ID"
