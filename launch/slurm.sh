#!/usr/bin/env bash
# Trains under Slurm. The job saves and is requeued when it is pre-empted or nears its time limit.
#
#   sbatch --nodes=4 --gpus-per-node=8 --exclusive --mem=0 --time=4:00:00 \
#       launch/slurm.sh --config=RECIPE [--config.KEY=VALUE ...]
#
# Options given to sbatch win over these.
#SBATCH --job-name=jaxllm
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=TERM@300
set -u
job=${SLURM_JOB_ID:?submit this script with sbatch}
# In an array, one task's own id also names the whole array.
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# Some versions of srun do not inherit sbatch's --cpus-per-task.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# Slurm signals the tasks itself. This shell and srun must outlive their save.
trap : TERM
srun --kill-on-bad-exit=0 --wait=0 "${PYTHON:-python}" -m jaxllm.train "$@"
status=$?

# 143 is a stop on SIGTERM. After scancel, or once Slurm has requeued the job, it is not RUNNING.
if ((status == 143)) && [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
    if ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:=100})); then
        echo "Requeueing job $job." >&2
        scontrol requeue "$job"
    else
        echo "Job $job is not requeued: it has reached MAX_REQUEUES=$MAX_REQUEUES." >&2
    fi
fi
exit "$status"
