#!/usr/bin/env bash
# From the clone, with its environment active. What follows the script's name goes to train.py:
#   sbatch --nodes=2 --gpus-per-node=8 launch/slurm.sh --config pear.yaml model=Qwen/Qwen3-8B
# A job that is requeued, or submitted again, resumes. To leave GPUs to rollout.gpus, set
# RANKS_PER_NODE to the number of the others.
#SBATCH --job-name=grpo
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-gpu=8
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

gpus=${SLURM_GPUS_PER_NODE:-}
gpus=${gpus##*:} # h100:8 is 8
ranks_per_node=${RANKS_PER_NODE:-${gpus:?ask for GPUs with --gpus-per-node}}
# This script runs on the job's first node.
address=${MAIN_ADDRESS:-$(getent ahostsv4 "$(hostname)" | awk 'NR == 1 {print $1}' || true)}
if [[ -z $address || ($address == 127.* && $SLURM_JOB_NUM_NODES -gt 1) ]]; then
  echo "error: the other nodes cannot reach $(hostname) at '$address': set MAIN_ADDRESS" >&2
  exit 2
fi

# The single quotes leave SLURM_NODEID for each node to fill in.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file launch/multi-node.yaml \
  --num_machines "$SLURM_JOB_NUM_NODES" \
  --num_processes $((SLURM_JOB_NUM_NODES * ranks_per_node)) \
  --main_process_ip "$address" \
  --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
  train.py "$@"
