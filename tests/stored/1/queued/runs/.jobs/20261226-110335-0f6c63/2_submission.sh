#!/bin/bash

# Parameters
#SBATCH --cpus-per-task=2
#SBATCH --job-name=queued
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/tmp/hpcseq-released/runs/.jobs/20261226-110335-0f6c63/%j_0_log.out
#SBATCH --requeue
#SBATCH --signal=TERM@0
#SBATCH --time=60

# setup
{ export FROM_SETUP=yes
} || { echo 'cluster.setup failed at: export FROM_SETUP=yes'; exit 1; }

# command
export SUBMITIT_EXECUTOR=slurm
srun --unbuffered --output /tmp/hpcseq-released/runs/.jobs/20261226-110335-0f6c63/%j_%t_log.out --cpus-per-task=2 --chdir=/tmp/hpcseq-released/runs/.jobs/20261226-110335-0f6c63 --export=ALL --kill-on-bad-exit=0 --wait=30 /tmp/hpcseq-released/env/bin/python -m hpcseq.supervise /tmp/hpcseq-released/runs/.jobs/20261226-110335-0f6c63


# teardown
cd /tmp/hpcseq-released/runs/.jobs/20261226-110335-0f6c63
/tmp/hpcseq-released/env/bin/python -m hpcseq.supervise.epilogue /tmp/hpcseq-released/runs/.jobs/20261226-110335-0f6c63