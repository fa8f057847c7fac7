"""Runs as Slurm jobs and job arrays.

Keeper 0 imports this late, so after an upgrade it may meet the previous release's modules and
config. A job with `cpus-per-task`, which those always set, must need nothing newer from them.
"""

import io
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import _make_sbatch_string

from hpcseq.backends import job_script
from hpcseq.backends.slurm import commands, sbatch
from hpcseq.config.schema import Config
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.records import NOBODY, Handover

# After one keeper has exited, srun gives the rest this long, so a stuck one can't hold the job.
_STRAGGLERS_S = 30
# With OOMKillStep, one rank's lack of memory kills every keeper, and reads as a lost node. This
# beats the site's setting and sbatch's option. Unlike srun's flag, it is harmless before 24.11.
_SPARE_KEEPERS = "export SLURM_OOM_KILL_STEP=0"
# The variable lists the job's CPUs on each node, as in `32(x2),24`.
_FEWEST_NODE_CPUS = (
    "$(echo $SLURM_JOB_CPUS_PER_NODE | tr , '\\n' | cut -d'(' -f1 | sort -n | head -1)"
)
_FIXED_OPTIONS = ("array", "error", "no-requeue", "open-mode", "output", "requeue", "signal")
# Options whose SBATCH_ variable has another name.
_VARIABLE_NAMES = {"time": "timelimit", "mem": "mem-per-node", "array": "array-inx"}


def script(config: Config, batch: JobBatch, size: int) -> str:
    """Return the script that `submit` would send, less the share of CPUs it asks Slurm for."""
    options = sbatch.options(config)
    parameters = _parameters(config, options, batch, size)
    return _make_sbatch_string(_step(options, batch), batch.dir, **parameters)


def submit(config: Config, options: sbatch.Options, batch: JobBatch, size: int) -> Handover:
    """Submit the batch's runs, which ask Slurm for the same, and hand it over to their job."""
    executor = submitit.SlurmExecutor(batch.dir)
    step = _step(options, batch)
    if "cpus-per-task" not in options:
        options = sbatch.with_cpu_share(options, config.resources)
    executor.parameters = _parameters(config, options, batch, size)
    try:
        with _clean_environment(options), redirect_stderr(io.StringIO()):  # it prints its errors
            # Not `submit`, whose jobs need pickles that it puts in place only after sbatch.
            job = Handover(executor._submit_command(step).job_id, size > 1)
    except (FailedJobError, FailedSubmissionError) as failure:
        error = commands.SlurmError(": ".join(str(failure).strip().splitlines()))
        if not (error.is_transient and (job_id := commands.jobs_by_folder().get(batch.name))):
            raise error from None
        job = Handover.to_job_of(job_id)  # only the answer was lost
    if batch.hand_over(job) == job:
        return job
    commands.cancel([str(job.job)])
    return NOBODY


def _step(options: sbatch.Options, batch: JobBatch) -> str:
    """Return the end of the srun line. Unlike `srun_args`, it is expanded by the shell."""
    # In 22.05 and 23.02 srun does not inherit this from sbatch. Where the config leaves it open,
    # the ranks divide what the job got, which is at least one CPU each unless it overcommits.
    share = f"$((_cpus = {_FEWEST_NODE_CPUS} / {options['ntasks-per-node']}, _cpus ? _cpus : 1))"
    cpus = options.get("cpus-per-task", share)
    keeper = shlex.join([sys.executable, "-m", "hpcseq.supervise", str(batch.dir)])
    return f"--cpus-per-task={cpus} {keeper}"


def _parameters(
    config: Config, asked: sbatch.Options, batch: JobBatch, size: int
) -> dict[str, Any]:
    options = dict(asked)
    epilogue = [sys.executable, "-m", "hpcseq.supervise.epilogue", str(batch.dir)]
    return {
        # submitit writes these three itself; the rest go through as they are.
        "job_name": options.pop("job-name"),
        "time": options.pop("time"),
        "nodes": options.pop("nodes"),
        # submitit always asks for a warning signal. At 0 s it is sent only where a site sends it
        # on preemption, in the place of SIGTERM.
        "additional_parameters": options | {"signal": "TERM@0"},
        "wckey": None,  # its default is refused where wckeys are enforced
        "map_count": size if size > 1 else None,
        "array_parallelism": config.cluster.max_parallel or size,
        "stderr_to_stdout": True,
        "setup": [*job_script.setup(config.cluster.setup), _SPARE_KEEPERS],
        "srun_args": [
            f"--chdir={batch.dir}",  # `-m` would let the user's modules shadow Python's own
            "--export=ALL",
            "--kill-on-bad-exit=0",
            f"--wait={_STRAGGLERS_S}",
        ],
        "teardown": [shlex.join(["cd", str(batch.dir)]), shlex.join(epilogue)],
    }


@contextmanager
def _clean_environment(options: sbatch.Options) -> Iterator[None]:
    """submitit passes this process's environment to sbatch, where it would beat the script."""
    names = (_VARIABLE_NAMES.get(option, option) for option in (*options, *_FIXED_OPTIONS))
    rivals = {f"SBATCH_{name.upper().replace('-', '_')}" for name in names}
    kept = commands.clean_environment().keys() - rivals
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - kept}
    try:
        yield
    finally:
        os.environ.update(hidden)
