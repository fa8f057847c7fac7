"""What keepers and their coordinator say to each other: one small JSON object a line."""

import asyncio
from typing import Any, Generic, TypeVar

import msgspec

from hpcseq.ipc.heartbeat import Phase
from hpcseq.ipc.memory_checkpoint import Label
from hpcseq.ipc.rank_end import Exit, ParsedLog
from hpcseq.ipc.step_times import StepTimes
from hpcseq.runs.records import CheckResult, Failure

MAX_LINE_BYTES = 1 << 20


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    pass


class Rendezvous(Message):
    """The content of the file through which keepers find their coordinator, or a terminal them."""

    address: str
    port: int
    secret: str


class TerminalHello(Message):
    """The first line from `run --debug` to its rank's keeper. The rank's input follows it."""

    secret: str
    size: tuple[int, int] | None  # the terminal's rows and columns, or None if there is none


# From a keeper


class Hello(Message):
    """A keeper's first message."""

    secret: str
    keeper_id: int  # its task's index in the job, which need not be its rank
    host: str
    keeper_pid: int
    node: int = 0
    local_index: int = 0  # among the keepers of its node


class Checked(Message):
    """The results of the checks before a rank starts."""

    findings: list[CheckResult]


class Started(Message):
    """The rank is running. It is `warm` if the fork server started it."""

    pid: int
    warm: bool = False


class Beat(Message):
    """The keeper's heartbeat, sent every tick, with what its rank is doing."""

    phase: Phase = Phase.SILENT
    beats: int = 0
    output_bytes: int = 0
    stopped: bool = False  # by SIGSTOP
    save_s: float = 0  # how long the last checkpoint took
    waiting_s: int = 0  # in one collective, before the loop
    still_s: int = 0  # for how long none of its processes has worked
    has_raised: bool = False  # an exception that will end it, once its clean-up is done


class GpuUse(msgspec.Struct, frozen=True):
    """What a run has used of one node's GPUs so far."""

    busy_s: float  # of `seconds`
    seconds: float  # for which their load is known, summed over the GPUs
    mem_mb: int | None  # the peak of the fullest
    total_mb: int | None  # of that one


class Used(Message):
    """A sample of what the rank uses, with all its processes. The last one comes before `Ended`."""

    seconds: float  # since the rank started
    cpu_s: float  # in that time
    mem_mb: int  # now
    peak_mb: int  # since the sample before
    is_last: bool = False
    is_hidden: bool = False  # the program runs outside the rank's process tree, as under Docker
    gpus: GpuUse | None = None  # from a node's first keeper
    step_times: StepTimes = msgspec.field(default_factory=StepTimes)


class Signalled(Message):
    """The keeper has received SIGTERM or SIGINT."""

    signal: str


class Pruned(Message):
    """The run has lost at a rung of early stopping, and is to end."""


class Saved(Message):
    """The answer to `Save`, whatever the rank made of it."""


class Holding(Message):
    """The keeper now has this checkpoint in its memory, or none."""

    keeper_id: int
    label: Label | None


class Writing(Message):
    """The keeper has begun the write behind."""

    step: int
    host: str


class Written(Message):
    """The answer to `WriteBehind`. With no error, this step or a later one is durable."""

    attempt: int
    label: Label
    host: str
    error: str


class Ended(Message):
    """The rank has ended, or could not start. This is all that `diagnosis` has to go by."""

    rank: int
    host: str
    code: int  # minus the signal's number for death by signal
    start_failure: Failure | None = None  # why the rank, or its program, never started
    killed: bool = False  # by its keeper
    stopped: bool = False  # by SIGSTOP, when its keeper killed it
    followed: bool = False  # it stopped only because another rank was told to
    exit: Exit | None = None  # None if no Python of the rank left a record
    oom_killed: bool = False
    phase: Phase = Phase.SILENT
    step: int | None = None
    note: str = ""
    peak_mb: int | None = None
    log: ParsedLog = msgspec.field(default_factory=ParsedLog)
    still_s: float | None = None  # as in `Beat`, measured only if the end had no known cause


class Imported(Message):
    """A line of a rank's journal of imports, which the coordinator passes on to the spares.

    An empty one comes first. It says that the run's command does start a fork server.
    """

    entry: str


# From the coordinator


class Start(Message):
    """Start a rank for this attempt."""

    attempt: int
    master_address: str
    master_port: int
    reached_at: str  # the first node's address that the other nodes' keepers connected to
    rank: int
    local_rank: int
    node: int
    nodes: int
    world_size: int
    node_keepers: list[int] = []  # their pids, for the node's first keeper
    hosts: list[str] = []  # of all the ranks, in order, if the job has spare nodes
    reports_imports: bool = False  # for the spares


class StandBy(Message):
    """Check this spare node, and prepare to run a rank like the one given."""

    like: Start


class Stop(Message):
    """Ask the rank to save and exit."""

    after_signal: bool = False  # to some keeper; if it was Slurm's, it will reach every rank too


class Save(Message):
    """Let the rank save what it can without its peers, since the attempt is ending."""

    # Now and not with `Kill`: under gloo, the first rank's death ends the others' collectives.
    dump_collectives: bool = False


class Kill(Message):
    """Kill the rank and every process that it started."""

    dump_stack: bool = False
    after_saving: bool = False  # for a keeper that has no coordinator to wait for its `Saved`


class WriteBehind(Message):
    """One keeper is to write a checkpoint from its memory, through this attempt's fence."""

    attempt: int
    label: Label
    keeper_id: int
    is_urgent: bool  # if not, it first lets its rank take a step


class Release(Message):
    """Stop any write behind. Free a checkpoint that an earlier attempt saved, once it is loaded."""

    before_attempt: int


class Ping(Message):
    """The coordinator's heartbeat, sent every tick."""


class Dismiss(Message):
    """Exit: this allocation has no more attempts."""


MemoryReport = Holding | Writing | Written
MemoryOrder = WriteBehind | Release
Report = (
    Hello
    | Checked
    | Started
    | Beat
    | Used
    | Signalled
    | Pruned
    | Saved
    | Ended
    | Imported
    | MemoryReport
)
KeeperOrder = Start | Stop | Save | Kill | Ping | Dismiss | StandBy | Imported | MemoryOrder
Heard = TypeVar("Heard")


class Link(Generic[Heard]):
    """One end of the TCP connection between a keeper and the coordinator."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, hears: Any):
        self._reader, self._writer = reader, writer
        self._decoder: msgspec.json.Decoder[Heard] = msgspec.json.Decoder(hears)

    @property
    def own_address(self) -> str:
        """The address of this end. A socket for both IP versions gives IPv4's in IPv6's form."""
        return str(self._writer.get_extra_info("sockname")[0]).removeprefix("::ffff:")

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(msgspec.json.encode(message) + b"\n")

    async def receive(self) -> Heard | None:
        """Return the next message, or None once the other end is gone or sends something else."""
        try:
            return self._decoder.decode(await self._reader.readline())
        except (OSError, ValueError, RecursionError, msgspec.DecodeError):
            return None

    def close(self) -> None:
        self._writer.close()
