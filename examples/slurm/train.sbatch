#!/bin/bash
# Train under Slurm with one process per GPU, and requeue the job until the run is complete.
# Activate the Python environment first. The arguments are those of `plainrl`:
#
#     sbatch examples/slurm/train.sbatch grpo --run-dir runs/mine --steps 1000
#     sbatch --nodes 2 examples/slurm/train.sbatch fork runs/mine runs/kl --kl-coef 0.04
#
# The processes use DDP. For FSDP2, export ACCELERATE_USE_FSDP=true FSDP_VERSION=2.

#SBATCH --job-name=plainrl
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=8:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Signal the tasks 30 minutes before the time limit. That must cover an evaluation, a step and a save.
#SBATCH --signal=USR1@1800

export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE

# SIGTERM means that the job was cancelled, or that Slurm preempts it and requeues it itself.
is_terminated=false
trap 'is_terminated=true' TERM
trap : USR1

# There is no launcher between Slurm and the ranks, so signals and exit statuses pass unchanged.
# If a rank fails, --wait ends the others, which would otherwise block until the process group's timeout.
srun --wait=120 bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python -m plainrl "$@"' plainrl "$@" --resume
exit_status=$?

if ((exit_status == 75)) && ! $is_terminated; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $exit_status
