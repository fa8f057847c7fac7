"""All that hpcseq uses of submitit, private names included. Tried with submitit 1.5.4 only.

Its public `submit` runs a pickled function, and puts the pickle in place only after sbatch has
returned. A keeper is a plain command, so this goes one level down.

submitit is imported on first use: keepers and `status` import this module, and stay small.
"""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

_NO_LIMIT_MIN = 10**7


class Controller(Protocol):
    """submitit's process that starts the tasks of a local job, and waits for them."""

    @property
    def job_id(self) -> str:
        """Its pid."""

    def done(self) -> bool: ...


def sbatch_script(command: str, folder: Path, parameters: Mapping[str, Any]) -> str:
    """Return a batch script whose srun line ends with `command`, and whose logs go to `folder`."""
    from submitit.slurm.slurm import _make_sbatch_string

    return _make_sbatch_string(command, folder, **parameters)


def start_local(command: Sequence[str], folder: Path, tasks: int) -> Controller:
    """Start `tasks` copies of a command on this machine, with their logs in `folder`."""
    import submitit

    executor = submitit.LocalExecutor(folder)
    executor.update_parameters(
        tasks_per_node=tasks, timeout_min=_NO_LIMIT_MIN, stderr_to_stdout=True
    )
    return executor._submit_command(shlex.join(command))
