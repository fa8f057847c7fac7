"""Writing a batch's script, and submitting it as one job or one job array.

Submitters run this, and so does keeper 0 when a job needs a successor.
"""

import os
import re
import secrets
import shlex
import sys
from collections.abc import Sequence

from hpcseq.backends import job_script, submitit_adapter
from hpcseq.backends.slurm import commands, lifeline, sbatch
from hpcseq.config.schema import Config
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.records import NOBODY, Handover

_EPILOGUE = "hpcseq.supervise.epilogue"
# After one keeper has exited, srun gives the rest this long, so a stuck one can't hold the job.
_STRAGGLERS_S = 30
_ANY_STEP_OPTIONS = ("--export=ALL", "--kill-on-bad-exit=0")
KEEPER_STEP_OPTIONS = (*_ANY_STEP_OPTIONS, f"--wait={_STRAGGLERS_S}")
# With spare nodes, the step outlives any node. srun does not inherit sbatch's `--no-kill`.
_LASTING_STEP_OPTIONS = (*_ANY_STEP_OPTIONS, "--wait=0", "--no-kill")
# With OOMKillStep, one rank's lack of memory kills every keeper, and reads as a lost node. This
# beats the site's setting and sbatch's option. Unlike srun's flag, it is harmless before 24.11.
SPARE_KEEPERS = {"SLURM_OOM_KILL_STEP": "0"}
# The variable lists the job's CPUs on each node, as in `32(x2),24`.
_FEWEST_NODE_CPUS = (
    "$(echo $SLURM_JOB_CPUS_PER_NODE | tr , '\\n' | cut -d'(' -f1 | sort -n | head -1)"
)
_FIXED_OPTIONS = ("array", "error", "no-requeue", "open-mode", "output", "requeue", "signal")
# Options whose SBATCH_ variable has another name.
_VARIABLE_NAMES = {"time": "timelimit", "mem": "mem-per-node", "array": "array-inx"}


def script(config: Config, options: sbatch.Options, batch: JobBatch, size: int) -> str:
    """Return the script that `submit` would send, but for a CPU share that Slurm has to supply."""
    return _script(config, _step(options, batch), options, batch, size)


def submit(
    config: Config, options: sbatch.Options, batch: JobBatch, size: int, cwd: str | None = None
) -> Handover:
    """Submit the batch and hand it over to its job. Return NOBODY if it was given up meanwhile.

    The job starts in `cwd`, or else in the current folder, and runs `cluster.setup` there.
    """
    step = _step(options, batch)  # without the share, so that ranks divide what the job really gets
    if "cpus-per-task" not in options:
        options = sbatch.with_cpu_share(options, config.resources)
    return hand_over(_script(config, step, options, batch, size), options, batch, size > 1, cwd)


def hand_over(
    text: str, options: sbatch.Options, batch: JobBatch, is_array: bool, cwd: str | None = None
) -> Handover:
    """Submit a batch's script, and record its job. Return NOBODY if it was given up meanwhile."""
    try:
        job = Handover(send(text, options, batch, cwd), is_array)
    except commands.SlurmError as error:
        job_id = commands.jobs_by_folder().get(batch.name) if error.is_transient else None
        if not job_id:
            raise
        job = Handover(job_id.partition("_")[0], is_array)  # only the answer was lost
    if batch.hand_over(job) == job:
        return job
    commands.cancel([str(job.job)])
    return NOBODY


def send(
    text: str, options: sbatch.Options, batch: JobBatch, cwd: str | None, flags: Sequence[str] = ()
) -> str:
    """Give sbatch the script, and return the job's id. The script's file ends up named after it."""
    draft = batch.dir / f".submission_file_{secrets.token_hex(16)}.sh"
    draft.write_text(text)
    unset = _overriding_variables(options)
    answer = commands.call("sbatch", *flags, str(draft), unset=unset, cwd=cwd)
    if not (found := re.search(r"job (\d+)", answer)):
        raise commands.SlurmError(f"sbatch named no job in its answer {answer.strip()!r}")
    kept = draft.rename(batch.dir / f"{found[1]}_submission.sh")
    draft.symlink_to(kept)  # Slurm goes on showing this path as the job's command
    return found[1]


def starting_folder(cwd: str) -> str | None:
    """Return where a later job starts and runs `cluster.setup`, or None if `cwd` is unusable."""
    return cwd if os.access(f"{cwd}/.", os.X_OK) else None


def _overriding_variables(options: sbatch.Options) -> set[str]:
    """Return the names of the variables that sbatch would prefer to the script's own options."""
    names = (_VARIABLE_NAMES.get(option, option) for option in (*options, *_FIXED_OPTIONS))
    return {f"SBATCH_{name.upper().replace('-', '_')}" for name in names}


def _step(options: sbatch.Options, batch: JobBatch) -> str:
    """Return the end of the srun line. Unlike `srun_args`, it is expanded by the shell."""
    # In 22.05 and 23.02 srun does not inherit --cpus-per-task from sbatch. Where the config leaves
    # it open, the ranks divide what the job got: at least one CPU each, unless it overcommits.
    share = f"$((_cpus = {_FEWEST_NODE_CPUS} / {options['ntasks-per-node']}, _cpus ? _cpus : 1))"
    cpus = options.get("cpus-per-task", share)
    keeper = shlex.join([sys.executable, "-m", "hpcseq.supervise", str(batch.dir)])
    return f"--cpus-per-task={cpus} {keeper}"


def _script(config: Config, step: str, options: sbatch.Options, batch: JobBatch, size: int) -> str:
    at_once = config.cluster.max_parallel or size
    setup, has_spares = config.cluster.setup, config.resources.spare_nodes > 0
    return script_of(step, _EPILOGUE, setup, options, batch, size, at_once, has_spares)


def script_of(
    step: str,
    epilogue_module: str,
    setup_commands: Sequence[str],
    asked: sbatch.Options,
    batch: JobBatch,
    size: int,
    at_once: int,
    has_spares: bool = False,
) -> str:
    """Return the script of `size` jobs, whose srun line ends with `step`."""
    options = dict(asked)
    epilogue = [sys.executable, "-m", epilogue_module, str(batch.dir)]
    # The epilogue may requeue the job. If the SIGTERM of that ended the script, Slurm would kill
    # the epilogue before it has excluded a node.
    teardown = ["trap : TERM", shlex.join(["cd", str(batch.dir)]), shlex.join(epilogue)]
    # The epilogue also follows a failed setup, which may be the fault of the node.
    setup = job_script.setup(setup_commands, before_exit=" && ".join(teardown))
    exports = [f"export {name}={value}" for name, value in SPARE_KEEPERS.items()]
    if has_spares:
        exports, step = [*exports, *lifeline.BEFORE_SRUN], f"{step} &"
        teardown = [*lifeline.after_srun(_STRAGGLERS_S), *teardown]
    parameters = {
        # submitit writes these three itself; the rest go through as they are.
        "job_name": options.pop("job-name"),
        "time": options.pop("time"),
        "nodes": options.pop("nodes"),
        # submitit always asks for a warning signal. At 0 s it is sent only where a site sends it
        # on preemption, in the place of SIGTERM.
        "additional_parameters": options | {"signal": "TERM@0"},
        "wckey": None,  # its default is refused where wckeys are enforced
        "map_count": size if size > 1 else None,
        "array_parallelism": at_once,
        "stderr_to_stdout": True,
        "setup": [*setup, *exports],
        "srun_args": [
            f"--chdir={batch.dir}",  # `-m` would let the user's modules shadow Python's own
            *(_LASTING_STEP_OPTIONS if has_spares else KEEPER_STEP_OPTIONS),
        ],
        "teardown": teardown,
    }
    return submitit_adapter.sbatch_script(step, batch.dir, parameters)
