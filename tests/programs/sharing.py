"""Ranks that share the saving and the verifying of large states, and check their own I/O.

`sharing.py lost SIGNAL` has the last rank get that signal in the middle of a write.
"""

import os
import resource
import signal
import socket
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import hpcseq
from hpcseq.drill import tensor_files
from hpcseq.runs import block_sums, files, manifest
from hpcseq.runs.block_sums import BLOCK_BYTES
from hpcseq.runs.folder import RunFolder
from hpcseq.worker.checkpoint import hashing, loading, state, verifying, writer
from hpcseq.worker.checkpoint.loop_state import LoopState
from hpcseq.worker.checkpoint.saver import Saver, SaveRequest
from hpcseq.worker.context import heartbeat
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import NO_BEST, ProgressLog

hpcseq.join()
peers = Peers()
rank, size = peers.rank, peers.size
is_last, FLOATS = rank == size - 1, BLOCK_BYTES // 4


def replicated(seed):
    """A module with a tie, views of one buffer, another order of axes, and a buffer of its own."""
    torch.manual_seed(seed)
    model, flat = nn.Module(), torch.rand(4 * FLOATS + 3)
    model.tied = model.again = nn.Parameter(torch.rand(5, FLOATS + 1))
    model.left, model.right = nn.Parameter(flat[:FLOATS]), nn.Parameter(flat[FLOATS:])
    model.transposed = nn.Parameter(torch.rand(FLOATS, 3).T)
    model.register_buffer("own", torch.full([3], seed + rank))
    return {"model": model}


def sharded(seed):
    torch.manual_seed(seed)
    mesh = init_device_mesh("cpu", (size,))
    whole = distribute_tensor(torch.rand(12, FLOATS), mesh, [Shard(0)], src_data_rank=None)
    return {"model": nn.ParameterList([whole])}


def local(objects):
    found = objects["model"].state_dict().items()
    return {name: getattr(each, "_local_tensor", each) for name, each in found}


@contextmanager
def moving(written, read):
    """Check how many bytes this rank writes and reads. A share to read counts small files too."""
    if not Path("/proc/self/io").exists():  # as under slurm/guest
        yield
        return
    before = psutil.Process().io_counters()
    yield
    after = psutil.Process().io_counters()
    assert after.write_chars - before.write_chars == pytest.approx(written, rel=0.2, abs=1e6)
    assert after.read_chars - before.read_chars == pytest.approx(read, rel=0.6, abs=1e6)


def new_run(name):
    run = RunFolder(Path(name).absolute())
    run.dir.mkdir(exist_ok=True)
    return run, Saver(run, peers, ProgressLog(run, rank, 0), 0)


def start_saving(saver, objects, step):
    own = writer.LoopWriter(objects, LoopState(objects), peers)
    saver.save(own, SaveRequest(step, NO_BEST, pace=None))


def flip(path, offset):
    if is_last:
        with files.open_to_read(path) as file:
            byte = os.pread(file.fileno(), 1, offset)
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)
    dist.barrier()


def save_and_resume(build, large_file):
    (run, saver), share = new_run(build.__name__), 12 * BLOCK_BYTES / size
    start_saving(saver, build(1), 1)  # torch imports what it needs
    assert saver.confirm()
    objects, resumed = build(2), build(3)
    with moving(written=share, read=0):
        start_saving(saver, objects, 2)
        for each in local(objects).values():
            each.zero_()
        assert saver.confirm()
    beats = heartbeat().beats
    with moving(written=0, read=share):
        assert verifying.newest_valid(run, peers) == 2
    assert heartbeat().beats - beats >= 12 // size - 1
    loading.load(resumed, folder := run.checkpoints.path(2), peers)
    torch.testing.assert_close(local(resumed), local(build(2)), rtol=0, atol=0)
    assert zipfile.ZipFile(folder / "objects.pt").testzip() is None
    assert run.checkpoints.damage(2) is None
    dist.barrier()
    flip(folder / large_file, files.size(folder / large_file) - 10_000)  # in the last rank's share
    assert verifying.newest_valid(run, peers) == 1
    files.refresh(folder)
    assert [path.name for path in run.checkpoints.damaged()] == ["00000002.damaged"]
    return run


def check_plain_readers(folder):
    saved = torch.load(folder / "objects.pt", weights_only=True)["model"]
    expected = local(replicated(1)) | {"own": torch.full([3], 1)}
    torch.testing.assert_close(dict(saved), expected, rtol=0, atol=0)
    assert saved["tied"].data_ptr() == saved["again"].data_ptr()
    state.write({"model": expected}, by_torch := Path(f"by-torch-{rank}.pt"))
    assert tensor_files.load(folder / "objects.pt") == tensor_files.load(by_torch)


def check_full_disk():
    run, saver = new_run("full")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if is_last:
        resource.setrlimit(resource.RLIMIT_FSIZE, (11 * BLOCK_BYTES, limits[1]))
    start_saving(saver, replicated(1), 1)
    assert not saver.confirm() and run.checkpoints.steps() == []
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    start_saving(saver, replicated(1), 1)
    assert saver.confirm() and run.checkpoints.damage(1) is None


def check_library_files():
    run, saver = new_run("library")

    def stage(draft, _):
        (draft / f"rng_state_{rank}.pth").write_bytes(os.urandom(100))
        if rank == 0:
            (draft / "model").write_bytes(os.urandom(12 * BLOCK_BYTES + 1))
        return hashing.WrittenByLibrary(draft, peers)

    hosts = peers.all_gather(socket.gethostname())  # only the writer's host has it in its cache
    share = 12 * BLOCK_BYTES / hosts.count(hosts[0]) if hosts[rank] == hosts[0] else 0
    with moving(written=0 if rank else 12 * BLOCK_BYTES, read=share):
        saver.save(mock.Mock(stage=stage), SaveRequest(1, NO_BEST, pace=None))
    assert run.checkpoints.damage(1) is None
    assert len(manifest.read(run.checkpoints.path(1)).names) == size + 2


def check_faulty_node(run):
    """Do this last: it leaves the other ranks waiting, until rank 0 ends."""
    if is_last:
        block_sums.of_file = mock.Mock(side_effect=FileNotFoundError)
    with pytest.raises(
        RuntimeError if rank else OSError, match=None if rank else "rank 0 does not"
    ):
        verifying.newest_valid(run, peers)
    assert run.checkpoints.steps() == [1]
    os._exit(0)


def lose_a_rank(name):
    run, saver = new_run("lost")
    writer._MIN_PATIENCE_S = 0.1
    if is_last:
        hashing.beat_if_saving = lambda: os.kill(os.getpid(), signal.Signals[name])
    start_saving(saver, replicated(1), 1)
    saver.wait_in_emergency()
    print("gave up, with the checkpoints", run.checkpoints.steps(), flush=True)
    os._exit(0)


if sys.argv[1:2] == ["lost"]:
    lose_a_rank(sys.argv[2])
first_run = save_and_resume(replicated, "objects.pt")
check_plain_readers(first_run.checkpoints.path(1))
save_and_resume(sharded, f"shards/__{size - 1}_0.distcp")
check_full_disk()
check_library_files()
check_faulty_node(first_run)
