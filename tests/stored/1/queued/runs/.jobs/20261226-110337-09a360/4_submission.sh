#!/bin/bash

# Parameters
#SBATCH --cpus-per-task=1
#SBATCH --job-name=app
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/tmp/hpcseq-released/runs/.jobs/20261226-110337-09a360/%j_0_log.out
#SBATCH --requeue
#SBATCH --signal=TERM@0
#SBATCH --time=60

# command
export SUBMITIT_EXECUTOR=slurm
srun --unbuffered --output /tmp/hpcseq-released/runs/.jobs/20261226-110337-09a360/%j_%t_log.out --cpus-per-task=1 --chdir=/tmp/hpcseq-released/runs/.jobs/20261226-110337-09a360 --export=ALL --kill-on-bad-exit=0 --wait=30 /tmp/hpcseq-released/env/bin/python -m hpcseq.supervise /tmp/hpcseq-released/runs/.jobs/20261226-110337-09a360


# teardown
cd /tmp/hpcseq-released/runs/.jobs/20261226-110337-09a360
/tmp/hpcseq-released/env/bin/python -m hpcseq.supervise.epilogue /tmp/hpcseq-released/runs/.jobs/20261226-110337-09a360