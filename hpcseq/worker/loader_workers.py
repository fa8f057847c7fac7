"""Slurm signals every process of a job, and a data-loader worker's death would fail the step."""

import os
import signal
import threading
from functools import cache

from torch.utils.data._utils import signal_handling

from hpcseq.ipc import variables

# As in `supervise/startup/hpcseq_shield.py`.
_THREAD = "hpcseq-shield"


@cache
def shield() -> None:
    """From now on, new workers of any `DataLoader` heed SIGTERM only from their owner.

    Forked ones inherit a patch. The others start as new programs, and need a keeper's
    `sitecustomize` to shield them.
    """
    if not hasattr(signal, "sigwaitinfo"):
        return
    os.environ.setdefault(variables.SHIELDED_BY, str(os.getpid()))
    set_handlers = signal_handling._set_worker_signal_handlers  # type: ignore[attr-defined]

    def start_worker() -> None:
        set_handlers()
        # A worker that imports the program anew may have both shields, and needs just one.
        if all(thread.name != _THREAD for thread in threading.enumerate()):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_exit_when_the_parent_says, daemon=True).start()

    signal_handling._set_worker_signal_handlers = start_worker  # type: ignore[attr-defined]


def _exit_when_the_parent_says() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
