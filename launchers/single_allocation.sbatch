#!/bin/bash
# The learner and its nodes inside one allocation, for clusters that limit how many jobs a user may have.
#
# Submit it from the project's folder, or change the paths below. Arguments go to the Python script.
#SBATCH --job-name=collect
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00
# Go on if a host other than the learner's fails.
#SBATCH --no-kill
set -euo pipefail

# PYTHON, or else the venv that make creates, or else the one that was active at submission.
python=${PYTHON:-$(command -v .venv/bin/python || command -v python3)}
exec "$python" -u -m distcollect run ALE/Pong-v5 --launcher srun --nodes "$SLURM_JOB_NUM_NODES" --total-frames 16000 "$@"
