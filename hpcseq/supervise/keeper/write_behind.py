"""The write behind: copying a checkpoint from a keeper's memory into the run's folder."""

import shutil
import threading
from contextlib import suppress
from pathlib import Path

from hpcseq.config.schema import Checkpoint
from hpcseq.ipc.memory_checkpoint import MemoryCheckpoint
from hpcseq.runs import block_sums, files
from hpcseq.runs.checkpoints import OBJECTS_FILE
from hpcseq.runs.folder import RunFolder, Superseded


class Abandoned(Exception):
    """The write was told to stop."""


def write(
    checkpoint: MemoryCheckpoint,
    run: RunFolder,
    staging: Path,
    policy: Checkpoint,
    is_abandoned: threading.Event,
) -> str:
    """Commit the checkpoint and close it. Return what went wrong, or "" if the step is durable.

    `staging` is this keeper's own folder. Its parent must exist, since that is the fence.
    """
    step, checkpoints = checkpoint.label.step, run.checkpoints

    def check() -> None:
        if is_abandoned.is_set():
            raise Abandoned("it was stopped")

    try:
        if checkpoints.last_step() >= step:
            return ""
        files.refresh(staging.parent)  # another host may have made it
        staging.mkdir()
        draft = checkpoints.draft(step, staging)
        draft.mkdir()
        sums = block_sums.copy(checkpoint.objects_file, draft / OBJECTS_FILE, check)
        for name, content in checkpoint.other_files().items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)
        check()
        run.check_claim()
        if checkpoints.last_step() < step:  # or else a rank's own save has overtaken it
            checkpoints.commit(step, staging, checkpoint.label.best, sums={OBJECTS_FILE: sums})
        with suppress(OSError):  # rank 0 may be pruning too
            if checkpoints.last_step() == step:  # a later checkpoint may know a later best step
                best = checkpoints.best_as_of(step)
                checkpoints.prune(policy.keep, best, staging, policy.keep_every)
    except (OSError, Abandoned, Superseded) as error:
        return str(error)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        checkpoint.close()
    return ""
