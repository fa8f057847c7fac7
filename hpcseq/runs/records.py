"""What a run folder records, as JSON. Each file has one writer at a time."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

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
]
# What is known beyond the cause. Code branches on these, and never on a message's text.
FailureCode = Literal[
    "disk_full",
    "quota_exceeded",
    "no_locks",  # the file system has none
    "root_unwritable",
    "setup_failed",  # a command of `cluster.setup`
    "parent_failed",  # a run that this one was to start after
    "gpu_memory",  # it ran out, and not the host's
    "crashed_at_shutdown",  # after the program's last line
    "killed_under_wrapper",  # by a signal that the command around the program hid
]
Action = Literal["complete", "restart", "requeue", "fail", "cancel"]

FINAL_STATES: dict[Action, State] = {
    "complete": "completed",
    "fail": "failed",
    "cancel": "cancelled",
}


class Stored(Struct):
    """All that every format of a run or a checkpoint has in common."""

    format: int


def refuse_newer(path: Path, found: int, known: int) -> None:
    if found > known:
        raise UsageError(
            f"{path} has format {found}, and this hpcseq reads up to format {known}; upgrade hpcseq"
        )


class Identity(Stored):
    """What a run is. Written once."""

    name: str
    command: list[str]
    cwd: str
    keys: dict[str, Any]  # those that decide its id, by their dotted names
    created: float


class Code(Struct, frozen=True):
    """The user's code at a submission."""

    project: str  # its folder
    snapshot: str  # the name of its copy
    commit: str | None


class Submission(Struct):
    """One request to run it: the first `run`, or a later resume."""

    number: int
    local: bool
    batch: str  # the name of its folder
    index: int  # in the batch
    versions: dict[str, str]
    code: Code | None = None
    after: dict[str, int] = {}  # the runs that it waits for, and their submissions
    earlier_jobs: list[str] = []  # Slurm would not requeue these, so each submitted the next
    cluster: str | None = None  # the Slurm that has its job; others may share the file system


class Process(Struct, frozen=True):
    host: str
    pid: int
    time: float  # when it was known to live


class Handover(Struct, frozen=True):
    """Who runs a batch. With neither a job nor a queue, nobody ever may."""

    job: str | None = None
    is_array: bool = False
    queue: Process | None = None

    @classmethod
    def to_job_of(cls, job_id: str) -> "Handover":
        job, _, index = job_id.partition("_")
        return cls(job, bool(index))

    def job_id(self, index: int) -> str | None:
        return f"{self.job}_{index}" if self.is_array else self.job


NOBODY = Handover()


class Rank(Struct):
    rank: int
    host: str
    pid: int | None  # None until it has started
    keeper_pid: int
    warm: bool = False  # forked off the standby, and not started afresh


class CheckResult(Struct, omit_defaults=True):
    """The outcome of one check of a node."""

    # A broken host is worth a requeue elsewhere; an error would follow the run there.
    level: Literal["ok", "warning", "broken_host", "error"]
    text: str
    key: str | None = None  # the config key at fault


class StackGroup(Struct):
    """Ranks of a hung gang that stand at the same place."""

    ranks: list[int]
    stack: str


class Failure(Struct, omit_defaults=True):
    """The first cause of an attempt's end."""

    cause: Cause
    message: str
    rank: int | None = None
    host: str | None = None
    signal: str | None = None
    step: int | None = None
    note: str = ""  # what the rank said it was working on
    stack: str = ""
    output: str = ""  # the rank's last lines
    peak_mb: int | None = None
    broken_host: bool = False  # the hardware is at fault, so another try there is pointless
    peer: str | None = None  # the host that `host` fell silent to; either may be at fault
    key: str | None = None  # the config key at fault
    victims: list[int] = []
    groups: list[StackGroup] = []
    code: FailureCode | None = None

    @property
    def first_line(self) -> str:
        return self.message.partition("\n")[0]


class Decision(Struct, omit_defaults=True):
    action: Action
    reason: str
    delay_s: float = 0
    exclude: list[str] = []
    code: Literal["no_next_job"] | None = None  # the scheduler refused the requeue that was due


class Attempt(Struct):
    """One start of the gang. It is open until it has a decision."""

    number: int
    submission: int
    allocation: str  # changes with every requeue
    started: float
    from_step: int  # of the newest checkpoint at its start
    gpus: int = 0  # on all nodes
    ranks: list[Rank] = []
    findings: dict[str, list[CheckResult]] = {}  # by host
    ended: float | None = None
    save_s: float = 0  # how long its last save or its stop took, whichever was longer
    stalled: bool = False  # its ranks mostly waited for each other, and never began their steps
    progressed: bool = False
    cannot_save: bool = False  # its last try at a checkpoint failed
    failure: Failure | None = None
    decision: Decision | None = None


class Pace(Struct):
    """An attempt's steps up to its newest checkpoint. Rank 0 writes it."""

    total: int | None  # steps in the whole run, if the program knows
    first_step: int  # the one that it resumed from
    began: float
    step: int
    seconds: float = 0  # spent in those steps, and not in saving
