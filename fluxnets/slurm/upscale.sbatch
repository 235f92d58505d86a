#!/usr/bin/env bash
# One shard of a product per array task. The first argument is the number of shards.
# `fluxnets submit` uses this script. By hand, give sbatch your account, partition and memory:
#   sbatch --mem=4G --array=0-63 slurm/upscale.sbatch 64 RUN --forcing forcing.zarr --out product.zarr
#SBATCH --job-name=fluxnets-upscale
#SBATCH --time=08:00:00 --nodes=1 --ntasks=1
#SBATCH --requeue --signal=B:USR1@120 --open-mode=append

# On the warning before the time limit, requeue this one task, 20 times at most. It resumes where it was.
trap '((${SLURM_RESTART_COUNT:-0} < 20)) && scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' USR1
fluxnets array-task upscale "${@:2}" --shard "{}/$1" &
until wait $!; do status=$?; kill -0 $! 2>/dev/null || exit $status; done
