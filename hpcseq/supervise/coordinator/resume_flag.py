"""Guards `restart.args` against a program that died before its first save.

Given its resume flag, such a program fails for the missing checkpoint, or finds another run's.
"""

import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hpcseq.config.schema import Config
from hpcseq.runs.folder import RunFolder
from hpcseq.runs.records import Failure
from hpcseq.supervise.clock import TICK_S
from hpcseq.supervise.coordinator import own_checkpoints

if TYPE_CHECKING or sys.platform == "linux":
    from hpcseq.supervise.coordinator.file_uses import FileUses

_MISSING = re.compile(r"no such file|not ?found|(not|n't) (exist|find)|no (\w+ )?checkp", re.I)
_OF_A_CHECKPOINT = re.compile(r"ckpt|chkpt|checkpoint|resum|\.(pth?|safetensors)\b", re.I)
_PATH = re.compile(r"""[^\s'"]*/[^\s'"]*""")
_MAX_WATCHED = 1000


def had_nothing_to_resume(run: RunFolder, config: Config, attempt: int, failure: Failure) -> bool:
    """Return whether a program failed for its `restart.args` because it has saved nothing yet.

    In doubt the error stands, since without the flag the program would overwrite its work.
    """
    message = failure.message.replace(str(run.dir.parent), "")  # whatever the root is called
    if not (
        config.restart.args
        and failure.cause in ("exception", "exit")
        and not failure.step
        and _MISSING.search(message)
        and run.is_resumed_by(attempt)
        and not run.has_checkpoint(attempt)
    ):
        return False
    names = [Path(run.filled(word).rpartition("=")[2]).name for word in config.restart.args]
    is_named = any(f"/{name}" in message or f"'{name}'" in message for name in names if name)
    if not (is_named or _OF_A_CHECKPOINT.search(message)):  # it may be the data that is missing
        return False
    cwd = Path(run.identity.cwd)
    missing = [Path(os.path.realpath(cwd / path)) for path in _PATH.findall(failure.message)]
    folders = [*own_checkpoints.own_folders(run), *(path.parent for path in missing)]
    # If it looked in an output folder that it was given, the rest is the sweep's other runs'.
    given = own_checkpoints.folders_in(run, run.identity.command[1:])
    if not any(path.is_relative_to(folder) for folder in given for path in missing):
        folders.append(cwd)
    return not own_checkpoints.saved_since(run, own_checkpoints.earliest_save(run), folders)


@asynccontextmanager
async def watched(run: RunFolder, config: Config, attempt: int) -> AsyncIterator[None]:
    """Warn if the attempt reads a checkpoint from before the run, which has saved none itself."""
    uses = None
    if config.restart.args and attempt > 1 and sys.platform == "linux":
        with suppress(OSError):
            if older := await asyncio.to_thread(_older_checkpoints, run, attempt):
                uses = FileUses(older)
    if not uses:
        yield
        return
    has_ended = asyncio.Event()
    with closing(uses):
        watching = asyncio.create_task(_warn_once_read(run, attempt, uses, has_ended))
        try:
            yield
        finally:
            has_ended.set()
            await watching


def _older_checkpoints(run: RunFolder, attempt: int) -> list[Path]:
    """Return the checkpoints that the flag may lead to, if none of them is the run's own."""
    if not run.is_resumed_by(attempt) or run.has_checkpoint(attempt):
        return []
    found = own_checkpoints.saved_since(run, 0)
    if found and found[0].mtime_ns >= run.attempt(1).started * 1e9:
        return []
    cwd, command = Path(run.identity.cwd), " ".join(run.identity.command)
    return [
        file.path
        for file in found[:_MAX_WATCHED]
        # A file that the command names is an input, such as pretrained weights.
        if _OF_A_CHECKPOINT.search(str(file.path).removeprefix(str(cwd)))
        and file.path.name not in command
    ]


async def _warn_once_read(
    run: RunFolder, attempt: int, uses: "FileUses", has_ended: asyncio.Event
) -> None:
    while not (uses.read or has_ended.is_set()):
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(has_ended.wait(), TICK_S)
        uses.update()
    if uses.read:
        text = (
            f"given restart.args before it had saved anything, it read {min(uses.read)}, which is "
            "older than the run; give each run a folder of its own, as with ${hpcseq.dir}"
        )
        await asyncio.to_thread(run.warnings.add, attempt, "foreign_checkpoint", text)
