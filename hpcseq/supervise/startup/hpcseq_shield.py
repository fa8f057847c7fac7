"""Shielding processes from Slurm's SIGTERM, which reaches every process of a job.

Two kinds of process must outlive it. One is a program that saves on another signal. The other is a
worker that `multiprocessing` starts as a new program, under "spawn" or "forkserver" (which is not
hpcseq's fork server). Such a worker inherits no patch from the rank, and importing torch takes it
seconds, so this runs before any of its own code.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import hpcseq_internals as internals

VARIABLE = "HPCSEQ_SHIELDED_BY"  # the pid of a rank that finishes its step after a SIGTERM
THREAD = "hpcseq-shield"  # the worker API knows a shielded process by this name
_POLL_S = 0.5
_KEEPER_S = 2  # for the keeper to say that a SIGTERM was the job's
_STOP_FLAG = 1  # the offset of `stop` in `hpcseq.ipc.heartbeat.Heartbeat`


def shield_if_worker() -> None:
    """Make a `multiprocessing` worker, and its forks, ignore SIGTERM unless its owner sent it."""
    argv = getattr(sys, "orig_argv", [])
    command = argv[-len(sys.argv)] if argv and sys.argv[0] == "-c" else ""
    is_server = "from multiprocessing.forkserver import main" in command
    if not (is_server or "from multiprocessing.spawn import spawn_main" in command):
        return
    rank = int(os.environ[VARIABLE])
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # later threads inherit this
    os.register_at_fork(after_in_child=lambda: _listen(rank))
    _unshield_commands()
    if not is_server:  # which must fork without threads, and ends when its last client has
        _listen(rank)


def shield_once_handled(stop_signal: int, is_nested: bool) -> None:
    """Once the program handles its stop signal, keep the job's SIGTERM from killing it first."""
    set_handler = signal.signal

    def shield() -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # else it has asked for that too
            set_handler(signal.SIGTERM, _die_unless_stopping)
            if VARIABLE not in os.environ:
                os.putenv(VARIABLE, str(os.getpid()))  # keeps it out of the import journal

    @wraps(set_handler)
    def set_and_shield(signalnum: int, handler: Any) -> Any:
        previous = set_handler(signalnum, handler)
        if signalnum == stop_signal and callable(handler):
            shield()
        return previous

    forking = threading.local()

    def before_fork() -> None:
        """Block SIGTERM, since Python drops a signal that a fork catches in its first moments."""
        is_shielded = signal.getsignal(signal.SIGTERM) is _die_unless_stopping
        blocked = [signal.SIGTERM] if is_shielded else []
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)

    def after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_fork() -> None:
        if signal.getsignal(signal.SIGTERM) is _die_unless_stopping:
            set_handler(signal.SIGTERM, signal.SIG_DFL)  # its parent may want to terminate it
            if hasattr(signal, "sigwaitinfo"):
                rank = os.getppid()
                internals.before_loader_worker_starts(lambda: _shield_loader_worker(rank))
        after_fork()

    signal.signal = set_and_shield
    os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=in_fork)
    if callable(signal.getsignal(stop_signal)) and not is_nested:  # as for KeyboardInterrupt
        shield()


def _die_unless_stopping(*_: object) -> None:
    """Ignore a SIGTERM if the keeper says that the job is stopping. Die of any other."""
    deadline = time.monotonic() + _KEEPER_S
    with suppress(OSError, KeyError):
        while time.monotonic() < deadline:
            if Path(os.environ["HPCSEQ_SCRATCH"], "pulse").read_bytes()[_STOP_FLAG]:
                return
            time.sleep(_KEEPER_S / 100)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


def _shield_loader_worker(rank: int) -> None:
    """Shield a forked `DataLoader` worker, whose death would make the loader raise in the rank."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    _unshield_commands()
    _listen(rank)


def _listen(rank: int) -> None:
    threading.Thread(target=_await_sigterm, args=[rank], name=THREAD, daemon=True).start()


def _unshield_commands() -> None:
    """Unblock SIGTERM in what `subprocess` starts.

    A blocked signal stays blocked through exec, and `terminate()` would not end the command.
    """
    import subprocess  # not at the top: every Python of a shielded rank imports this module

    start = subprocess.Popen.__init__

    def start_unshielded(*args: Any, **options: Any) -> None:
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        try:
            start(*args, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    subprocess.Popen.__init__ = start_unshielded  # type: ignore[method-assign]


def _await_sigterm(rank: int) -> None:
    """Receive every SIGTERM in this thread, and pass on those that come from an owner."""
    sigterm = [signal.SIGTERM]
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        sent: signal.struct_siginfo | None = signal.sigwaitinfo(sigterm)
        # Hold another's signal back while the rank lives. A forkserver's child would outlive it.
        while not (sent and sent.si_pid in _owners(rank)) and _is_alive(rank):
            sent = signal.sigtimedwait(sigterm, _POLL_S)
        if internals.is_loader_worker():
            os._exit(0)  # as torch's own handler does, or the loader would report a death
        # Any other process gets the signal as it would have, with the handler that it has set.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, sigterm)
        signal.raise_signal(signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_BLOCK, sigterm)


def _owners(rank: int) -> set[int]:
    """Return the pids that may end this process. Under "forkserver" its starter is no parent."""
    module = sys.modules.get("multiprocessing.process")
    starter = module and module.parent_process()
    return {rank, os.getpid(), os.getppid(), starter.pid if starter else rank}


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
