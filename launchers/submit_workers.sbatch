#!/bin/bash
# A training job that submits its nodes as jobs of their own, and cancels them when it ends.
#
# Submit it from the project's folder, or change the paths below. Arguments go to the Python script.
#SBATCH --job-name=learner
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00
set -euo pipefail

# PYTHON, or else the venv that make creates, or else the one that was active at submission.
python=${PYTHON:-$(command -v .venv/bin/python || command -v python3)}
exec "$python" -u examples/multi_nodes/sync.py --num_nodes 2 --total_frames 16000 "$@"
