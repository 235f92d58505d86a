#!/usr/bin/env bash
# One shard of a forcing store per array task. The first argument is the number of shards.
# `fluxnets submit` uses this script. By hand, give sbatch your account, partition and memory:
#   sbatch --mem=8G --array=0-15 slurm/forcing.sbatch 16 era5/ landcover.nc --out forcing.zarr
#SBATCH --job-name=fluxnets-forcing
#SBATCH --time=08:00:00 --nodes=1 --ntasks=1
#SBATCH --requeue --signal=B:USR1@120 --open-mode=append

# On the warning before the time limit, requeue this one task, 20 times at most. It resumes where it was.
trap '((${SLURM_RESTART_COUNT:-0} < 20)) && scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' USR1
fluxnets array-task forcing "${@:2}" --shard "{}/$1" &
until wait $!; do status=$?; kill -0 $! 2>/dev/null || exit $status; done
