#!/usr/bin/env bash
# One trial of the search on one fold per array task.
# `fluxnets submit` uses this script. By hand, with your account and partition given to sbatch:
#   sbatch --array=0-159 slurm/search.sbatch config.yaml
#SBATCH --job-name=fluxnets-search
#SBATCH --time=04:00:00 --mem=8G --cpus-per-task=1
#SBATCH --requeue --signal=B:USR1@120 --open-mode=append

# On the warning before the time limit, requeue this one task, 20 times at most. It resumes where it was.
trap '((${SLURM_RESTART_COUNT:-0} < 20)) && scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' USR1
fluxnets train "$@" --stage search --task "$SLURM_ARRAY_TASK_ID" &
until wait $!; do status=$?; kill -0 $! 2>/dev/null || exit $status; done
