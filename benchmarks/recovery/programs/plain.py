"""The training script that the other launchers run. It uses only torch.

It copies its state to host memory, and a thread writes that while training goes on. A checkpoint is
synced and then renamed. It has no checksum.
"""

# ruff: noqa: E402  # the imports are timed
import time

STARTED = time.time()

import os
import sys

if os.path.exists("stop"):  # noqa: PTH110
    sys.exit()

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import workload
from torch.distributed._state_dict_utils import _copy_state_dict, _create_cpu_state_dict

if workload.IS_SHARDED:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

CHECKPOINTS = Path(os.environ["BENCH_CHECKPOINTS"])
EVERY = int(os.environ["BENCH_EVERY"])  # 0 if the benchmark orders the saves
# Through a map, the slow file system gives a tenth of what it gives to a plain read.
IS_LOCAL = os.environ["BENCH_STORAGE"] == "local"
KEEP = 2


def current_state():
    if workload.IS_SHARDED:
        weights, moments = get_state_dict(model, optimizer)
    else:
        weights, moments = model.state_dict(), optimizer.state_dict()
    return {"model": weights, "optimizer": moments}


def load(folder):
    if workload.IS_SHARDED:
        state = current_state()
        dcp.load(state, checkpoint_id=folder)
        weights, moments = state["model"], state["optimizer"]
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    else:
        state = torch.load(folder / "state.pt", mmap=IS_LOCAL)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def saved():
    return sorted(CHECKPOINTS.glob("[0-9]*"))


def write(state, step):
    draft = CHECKPOINTS / "draft"
    draft.mkdir(exist_ok=True)
    if workload.IS_SHARDED:
        dcp.save(state, checkpoint_id=draft, process_group=saving_group)  # it syncs its files
    else:
        torch.save(state, draft / "state.pt")
        sync(draft / "state.pt")
    if workload.RANK == 0:
        sync(draft)
        draft.rename(CHECKPOINTS / f"{step:08d}")
        sync(CHECKPOINTS)
        for old in saved()[:-KEEP]:
            shutil.rmtree(old)


workload.mark("started", moment=STARTED)
workload.mark("imported")
workload.share_a_single_gpu()
# The launcher's store is open at once, but it still holds the dead ranks' addresses.
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
if workload.IS_CUDA:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
else:
    device = torch.device("cpu")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
# The thread's collectives must not come between those of a step.
saving_group = dist.new_group(backend="gloo") if workload.IS_SHARDED else None
workload.mark("joined")
model, optimizer = workload.build(device)
workload.mark("built")

done = 0
if found := saved():
    load(found[-1])
    done = int(found[-1].name)

is_writer = workload.IS_SHARDED or workload.RANK == 0
thread, writing, copy = ThreadPoolExecutor(1), None, None
for step in range(done + 1, 10**6):
    torch.manual_seed(2 * step + workload.RANK)  # so that no random state needs saving
    workload.train(model, optimizer, device, step)
    is_due = (EVERY and step % EVERY == 0) or workload.is_save_ordered(step)
    # Step 1 only fills the copy, so that the measured save costs what a later one would.
    if is_writer and (is_due or step == 1):
        if writing:
            writing.result()
        state = current_state()
        copy = copy or _create_cpu_state_dict(state, pin_memory=workload.IS_CUDA)
        _copy_state_dict(state, copy)
        if is_due:
            writing = thread.submit(write, copy, step)
dist.destroy_process_group()
