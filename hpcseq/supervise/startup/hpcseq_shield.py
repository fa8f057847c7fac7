"""Shielding from Slurm's SIGTERM, which reaches every process of a job.

Two kinds of process must outlive it: a program that saves on another signal, and the workers that
`multiprocessing` starts as new programs. Those are the fork server and its children, and workers
under "spawn". They inherit no patch from the rank, and importing torch takes them seconds, so this
runs before any of their own code.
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

VARIABLE = "HPCSEQ_SHIELDED_BY"  # the pid of a rank that finishes its step after a SIGTERM
THREAD = "hpcseq-shield"
_POLL_S = 0.5
_KEEPER_S = 2  # for the keeper to say that a SIGTERM was the job's
_STOP_FLAG = 1  # its offset in `runs.pulse.Pulse`


def begin() -> None:
    """If this is such a process, have it and its forks heed SIGTERM only from their owner."""
    words = getattr(sys, "orig_argv", [])
    command = words[-len(sys.argv)] if words and sys.argv[0] == "-c" else ""
    is_server = "from multiprocessing.forkserver import main" in command
    if not (is_server or "from multiprocessing.spawn import spawn_main" in command):
        return
    rank = int(os.environ[VARIABLE])
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # later threads inherit this
    os.register_at_fork(after_in_child=lambda: _listen(rank))
    _unshield_commands()
    if not is_server:  # which must fork without threads, and ends when its last client has
        _listen(rank)


def guard_handler_of(stop_signal: int, is_nested: bool) -> None:
    """Once the program handles its stop signal, keep the job's SIGTERM from killing it first."""
    set_handler = signal.signal

    def shield() -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # else it has asked for that too
            set_handler(signal.SIGTERM, _die_unless_stopping)
            if VARIABLE not in os.environ:
                os.putenv(VARIABLE, str(os.getpid()))  # unseen by the standby, unlike os.environ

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
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * is_shielded)

    def after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_fork() -> None:
        if signal.getsignal(signal.SIGTERM) is _die_unless_stopping:
            set_handler(signal.SIGTERM, signal.SIG_DFL)  # its parent may want to terminate it
            _shield_if_loader_worker(os.getppid())
        after_fork()

    signal.signal = set_and_shield
    os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=in_fork)
    if callable(signal.getsignal(stop_signal)) and not is_nested:  # as for KeyboardInterrupt
        shield()


def _die_unless_stopping(*_: object) -> None:
    """A SIGTERM for this process alone, as from `kill`, still ends it."""
    deadline = time.monotonic() + _KEEPER_S
    with suppress(OSError, KeyError):
        while time.monotonic() < deadline:
            if Path(os.environ["HPCSEQ_SCRATCH"], "pulse").read_bytes()[_STOP_FLAG]:
                return
            time.sleep(_KEEPER_S / 100)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


def _shield_if_loader_worker(rank: int) -> None:
    """A loader raises in its owner when a worker dies. Only such a fork calls what this patches."""
    handling: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    if handling and hasattr(signal, "sigwaitinfo"):
        set_handlers = handling._set_worker_signal_handlers

        def start_worker() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            _unshield_commands()
            _listen(rank)
            set_handlers()

        handling._set_worker_signal_handlers = start_worker


def _listen(rank: int) -> None:
    threading.Thread(target=_await_sigterm, args=[rank], name=THREAD, daemon=True).start()


def _unshield_commands() -> None:
    """A blocked signal stays blocked through exec, and `terminate()` would not end a command."""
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
    only = [signal.SIGTERM]
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        sent: signal.struct_siginfo | None = signal.sigwaitinfo(only)
        # Hold another's signal back while the rank lives. A fork server's child would outlive it.
        while not (sent and sent.si_pid in _owners(rank)) and _is_alive(rank):
            sent = signal.sigtimedwait(only, _POLL_S)
        if getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None):
            os._exit(0)  # as torch has it, or the loader would report a death
        # Any other process gets the signal as it would have, with the handler that it has set.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, only)
        signal.raise_signal(signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_BLOCK, only)


def _owners(rank: int) -> set[int]:
    """Who may end this process. Under a fork server, whoever started it is not its parent."""
    module = sys.modules.get("multiprocessing.process")
    starter = module and module.parent_process()
    return {rank, os.getpid(), os.getppid(), starter.pid if starter else rank}


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
