"""How a rank's program really ended, where the rank's exit status misleads.

It misleads in two ways. A wrapper such as a shell script may drop the status of its training, as
`python train.py | tee log` does. And a crash while Python shuts down replaces the status of a
program that had finished. So each Python of a rank leaves a record of its own end, through
`supervise/startup/hpcseq_exit.py`, and `interpret` weighs the status against those records.
"""

import signal
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from hpcseq.diagnosis.shell_scripts import SHELLS, ShellScript
from hpcseq.ipc.rank_end import Exit, ParsedLog

_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_FAULTHANDLER_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
}
_EPILOGUE_S = 10  # a script that continues for longer after a Python has other work to do


class PythonRecord(msgspec.Struct, rename={"argv": "words"}):
    """What one interpreter wrote about itself. Times are of the host's monotonic clock."""

    pid: int
    argv: list[str]  # the name of its script or module, and its arguments
    began: float
    parents: list[str] = []  # the wrappers between it and the keeper, the nearest first
    nested: bool = False  # another Python started it
    detached: bool = False  # started with `&` or under `timeout`, so its script may kill it
    piped: bool = False  # its output goes into a pipe
    trains: bool = False  # it runs a loop of the worker API
    replaced: bool = False  # by exec
    ended: float | None = None  # None if it was killed, or still runs
    status: int | None = None  # None also after `raise SystemExit`, which no hook sees
    error: str = ""  # the exception that ended it, or that it was handling when it exited
    raised: bool = False  # that exception was uncaught
    gave_reason: bool = False  # as `sys.exit(text)` and argparse do
    has_children: bool = False  # that it had yet to wait for
    # `read_records` adds these.
    is_running: bool = False
    terminated: bool = False  # by SIGTERM; known only if it is detached

    @property
    def is_inline(self) -> bool:
        """Whether its program came from `-c` or standard input, as a script's probes do."""
        return self.argv[0] in ("-c", "-", "")

    @property
    def name(self) -> str:
        return "python" if self.is_inline else self.argv[0]

    @property
    def was_killed(self) -> bool:
        return self.ended is None and not (self.is_running or self.replaced)

    @property
    def lasted_s(self) -> float:
        """How long it ran, or 0 if it recorded no end."""
        return (self.ended or self.began) - self.began


def read_records(folder: Path, leader: int, running: Collection[int]) -> list[PythonRecord]:
    """Return the records in a rank's shared-memory folder, in the order of their starts.

    `leader` is the pid that the keeper started, and `running` are the rank's pids that still run.
    """
    pythons = []
    for file in folder.glob("python-*.json"):
        try:
            python = msgspec.json.decode(file.read_bytes(), type=PythonRecord)
        except (OSError, msgspec.DecodeError):
            continue
        python.is_running = python.pid in running
        if python.pid == leader:
            python.nested, python.detached, python.parents = False, False, []
        elif not python.parents:  # it has left the rank's session, as a daemon does
            python.detached, python.parents = True, [""]
        with suppress(OSError):
            python.terminated = file.with_suffix(".sigterm").stat().st_size > 0
        if python.trains or not python.nested:
            pythons.append(python)
    return sorted(pythons, key=lambda python: python.began)


def interpret(
    code: int, pythons: Sequence[PythonRecord], log: ParsedLog, now: float, script: ShellScript
) -> Exit:
    """Return the true end of a rank that ended by itself with `code`, at the time `now`."""
    wrapped = _wrapped(code, pythons, script)
    for python in wrapped:
        if hidden := _hidden_failure(code, python, pythons, log, now, script):
            return hidden

    last = next((python for python in reversed(pythons) if not python.nested), None)
    crash = _crash_signal(code)
    if last and crash and _crashed_at_shutdown(code, last, log, script):
        return _after_crash_at_shutdown(crash, last, script)

    if code == 0:
        ignored = _ignored_failure(wrapped)
        return Exit(0, warnings={"ignored_failure": ignored} if ignored else {})
    if last and not last.parents:
        return _exit_of(code, last)
    # A probe's traceback may be long past when its script exits with the same code.
    if last and last.status == code and (log.is_recent or not last.is_inline):
        return _exit_of(code, last)
    return Exit(code)


def after_kill(code: int, pythons: Sequence[PythonRecord]) -> Exit:
    """Return the end of a rank that its keeper killed, which may have been failing already."""
    for python in reversed(pythons):
        if python.trains or not python.parents or (python.is_running and not python.detached):
            return _exit_of(code, python)
    return Exit(code)


def _exit_of(code: int, python: PythonRecord) -> Exit:
    return Exit(code, error=python.error, raised=python.raised, gave_reason=python.gave_reason)


def _crash_signal(code: int) -> signal.Signals | None:
    return next((signum for signum in _CRASHES if code in (-signum, 128 + signum)), None)


def _count_shells(python: PythonRecord, has_script: bool) -> int:
    """Return how many shells stand between this Python and the keeper."""
    seen = sum(name in SHELLS for name in python.parents)
    if not seen and has_script and python.parents:
        return 1  # a container may hide the name of the script's shell
    return seen


# A failure that a wrapper hid


def _wrapped(code: int, pythons: Sequence[PythonRecord], script: ShellScript) -> list[PythonRecord]:
    """Return the Pythons whose ends the rank's status may hide."""
    if code < 0:  # the wrapper's own death, which hides nothing
        return []
    wrapped = [python for python in pythons if python.parents]
    if code > 0:
        return wrapped
    # Native code may exit with 0 and record no end, so trust a status that was surely passed on.
    return [python for python in wrapped if python.trains or _may_be_dropped(python, script)]


def _may_be_dropped(python: PythonRecord, script: ShellScript) -> bool:
    """Return whether a shell may have dropped its status. Other wrappers answer for their child."""
    shells = _count_shells(python, bool(script.text))
    if shells == 1 and not python.detached and script.ends_with(python.name):
        return python.piped or script.has_pipe_in_last_line()
    return shells > 0


def _hidden_failure(
    code: int,
    python: PythonRecord,
    pythons: Sequence[PythonRecord],
    log: ParsedLog,
    now: float,
    script: ShellScript,
) -> Exit | None:
    """Return the rank's end if this wrapped Python was killed, failed, or was left running."""
    if python.was_killed and _was_needed(python, pythons, script):
        return _after_hidden_kill(code, python, log)
    is_excused = code == 0 and not python.trains and _is_allowed_to_fail(python, script)
    if python.status and not is_excused and _ended_the_work(python, pythons, now):
        return _after_hidden_error(code, python.status, python)
    if code == 0 and python.trains and python.is_running and python.ended is None:
        return Exit(1, summary=f"its script ended while {python.name} was still training")
    return None


def _was_needed(killed: PythonRecord, pythons: Sequence[PythonRecord], script: ShellScript) -> bool:
    """Return whether a killed Python did the rank's work, and was no helper or probe."""
    if _was_retried(killed, pythons):
        return False
    if killed.trains:
        return True
    if "timeout" in killed.parents and _is_allowed_to_fail(killed, script):
        return False
    if not killed.detached:
        return not killed.is_inline or killed is pythons[-1]
    if killed.terminated:  # by its script's `kill $!` or `timeout`
        return False
    if script.lets_background_jobs_finish():
        return True
    # It was a helper if another Python trained, or worked beside or after it.
    others = [python for python in pythons if python is not killed]
    return not any(python.trains or (python.ended or 0) > killed.began for python in others)


def _ended_the_work(failed: PythonRecord, pythons: Sequence[PythonRecord], now: float) -> bool:
    """Return whether a Python's error is the rank's, and not that of a side task."""
    if failed.trains:
        return not _was_retried(failed, pythons)
    if failed.is_inline or failed is not pythons[-1]:
        return False
    if failed.detached and any(not python.detached for python in pythons):
        return False
    if "timeout" in failed.parents:
        return False
    ran_longest = failed.lasted_s == max(python.lasted_s for python in pythons)
    script_continued_s = now - failed.began - failed.lasted_s
    return (failed.piped or ran_longest) and script_continued_s < max(_EPILOGUE_S, failed.lasted_s)


def _is_allowed_to_fail(python: PythonRecord, script: ShellScript) -> bool:
    """Return whether the script cut it short with `| head`, or tests its status."""
    if python.piped and python.error.startswith("BrokenPipeError"):
        return True
    return script.tests_status_of(python.name)


def _was_retried(failed: PythonRecord, pythons: Sequence[PythonRecord]) -> bool:
    """Return whether the script ran it again, as in `until python train.py; do sleep 1; done`."""
    later = [python for python in pythons if python.began > (failed.ended or failed.began)]
    if failed.trains:  # a run has one loop, so a later one resumed it
        return any(python.trains for python in later)
    return not failed.is_inline and any(python.argv == failed.argv for python in later)


def _after_hidden_kill(code: int, python: PythonRecord, log: ParsedLog) -> Exit:
    if 128 < code < 160:  # the script passed the signal on
        return Exit(code)
    if signum := _FAULTHANDLER_SIGNALS.get(log.fatal):
        return Exit(-signum)
    summary = f"{python.name} was killed, though the command around it exited with code {code}"
    return Exit(-signal.SIGKILL, summary, "killed_under_wrapper")


def _after_hidden_error(code: int, status: int, python: PythonRecord) -> Exit:
    if code == 0:
        exit = _exit_of(status, python)
        exit.summary = (
            f"exited with code {status} in {python.name}, though its script exited with 0"
        )
        return exit
    return _exit_of(status if _crash_signal(code) else code, python)


def _ignored_failure(wrapped: Sequence[PythonRecord]) -> str:
    """Describe a failure that did not fail the rank but deserves a warning, or return ""."""
    for python in wrapped:
        is_side_task = python.is_inline or python.detached
        if not python.status or is_side_task or _was_retried(python, wrapped):
            continue
        text = f"{python.name} exited with code {python.status}"
        error = python.error.partition("\n")[0]
        return f"{text} ({error})" if python.raised and error else text
    return ""


# A crash after the program's last line


def _crashed_at_shutdown(
    code: int, python: PythonRecord, log: ParsedLog, script: ShellScript
) -> bool:
    """Return whether the rank's crash was that of this Python, after its program had ended."""
    if python.ended is None or python.has_children or python.status == code:
        return False
    # A shell reports its command's signal as 128 + n, where `timeout` dies of the same.
    if not _count_shells(python, has_script=code > 0 and bool(script.text)):
        return True
    # A later command may have crashed. bash names the process, and faulthandler only a Python.
    is_named = f" {python.pid} " in log.output.rpartition("\n")[2]
    return code > 0 and (is_named or bool(log.fatal))


def _after_crash_at_shutdown(
    crash: signal.Signals, python: PythonRecord, script: ShellScript
) -> Exit:
    """Return an end that is no crash: a restart would repeat all the work, and crash again."""
    if python.status:
        return _exit_of(python.status, python)
    died = f"{python.name} ran to its end, and died of {crash.name} as Python shut down"
    if python.status is None:
        summary = f"{died}; its status is lost unless it exits through sys.exit"
        return Exit(1, summary, "crashed_at_shutdown")
    shells = _count_shells(python, bool(script.text))
    if shells > 1 or (shells == 1 and not script.ends_with(python.name)):
        summary = f"{died}; that ended its script, which may have had more to do"
        return Exit(1, summary, "crashed_at_shutdown")
    return Exit(0, warnings={"bad_exit": died})
