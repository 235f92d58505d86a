#!/usr/bin/env bash
# One shard per array task; the last to finish completes the product. The array must count from 0:
#   sbatch --array=0-63 slurm/upscale.sbatch runs/lstm --forcing forcing.zarr --out product.zarr
#SBATCH --job-name=fluxnets-upscale
#SBATCH --array=0-7
#SBATCH --time=12:00:00
#SBATCH --mem=4G
exec fluxnets upscale "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
