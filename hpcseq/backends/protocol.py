"""What hpcseq needs from a backend."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from hpcseq.runs.folder import RunFolder

Interruption = Literal["preempted", "time_limit", "cancelled"]


class BackendError(Exception):
    """A request to the scheduler failed."""

    is_transient = False  # it did not answer, so it may or may not have done what was asked
    is_over_limit = False  # the user has as many jobs in the queue as the site allows


class Allocation(Protocol):
    """A job as it sees itself from inside, from its start until its end or its next requeue.

    Any method may block while it asks the scheduler. Only those that say so raise BackendError.
    """

    @property
    def name(self) -> str:
        """A name that changes with every requeue: `JOB.RESTARTS` where jobs have ids."""

    @property
    def signals_every_process(self) -> bool:
        """Whether the scheduler's SIGTERM reaches the ranks too, and not only the keepers."""

    @property
    def delays_next(self) -> bool:
        """Whether the scheduler waits by itself before it starts the next allocation."""

    @property
    def claim_check_s(self) -> float:
        """How often keeper 0 should check that the run's folder is still this job's."""

    def host(self) -> str:
        """Return the scheduler's name for this node."""

    def address(self, nodes: int) -> str:
        """Return the address at which the other tasks of a job of `nodes` nodes reach this one."""

    def hosts(self) -> list[str]:
        """Return the job's nodes, in the order of their ranks. May raise BackendError."""

    def down_hosts(self) -> list[str]:
        """Return those of the job's nodes that the scheduler is known to have set down."""

    def is_in_reach(self) -> bool:
        """Return whether the scheduler answers this node."""

    def presumed_time_left_s(self, limit_min: int) -> float:
        """Estimate the time left without asking the scheduler. A limit of 0 means none."""

    def time_left_s(self) -> float | None:
        """Ask for the time left, which is None if unknown. May raise BackendError."""

    def interruption(self) -> Interruption | None:
        """Return why the scheduler is ending the job, or None if it is not known to be."""

    def may_be_in_grace(self) -> bool:
        """Return whether a preemption's grace time may have begun, so that SIGTERM is due."""

    def is_over(self) -> bool:
        """Return whether the job may have continued without this allocation. In doubt, it has."""

    def requeue(self) -> None:
        """Ask for the job to be requeued, unless it already is. Raises BackendError if refused.

        This touches none of the run's records, so it works while their file server stalls.
        """

    def request_next(
        self, run: RunFolder, submission: int, suspects: Sequence[str] = ()
    ) -> list[str]:
        """Get the run its next allocation, by any means. Raises BackendError if there is none.

        Return those of the suspect hosts that the next allocation will avoid. This is idempotent:
        a second call does only what the first did not get to.
        """


class Task(NamedTuple):
    """One keeper's place in its allocation."""

    run: RunFolder
    submission: int
    allocation: Allocation
    gpus: int  # on this node
    cpus: int  # for this task
    task_index: int  # in the whole job
    local_index: int  # on this node
    node: int
    nodes: int
    task_count: int


class BatchJob(NamedTuple):
    """A job as its batch script sees it, outside any task."""

    run: RunFolder
    submission: int
    allocation: Allocation
    log: Path  # what the script and keeper 0 print
