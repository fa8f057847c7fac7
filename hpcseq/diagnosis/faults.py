"""What ended one rank: a fault of its own, or a peer's."""

import re
import signal

from msgspec.structs import replace

from hpcseq.ipc.heartbeat import FROM_A_COLLECTIVE
from hpcseq.ipc.messages import Ended
from hpcseq.ipc.rank_end import ParsedLog
from hpcseq.runs.records import Cause, Failure

_PEER_IS_GONE = re.compile(
    r"Connection (reset|closed) by (remote )?peer|Connection refused|Broken pipe|Socket closed"
    r"|[Tt]imed out (waiting|after)|wait timeout|Connect timeout|clients joined|Failed to recv"
    r"|client socket has (timed out|failed)|failed to connect|Application timeout caused pair"
    r"|ncclRemoteError|remote process exited|caught collective operation timeout"
    r"|communicator was aborted"
)
_BROKEN_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost|busy or unavailable"
)
_DEVICE_FAULT = re.compile(
    r"illegal (memory access|instruction) was encountered|unspecified launch failure"
    r"|CUDA error: (misaligned address|unknown error|the launch timed out)|CUDA unknown error"
    r"|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)"
)
# The first that matches decides. NCCL's catch-alls come last, so that its "Last error" counts.
_TEXTS: list[tuple[Cause, re.Pattern[str]]] = [
    ("device", _BROKEN_HARDWARE),
    (
        "exception",  # the program's or the set-up's: another try would end the same way
        re.compile(
            r"device-side assert triggered|invalid device ordinal|no kernel image is available"
            r"|Duplicate GPU detected|ncclInvalid(Usage|Argument)|No space left on device"
            r"|Received data size doesn't match expected size|op\.preamble\.length <= op\.nbytes"
        ),
    ),
    (
        "out_of_memory",
        re.compile(
            r"(CUDA|HIP)( error:)? out of memory|Cuda failure .*out of memory|MemoryError\b"
            r"|can't allocate memory|std::bad_alloc|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
        ),
    ),
    ("device", _DEVICE_FAULT),
]
_CATCH_ALLS: list[tuple[Cause, re.Pattern[str]]] = [
    ("device", re.compile("ncclUnhandledCudaError")),
    (
        "network",
        re.compile(
            r"nccl(System|Internal)Error|NET/IB|EADDRINUSE|DistNetworkError"
            r"|gloo.*(No route to host|Network is unreachable|Connection timed out)"
        ),
    ),
]
_HARDLY_HANDLED = [FROM_A_COLLECTIVE, *(pattern for _, pattern in _TEXTS + _CATCH_ALLS)]
_LOADER_WORKER = re.compile(
    r"DataLoader worker \(pid\S* [\d, ]+\) (is killed by signal: ([\w ]+)|exited unexpectedly)"
)
_CHILD_PIPE = re.compile(
    r"EOFError|BrokenPipeError|Connection(Reset|Refused)Error|FileNotFoundError"
)
_SIGNAL_NAMES = {signal.strsignal(signum): signum.name for signum in signal.Signals}


def own_fault(ended: Ended) -> Failure | None:
    """None for a rank that finished, was only stopped by its keeper, or fell with a peer."""
    if ended.start_failure:
        return ended.start_failure
    log, signal_name = ended.log, _signal_name(ended.code)
    if ended.code == 0 or ended.followed:
        return None
    if _was_ended_by_exception(ended, signal_name):
        return _from_exception(ended)
    if ended.killed:
        return None
    known = ended.exit.summary if ended.exit else ""
    if signal_name is None:
        last_line = log.output.rpartition("\n")[2]
        summary = f"exited with code {ended.code}" + (f": {last_line}" if last_line else "")
        return _from_text(ended, last_line, failure(ended, "exit", known or summary))
    died = failure(ended, "signal", f"killed by {signal_name}", signal_name)
    if known:  # a wrapper hid which signal it was
        died = failure(ended, "signal", known)
    if signal_name == "SIGKILL" and ended.oom_killed:
        return failure(ended, "out_of_memory", "killed by the out-of-memory killer", signal_name)
    if signal_name == "SIGABRT" and log.abort_reason:
        return _from_text(ended, log.abort_reason, died)
    # Any other error in the last lines may have been handled, but a device's cannot be.
    device = _BROKEN_HARDWARE.search(log.output) or _DEVICE_FAULT.search(log.output)
    return _from_text(ended, log.output, died) if device else died


def failure(ended: Ended, cause: Cause, message: str, signal_name: str | None = None) -> Failure:
    """A failure blamed on this rank, with all that is known of its end."""
    return Failure(
        cause,
        message,
        rank=ended.rank,
        host=ended.host,
        signal=signal_name,
        step=ended.step,
        note=ended.note,
        stack=ended.log.dump,
        output=ended.log.output,
        peak_mb=ended.peak_mb,
        code=ended.exit.failure_code if ended.exit else None,
    )


def _was_ended_by_exception(ended: Ended, signal_name: str | None) -> bool:
    """Whether an exception is the cause. The last one in the log may have been handled."""
    log, exit = ended.log, ended.exit
    # After an exception the interpreter may still crash, or hang and be aborted, on its way out.
    was_leaving = not log.in_main and (signal_name in ("SIGABRT", "SIGSEGV") or log.fatal)
    if signal_name and not was_leaving:
        return False
    if exit and exit.raised:
        return True
    if not (log.errors and log.is_recent):
        return False
    if not exit or _is_logged(exit.error, log):
        return True
    if signal_name or exit.gave_reason or exit.summary:
        return False
    # The program left its handler before it exited, so only the text can tell.
    error = log.errors[-1]
    is_last_word = ended.code == 1 and "\n" not in error
    return is_last_word or any(pattern.search(error) for pattern in _HARDLY_HANDLED)


def _is_logged(recorded: str, log: ParsedLog) -> bool:
    """Whether the log ends with the exception that the rank's Python recorded."""
    name = recorded.partition(":")[0]
    return bool(name) and any(name in error for error in log.errors)


def _from_exception(ended: Ended) -> Failure | None:
    exit = ended.exit
    if exit and exit.raised and not _is_logged(exit.error, ended.log):  # printed elsewhere
        ended = replace(ended, log=replace(ended.log, errors=[exit.error], traceback=""))
    log = ended.log
    raised = failure(ended, "exception", log.errors[-1])
    raised.stack = log.traceback
    # The last exception may only be the clean-up's, failing after the first.
    for error in log.errors:
        found = _from_dead_worker(ended, error, raised) or _from_text(ended, error, raised)
        if found is not raised:
            if found is None and error is not log.errors[0]:
                raised.message = log.errors[0]
                return raised
            return found
    return raised


def _from_dead_worker(ended: Ended, error: str, raised: Failure) -> Failure | None:
    """The death of a process under the rank, which the rank hears of only through a pipe."""
    log = ended.log
    loader = _LOADER_WORKER.search("\n".join(log.errors))
    in_pipe = _CHILD_PIPE.match(error) and "/connection.py" in log.traceback
    if not (loader or in_pipe or "BrokenProcessPool" in error):
        return None
    if log.worker_error and not (loader or log.fatal):
        own = failure(ended, "exception", f"in a worker process: {log.worker_error}")
        own.stack = log.worker_traceback
        return _from_text(ended, log.worker_error, own) or own
    description = (loader and loader[2]) or log.fatal
    name = _SIGNAL_NAMES.get(description.strip())
    kind = (
        "a data-loader worker"
        if loader or "/dataloader.py" in log.traceback
        else "a worker process"
    )
    if ended.oom_killed and name in (None, "SIGKILL"):
        found = failure(
            ended, "out_of_memory", f"the out-of-memory killer killed {kind}", "SIGKILL"
        )
    else:
        found = failure(
            ended, "signal", f"{kind} of the rank died" + f" of {name}" * bool(name), name
        )
    found.stack = found.stack or raised.stack  # the worker's own, if it left one
    return found


def _from_text(ended: Ended, text: str, otherwise: Failure) -> Failure | None:
    """Sort an error of CUDA, NCCL or gloo by its text."""
    is_victim = FROM_A_COLLECTIVE.search(text) and _PEER_IS_GONE.search(text)
    for cause, pattern in _TEXTS if is_victim else _TEXTS + _CATCH_ALLS:
        if line := next((line for line in text.split("\n") if pattern.search(line)), None):
            found = failure(ended, cause, line.strip(), otherwise.signal)
            found.stack, found.broken_host = otherwise.stack, pattern is _BROKEN_HARDWARE
            if cause == "out_of_memory" and "CUDA" in line:
                found.code = "gpu_memory"
            return found
    return None if is_victim else otherwise


def _signal_name(code: int) -> str | None:
    number = code - 128 if 128 < code < 160 else -code  # a shell reports its child's as 128 + n
    if number <= 0:
        return None
    return next((signum.name for signum in signal.Signals if signum == number), f"SIG{number}")
