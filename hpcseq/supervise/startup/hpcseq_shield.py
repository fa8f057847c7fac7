"""Shielding from Slurm's SIGTERM the processes that `multiprocessing` starts as new programs.

Those are the fork server and its children, and workers under "spawn". They inherit no patch from
the rank, and importing torch takes them seconds, so this runs before any of their own code.
"""

import os
import signal
import sys
import threading
from typing import Any

VARIABLE = "HPCSEQ_SHIELDED_BY"  # the pid of a rank that finishes its step after a SIGTERM
THREAD = "hpcseq-shield"
_POLL_S = 0.5


def begin() -> None:
    """If this is such a process, have it and its forks heed SIGTERM only from their owner."""
    words = getattr(sys, "orig_argv", [])
    command = words[-len(sys.argv)] if words and sys.argv[0] == "-c" else ""
    is_server = "from multiprocessing.forkserver import main" in command
    if not (is_server or "from multiprocessing.spawn import spawn_main" in command):
        return
    rank = int(os.environ[VARIABLE])

    def listen() -> None:
        threading.Thread(target=_await_sigterm, args=[rank], name=THREAD, daemon=True).start()

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # later threads inherit this
    os.register_at_fork(after_in_child=listen)
    _unshield_commands()
    if not is_server:  # which must fork without threads, and ends when its last client has
        listen()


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
