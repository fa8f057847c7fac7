"""The standby: a copy of the rank's interpreter, held before the first line of its program.

All of this runs within `sitecustomize`. A new rank is a fork that returns from there, so Python
itself goes on to set up `__main__` and run the program, as in any start.
"""

import builtins
import gc
import importlib.util
import json
import os
import select
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from importlib import _bootstrap
from pathlib import Path
from typing import Any, NoReturn

import hpcseq_effects as effects
import hpcseq_imports as imports
from hpcseq_imports import Import

VARIABLE = "HPCSEQ_STANDBY"
# The import hooks rest on CPython's internals.
# Run tests/supervise/keeper/test_fork_server.py to add one.
TESTED_VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
_QUIET_S = 0.5  # of the rank's imports, before the standby competes with it for a core
_STORE_S = 0.1
_NAME = Path("/proc/self/comm")


def begin(offer: dict[str, Any]) -> None:
    """Returns only in a rank: first in this process, and then in each fork of its standby."""
    if offer["skipped"] is None and os.getppid() != offer["keeper"]:
        return
    standby, taint = ForkServer(offer), imports.Taint()
    if not _is_tested_python():
        standby.leave()
        return
    if offer["skipped"] is not None:
        standby.serve(imports.leading())
    else:
        skipped = standby.load_leading(taint)
        is_forkable = not skipped and _is_forkable()
        if _fork_apart():
            standby.leave()
        else:
            standby.serve([], None if is_forkable else skipped)
    sys.meta_path.insert(0, imports.Journal(offer["journal"], taint))


def _is_tested_python() -> bool:
    version = f"{sys.version_info[0]}.{sys.version_info[1]}"
    is_free_threaded = "t" in sys.abiflags
    return (
        sys.implementation.name == "cpython" and version in TESTED_VERSIONS and not is_free_threaded
    )


class Outcome(Enum):
    """Of an import."""

    FAILED = auto()
    HAD_SIDE_EFFECTS = auto()
    FORKABLE = auto()


class ForkServer:
    def __init__(self, offer: dict[str, Any]) -> None:
        self.first_environment = dict(os.environ)
        self._offer, self._skipped = offer, offer["skipped"] or []
        self._keeper = socket.socket(fileno=offer["socket"])
        self._on_import: dict[str, list[Callable[[], object]]] = {}
        self._fresh_environment: dict[str, str] = {}

    def leave(self) -> None:
        self._keeper.close()

    def load_leading(self, taint: imports.Taint) -> list[str]:
        """Make the first rank's leading imports. Return those that a standby must skip."""
        skipped = []
        for entry in imports.leading():
            had_torch = "torch" in sys.modules
            outcome = self._load(entry)
            if outcome == Outcome.FAILED:  # let the program meet that error by itself
                _exec(self.first_environment)
            if outcome == Outcome.HAD_SIDE_EFFECTS:
                taint.add(had_torch)
            if outcome == Outcome.HAD_SIDE_EFFECTS or taint.bars(entry.module):
                skipped.append(entry.module)
        return skipped

    def _load(self, entry: Import) -> Outcome:
        watch = effects.Watch(entry.module, has_program_run=False)
        own_path, sys.path[:] = sys.path[:], entry.path
        gc.disable()  # collecting takes a quarter of a large import, and finds next to nothing
        try:
            with effects.noting_unseeded_generators():
                __import__(entry.module, fromlist=entry.names)
        except (Exception, SystemExit):
            return Outcome.FAILED
        else:
            had_effects = watch.end() or effects.has_made_unseeded_numpy_generator()
            return Outcome.HAD_SIDE_EFFECTS if had_effects else Outcome.FORKABLE
        finally:
            gc.freeze()
            gc.enable()
            sys.path[:] = own_path + [each for each in sys.path if each not in entry.path]

    def serve(self, leading: list[Import], start_over_without: list[str] | None = None) -> None:
        """Import what the ranks turn out to need, and fork one whenever the keeper asks."""
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())  # as Slurm's
            _send_output_to(os.devnull)
            self._keeper.sendall(f"standby {os.getpid()}\n".encode())
            if start_over_without is not None:
                self._start_over(start_over_without)
            name = _NAME.read_text()
            _NAME.write_text("hpcseq-standby")
            for entry in leading:
                self._rehearse(entry)
            order = self._await_order()
            _NAME.write_text(name.strip())
            self._become_rank(order)
        except BaseException:  # Python would report it, and go on to run the program
            os._exit(1)

    def _await_order(self) -> dict[str, Any]:
        """Returns only in a fork."""
        with Path(self._offer["journal"]).open() as journal:
            waiting: list[Import] = []
            while True:
                is_asked = select.select([self._keeper], [], [], _QUIET_S)[0]
                if is_asked and not self._keeper.recv(1, socket.MSG_PEEK):
                    raise EOFError
                waiting += (new := list(imports.noted(journal)))
                while waiting and (is_asked or not new):
                    self._rehearse(waiting.pop(0))
                if is_asked and (order := self._fork_rank()):
                    return order

    def _start_over(self, skipped: list[str]) -> NoReturn:
        _exec(self.first_environment | {VARIABLE: json.dumps(self._offer | {"skipped": skipped})})

    def _load_safely(self, entry: Import) -> None:
        if self._load(entry) != Outcome.FORKABLE or not _is_forkable():
            self._start_over([*self._skipped, entry.module])

    def _rehearse(self, entry: Import) -> None:
        """Import it in the environment that the program had made, and keep that to ourselves."""
        if entry.module in sys.modules or entry.module in self._skipped:
            return
        environment, path, had_torch = dict(os.environ), sys.path[:], "torch" in sys.modules
        # So that a library which asks for GPUs as it loads does not start CUDA.
        imports.apply({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} | entry.changes)
        before = dict(os.environ)
        self._load_safely(entry)
        changes, new_folders = imports.changes_since(before), sys.path[len(path) :]
        imports.apply({name: environment.get(name) for name in imports.changes_since(environment)})
        sys.path[:] = path
        duties: list[Callable[[], object]] = []
        # Starting over is harmless only before torch, which the ranks need in order to meet.
        if not had_torch and entry.module.partition(".")[0] not in sys.stdlib_module_names:
            duties.append(lambda: self._expect(entry))
        if changes or new_folders:
            duties += [lambda: imports.apply(changes), lambda: sys.path.extend(new_folders)]
        if duties:
            self._on_import[entry.module] = duties

    def _expect(self, entry: Import) -> None:
        now = imports.changes_since(self._fresh_environment)
        if names := sorted({name for name, _ in now.items() ^ entry.changes.items()}):
            reason = (
                f"the program sets {', '.join(names)} differently before importing {entry.module}"
            )
            print(f"hpcseq: starting without the standby, since {reason}", file=sys.stderr)
            _exec(self.first_environment)

    def _fork_rank(self) -> dict[str, Any] | None:
        with self._keeper.makefile("rb") as lines:
            order: dict[str, Any] = json.loads(lines.readline())
        gc.freeze()  # or the rank's first collection copies every page
        if pid := _fork_apart():
            try:
                self._keeper.sendall(f"rank {pid}\n".encode())
            except OSError:
                os.kill(pid, signal.SIGKILL)
            return None
        return order

    def _become_rank(self, order: dict[str, Any]) -> None:
        self.leave()
        _send_output_to(order["log"])
        os.environ.update(order["environment"])
        self.first_environment |= order["environment"]
        self._fresh_environment = dict(os.environ)
        importlib.invalidate_caches()
        effects.reseed()
        if self._on_import:
            _watch_imports(self._on_import)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if "torch" in sys.modules and os.environ["RANK"] != "0":
            _await_store()


def _watch_imports(duties: dict[str, list[Callable[[], object]]]) -> None:
    """Do each module's duties as the program imports it, and then get out of the way."""
    by_statement, by_name = builtins.__import__, _bootstrap._gcd_import  # type: ignore[attr-defined]

    def fulfil(*asked: str) -> None:
        for module in [
            each for each in duties if any(f"{a}.".startswith(f"{each}.") for a in asked)
        ]:
            for duty in duties.pop(module):
                duty()
        if not duties and builtins.__import__ is watching:
            builtins.__import__, _bootstrap._gcd_import = by_statement, by_name  # type: ignore[attr-defined]

    def watching(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level:
            fulfil(name, *(f"{name}.{each}" for each in fromlist or ()))
        return by_statement(name, globals, locals, fromlist, level)

    def watching_import_module(name: str, package: str | None = None, level: int = 0) -> Any:
        fulfil(importlib.util.resolve_name("." * level + name, package))
        return by_name(name, package, level)

    builtins.__import__, _bootstrap._gcd_import = watching, watching_import_module  # type: ignore[attr-defined]


def _await_store() -> None:
    """Give rank 0 a head start: torch sleeps half a second if it finds the store not yet open."""
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    deadline = time.monotonic() + _STORE_S
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, _STORE_S):
            return
        time.sleep(_STORE_S / 50)


def _is_forkable() -> bool:
    """Whether a fork would lose no thread and inherit no device."""
    cuda = sys.modules.get("torch.cuda")
    if _threads() > 1:  # OpenBLAS ends its own at a fork, and starts them again on demand
        if pid := _fork():
            os.waitpid(pid, 0)
        else:
            os._exit(0)
    return _threads() == 1 and not (cuda and cuda.is_initialized())


def _threads() -> int:
    return len(list(Path("/proc/self/task").iterdir()))


def _fork_apart() -> int:
    """As `fork`, but the new process leads a session, and is the child of the keeper."""
    sys.stdout.flush()
    hear, tell = os.pipe()
    if go_between := _fork():
        os.close(tell)
        with os.fdopen(hear) as pipe:
            pid = pipe.read()
        os.waitpid(go_between, 0)
        if not pid:
            raise ChildProcessError("the fork died at once")
        return int(pid)
    if _fork():
        os._exit(0)
    os.setsid()
    os.write(tell, str(os.getpid()).encode())
    os.close(tell)
    os.close(hear)
    return 0


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads, which are seen to
        return os.fork()


def _send_output_to(file: str) -> None:
    sys.stdout.flush()
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _exec(environment: dict[str, str]) -> NoReturn:
    sys.stdout.flush()
    os.chdir(environment["PWD"])
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
