"""What the functions of `api` raise, besides `UsageError` and `OSError`."""

from typing import TYPE_CHECKING

from hpcseq.backends.protocol import BackendError

if TYPE_CHECKING:
    from hpcseq.monitor.status import Status

__all__ = ["BackendError", "Interrupted"]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C came while runs were submitted or waited for. They were cancelled, and have ended."""

    def __init__(self, statuses: "list[Status]") -> None:
        super().__init__()
        self.statuses = statuses  # of the runs that had been submitted by then
