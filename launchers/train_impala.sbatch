#!/bin/bash
# IMPALA with its learners on two hosts, as one run that outlives its time limit and preemption.
#
# Submit it from the project's folder, or change the paths below. Arguments go to the Python script.
#
# It starts a rank for each GPU that the job has on a host, as with `sbatch --gpus-per-node=4`, or else one.
# If a host's name stands for 127.0.1.1 there, name the network for torch, as in `export GLOO_SOCKET_IFNAME=eth0`.
# The signal has no `B:`, so SLURM sends it to the ranks rather than to this shell.
#SBATCH --job-name=impala
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# PYTHON, or else the venv that make creates, or else the one that was active at submission.
python=${PYTHON:-$(command -v "$PWD/.venv/bin/python" || command -v python3)}
first_host=$(sinfo --noheader --all --nodes="$SLURMD_NODENAME" --Format=nodeaddr:200 | awk 'NR == 1 {print $1}')

# The signal would kill torchrun, and a rank that is still importing torch. Both inherit it blocked, and in a rank it
# then waits until requeue_on_signal is ready for it.
torchrun='
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", "--node-rank", os.environ["SLURM_NODEID"], *sys.argv[1:]])'
exec srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" "$python" -c "$torchrun" \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr="$first_host" --master-port=$((20000 + SLURM_JOB_ID % 10000)) \
    examples/train_impala.py --launcher submitit "$@"
