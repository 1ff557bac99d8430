#!/bin/bash
# PPO as a job that outlives its time limit and preemption: it resumes from its checkpoint, with new nodes.
#
# Submit it from the project's folder, or change the paths below. Arguments go to the Python script.
#
# SLURM sends the signal 60 to 120 s before the limit, and the script then saves and requeues itself. Ask for it
# sooner if one update and a checkpoint take more than a minute.
#SBATCH --job-name=ppo
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# PYTHON, or else the venv that make creates, or else the one that was active at submission.
python=${PYTHON:-$(command -v .venv/bin/python || command -v python3)}

# The signal would kill Python while it imports torch. Blocked, it waits until requeue_on_signal is ready for it.
with_signal_blocked='
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])'
exec "$python" -c "$with_signal_blocked" -u examples/train_ppo.py --launcher submitit "$@"
