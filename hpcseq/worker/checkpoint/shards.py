"""Writes DTensors through `torch.distributed.checkpoint`, and hashes each file on the way."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from hpcseq.runs.block_sums import FileSums, HashingFile
from hpcseq.runs.checkpoints import SHARDS_DIR
from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import state


def write(
    shards: Mapping[str, Any],
    draft: Path,
    group: Any,
    open_file: Callable[[Path], AbstractContextManager[HashingFile]],
) -> dict[str, FileSums]:
    """Write the DTensors, and return the sums of this rank's files. A collective.

    Raises OSError on every rank if the disk refuses one of them.
    """
    dcp: Any = import_module("torch.distributed.checkpoint")
    sums = {}

    @contextmanager
    def create(path: Path) -> Iterator[HashingFile]:
        with open_file(path) as file:
            yield file
        # torch renames its index once that is written.
        sums[f"{SHARDS_DIR}/{path.name.removesuffix('.tmp')}"] = file.sums

    try:
        writer = torch_internals.shard_writer(draft / SHARDS_DIR, create)
        with torch_internals.without_zip_crcs():  # the manifest's sums cover these bytes
            dcp.save(dict(shards), storage_writer=writer, process_group=group)
    except dcp.api.CheckpointException as error:
        for failure, _ in error.failures.values():
            if cause := state.storage_fault(failure):
                raise cause from None
        raise RuntimeError(f"cannot save the shards: {error}") from None
    return sums
