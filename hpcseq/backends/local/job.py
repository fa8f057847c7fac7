"""Starting and watching the keepers of a local run. The local queue's process runs this."""

import secrets
import shlex
import sys
import time
from contextlib import suppress

import psutil

from hpcseq.backends import job_script, submitit_adapter
from hpcseq.backends.local import machine
from hpcseq.backends.local.allocation import LocalAllocation
from hpcseq.backends.local.slots import Lease
from hpcseq.config.schema import Resources
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.folder import RunFolder

_STRAGGLERS_S = 15  # as srun's --wait: once a keeper has exited, the rest get this long


class LocalJob:
    """One allocation of a run, with a keeper for each rank. Creating it starts them."""

    def __init__(
        self, batch: JobBatch, run: RunFolder, submission: int, size: Resources, lease: Lease
    ) -> None:
        self.run, self.submission, self.lease = run, submission, lease
        self.allocation = LocalAllocation(secrets.token_hex(4))
        self.started = time.monotonic()
        self._batch, self._size = batch, size
        self._keepers: list[psutil.Process] = []
        self._incomplete_since: float | None = None
        self._controller = submitit_adapter.start_local(self._command(), batch.dir, size.node_ranks)

    def poll(self) -> bool:
        """Kill the keepers that outlast another for too long, and return whether the job runs."""
        has_controller = not self._controller.done()
        if has_controller and len(self._keepers) < self._size.node_ranks:
            with suppress(psutil.Error):
                self._keepers = psutil.Process(int(self._controller.job_id)).children()
        keepers = [keeper for keeper in self._keepers if _is_alive(keeper)]
        if 0 < len(keepers) < self._size.node_ranks:
            self._incomplete_since = self._incomplete_since or time.monotonic()
            if time.monotonic() - self._incomplete_since > _STRAGGLERS_S:
                for keeper in keepers:
                    with suppress(psutil.Error):
                        keeper.kill()
        else:
            self._incomplete_since = None
        return has_controller or bool(keepers)

    def output(self) -> str:
        """Return the last lines that `cluster.setup` and keeper 0 printed."""
        return job_script.output(self._batch.job_log(self._controller.job_id))

    def _command(self) -> list[str]:
        """Return a keeper's command line, which `allocation.current_task` reads back."""
        run, batch, size = self.run, self._batch, self._size
        shares = (size.gpus_per_node, size.cpus_per_proc)
        words = (run.dir, self.submission, self.allocation.name, *shares, batch.name)
        command = [sys.executable, "-m", "hpcseq.supervise", *map(str, words)]
        if setup := job_script.setup(run.config().cluster.setup):
            enter = shlex.join(["cd", run.identity.cwd])
            leave = shlex.join(["cd", str(batch.dir)])
            script = "\n".join([enter, *setup, leave, 'exec "$@"'])
            command = ["bash", "-c", script, "setup", *command]
        if self.lease.gpus:  # submitit can number NVIDIA's GPUs, but knows no UUIDs and no ROCm
            command = [*machine.showing_only(self.lease.gpus), *command]
        return command


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
