#!/usr/bin/env bash
# sbatch examples/clusters/slurm.sh model.path=ID data.path=FILE
# From a folder that the nodes share, in an environment that has orchestrator. Near its time limit the
# run saves, and a job that is requeued resumes.
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --exclusive
#SBATCH --no-kill --time=24:00:00 --signal=B:TERM@300 --requeue
set -euo pipefail

export RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=${nodes[0]}:6379

# A step for each node, so that the loss of one leaves the others running.
srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" ray start --head --port=6379 --block &
until ray health-check --address "$head" 2>/dev/null; do sleep 2; done
for node in "${nodes[@]:1}"; do
    srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --address "$head" --block &
done

exec python -m orchestrator "cluster.address=$head" "run.dir=runs/slurm-$SLURM_JOB_ID" "$@"
