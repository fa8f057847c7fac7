"""On four ranks: save each way of dividing state, resume it in new objects, and compare a step."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils._pytree import tree_map_only

import hpcseq
from hpcseq.worker.checkpoint import loading, state, writer
from hpcseq.worker.checkpoint.loop_state import LoopState
from hpcseq.worker.peers import Peers
from hpcseq.worker.progress import NO_BEST

hpcseq.join()
peers = Peers()
rank, stage = peers.rank, peers.rank // 2
pairs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))["shard"]


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]


class GatheredOnRank0(Counter):
    def state_dict(self):
        return {} if rank else super().state_dict()


class EmptyAtZero(Counter):
    def state_dict(self):
        return super().state_dict() if self.count else {}

    def load_state_dict(self, saved):
        self.count = saved.get("count", 0)


def network(seed, layers=4):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(layers)))


def with_adam(model, **more):
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1), **more}


def zero():
    model = network(0)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    return {"model": model, "optimizer": optimizer}


def local_optimizer():
    model = network(rank)
    return {"model": model, "optimizer": torch.optim.Adam(model[rank].parameters(), 0.1)}


LAYOUTS = {
    "replicas": lambda: with_adam(network(0)),
    "gathered_on_rank_0": lambda: with_adam(network(0), gathered=GatheredOnRank0()),
    "buffers": lambda: with_adam(network(0).append(nn.BatchNorm1d(6)), counter=Counter()),
    "sometimes_empty": lambda: with_adam(network(0), counter=EmptyAtZero()),
    "stages": lambda: with_adam(network(stage)),
    "uneven_stages": lambda: with_adam(network(rank, layers=rank + 1)),
    "sharded_replicas": lambda: with_adam(fully_shard(network(0), mesh=pairs)),
    "sharded_stages": lambda: with_adam(fully_shard(network(stage), mesh=pairs)),
    "one_sharded_stage": lambda: with_adam(
        fully_shard(network(1), mesh=pairs) if stage else network(0)
    ),
    "zero": zero,
    "local_optimizer": local_optimizer,
}


def step(model, optimizer, counter=None, gathered=None):
    """Return the state after it, with each DTensor as this rank's shard."""
    model.zero_grad()
    model(torch.arange(18.0).view(3, 6).sin()).square().sum().backward()
    optimizer.step()
    if counter:
        counter.count += rank ^ 1
        model[-1](torch.arange(18.0).view(3, 6) * rank)
    if gathered:
        gathered.count += 1
    states = [state.of(model), state.of(optimizer), (counter or gathered or Counter()).count]
    return tree_map_only(torch.Tensor, lambda t: getattr(t, "_local_tensor", t).tolist(), states)


def stage_save(objects, folder):
    folder.mkdir(exist_ok=True)
    return writer.LoopWriter(objects, LoopState(objects), peers).stage(folder, NO_BEST)


# Of the uneven stages, only the first has less than 600 bytes.
for large_bytes, suffix in [(writer._LARGE_BYTES, ""), (600, "-in-the-background")]:
    writer._LARGE_BYTES = large_bytes
    for name, build in LAYOUTS.items():
        first, resumed, folder = build(), build(), Path(name + suffix)
        step(**first)
        staged = stage_save(first, folder)
        expected = step(**first) if suffix else None
        staged.write()
        expected = expected or step(**first)
        dist.barrier()
        loading.load(resumed, folder, peers)
        assert step(**resumed) == expected, folder

    # If one rank cannot write its part, rank 0 must not commit the rest.
    staged = stage_save(LAYOUTS["stages"](), folder := Path("full" + suffix))
    if rank == 2:
        (folder / "ranks").mkdir()
        (folder / "ranks/2.pt").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        staged.write()
