#!/bin/bash
# A recording as a job that outlives its time limit and preemption. Requeued or submitted again, it does what is missing.
#
#     sbatch launchers/record.sbatch examples/record_metaworld.py --launcher submitit
#
# The arguments are a script that calls `record`, and that script's own.
#SBATCH --job-name=record
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# PYTHON, or else the venv that make creates, or else the one that was active at submission.
python=${PYTHON:-$(command -v .venv/bin/python || command -v python3)}

"$python" -u "${@:?give the script that calls record}" &
learner=$!

# At SIGTERM, `record` saves the episodes that have ended and cancels its nodes.
stop() {
    trap '' USR1 TERM
    kill -TERM "$learner"
    wait "$learner"
}
trap 'stop || scontrol requeue "$SLURM_JOB_ID"; exit' USR1  # the time limit is near
trap 'stop; exit' TERM                                      # SLURM itself ends or requeues the job
wait "$learner"
