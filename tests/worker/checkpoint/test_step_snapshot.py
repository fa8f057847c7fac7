"""Whatever the next step has changed, a snapshot gives the state as it was, or nothing."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from hpcseq.worker.checkpoint import checksums
from hpcseq.worker.checkpoint.step_snapshot import SnapshotOutdated, StepSnapshot


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = [0]

    def get_extra_state(self):
        return self.seen


class Holder:
    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return self.values


def trained():
    model = nn.Sequential(nn.Linear(50, 300), nn.BatchNorm1d(300), nn.Conv2d(8, 40, 3))
    model.to(memory_format=torch.channels_last)
    model.register_buffer("queue", torch.randn(1000, 8))
    model.register_buffer("bank", torch.randn(1000, 300))
    model.register_buffer("cache", torch.randn(1000, 300), persistent=False)
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(sum(each.sum() for each in model.parameters())).backward()
    optimizer.step()
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "scaler": scaler,
        "average": AveragedModel(model[0]),
        "counting": nn.Sequential(Counting()),
        "own": Holder(flags=torch.zeros(3, dtype=torch.bool), none=torch.zeros(0), seen={"a": [1]}),
    }


def moments(o):
    return o["optimizer"].state[o["model"][0].weight]


UNDONE = {
    "batch norm": lambda o: o["model"][:2](torch.randn(4, 50)),
    "extra state": lambda o: o["counting"][0].seen.append(1),
    "a buffer through data": lambda o: o["model"].queue.data[5:].add_(1),
    "a replaced buffer": lambda o: setattr(o["model"], "bank", torch.zeros(1000, 300)),
    "a buffer that is not saved": lambda o: o["model"].cache.add_(1),
    "a replaced weight": lambda o: setattr(o["model"][0], "bias", nn.Parameter(torch.ones(300))),
    "a schedule": lambda o: o["schedule"].step(),
    "a scaler": lambda o: o["scaler"].update(2.0),
    "an optimiser's own value": lambda o: moments(o).update(skipped=1),
    "a reset optimiser": lambda o: o["optimizer"].state.clear(),
    "a nested counter": lambda o: o["own"].values["seen"]["a"].append(2),
    "a small tensor": lambda o: o["own"].values["flags"].logical_not_(),
}
NOTICED = {
    "an update": lambda o: o["optimizer"].step(),
    "an average": lambda o: o["average"].update_parameters(nn.Linear(50, 300)),
    "one weight through data": lambda o: o["model"][0].weight.data[7, 3].add_(1),
    "the last weight": lambda o: o["model"][0].weight.data[-1, -1].add_(1),
    "a channels-last weight": lambda o: o["model"][2].weight.data[3, 2].neg_(),
    "new data": lambda o: setattr(o["model"][0].bias, "data", torch.ones(300)),
    "a large buffer through numpy": lambda o: o["model"].bank.numpy()[500].fill(0),
    "a rolled buffer": lambda o: o["model"].bank.data[1:].copy_(o["model"].bank[1:].roll(1, 0)),
    "a moment through data": lambda o: moments(o)["exp_avg"].data[9:].zero_(),
    "a new layer": lambda o: o["model"].append(nn.Linear(1, 1)),
}


def saved(snapshot):
    with snapshot.unchanged():
        return snapshot.states(snapshot.data)


@pytest.mark.parametrize("change", UNDONE.values(), ids=UNDONE)
def test_a_change_to_small_state_is_left_out(change):
    objects = trained()
    expected = deepcopy({name: item.state_dict() for name, item in objects.items()})
    snapshot = StepSnapshot(objects, StepSnapshot(objects))
    change(objects)
    states = saved(snapshot)
    assert_close(states, expected, rtol=0, atol=0)
    assert states["model"]._metadata == expected["model"]._metadata


@pytest.mark.parametrize("change", NOTICED.values(), ids=NOTICED)
def test_after_a_change_to_large_state_nothing_is_given(change):
    objects = trained()
    snapshot = StepSnapshot(objects, StepSnapshot(objects))
    change(objects)
    with pytest.raises(SnapshotOutdated):
        saved(snapshot)
    saved(StepSnapshot(objects, snapshot))


def test_state_with_a_reference_cycle_is_copied():
    config = OmegaConf.create({"optim": {"lr": 1}})  # each node knows its parent
    snapshot = StepSnapshot({"own": Holder(config=config)})
    config.optim.lr = 2
    assert saved(snapshot)["own"]["config"].optim.lr == 1


def test_a_write_during_the_save_is_noticed():
    objects = trained()
    with pytest.raises(SnapshotOutdated), StepSnapshot(objects).unchanged():
        NOTICED["one weight through data"](objects)


@given(st.integers(0, 9), st.integers(1, 40_000), st.floats(0, 1, exclude_max=True))
def test_a_checksum_covers_every_byte_of_a_view_and_no_other(start, size, share):
    memory = torch.zeros(start + size + 1, dtype=torch.uint8)
    view = memory[start:-1]
    checksum = checksums.Checksum([view])
    before = checksum.compute(), checksums.digest(view)
    memory[:start] = memory[-1] = 1
    assert (checksum.compute(), checksums.digest(view.clone())) == before
    view[int(share * size)] = 128
    assert checksum.compute() != before[0]
    assert checksums.digest(view) != before[1]
