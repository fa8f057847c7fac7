"""What hpcseq needs from a backend: a place where runs get their machines.

A backend has two sides. Commands hold a `Backend`, and the keepers inside a job hold an
`Allocation`. Commands submit *batches* (`runs/batch.py`): runs that ask for the same resources, and
become one job array. For each run of a batch, a backend must:

- start one keeper for each rank, as `python -m hpcseq.supervise` with arguments of its own;
- once those have all exited, have `finalize.after_keepers` called;
- start new keepers, under a new `Allocation.name`, if the last attempt's decision is a requeue.

To add a backend:

1. Make a folder beside `local/` and `slurm/`, with a class for each of the two protocols. Keepers
   and `status` import it, so import nothing slow at the top. The local one is the shorter example.
2. Provide the process that does the three things above. It cannot live in this layer, which may
   not import `finalize`. There are two ways, and the batch's `Handover` records which was taken:
   - A *job* of a scheduler. Its script ends with `hpcseq.supervise.epilogue`, and the scheduler
     runs it again after a requeue. Teach `batch_job_of` to tell it from Slurm's by the
     scheduler's environment variables. Outside a backend a job's id is `JOB`, or `JOB_INDEX` in an
     array, so translate if the scheduler spells it otherwise.
   - A *queue*: the process of `launch/local_queue.py`, which `queues.start` starts, and which loops
     until its runs have ended. Write a `Pool` for it, and teach `pool_of` to find that.
     Packed jobs are both: each of a batch's jobs runs a queue, and they share one `Backlog`.
3. In `backends/__init__.py`, add it to `ALL`, whose order matters. Teach `task_of` its keepers'
   arguments, and `of_submission` its submissions. The latter takes a new field, with a default, in
   both `Destination` and the stored `Submission`, which `launch/batches.py` copies it to.
4. In `config/schema.py`, allow its name as `cluster.kind`, and add its own options to `Cluster`.
   Add `conf/cluster/NAME.yaml`. List it in `docs/reference.md`, and under the Hydra launcher's
   `cluster` key in `docs/submitting.md`.
5. Add it to `protected_modules` in `pyproject.toml`, and test it in `tests/backends/NAME/`.

Slurm is the only scheduler so far, so some messages and help texts outside this package name it or
sbatch. `finalize` also searches the job's output for srun's report of a node that failed to start.
"""

import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from hpcseq.config.schema import Config
from hpcseq.errors import UsageError
from hpcseq.runs.batch import JobBatch
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Attempt, Failure, Handover, Process, Submission
from hpcseq.runs.root import Root

Interruption = Literal["preempted", "time_limit", "cancelled"]
Phase = Literal[
    "pending",
    "started",
    "ending",  # the scheduler is stopping its processes
    "ended",  # for good, so the run's records are final
    "elsewhere",  # it belongs to another cluster that shares the file system
]


class BackendError(Exception):
    """A request to the scheduler failed."""

    is_transient = False  # it did not answer, so it may or may not have done what was asked
    is_over_limit = False  # the user has as many jobs in the queue as the site allows

    def for_user(self) -> UsageError:
        """Return the error to show if nothing more is known about it."""
        return UsageError(f"the scheduler failed ({self}); try again later")


class NoNextAllocation(BackendError):
    """The run cannot get keepers again, since the user's own job is ending or has shrunk."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class OverLimit(UsageError):
    """The user has as many jobs in the queue as the site allows."""


class Destination(NamedTuple):
    """The fields of a stored `Submission` that say where it went."""

    local: bool
    cluster: str | None
    held_job: str | None = None
    packed: bool = False


class Dependencies(NamedTuple):
    """The ids of the jobs that a batch waits for."""

    succeeded: Sequence[str] = ()  # if one of these fails, the batch must be dropped
    ended: Sequence[str] = ()  # in any way


class Submitted(NamedTuple):
    """A run's latest submission, and the job or queue that has it."""

    run: RunFolder
    submission: Submission
    handover: Handover | None  # None while it is being submitted

    @property
    def batch(self) -> JobBatch:
        return Root.holding(self.run).batch(self.submission.batch)

    @property
    def job_id(self) -> str | None:
        """The id of the job that the run is in: its own, or the one that the user holds.

        For a packed run it is that of the whole array.
        """
        if self.queue:
            return self.submission.held_job
        return self.handover.job_id(self.submission.index) if self.handover else None

    @property
    def queue(self) -> Process | None:
        return self.handover.queue if self.handover else None

    def mark_cancelled(self) -> None:
        """Leave the mark that keepers look for before each attempt, or raise UsageError."""
        try:
            self.run.request_cancel(self.submission.number)
        except OSError as error:
            raise UsageError(
                f"cannot cancel {self.run.id}, since its folder cannot be written "
                f"({error.strerror}); try again once it can"
            ) from None


class Job(NamedTuple):
    """What a backend knows about a run's job."""

    phase: Phase
    state: str = ""  # in the scheduler's own word, for the backend's `end_reason`
    restarts: int = 0  # how often it was requeued
    reason: str = ""  # why it is pending
    expected_start: str | None = None  # while it is pending, as an ISO time
    time_left_s: float | None = None  # while it runs, if it has a limit
    # A packed run has no job of its own. The fields above then sum up those of its batch:
    takers: Mapping[str, "Job"] = {}  # the jobs that the scheduler remembers, by their ids
    last_allocation: str | None = None  # once all have ended, the name of the last, if any started


class Backend(Protocol):
    """A scheduler as submitters and observers see it.

    A backend holds no state, and is called from several threads at once: it must not change the
    process's environment, folder or streams. A method that asks the scheduler may raise
    BackendError, and makes a fixed number of requests however many runs it is given.
    """

    @property
    def kind(self) -> str:
        """The value of `cluster.kind` that selects this backend."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def runs_in_foreground(self) -> bool:
        """Whether `hpcseq run` follows its runs unless told to detach."""

    @property
    def reads_run_folders(self) -> bool:
        """Whether it reads the records itself before it starts a run.

        If so, it waits for parents on any backend. If not, it can wait only for its own
        scheduler's jobs, which `submit` is given.
        """

    @property
    def has_queue(self) -> bool:
        """Whether a queue starts its runs. That calls their hooks, and skips cancelled ones."""

    @property
    def cache_s(self) -> float:
        """How long an observer reuses an answer of `look_up`, to spare the scheduler."""

    def is_here(self) -> bool:
        """Return whether this machine can submit to it, even if it does not answer just now."""

    def hook_environment(self) -> dict[str, str]:
        """Return this process's variables, without those that would break a job that a hook starts.

        The caller is a queue or, if there is none, a process of the run's job.
        """

    # Submitting, in the order of the calls.

    def batch_key(self, config: Config) -> object:
        """Return a value whose `repr` is the same for runs that can share a batch."""

    def check(self, configs: Sequence[Config]) -> None:
        """Raise UsageError if these runs, which share a batch key, could not run. Submit none."""

    def describe_cut(self, config: Config) -> str | None:
        """Return a notice if the run will get less than it asks for."""

    def script(self, config: Config, batch: JobBatch, size: int) -> str | None:
        """Return the script that `submit` would send, if any, without asking the scheduler."""

    def end_orphans(self, root: Root, runs: Collection[RunFolder], is_chosen: bool) -> None:
        """Stop whatever still works for these ids, whose folders are gone, and wait for its exit.

        Every backend is asked before new runs take the ids. Unless `is_chosen` by one of those
        runs, it may not be installed at all, and must find that out quickly.
        """

    def max_batch_size(self) -> int:
        """Return how many runs one batch may hold."""

    def destination(self) -> Destination:
        """Return what a submission must record for this backend to be found again."""

    def submit(self, config: Config, batch: JobBatch, size: int, after: Dependencies) -> Handover:
        """Start a batch of `size` runs that ask for the same as `config`, and hand it over.

        Return what `batch.hand_over` returns: someone else may have given the batch up first. The
        job must call that too as it starts, and exit if it gets another answer, since this process
        may die at any point. A process started here inherits blocked SIGINT, SIGHUP and SIGTERM.
        """

    def refusal(self, error: BackendError, config: Config) -> UsageError:
        """Explain to the user an error that `destination` or `submit` raised."""

    # Observing and controlling.

    def look_up(self, runs: Sequence[Submitted]) -> dict[RunFolder, Job]:
        """Return the jobs of runs that have been handed over to a job or a queue.

        A run that is left out counts as live, and its records say whether it has started.
        """

    def find_batches(self, names: Collection[str]) -> dict[str, Handover]:
        """Return the jobs of batches whose submitter died before it could record them."""

    def end_reason(self, submitted: Submitted, job: Job, attempt: Attempt | None) -> Failure:
        """Return why a job ended though its last attempt, if any, did not end the run."""

    def cancel(self, runs: Sequence[Submitted]) -> None:
        """Ask live runs to stop, and call `mark_cancelled` on each. Do not wait for them."""

    def signal_process(
        self, job_id: str | None, host: str, pid: int, signum: signal.Signals
    ) -> bool:
        """Signal a rank or a keeper for a drill, and return whether it was there to get it."""


class PackingBackend(Backend, Protocol):
    """A backend whose jobs take many runs each, so that a sweep fits under a limit on jobs."""

    def obstacle(self, config: Config) -> str | None:
        """Return the key, if any, that keeps such a run from sharing a job."""

    def size(self, config: Config, runs: int) -> tuple[int, int]:
        """Return how many jobs so many runs get, and how many runs each job runs at a time."""

    def has_room(self, config: Config) -> bool:
        """Return whether the user may submit one more job. In doubt, they may."""

    def withdraw_pending(self, runs: Sequence[Submitted]) -> None:
        """Cancel those of these runs' own jobs that have not started, and leave no mark."""


class Allocation(Protocol):
    """A job as it sees itself from inside, from its start until its end or its next requeue.

    Any method may block while it asks the scheduler. Only those that say so raise BackendError.
    """

    @property
    def name(self) -> str:
        """A name that is new at each start of the run's keepers.

        It names the rendezvous file, and `restart.in_place` counts the attempts that share it. In a
        scheduler's job it must be `JOB_ID.RESTARTS`, or in a packed one `JOB_ID.RESTARTS.TOKEN`,
        which `status` compares with the job's id and `Job.restarts`.
        """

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
        """Return the address at which the other tasks of a job of `nodes` nodes reach this one.

        With more than one node, a login node can reach it too.
        """

    def hosts(self) -> list[str]:
        """Return the job's nodes, in the order of their tasks. May raise BackendError."""

    def mem_mb(self) -> int | None:
        """Return the memory that the job has on each node, or None if no limit is known."""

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

    def explain_cancel(self) -> str | None:
        """Return what to tell the user if the run is cancelled only because its job has ended."""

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
        a second call does only what the first did not get to. The next allocation has the memory
        that the submission's decisions have asked for.
        """

    def could_get(
        self, run: RunFolder, avoid: str | None = None, mem_mb: int | None = None
    ) -> bool:
        """Return whether the run could get an allocation without this host, or with this memory."""

    def keep_queued_off(self, run: RunFolder, batch: JobBatch, hosts: Sequence[str]) -> None:
        """Keep the batch's runs that have yet to start off these hosts, in place of earlier ones.

        They ask for the same as `run`, and keep the hosts that they cannot do without. Raises
        BackendError.
        """

    def run_again(
        self,
        sibling: RunFolder,
        submission: Submission,
        suspects: Sequence[str],
        reopen: Callable[[], None],
    ) -> None:
        """Get an allocation for a run that has failed. Raises BackendError if there is none.

        Call `reopen`, which changes its last decision to a requeue, once observers would find that
        allocation on its way.
        """


class Task(NamedTuple):
    """One keeper's place in its allocation.

    Tasks must be numbered node by node, with the same number on each node.
    """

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
    time_limit_min: int | None = None  # of a job that the user holds, in place of `resources.time`
    spare_nodes: int = 0  # so many of `nodes`, the last ones, begin without ranks

    def config(self) -> Config:
        """Read the run's config, with the time limit that applies."""
        config = self.run.config()
        limit_min = self.time_limit_min
        return config if limit_min is None else under_time_limit(config, limit_min)


def under_time_limit(config: Config, limit_min: int) -> Config:
    """Return the config with a held job's time limit, or 0 for none, as `resources.time`."""
    resources = replace(config.resources, time=str(limit_min), min_time=None)
    return replace(config, resources=resources)


class Keepers(Protocol):
    """The keepers that a `Pool` has started for one allocation of a run."""

    @property
    def allocation(self) -> Allocation:
        """Their allocation, for whoever closes an attempt in their place."""

    def poll(self) -> bool:
        """Return whether any still runs. Once none does, their resources are free again."""

    def output(self) -> str:
        """Return the last lines that `cluster.setup` and the keepers printed."""


class Pool(Protocol):
    """The CPUs and GPUs on which one queue starts its batch's runs. Other queues may share them."""

    def start(self, run: RunFolder, submission: int, config: Config) -> Keepers | None:
        """Take resources for the run and start its keepers, or return None if it has to wait.

        Raises NoNextAllocation if it would wait for ever. The queue calls this several times a
        second for the run at its head.
        """

    def wait(self, timeout_s: float) -> None:
        """Sleep for so long at most: less if keepers exit."""


class Member(NamedTuple):
    """One of a batch's runs."""

    run: RunFolder
    submission: int  # its number


class Backlog(Protocol):
    """Where a queue's next run comes from. The queue lets go of each by `give_back` or `finish`."""

    @property
    def is_shared(self) -> bool:
        """Whether a run that is given back may go on in another queue."""

    def is_stopping(self) -> bool:
        """Return whether the scheduler has signalled the queue, and so its hooks too."""

    def first(self) -> Member | None:
        """Return the run to start next, if there is one now. The queue asks again and again."""

    def note_start(self, member: Member) -> None:
        """Move on from the first run, whose keepers have started."""

    def give_back(self, member: Member) -> None:
        """Take back a run whose keepers have exited before its end. It goes ahead of the rest."""

    def finish(self, member: Member) -> None:
        """Be done with a run that has ended or is dropped. It may still be the first."""

    def is_exhausted(self) -> bool:
        """Return whether the queue, in which nothing runs, should exit."""

    def close(self) -> Failure | None:
        """See to the runs that are left. If nothing will continue them, return why."""


class BatchJob(NamedTuple):
    """A job as its batch script sees it, outside any task."""

    run: RunFolder
    submission: int
    allocation: Allocation
    log: Path  # what the script and keeper 0 print
