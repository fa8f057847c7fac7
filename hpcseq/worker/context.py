"""What the keeper told this rank through its environment, and the defaults with no keeper."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from hpcseq.config import frozen
from hpcseq.config.schema import Config
from hpcseq.ipc import variables
from hpcseq.ipc.heartbeat import Heartbeat, SharedMemoryFolder
from hpcseq.runs import files
from hpcseq.runs.folder import RunFolder

_load_config = cache(frozen.load)  # parsing takes milliseconds, and a restart asks four times


def config() -> Config:
    """Return the run's frozen config, or the defaults if hpcseq did not start this program."""
    file = os.environ.get(variables.CONFIG)
    return _load_config(Path(file)) if file else Config()


def run() -> RunFolder | None:
    """Return the run's folder, or None if the program was started by hand and given none."""
    folder = os.environ.get(variables.RUN_DIR)
    return RunFolder(Path(folder).absolute()) if folder else None


def published_before(name: str) -> bytes | None:
    """Return the bytes of a file that the run published, if it has a checkpoint to resume from."""
    if not (own := run()) or not files.exists(own.dir / name):
        return None
    resumes = own.checkpoints.steps() or step_from_memory()
    return files.read_bytes(own.dir / name) if resumes else None


def step_from_memory() -> int:
    """Return the step that this attempt gets from memory, or 0. The disk may not have it yet."""
    if not (own := run()) or attempt() < 2:
        return 0
    step = own.attempt(attempt()).from_step
    return step if own.may_write_behind(attempt(), step) else 0


def attempt() -> int:
    """Return the attempt's number, or 0 with no keeper."""
    return int(os.environ.get(variables.ATTEMPT) or 0)


def staging_dir(run: RunFolder) -> Path:
    """Return the folder in which files are written before they are renamed into place."""
    if attempt():
        return run.staging_dir(attempt())
    run.standalone_staging_dir.mkdir(parents=True, exist_ok=True)
    return run.standalone_staging_dir


def exit_if_superseded(run: RunFolder) -> None:
    """Exit if a later attempt has taken the run over. Call it after a write has failed.

    A new attempt fences the old one by removing its staging folder, so that its writes fail.
    """
    if not files.exists(staging_dir(run)):
        sys.exit("hpcseq: a later attempt has taken this run over")


def shared_memory_folder() -> SharedMemoryFolder | None:
    """Return the folder shared with the keeper, or None without one.

    A folder that was removed is made anew. That happens on one node at a time, and a rank without
    its folder would skip collectives that the others call.
    """
    if name := os.environ.get(variables.SHARED_MEMORY):
        shared = SharedMemoryFolder(Path(name))
        with suppress(OSError):  # a container may have no such place
            shared.complete()
            return shared
    return None


@cache
def heartbeat() -> Heartbeat:
    """Return the page that the keeper reads, or with no keeper a private one."""
    if shared := shared_memory_folder():
        with suppress(OSError):  # a link into the keeper's memory does not lead out of a container
            return Heartbeat.open(shared.heartbeat)
    return Heartbeat()
