"""What to try after a failure."""

import re

from hpcseq.diagnosis import exits
from hpcseq.display import output
from hpcseq.monitor import end_reason
from hpcseq.runs import files, unwritable
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Cause, Decision, Failure
from hpcseq.supervise.coordinator import finalize
from hpcseq.supervise.keeper import checks

# ENOLCK, ENOSYS and Cray's ENOTSUPP, and filelock's words for ENOSYS.
_NO_LOCKS = re.compile(r"(?i)errno\W+(37|38|524)\b|not appear to support flock")
_BY_CAUSE: dict[Cause, str] = {
    "signal": "look in the innermost call for a native library that does not fit this node",
    "exception": "mend the error; if it comes and goes, add restart.on=[exception]",
    "exit": "see why the program exits; to restart it regardless, add restart.on=[exit]",
    "out_of_memory": "use smaller batches (for the built-in trainer, raise train.accumulate); "
    "for the host's memory, raise resources.mem",
    "device": "if it recurs on other nodes, set CUDA_LAUNCH_BLOCKING=1 for a stack that is true",
    "network": "run `hpcseq doctor` with these resources; set NCCL_DEBUG=INFO for details",
    "hang": "see that every rank makes the same collective calls; "
    "if the run was only slow, raise restart.hang_after",
    "node_lost": "run `hpcseq doctor` with these resources",
    "preempted": "use a partition that preempts less, or save sooner with checkpoint.every",
    "time_limit": "raise resources.time, or restart.warn_before if saving takes long",
}


def for_failure(run: RunFolder, attempt: int, failure: Failure, decision: Decision) -> str:
    name, free_mb = output.handle(run), run.free_mb()
    tip = None if failure.key else _BY_CAUSE.get(failure.cause)
    if "quota exceeded" in failure.message.lower():
        tip = (
            f"your quota of bytes or files is used up, though the disk of {run.dir.parent} may "
            "have room; see `quota -s` or `lfs quota`, and free some with `hpcseq clean`"
        )
    elif _NO_LOCKS.search(failure.message) and "lock" in (failure.stack + failure.message).lower():
        tip = "this file system has no locks; point the library that locks to a local folder"
    elif "out of inodes" in failure.message:
        tip = f"delete files on the disk of {run.dir.parent}: it has no inodes left (see `df -i`)"
    elif free_mb < checks.MIN_FREE_MB or "No space left" in failure.message:
        tip = f"make room: the disk of {run.dir.parent} has {free_mb} MB free"
    elif failure.message.startswith(unwritable.COMPLAINT):
        tip = "check that the root is mounted writable, and its permissions"
    elif failure.message.startswith("cluster.setup"):
        tip = "mend that command, or end it with `|| true` if it may fail"
    elif failure.message.startswith(end_reason.ORPHANED):
        tip = "mend and resume the run that it comes after, and then this one"
    elif exits.CRASHED_LATE in failure.message:
        tip = "its results are most likely whole; look for a native library that crashes on exit"
    elif failure.peer:
        tip = f"if it recurs, report the network between {failure.host} and {failure.peer}"
    elif failure.broken_host:
        tip = f"report {failure.host} to its administrators"
    elif failure.cause == "signal" and (
        failure.signal == "SIGKILL" or exits.KILLED_UNSEEN in failure.message
    ):
        tip = "find what sends SIGKILL: a memory limit that leaves no trace, a watchdog or a person"
    elif decision.reason.startswith(finalize.NO_NEXT_JOB):
        tip = "ask the site to allow requeueing, or sbatch from inside a job"
    lines = [tip] if tip else []
    if failure.rank is not None and files.exists(run.log_file(attempt, failure.rank)):
        lines.append(f"all output: hpcseq logs {name} --rank {failure.rank} --attempt {attempt}")
    submission = run.submission()
    command = f"hpcseq resume {name}"
    if failure.key:
        command += f" {failure.key}=VALUE"
    elif submission and submission.code and failure.rank is not None:
        command += " --new-code"
    return "\n".join([*lines, f"to go on: {command}"])
