"""The fork server: a copy of the rank's Python, held before the first line of its program.

It imports the program's libraries ahead of time, so that a restarted rank need not. All of this
runs within `sitecustomize`. A new rank is a fork that returns from there, so Python itself then
sets up `__main__` and runs the program, as in any start.

The first rank makes its leading imports and forks the server off. If an import turns out to be
unsafe to fork, the server starts over: it executes Python anew, and skips that import. A spare
node has no first rank, so there the process that the keeper starts becomes the server.
`hpcseq/supervise/keeper/starter.py` is the keeper's end.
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
from contextlib import nullcontext, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, NoReturn

import hpcseq_effects as effects
import hpcseq_imports as imports
import hpcseq_internals as internals
import hpcseq_placeholders as placeholders  # type: ignore[import-not-found]
from hpcseq_imports import Import

VARIABLE = "HPCSEQ_STANDBY"
_QUIET_S = 0.5  # of the rank's imports, before the server competes with it for a core
_STORE_S = 0.1  # the longest that a rank waits for rank 0's store
_PROCESS_NAME = Path("/proc/self/comm")


def begin(offer: dict[str, Any]) -> None:
    """Take the keeper's offer of a fork server.

    This returns only in a rank: first in this process, and then in each fork of the server.
    """
    is_starting_over = offer["skipped"] is not None
    if not is_starting_over and os.getppid() != offer["keeper"]:
        return
    server, preload_filter = ForkServer(offer), imports.PreloadFilter()
    if not internals.is_tested_python():
        server.close_socket()
        return
    if offer.get("is_spare"):
        server.serve_on_a_spare(preload_filter)
    elif is_starting_over:
        server.serve(imports.leading())
    else:
        skipped = server.load_leading(preload_filter)
        is_forkable = not skipped and _is_forkable()
        if _fork_detached():
            server.close_socket()
        else:
            server.serve([], start_over_without=None if is_forkable else skipped)
    sys.meta_path.insert(0, imports.Journal(offer["journal"], preload_filter))


class Outcome(Enum):
    """How an import went."""

    FAILED = auto()
    HAD_SIDE_EFFECTS = auto()
    FORKABLE = auto()


class ForkServer:
    def __init__(self, offer: dict[str, Any]) -> None:
        self.first_environment = dict(os.environ)
        self._offer, self._skipped = offer, offer["skipped"] or []
        self._is_spare = offer.get("is_spare", False)
        self._keeper = socket.socket(fileno=offer["socket"])
        # What a rank must do when its program imports a module that was preloaded.
        self._on_import: dict[str, list[Callable[[], object]]] = {}
        self._fresh_environment: dict[str, str] = {}

    def close_socket(self) -> None:
        self._keeper.close()

    def load_leading(self, preload_filter: imports.PreloadFilter) -> list[str]:
        """Make the first rank's leading imports. Return those that the server must skip."""
        skipped = []
        for entry in imports.leading():
            had_torch = "torch" in sys.modules
            outcome = self._load(entry)
            if outcome == Outcome.FAILED and self._is_spare:
                os._exit(1)
            if outcome == Outcome.FAILED:  # let the program meet that error by itself
                _exec(self.first_environment)
            if outcome == Outcome.HAD_SIDE_EFFECTS:
                preload_filter.note_side_effects(had_torch)
            if outcome == Outcome.HAD_SIDE_EFFECTS or preload_filter.excludes(entry.module):
                skipped.append(entry.module)
        return skipped

    def _load(self, entry: Import) -> Outcome:
        check = effects.SideEffectCheck(entry.module, has_program_run=False)
        own_path, sys.path[:] = sys.path[:], entry.path
        # Before torch, `_start_cold_if_changed` sees to the variables that the program sets.
        guessed = entry.changes if "torch" in sys.modules else ()
        watch = placeholders.reads(guessed) if self._is_spare else nullcontext(())
        gc.disable()  # collecting takes a quarter of a large import, and finds next to nothing
        try:
            with effects.noting_unseeded_generators(), watch as read:
                __import__(entry.module, fromlist=entry.names)
        except (Exception, SystemExit):
            return Outcome.FAILED
        else:
            had_effects = check.end() or effects.has_made_unseeded_numpy_generator()
            return Outcome.HAD_SIDE_EFFECTS if had_effects or read else Outcome.FORKABLE
        finally:
            gc.freeze()
            gc.enable()
            sys.path[:] = own_path + [each for each in sys.path if each not in entry.path]

    def serve_on_a_spare(self, preload_filter: imports.PreloadFilter) -> None:
        """Make the leading imports and serve, with no first rank. This returns only in a fork."""
        try:
            sys.setprofile(None)  # sitecustomize's guard: from here on, every error ends in an exit
            if self._offer["skipped"] is not None:
                return self.serve(imports.leading())
            skipped = self.load_leading(preload_filter)
            self.serve([], start_over_without=None if not skipped and _is_forkable() else skipped)
        except BaseException:
            os._exit(1)

    def serve(self, leading: list[Import], start_over_without: list[str] | None = None) -> None:
        """Preload what the ranks turn out to need, and fork one whenever the keeper asks.

        This returns only in such a fork.
        """
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())  # such as Slurm's
            _send_output_to(os.devnull)
            self._keeper.sendall(f"standby {os.getpid()}\n".encode())
            if start_over_without is not None:
                self._start_over(start_over_without)
            name = _PROCESS_NAME.read_text()
            _PROCESS_NAME.write_text("hpcseq-forksrv")
            for entry in leading:
                self._preload(entry)
            order = self._await_order()
            _PROCESS_NAME.write_text(name.strip())
            self._become_rank(order)
        except BaseException:  # Python would report it, and go on to run the program
            os._exit(1)

    def _await_order(self) -> dict[str, Any]:
        """Follow the journal and the keeper. Return only in a forked rank, with its order."""
        with Path(self._offer["journal"]).open() as journal:
            waiting: list[Import] = []
            while True:
                is_asked = select.select([self._keeper], [], [], _QUIET_S)[0]
                if is_asked and not self._keeper.recv(1, socket.MSG_PEEK):
                    raise EOFError
                new = list(imports.read_journal(journal))
                waiting += new
                while waiting and (is_asked or not new):
                    self._preload(waiting.pop(0))
                if is_asked and (order := self._fork_rank()):
                    return order

    def _start_over(self, skipped: list[str]) -> NoReturn:
        _exec(self.first_environment | {VARIABLE: json.dumps(self._offer | {"skipped": skipped})})

    def _load_safely(self, entry: Import) -> None:
        if self._load(entry) != Outcome.FORKABLE or not _is_forkable():
            self._start_over([*self._skipped, entry.module])

    def _preload(self, entry: Import) -> None:
        """Import a library in the environment that the program had made, and then undo that.

        What the import changes in the environment and `sys.path` is redone in each rank, at the
        moment when its program imports the library.
        """
        if entry.module in sys.modules or entry.module in self._skipped:
            return
        environment, path, had_torch = dict(os.environ), sys.path[:], "torch" in sys.modules
        # So that a library which asks for GPUs as it loads does not start CUDA.
        imports.apply_changes({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} | entry.changes)
        before = dict(os.environ)
        self._load_safely(entry)
        changes, new_folders = imports.changes_since(before), sys.path[len(path) :]
        undo = {name: environment.get(name) for name in imports.changes_since(environment)}
        imports.apply_changes(undo)
        sys.path[:] = path
        hooks: list[Callable[[], object]] = []
        # A cold start is harmless only before torch, which the ranks need in order to meet.
        if not had_torch and entry.module.partition(".")[0] not in sys.stdlib_module_names:
            hooks.append(lambda: self._start_cold_if_changed(entry))
        if changes or new_folders:
            hooks.append(lambda: imports.apply_changes(changes))
            hooks.append(lambda: sys.path.extend(new_folders))
        if hooks:
            self._on_import[entry.module] = hooks

    def _start_cold_if_changed(self, entry: Import) -> None:
        """Start the rank anew if the library was preloaded under other variables than these."""
        now = imports.changes_since(self._fresh_environment)
        if names := sorted({name for name, _ in now.items() ^ entry.changes.items()}):
            reason = (
                f"the program sets {', '.join(names)} differently before importing {entry.module}"
            )
            print(f"hpcseq: starting without the fork server, since {reason}", file=sys.stderr)
            _exec(self.first_environment)

    def _fork_rank(self) -> dict[str, Any] | None:
        """Fork a rank for the keeper's order. Return the order in the rank, and None here."""
        with self._keeper.makefile("rb") as lines:
            order: dict[str, Any] = json.loads(lines.readline())
        gc.freeze()  # or the rank's first collection copies every page
        if pid := _fork_detached():
            try:
                self._keeper.sendall(f"rank {pid}\n".encode())
            except OSError:
                os.kill(pid, signal.SIGKILL)
            return None
        return order

    def _become_rank(self, order: dict[str, Any]) -> None:
        self.close_socket()
        _send_output_to(order["log"])
        for words in (sys.argv, sys.orig_argv):
            words.extend(order.get("args", ()))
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


def _watch_imports(hooks: dict[str, list[Callable[[], object]]]) -> None:
    """Run each module's hooks as the program imports it. After the last, stop watching."""
    by_statement, by_name = builtins.__import__, internals.import_by_name()

    def run_hooks(*names: str) -> None:
        due = [each for each in hooks if any(f"{name}.".startswith(f"{each}.") for name in names)]
        for module in due:
            for hook in hooks.pop(module):
                hook()
        if not hooks and builtins.__import__ is watching:
            builtins.__import__ = by_statement
            internals.set_import_by_name(by_name)

    def watching(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level:
            run_hooks(name, *(f"{name}.{each}" for each in fromlist or ()))
        return by_statement(name, globals, locals, fromlist, level)

    def watching_import_module(name: str, package: str | None = None, level: int = 0) -> Any:
        run_hooks(importlib.util.resolve_name("." * level + name, package))
        return by_name(name, package, level)

    builtins.__import__ = watching
    internals.set_import_by_name(watching_import_module)


def _await_store() -> None:
    """Give rank 0 a head start: torch sleeps half a second if it finds the store not yet open."""
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    deadline = time.monotonic() + _STORE_S
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, _STORE_S):
            return
        time.sleep(_STORE_S / 50)


def _is_forkable() -> bool:
    """Return whether a fork would lose no thread and inherit no device."""
    cuda = sys.modules.get("torch.cuda")
    if _threads() > 1:  # OpenBLAS ends its own at a fork, and starts them again on demand
        if pid := _fork():
            os.waitpid(pid, 0)
        else:
            os._exit(0)
    return _threads() == 1 and not (cuda and cuda.is_initialized())


def _threads() -> int:
    return len(list(Path("/proc/self/task").iterdir()))


def _fork_detached() -> int:
    """Fork as `os.fork` does, but make the new process lead a session and be the keeper's child.

    It is a double fork: the keeper is a subreaper, and so adopts the orphan.
    """
    sys.stdout.flush()
    read_end, write_end = os.pipe()
    if intermediate := _fork():
        os.close(write_end)
        with os.fdopen(read_end) as pipe:
            pid = pipe.read()
        os.waitpid(intermediate, 0)
        if not pid:
            raise ChildProcessError("the fork died at once")
        return int(pid)
    if _fork():
        os._exit(0)
    os.setsid()
    os.write(write_end, str(os.getpid()).encode())
    os.close(write_end)
    os.close(read_end)
    return 0


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads; see `_is_forkable`
        return os.fork()


def _send_output_to(file: str) -> None:
    sys.stdout.flush()
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _exec(environment: dict[str, str]) -> NoReturn:
    """Replace this process with a new Python that has the same command line."""
    sys.stdout.flush()
    os.chdir(environment["PWD"])
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
