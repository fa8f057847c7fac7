"""A rank and every process that descends from it: finding them, and leaving none behind."""

import asyncio
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from hpcseq.supervise.keeper import build_locks
from hpcseq.supervise.keeper.usage.processes import Descendants

# The guard is a shell that reads the rank's pid from the keeper. Its input closes when the keeper
# dies, however that happens, and it then kills the rank's session and removes its shared folder.
_GUARD = """trap '' HUP INT QUIT TERM USR1 USR2
read leader && { read _; kill -KILL "-$leader"; pkill -KILL -s "$leader"; }
rm -rf "$0"
"""
# The canary is a shell that dies of a signal sent to every process of the job, as Slurm's are. That
# tells such a signal from one that only the keeper got.
_CANARY = "trap '' HUP QUIT USR1 USR2; read _"
# These pass a signal on to their child, which would then get it twice.
_FORWARDERS = ("timeout", "uv", "starter", "starter-suid", "appinit", "sinit", "tini", "dumb-init")
# A program fails in mid-save if these die: its output's reader, and torch's loader workers.
_HELPERS = ("tee", "pt_data_worker")
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.02


class ProcessTree:
    """The processes of one rank. The one that the keeper starts is their leader.

    Create it before the rank starts, so that there is no moment without a guard.
    """

    def __init__(self, shared_dir: Path, fork_server_pid: Callable[[], int | None]) -> None:
        if sys.platform == "linux":  # adopt the rank's orphans, daemons too
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._leader: int
        self._shared_dir, self._fork_server_pid = shared_dir, fork_server_pid
        self._guard, self._canary = _start_shell(_GUARD, shared_dir), _start_shell(_CANARY)
        self._missed_signal = False
        self._descendants, self._searching = Descendants(), threading.Lock()

    def adopt(self, leader: int) -> None:
        """Take charge of the rank that has just started."""
        self._leader = leader
        self._missed_signal = self._canary.poll() is not None  # it came before the rank began
        assert self._guard.stdin
        os.write(self._guard.stdin.fileno(), f"{leader}\n".encode())

    def has_received(self, signum: signal.Signals) -> bool:
        """Return whether someone has sent this SIGTERM or SIGINT to every process of the rank."""
        return self._canary.poll() == -signum and not self._missed_signal

    def ask_to_stop(self, signum: signal.Signals) -> None:
        """Signal the program once, and none of the processes that it needs in order to save."""
        _send(signum, [each for each in self._members() if not _is_spared(each)])

    def kill_group(self) -> None:
        """Kill the leader's process group. `end` finds those that have left it."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader, signal.SIGKILL)

    def interpreter(self) -> psutil.Process | None:
        """Return the topmost Python process, which a shell script may have started."""
        with suppress(psutil.Error):
            for process in _from_the_top(psutil.Process(self._leader)):
                with suppress(psutil.Error):  # a setuid container runtime does not say
                    if Path(process.exe()).name.lower().startswith("python"):
                        return process
        return None

    def reap(self) -> bool:
        """Reap the processes that have died as our orphans, and return whether any is left."""
        is_any_left = False
        for process in self._members():
            with suppress(psutil.Error, ChildProcessError):
                is_zombie = process.status() == psutil.STATUS_ZOMBIE
                is_reaped = is_zombie and os.waitpid(process.pid, os.WNOHANG)[0]
                if not is_reaped:
                    is_any_left = True
        return is_any_left

    def running_pids(self) -> set[int]:
        pids = set()
        for process in self._members():
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    pids.add(process.pid)
        return pids

    async def end(self) -> None:
        """Once the leader is dead, kill the rest, clear the locks that they held, and `close`."""
        self.kill_group()
        while self.reap():
            _send(signal.SIGKILL, self._members())
            await asyncio.sleep(_POLL_S)
        if locks := build_locks.taken(self._shared_dir):
            await asyncio.to_thread(build_locks.clear, locks)
        self.close()

    def close(self) -> None:
        """End the guard and the canary, and remove the rank's shared-memory folder."""
        for shell in (self._guard, self._canary):
            shell.kill()
            shell.communicate()
        shutil.rmtree(self._shared_dir, ignore_errors=True)

    def _members(self) -> list[psutil.Process]:
        """Return the keeper's descendants, but for its own helpers."""
        # The rank left the keeper's session, where Slurm's commands may be running.
        own_sessions = (os.getsid(0), self._guard.pid, self._canary.pid, self._fork_server_pid())
        members = []
        for pid in self._descendant_pids():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(pid) not in own_sessions:
                    members.append(psutil.Process(pid))
        return members

    def _descendant_pids(self) -> list[int]:
        if sys.platform != "linux":
            return [each.pid for each in psutil.Process().children(recursive=True)]
        with self._searching:  # the activity watcher asks from a thread
            return list(self._descendants.read())


def _from_the_top(leader: psutil.Process) -> Iterator[psutil.Process]:
    """Yield a process and then its descendants, for which psutil reads all of the node's."""
    yield leader
    yield from leader.children(recursive=True)


def _start_shell(script: str, *words: Path) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        ["/bin/sh", "-c", script, *words],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _send(signum: signal.Signals, processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signum)


def _is_spared(process: psutil.Process) -> bool:
    """Return whether the stop signal must not be sent to this process."""
    with suppress(psutil.Error):
        if process.name() in _HELPERS or (process.name() in _FORWARDERS and process.children()):
            return True
    return _serves_a_container(process)


def _serves_a_container(process: psutil.Process) -> bool:
    """Return whether it serves files through FUSE, as `squashfuse` does those of an image."""
    with suppress(OSError):
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(OSError):
                if descriptor.readlink() == Path("/dev/fuse"):
                    return True
    return False
