"""Slurm signals every process of a job, and a data-loader worker's death would fail the step."""

import os
import signal
import threading
from functools import cache

from hpcseq.ipc import variables
from hpcseq.worker import torch_internals

# As in `supervise/startup/hpcseq_shield.py`.
_THREAD = "hpcseq-shield"


@cache
def shield() -> None:
    """Make every later `DataLoader` worker ignore SIGTERM, unless its owner sent it.

    Forked ones inherit a patch. The others start as new programs, and need a keeper's
    `sitecustomize` to shield them.
    """
    if not hasattr(signal, "sigwaitinfo"):
        return
    os.environ.setdefault(variables.SHIELDED_BY, str(os.getpid()))
    torch_internals.call_in_new_loader_workers(_shield_this_worker)


def _shield_this_worker() -> None:
    # A worker that imports the program anew may have both shields, and needs just one.
    if all(thread.name != _THREAD for thread in threading.enumerate()):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_the_parent_says, daemon=True).start()


def _exit_when_the_parent_says() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
