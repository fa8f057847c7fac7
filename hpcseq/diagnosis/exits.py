"""How a rank's program ended, from the rank's exit status and the records of its Pythons.

`startup/hpcseq_exit.py` writes the records. They count where the status misleads: a shell script
drops its training's status, and a crash at shutdown replaces that of a finished program.
"""

import re
import signal
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import dropwhile, pairwise
from pathlib import Path

import msgspec
from msgspec import Struct

from hpcseq.ipc.rank_end import Exit, ParsedLog

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "busybox")
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_MAX_SCRIPT = 1 << 20
_EPILOGUE_S = 10  # a script that goes on for longer after a Python has other work to do


class Python(Struct):
    """The record of one interpreter. Times are of the host's monotonic clock."""

    pid: int
    words: list[str]  # the name of its script or module, and its arguments
    began: float
    parents: list[str] = []  # the programs between it and the keeper
    nested: bool = False  # another Python started it
    detached: bool = False  # started with `&` or under `timeout`, so its script may kill it
    piped: bool = False
    trains: bool = False  # it runs a loop of the worker API
    replaced: bool = False  # by exec
    ended: float | None = None  # None if it was killed, or still runs
    status: int | None = None  # None also after `raise SystemExit`, which no hook sees
    error: str = ""  # the exception that ended it, or that it was handling when it exited
    raised: bool = False
    gave_reason: bool = False  # as `sys.exit(text)` and argparse do
    has_children: bool = False  # that it had yet to wait for
    # The keeper adds these.
    is_running: bool = False
    terminated: bool = False  # by SIGTERM; known only if it is detached

    @property
    def is_inline(self) -> bool:
        return self.words[0] in ("-c", "-", "")

    @property
    def name(self) -> str:
        return "python" if self.is_inline else self.words[0]

    @property
    def was_killed(self) -> bool:
        return self.ended is None and not (self.is_running or self.replaced)


def read(folder: Path, leader: int, running: Collection[int]) -> list[Python]:
    """Return the records in a rank's shared-memory folder, in the order of their starts."""
    pythons = []
    for file in folder.glob("python-*.json"):
        with suppress(OSError, msgspec.DecodeError):
            python = msgspec.json.decode(file.read_bytes(), type=Python)
            pythons.append(python)
            python.is_running = python.pid in running
            if python.pid == leader:
                python.nested, python.detached, python.parents = False, False, []
            elif not python.parents:  # it has left the rank's session, as a daemon does
                python.detached, python.parents = True, [""]
            python.terminated = file.with_suffix(".sigterm").stat().st_size > 0
    return sorted((p for p in pythons if p.trains or not p.nested), key=lambda p: p.began)


def interpret(
    code: int, pythons: Sequence[Python], log: ParsedLog, now: float, script: str = ""
) -> Exit:
    """Correct the status of a rank that ended by itself. `script` is its shell script's text."""
    # A status below zero is the wrapper's own death, and hides nothing.
    wrapped = [python for python in pythons if python.parents and code >= 0]
    if not code:  # native code may exit well and leave no record
        wrapped = [each for each in wrapped if each.trains or _may_be_hidden(each, script)]
    for python in wrapped:
        if python.was_killed and _was_needed(python, pythons, script):
            return _killed(code, python, log)
        is_allowed = not (code or python.trains) and _is_allowed_to_fail(python, script)
        if python.status and not is_allowed and _ended_the_work(python, pythons, now):
            return _failed(code, python.status, python)
        if python.trains and python.is_running and python.ended is None and not code:
            return Exit(1, summary=f"its script ended while {python.name} was still training")
    last = next((python for python in reversed(pythons) if not python.nested), None)
    if last and (crash := _crash(code)) and _crashed_on_its_way_out(code, last, log, script):
        return _after_its_end(crash, last, script)
    if not code:
        ignored = _ignored_failure(wrapped)
        return Exit(0, warnings={"ignored_failure": ignored} if ignored else {})
    if last and not last.parents:
        return _exit_of(code, last)
    # A probe's traceback may be long past when its script exits with the same code.
    if last and last.status == code and (log.is_recent or not last.is_inline):
        return _exit_of(code, last)
    return Exit(code)


def after_kill(code: int, pythons: Sequence[Python]) -> Exit:
    """The end of a rank that its keeper killed, which may have been failing already."""
    for python in reversed(pythons):
        if python.trains or not python.parents or (python.is_running and not python.detached):
            return _exit_of(code, python)
    return Exit(code)


def _exit_of(code: int, python: Python) -> Exit:
    return Exit(code, error=python.error, raised=python.raised, gave_reason=python.gave_reason)


def _may_be_hidden(python: Python, script: str) -> bool:
    """Whether a shell may have dropped its status. Any other parent answers for its child."""
    shells = _shells_around(python, script)
    if shells == 1 and not python.detached and _is_last_command(python.name, script):
        return python.piped or "|" in _lines(script)[-1]
    return shells > 0


def _is_allowed_to_fail(python: Python, script: str) -> bool:
    """Whether the script tests its status, as with `|| true`, or cut it short with `| head`."""
    if python.piped and python.error.startswith("BrokenPipeError"):
        return True
    name = re.escape(python.name)
    tested = rf"(^|;\s*)(if|elif|while|until) [^;]*{name}[^|;]*(;|$)|{name}[^|;]*\|\|"
    return any(re.search(tested, line) for line in _lines(script))


def _was_needed(killed: Python, pythons: Sequence[Python], script: str) -> bool:
    """Whether it did the rank's work, and was no helper or probe."""
    others = [python for python in pythons if python is not killed]
    if _was_retried(killed, pythons):
        return False
    if killed.trains:
        return True
    if "timeout" in killed.parents and _is_allowed_to_fail(killed, script):
        return False
    if killed.detached:
        words = set(re.findall(r"\w+", " ".join(_lines(script))))
        if "wait" in words and words.isdisjoint({"kill", "pkill", "killall", "timeout"}):
            return not killed.terminated
        outlived = any((python.ended or 0) > killed.began or python.trains for python in others)
        return not (killed.terminated or outlived)
    return not killed.is_inline or killed is pythons[-1]


def _ended_the_work(failed: Python, pythons: Sequence[Python], now: float) -> bool:
    """Whether its error is the rank's, and not that of a side task."""
    if failed.trains:
        return not _was_retried(failed, pythons)
    if failed.is_inline or failed is not pythons[-1]:
        return False
    if failed.detached and any(not python.detached for python in pythons):
        return False
    lasted_s = [(python.ended or python.began) - python.began for python in pythons]
    went_on_s = now - failed.began - lasted_s[-1]
    is_main = (failed.piped or lasted_s[-1] == max(lasted_s)) and "timeout" not in failed.parents
    return is_main and went_on_s < max(_EPILOGUE_S, lasted_s[-1])


def _was_retried(failed: Python, pythons: Sequence[Python]) -> bool:
    """Whether the script ran it again, as in `until python train.py; do sleep 1; done`."""
    later = [python for python in pythons if python.began > (failed.ended or failed.began)]
    if failed.trains:  # a run has one loop, so a later one resumed it
        return any(python.trains for python in later)
    return not failed.is_inline and any(python.words == failed.words for python in later)


def _failed(code: int, status: int, python: Python) -> Exit:
    found = _exit_of(status if _crash(code) else code or status, python)
    if not code:
        found.summary = (
            f"exited with code {status} in {python.name}, though its script exited with 0"
        )
    return found


def _killed(code: int, python: Python, log: ParsedLog) -> Exit:
    if 128 < code < 160:  # the script passed the signal on
        return Exit(code)
    # faulthandler has words of its own for these.
    names = {"Segmentation fault": signal.SIGSEGV, "Aborted": signal.SIGABRT}
    names |= {"Bus error": signal.SIGBUS, "Illegal instruction": signal.SIGILL}
    if signum := names.get(log.fatal):
        return Exit(-signum)
    summary = f"{python.name} was killed, though the command around it exited with code {code}"
    return Exit(-signal.SIGKILL, summary, "killed_under_wrapper")


def _crash(code: int) -> signal.Signals | None:
    return next((signum for signum in _CRASHES if code in (-signum, 128 + signum)), None)


def _crashed_on_its_way_out(code: int, python: Python, log: ParsedLog, script: str) -> bool:
    if python.ended is None or python.has_children or python.status == code:
        return False
    # A shell reports its command's signal as 128 + n, where `timeout` dies of the same.
    if not _shells_around(python, script if code > 0 else ""):
        return True
    # A later command may have crashed. bash names the process, and faulthandler only a Python.
    is_named = f" {python.pid} " in log.output.rpartition("\n")[2]
    return code > 0 and (is_named or bool(log.fatal))


def _after_its_end(crash: signal.Signals, python: Python, script: str) -> Exit:
    """Running it again would repeat all its work, and most likely the crash."""
    if python.status:
        return _exit_of(python.status, python)
    died = f"{python.name} ran to its end, and died of {crash.name} as Python shut down"
    if python.status is None:
        summary = f"{died}; its status is lost unless it exits through sys.exit"
        return Exit(1, summary, "crashed_at_shutdown")
    shells = _shells_around(python, script)
    if shells > 1 or (shells and not _is_last_command(python.name, script)):
        summary = f"{died}; that ended its script, which may have had more to do"
        return Exit(1, summary, "crashed_at_shutdown")
    return Exit(0, warnings={"bad_exit": died})


def _shells_around(python: Python, script: str) -> int:
    seen = sum(name in _SHELLS for name in python.parents)
    return seen or int(bool(script and python.parents))  # a container may hide the script's


def _lines(script: str) -> list[str]:
    lines = [line.strip() for line in script.replace("\\\n", " ").split("\n")]
    return [line for line in lines if line and not line.startswith("#")]


def _is_last_command(name: str, script: str) -> bool:
    *earlier, last = ["", *_lines(script)]
    *before, command = re.split(r";|&&|\|\|", last)
    return name in command and name not in " ".join([*earlier, *before])


def _ignored_failure(wrapped: Sequence[Python]) -> str:
    for python in wrapped:
        if python.status and not (
            python.is_inline or python.detached or _was_retried(python, wrapped)
        ):
            error = python.error.partition("\n")[0] if python.raised else ""
            return f"{python.name} exited with code {python.status}" + f" ({error})" * bool(error)
    return ""


def script_of(command: Sequence[str], cwd: str) -> str:
    """Return the text of the shell script that a command runs, or "" if it runs none."""

    def text_of(word: str) -> str:
        with suppress(OSError), Path(cwd, word).open(errors="replace") as file:
            if len(text := file.read(_MAX_SCRIPT)) < _MAX_SCRIPT:
                return text
        return ""

    words = list(dropwhile(lambda word: Path(word).name not in _SHELLS, command))
    if not words:
        text = text_of(command[0]) if command else ""
        return text if re.match(r"#!.*sh\b", text) else ""
    for word, following in pairwise([*words[1:], ""]):
        if text := following if re.fullmatch(r"-[a-z]*c", word) else text_of(word):
            return text
    return ""
