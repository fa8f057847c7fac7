"""The JSON records in a run's folder and a batch's folder. Each file has one writer at a time.

Field names are part of the stored format (docs/formats.md). A new field needs a default, so that
older files can still be read. Times are Unix times, in seconds.
"""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from hpcseq.errors import UsageError

FORMAT = 1

State = Literal["queued", "running", "completed", "failed", "cancelled"]
Cause = Literal[
    "signal",
    "exception",
    "exit",
    "out_of_memory",
    "device",
    "network",
    "hang",
    "node_lost",
    "preempted",
    "time_limit",
    "cancelled",
    "diverged",
]
INTERRUPTIONS = ("preempted", "time_limit")  # causes that are no fault of anyone's
# Where an exception or an exit comes from. Only that of the program fails a run at once.
Origin = Literal["program", "outside", "unknown"]
# What is known beyond the cause. Code branches on these, and never on a message's text.
FailureCode = Literal[
    "disk_full",
    "quota_exceeded",
    "no_locks",  # the file system has none
    "root_unwritable",
    "setup_failed",  # a command of `cluster.setup`
    "parent_failed",  # a run that this one was to start after
    "gpu_memory",  # it ran out, and not the host's
    "gpu_held",  # its memory ran out because another process holds much of it
    "gpu_busy",  # it takes one process at a time, and has one
    "crashed_at_shutdown",  # after the program's last line
    "inner_srun",  # an srun in the command waited for what the ranks hold
    "killed_under_wrapper",  # by a signal that the command around the program hid
    "nothing_to_resume",  # `restart.args` asked for a checkpoint, and none was saved yet
    "rank_still_working",  # its peers timed out in a collective while it worked
    "pruned",  # early stopping cancelled it
    "over_mem_limit",  # a packed run held more than its own `resources.mem`
]
Action = Literal["complete", "restart", "requeue", "fail", "cancel"]
DecisionCode = Literal[
    "no_next_job",  # the scheduler refused the requeue that was due
    "other_nodes",  # the requeue or the spare is to find out whether the node is at fault
    "more_memory",  # the requeue asks for `mem_mb`
    "alone",  # the requeue is to run with no other run on its GPUs or in its job
]

FINAL_STATES: dict[Action, State] = {
    "complete": "completed",
    "fail": "failed",
    "cancel": "cancelled",
}


class Stored(Struct):
    """The one field that every format of a run or a checkpoint has, so it can be read first."""

    format: int  # the version of the stored format


def refuse_newer(path: Path, found: int, known: int) -> None:
    """Raise UsageError if what is stored at `path` has a newer format than this release knows."""
    if found > known:
        raise UsageError(
            f"{path} has format {found}, and this hpcseq reads up to format {known}; upgrade hpcseq"
        )


class Parent(Struct, frozen=True):
    """The checkpoint that a fork started from."""

    id: str  # of the run that saved it
    step: int  # its step


class Identity(Stored):
    """`run.json`: what a run is. It is written once."""

    name: str  # the config's `name`
    command: list[str]  # empty for the built-in trainer
    cwd: str  # the folder in which the ranks start
    keys: dict[str, Any]  # the config's values that decide the id, by their dotted names
    created: float  # when it was first submitted
    parent: Parent | None = None  # if it is a fork
    typed_command: list[str] | None = None  # with `${args.lr}` unfilled; None in earlier releases
    references: dict[str, Any] = {}  # the config's values that refer to others, unresolved


class Code(Struct, frozen=True):
    """Which version of the user's code a submission runs."""

    project: str  # the folder that was copied
    snapshot: str  # the name of the copy, under `ROOT/.code`
    commit: str | None  # git's HEAD, if the project has one


class Submission(Struct):
    """`submission.json`: one request to run a run, either the first or a later resume."""

    number: int  # counts from 1
    local: bool  # whether it runs in a local queue, and not under Slurm
    batch: str  # the name of its batch, under `ROOT/.jobs`
    index: int  # its position in the batch
    versions: dict[str, str]  # the submitter's versions of Python and the main libraries
    code: Code | None = None  # None if it runs without a code snapshot
    after: dict[str, int] = {}  # the id and submission number of each run that it waits for
    earlier_jobs: list[str] = []  # jobs that Slurm would not requeue; each submitted the next
    cluster: str | None = None  # its job's Slurm cluster; several may share one file system
    held_job: str | None = None  # under `cluster=allocation`, the user's own job that it runs in
    debug_rank: int | None = None  # under `run --debug`, the rank that gets the terminal
    first_batch: str | None = None  # its batch before a successor job moved it to another
    packed: bool = False  # whether any job of its batch may take it, so that it has none of its own

    @property
    def sweep(self) -> str:
        """The name of the batch that it was submitted in, together with its siblings."""
        return self.first_batch or self.batch


class Process(Struct, frozen=True):
    """A process on some host, recorded so that others can tell whether it is still alive."""

    host: str  # the host's name
    pid: int  # its id on that host
    time: float  # when it was alive; a process that started later has only reused the pid


class Handover(Struct, frozen=True):
    """`handover.json`: the Slurm job or the local queue to which a batch was handed.

    It can be written only once, so a batch never runs twice. With neither a job nor a queue it is
    `NOBODY`: the submission was abandoned, and a job that turns up late must not touch the runs.
    """

    job: str | None = None  # Slurm's id of the job, or of the whole array
    is_array: bool = False  # whether each run is one task of a job array
    queue: Process | None = None  # the process of the local queue

    @classmethod
    def to_job_of(cls, job_id: str) -> "Handover":
        """Return the handover to a job such as `17`, or to the array of a task such as `17_3`."""
        job, _, index = job_id.partition("_")
        return cls(job, bool(index))

    def job_id(self, index: int) -> str | None:
        """Return Slurm's job id for the run at this index of the batch, or None without a job."""
        return f"{self.job}_{index}" if self.is_array else self.job


NOBODY = Handover()


class Rank(Struct):
    """Where one rank of an attempt runs."""

    rank: int  # its global rank
    host: str  # its node's name
    pid: int | None  # None until it has started
    keeper_pid: int  # the pid of its keeper, on the same host
    warm: bool = False  # whether it came from the fork server, and was not started afresh


class CheckResult(Struct, omit_defaults=True):
    """The outcome of one check of a node."""

    # After "broken_host" a requeue on other nodes may help. An "error" would follow the run there.
    level: Literal["ok", "warning", "broken_host", "error"]
    text: str  # what was found, for the user
    key: str | None = None  # the config key at fault


class StackGroup(Struct):
    """The ranks of a hung attempt that have the same stack."""

    ranks: list[int]  # their global ranks
    stack: str  # the stack that they share, as text


class Failure(Struct, omit_defaults=True):
    """The first cause of an attempt's end, as opposed to the errors that followed from it."""

    cause: Cause  # the kind of failure, which the restart policy goes by
    message: str  # for the user; no code may branch on it
    rank: int | None = None  # the rank at fault, if it is known
    host: str | None = None  # the node at fault, if it is known
    signal: str | None = None  # the name of the signal that killed the rank
    step: int | None = None  # the step that the rank had reached
    note: str = ""  # what the rank was working on, from `Loop.note`
    stack: str = ""  # the rank's traceback, or its stack when it crashed or hung
    output: str = ""  # the last lines of the rank's log
    peak_mb: int | None = None  # the rank's peak resident memory
    broken_host: bool = False  # the hardware is at fault, so another try there is pointless
    peer: str | None = None  # the host that lost contact with `host`; either may be at fault
    key: str | None = None  # the config key at fault
    victims: list[int] = []  # the ranks that failed only as a consequence
    groups: list[StackGroup] = []  # for a hang, the ranks grouped by their stacks
    code: FailureCode | None = None  # says more exactly what went wrong, for code to branch on
    origin: Origin = "program"  # of an exception, an exit or a lack of memory

    @property
    def is_pruned(self) -> bool:
        """Whether it is early stopping's doing."""
        return self.code == "pruned"

    @property
    def is_out_of_host_memory(self) -> bool:
        return self.cause == "out_of_memory" and self.code not in ("gpu_memory", "gpu_held")

    @property
    def first_line(self) -> str:
        return self.message.partition("\n")[0]


class Decision(Struct, omit_defaults=True):
    """What the restart policy decided to do after an attempt."""

    action: Action  # "restart" stays in the allocation, and "requeue" asks for a new one
    reason: str  # for the user; no code may branch on it
    delay_s: float = 0  # how long to wait before the next attempt
    exclude: list[str] = []  # the nodes that the next allocation should avoid
    code: DecisionCode | None = None  # says more exactly what was decided, for code to branch on
    mem_mb: int | None = None  # of each node, from the next allocation on
    replaced: dict[str, str] = {}  # for a restart: each node that leaves, and its spare


class Attempt(Struct):
    """`attempt.json`: one start of all the ranks. The attempt is open until it has a decision."""

    number: int  # counts from 1, across all submissions
    submission: int  # the number of the submission that it belongs to
    allocation: str  # identifies the allocation, and changes with every requeue
    started: float  # when it began
    from_step: int  # the step of the newest checkpoint when it began, even if only in memory, or 0
    gpus: int = 0  # the total over all nodes, spares included
    ranks: list[Rank] = []  # where each rank runs
    findings: dict[str, list[CheckResult]] = {}  # the results of the node checks, by host
    ended: float | None = None  # None until its end is recorded
    save_s: float = 0  # how long its last save or its stop took, whichever was longer
    stalled: bool = False  # it ended in a standstill, or its ranks mostly waited for each other
    progressed: bool = False  # whether it made progress, for `restart.max_without_progress`
    cannot_save: bool = False  # its last try at a checkpoint failed
    failure: Failure | None = None  # why it ended, unless it completed
    decision: Decision | None = None  # what follows it
    mem_mb: int | None = None  # that its allocation had on each node, if that is known
    unsaved_s: float = 0  # of work that an exception, an exit or a hang has cost it

    @property
    def final_state(self) -> State | None:
        """The state in which it left the run, or None if the run goes on."""
        return FINAL_STATES.get(self.decision.action) if self.decision else None


class BadNode(Struct):
    """`ROOT/.bad-nodes/HOST.json`: a node on which runs failed while their siblings got on."""

    host: str  # the scheduler's name for it
    expires: float  # when runs may use it again
    batch: str  # the name of the sweep's batch, whose jobs take the entry back if it proves wrong
    runs: list[str]  # the ids of those that failed there
    error: str  # the first line of one of their errors


class Pace(Struct):
    """`pace.json`: how fast an attempt stepped, up to its newest checkpoint.

    Rank 0 writes it. With `metrics.*` its keeper does, up to the newest step that it has read.
    """

    total: int | None  # steps in the whole run, if the program knows
    first_step: int  # the step that the attempt resumed from
    began: float  # when it began to step
    step: int  # the step that it had reached when this was written
    seconds: float = 0  # the time spent in those steps, without the time spent saving


class SlowRank(Struct):
    """A rank that the others steadily wait for."""

    rank: int
    host: str
    waited_share: float  # of a step, that the others spend waiting for it


class Asked(Struct):
    """What an attempt's config asked for, so that advice on thousands of runs parses no config."""

    mem_mb: int | None = None  # if the run is held to it
    may_raise_mem: bool = False  # under `restart.max_mem`
    cpus_per_proc: int | None = None
    gpus_per_node: int = 0
    nodes: int = 1
    pack: int = 1


class ResourceUse(Struct):
    """`usage.json`: what an attempt has used so far. What is unknown is None.

    The coordinator writes it, from the keepers' samples.
    """

    seconds: float = 0  # the time that the means cover
    peak_mem_mb: int | None = None  # of the fullest node
    cpu_cores: float | None = None  # the mean of a rank, with its child processes
    gpu_util: float | None = None  # the mean of a GPU, from 0 to 1
    gpu_mem_mb: int | None = None  # the peak of the fullest GPU
    data_wait: float | None = None  # the share of a step spent waiting for data, from 0 to 1
    slow_ranks: list[SlowRank] | None = None
    # What the attempt had. Its memory is in the attempt's record.
    cpus: int | None = None  # of a rank
    gpu_total_mb: int | None = None  # of the GPU that `gpu_mem_mb` is about
    asked: Asked = field(default_factory=Asked)
