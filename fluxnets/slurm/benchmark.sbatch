#!/usr/bin/env bash
# The scores and report of `fluxnets benchmark`, once its benchmarks are trained. `fluxnets submit` uses this script.
#SBATCH --job-name=fluxnets-benchmark
#SBATCH --time=04:00:00 --nodes=1 --ntasks=1

fluxnets benchmark "$@"
