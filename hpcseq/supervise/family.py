"""A rank and every process that descends from it: finding them, and leaving none behind."""

import asyncio
import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

# Its input closes when the keeper dies, however that happens, and then it ends the rank's session.
_GUARD = """trap '' HUP INT QUIT TERM USR1 USR2
read leader && { read _; kill -KILL "-$leader"; pkill -KILL -s "$leader"; }
rm -rf "$0"
"""
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.02


class Family:
    """Made before the rank starts, so that there is no moment without a guard."""

    def __init__(self, scratch_dir: Path, standby_pid: Callable[[], int | None]) -> None:
        if sys.platform == "linux":  # orphans come to us, daemons too
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._leader: int
        self._scratch_dir, self._standby_pid = scratch_dir, standby_pid
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, scratch_dir],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def adopt(self, leader: int) -> None:
        self._leader = leader
        assert self._guard.stdin
        os.write(self._guard.stdin.fileno(), f"{leader}\n".encode())

    def ask_to_stop(self, signum: signal.Signals) -> None:
        """Signal the program, and not the container runtime that it needs in order to save."""
        _send(signum, [each for each in self._members() if not _serves_a_container(each)])

    def kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader, signal.SIGKILL)

    def interpreter(self) -> psutil.Process | None:
        """The topmost Python process, which a shell script may have started."""
        with suppress(psutil.Error):
            leader = psutil.Process(self._leader)
            for process in (leader, *leader.children(recursive=True)):
                with suppress(psutil.Error):  # a setuid container runtime does not say
                    if Path(process.exe()).name.lower().startswith("python"):
                        return process
        return None

    def has_survivors(self) -> bool:
        """Whether any outlives the leader. It reaps those who have died as our orphans."""
        found = False
        for process in self._members():
            with suppress(psutil.Error, ChildProcessError):
                is_zombie = process.status() == psutil.STATUS_ZOMBIE
                found |= not (is_zombie and os.waitpid(process.pid, os.WNOHANG)[0])
        return found

    def running_pids(self) -> set[int]:
        pids = set()
        for process in self._members():
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    pids.add(process.pid)
        return pids

    async def end(self) -> None:
        """Once the leader is dead, see to the rest."""
        self.kill_group()
        while self.has_survivors():
            _send(signal.SIGKILL, self._members())
            await asyncio.sleep(_POLL_S)
        self.dismiss_guard()

    def dismiss_guard(self) -> None:
        self._guard.kill()
        self._guard.communicate()
        shutil.rmtree(self._scratch_dir, ignore_errors=True)

    def _members(self) -> list[psutil.Process]:
        # The rank left the keeper's session, where Slurm's commands may be running.
        members, others = [], (os.getsid(0), self._guard.pid, self._standby_pid())
        for process in psutil.Process().children(recursive=True):
            with suppress(ProcessLookupError):
                if os.getsid(process.pid) not in others:
                    members.append(process)
        return members


def _send(signum: signal.Signals, processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signum)


def _serves_a_container(process: psutil.Process) -> bool:
    """Whether it serves files through FUSE, as `squashfuse` does those of an image."""
    with suppress(OSError):
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(OSError):
                if descriptor.readlink() == Path("/dev/fuse"):
                    return True
    return False
