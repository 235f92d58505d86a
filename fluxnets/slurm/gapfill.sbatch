#!/usr/bin/env bash
# One task of gap-filling per array task: the trees of all sites, one site, or the outputs.
# `fluxnets submit` uses this script. By hand, give sbatch your account, partition and memory:
#   sbatch --mem=8G --array=0-71 slurm/gapfill.sbatch --towers towers.zarr --out filled method=mds --stage sites
#SBATCH --job-name=fluxnets-gapfill
#SBATCH --time=04:00:00 --nodes=1 --ntasks=1
#SBATCH --requeue --signal=B:USR1@120 --open-mode=append

# On the warning before the time limit, requeue this one task, 20 times at most. It resumes where it was.
trap '((${SLURM_RESTART_COUNT:-0} < 20)) && scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' USR1
fluxnets array-task gapfill "$@" --task {} &
until wait $!; do status=$?; kill -0 $! 2>/dev/null || exit $status; done
