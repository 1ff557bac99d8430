#!/bin/bash
# PPO as a job that may be preempted and requeued: it resumes from its checkpoint, with new nodes.
#
# Submit it from the project's folder, or change the paths below. Arguments go to the Python script.
#SBATCH --job-name=ppo
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# PYTHON, or else the venv that make creates, or else the one that was active at submission.
python=${PYTHON:-$(command -v .venv/bin/python || command -v python3)}
exec "$python" -u examples/train_ppo.py --launcher submitit "$@"
