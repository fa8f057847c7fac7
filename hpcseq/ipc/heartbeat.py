"""A page of memory that a rank shares with its keeper.

Unlike a pipe it cannot fill up, costs no system call, and can be read after the rank's death.
"""

import ctypes
import mmap
import os
import re
import stat
import tempfile
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from hpcseq.ipc.step_times import SharedStepTimes

# A rank that raises such an error saves as a survivor, and its keeper may count it as a victim.
FROM_A_COLLECTIVE = re.compile(r"gloo|nccl|c10d|TCPStore|Dist\w+Error", re.IGNORECASE)
_NOTE_BYTES = 1000
_MAP_FIXED = 0x10  # `mmap` does not offer it


class Phase(IntEnum):
    SILENT = 0  # the program does not use the worker API, or not yet
    JOINING = 1
    PREPARING = 2
    FIRST_STEP = 3
    STEPPING = 4
    SAVING = 5
    FINISHING = 6

    @property
    def in_loop(self) -> bool:
        return Phase.FIRST_STEP <= self < Phase.FINISHING


class EmergencySaveState(IntEnum):
    """What a rank has to do before it may be killed, such as saving."""

    NONE = 0
    ARMED = 1  # a thread waits for the keeper's request
    RUNNING = 2


class SharedMemoryFolder(NamedTuple):
    """The folder on the node that holds what a rank and its keeper share.

    The file names are those of release 0.1, whose running keepers may start today's ranks.
    """

    dir: Path

    @classmethod
    def create(cls, parent: Path | None = None) -> "SharedMemoryFolder":
        """Create an empty folder, by default in /dev/shm."""
        memory = Path("/dev/shm") if os.access("/dev/shm", os.W_OK) else None
        return cls(Path(tempfile.mkdtemp(prefix="hpcseq-rank-", dir=parent or memory)))

    def complete(self) -> None:
        """Create whatever is missing of the folder, the heartbeat's page and the FIFO."""
        with suppress(FileExistsError):
            self.dir.mkdir(mode=0o700)
        self.check_owner()
        with suppress(FileExistsError), self.heartbeat.open("xb") as page:
            page.write(bytes(ctypes.sizeof(Heartbeat)))
        with suppress(FileExistsError):
            os.mkfifo(self.emergency_save_fifo)

    def check_owner(self) -> None:
        """Raise OSError unless the folder is this user's. Anyone can take a removed one's name."""
        status = self.dir.lstat()
        # A container may run the rank as root.
        if not stat.S_ISDIR(status.st_mode) or os.getuid() not in (status.st_uid, 0):
            raise PermissionError(f"{self.dir} is not this user's folder")

    @property
    def heartbeat(self) -> Path:
        return self.dir / "pulse"

    @property
    def emergency_save_fifo(self) -> Path:
        return self.dir / "alarm"

    @property
    def rank_state(self) -> Path:
        return self.dir / "keepsakes"

    @property
    def memory_socket(self) -> Path:
        """Where the keeper takes and lends a checkpoint in memory. An older keeper has none."""
        return self.dir / "memory"

    @property
    def packages(self) -> Path:
        return self.dir / "packages.txt"


class Heartbeat(ctypes.Structure):
    """A rank's phase, step and count of beats. The rank writes it; the keeper only sets `stop`."""

    _fields_ = (
        ("raised", ctypes.c_bool),  # used by release 0.1 only
        ("stop", ctypes.c_bool),
        ("phase", ctypes.c_int8),
        ("emergency_save", ctypes.c_int8),
        ("step", ctypes.c_int64),
        ("beats", ctypes.c_int64),
        ("note", ctypes.c_char * _NOTE_BYTES),
        # Only append: a keeper that is running may be of an older release than its rank.
        ("save_s", ctypes.c_float),  # how long the last checkpoint took
        ("waiting_s", ctypes.c_int32),  # in one collective, before the loop
        ("logs_metrics", ctypes.c_bool),  # the rank writes `metrics.jsonl`, so its keeper must not
        ("is_pruned", ctypes.c_bool),  # the ranks have saved, and exit for early stopping
        ("step_times", SharedStepTimes),
    )

    @classmethod
    def open(cls, path: Path) -> "Heartbeat":
        with path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) < ctypes.sizeof(cls):
                file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(cls)))

    def remap(self, descriptor: int) -> None:
        """Put another file's page in this one's place, for everyone who holds this object."""
        address, size = (
            ctypes.c_void_p(ctypes.addressof(self)),
            ctypes.c_size_t(ctypes.sizeof(self)),
        )
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        ctypes.CDLL(None).mmap(address, size, access, flags, descriptor, ctypes.c_long(0))

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        self.beats += 1

    def beat(self) -> None:
        self.beats += 1

    def set_note(self, text: str) -> None:
        self.note = text.encode(errors="replace")[:_NOTE_BYTES]
