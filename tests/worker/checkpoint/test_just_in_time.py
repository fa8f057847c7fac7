"""When a rank dies, a survivor saves the last finished step, and nothing else."""

from pathlib import Path

import pytest

from tests.harness import curve, python

# Batch norm, dropout and a schedule each change something that an optimiser's step does not own.
REPLICATED = """
import os, sys, threading, torch, torch.distributed as dist, hpcseq
from torch import nn

hpcseq.join()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
torch.manual_seed(dist.get_rank())

def act(moment):
    here = f"{os.environ['HPCSEQ_ATTEMPT']}:{dist.get_rank()}:{step}:{moment}"
    if f"{here}:die" in sys.argv:
        os.kill(os.getpid(), 9)
    if f"{here}:exit" in sys.argv:
        sys.exit(1)
    if f"{here}:stick" in sys.argv:  # as a survivor does under NCCL
        threading.Event().wait()
    if f"{here}:write" in sys.argv:
        model[0].weight.data += 1

loop = hpcseq.Loop(model=model, optimizer=optimizer, schedule=schedule, replicated=True)
for step in loop.steps(20):
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    optimizer.zero_grad()
    loss = model(torch.randn(16, 4)).square().mean()
    loss.backward()
    act("early")
    dist.barrier()
    act("late")
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    act("updated")
    dist.barrier()
    schedule.step()
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    act("last")
    loop.log(loss=loss, variance=model[1].running_var.sum())
"""
TWO = ["resources.procs_per_node=2", "restart.in_place=9"]


def resumed_from(user, run):
    logs = (user("logs", run["id"], "--attempt", n + 1).stdout for n in range(1, run["attempt"]))
    return [int(log.partition("resuming from step ")[2].split()[0]) for log in logs]


def test_only_a_whole_step_is_saved(user):
    plan = [
        "1:1:4:late:die",  # the survivor raises
        *("2:0:7:late:die", "2:1:7:late:stick"),
        *("3:1:11:updated:die", "3:0:11:updated:stick"),  # half of the step is applied
        *("4:0:14:early:write", "4:1:14:late:die"),
        "5:0:15:last:die",  # rank 0 might have had work of its own left
        "6:1:16:last:die",
        "7:1:18:early:exit",
    ]
    run = user.run(*TWO, "restart.on=[exit]", *python(REPLICATED), *plan)
    assert resumed_from(user, run) == [3, 6, 6, 6, 6, 16, 17]
    assert "the weights have changed" in user("logs", run["id"], "--attempt", 4).stdout
    assert curve(run) == curve(user.run(*TWO, *python(REPLICATED)))


# Each rank has its own statistics and counter, and two steps make an update.
UNEQUAL = """
import os, sys, torch, torch.distributed as dist, hpcseq
from torch import nn

class Counter(nn.Module):
    count = 0
    def get_extra_state(self): return self.count
    def set_extra_state(self, count): self.count = count

hpcseq.join()
rank = dist.get_rank()
torch.manual_seed(rank if "stages" in sys.argv else 0)
model, counter = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), Counter()
optimizer = torch.optim.Adam(model.parameters(), 0.1)

def act(moment):
    if f"{os.environ['HPCSEQ_ATTEMPT']}:{rank}:{step}:{moment}" in sys.argv:
        os.kill(os.getpid(), 9)

objects = {"model": model, "counter": counter, "optimizer": optimizer}
loop = hpcseq.Loop(**objects, replicated=True, randomness=False)
for step in loop.steps(12):
    counter.count += rank + 1
    model(torch.arange(32.0).view(8, 4).mul(step + rank).sin()).pow(3).mean().backward()
    act("early")
    dist.barrier()
    if step % 2 == 0:
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
    total = model[0].weight.sum().detach() + model[1].running_mean.sum() + counter.count
    dist.all_reduce(total)
    act("last")
    loop.log(total=total)
"""


def test_a_survivor_saves_each_ranks_own_state_or_nothing(user):
    plan = [
        "1:0:3:early",
        "2:1:6:early",  # the gradients of step 5 cannot be saved
        "3:1:8:last",  # its statistics at the step's end die with it
    ]
    run = user.run(*TWO, *python(UNEQUAL), *plan)
    assert resumed_from(user, run) == [2, 4, 4]
    assert curve(run) == curve(user.run(*TWO, *python(UNEQUAL)))


def test_a_survivor_does_not_save_its_weights_for_a_rank_that_had_others(user):
    run = user.run(*TWO, "checkpoint.every=4", *python(UNEQUAL), "stages", "1:1:7:early")
    assert resumed_from(user, run) == [4]
    assert "drop replicated=True" in user("logs", run["id"], "--attempt", 1).stdout


def test_a_survivor_that_cannot_save_is_given_up_on(user):
    stuck = "model.register_state_dict_pre_hook(lambda *_: step == 7 and threading.Event().wait())"
    source = REPLICATED.replace("def act", f"{stuck}\ndef act")
    limits = ["checkpoint.every=4", "checkpoint.deadline=1s"]
    run = user.run(*TWO, *limits, *python(source), "1:1:7:late:die", "1:0:7:late:stick")
    assert resumed_from(user, run) == [4]
    assert user.why(run, "rank", "signal") == [(1, "SIGKILL")]


def test_a_survivor_keeps_the_best_checkpoint_that_only_rank_0_knew_of(user):
    source = REPLICATED.replace('act("last")', "loop.score(dist.get_rank() or abs(step - 2))")
    source = source.replace("replicated=True", "replicated=True, randomness=False")
    source = source.replace("dist.get_rank() or", "float('inf') if dist.get_rank() else")
    run = user.run(*TWO, "checkpoint.keep=1", *python(source), "1:0:7:late:die")
    assert resumed_from(user, run) == [6]
    assert sorted(int(path.name) for path in Path(run["dir"]).glob("checkpoints/*")) == [2, 20]


@pytest.mark.slow
def test_rank_0_may_die_while_it_takes_a_slow_snapshot(user):
    slow = "def read_slowly(*_):\n    threading.Event().wait(0.02)\n    act('snapshot')\n"
    hook = "optimizer.register_state_dict_pre_hook(read_slowly)\n"
    source = REPLICATED.replace("loop = ", f"{slow}{hook}loop = ")
    run = user.run(*TWO, *python(source), "1:0:7:snapshot:die")
    assert resumed_from(user, run) == [7]
    assert curve(run) == curve(user.run(*TWO, *python(source)))
