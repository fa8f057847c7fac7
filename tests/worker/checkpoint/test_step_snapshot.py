"""Whatever the next step has changed, a snapshot gives the state as it was, or nothing."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn
from torch.nn.utils import parametrize
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from hpcseq.worker.checkpoint import flattening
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
    "a transposed weight": lambda o: o["model"][0].weight.detach().t_(),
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


def test_freed_memory_is_not_read():
    objects = trained()
    snapshot = StepSnapshot(objects)
    objects["model"].bank.untyped_storage().resize_(0)
    with pytest.raises(SnapshotOutdated):
        saved(snapshot)


def test_the_program_can_still_resize_its_tensors():
    holder = Holder(copied=torch.zeros(2), in_place=torch.zeros(300_000))
    StepSnapshot({"own": holder})
    for each in holder.values.values():
        assert each.resize_(400_000).untyped_storage().nbytes() == 1_600_000


def test_small_tensors_of_any_type_are_copied_under_autocast():
    dtypes = [torch.half, torch.bfloat16, torch.float8_e5m2, torch.cfloat, torch.uint16, torch.bool]
    values = {
        str(dtype): [torch.arange(6).view(2, 3).to(dtype).T, torch.ones([]).to(dtype)]
        for dtype in dtypes
    }
    with torch.autocast("cpu"):
        snapshot = StepSnapshot({"own": Holder(**values)})
    assert_close(saved(snapshot)["own"], values, rtol=0, atol=0)


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(300_000)


@pytest.mark.parametrize("other", [torch.eye(2).to_sparse, inference_tensor])
def test_a_tensor_with_no_address_or_write_count_hides_no_write_to_another(other):
    objects = {"own": Holder(other=other(), gaps=torch.zeros(600_000)[::2])}
    snapshot = StepSnapshot(objects, StepSnapshot(objects))
    saved(snapshot)
    objects["own"].values["gaps"].add_(1)
    with pytest.raises(SnapshotOutdated):
        saved(snapshot)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_followed():
    model = torch.jit.script(nn.Sequential(nn.Linear(2, 2)))
    snapshot = StepSnapshot({"model": model})
    getattr(model, "0").bias = nn.Parameter(torch.ones(2))
    assert_close(saved(StepSnapshot({"model": model}, snapshot))["model"], model.state_dict())


def test_a_weight_that_moves_to_the_next_layer_is_followed():
    model = nn.Sequential(nn.ParameterList([torch.ones(1)]), nn.ParameterList())
    snapshot = StepSnapshot({"model": model})
    model[1].append(model[0]._parameters.pop("0"))
    assert list(saved(StepSnapshot({"model": model}, snapshot))["model"]) == ["1.0"]


def rename(table, old, new):
    table[new] = table.pop(old)


def add_to_state(module, state, prefix, _):
    state[prefix + "added"] = 1


def grown(o):
    whole = o["own"].values.setdefault("whole", torch.randn(400_000))
    o["own"].values["part"] = whole[: len(o["own"].values.get("part", whole[:300_000])) + 10]


def as_counting(module):
    module.__class__, module.seen = type("Counted", (Counting, type(module)), {}), [0]


def last_layer(o):
    return o["model"][-1]


# Each of these can follow any other.
REARRANGEMENTS = {
    "a write": lambda o: [each.data.add_(1) for each in o["model"].parameters()],
    "new data": lambda o: setattr(o["model"][0].bias, "data", torch.randn(300)),
    "moved memory": lambda o: o["model"][0].weight.share_memory_(),
    "another dtype": lambda o: o["model"].double(),
    "a replaced weight": lambda o: setattr(o["model"][0], "bias", nn.Parameter(torch.randn(300))),
    "an added weight": lambda o: setattr(last_layer(o), "gain", nn.Parameter(torch.randn(2))),
    "a tied weight": lambda o: setattr(last_layer(o), "tied", o["model"][0].weight),
    "a replaced buffer": lambda o: setattr(o["model"], "queue", torch.randn(1000, 8)),
    "a reshaped buffer": lambda o: o["model"].queue is None or o["model"].queue.t_(),
    "a buffer set to None": lambda o: setattr(o["model"], "queue", None),
    "a buffer now saved": lambda o: o["model"].register_buffer("cache", o["model"].cache),
    "a buffer not saved": lambda o: o["model"].register_buffer("bank", o["model"].bank, False),
    "an added layer": lambda o: o["model"].append(nn.Linear(1, 1)),
    "a replaced layer": lambda o: o["model"].__setitem__(1, nn.BatchNorm1d(3)),
    "a removed layer": lambda o: o["model"].__delitem__(slice(2, None)),
    "a renamed layer": lambda o: rename(layers := o["heads"]._modules, *layers, f"{[*layers]}"),
    "a parametrisation": lambda o: parametrize.register_parametrization(
        o["model"][1], "weight", nn.Identity()
    ),
    "a hook": lambda o: o["average"].module.register_state_dict_post_hook(add_to_state),
    "another class": lambda o: o["heads"].apply(lambda m: type(m) is nn.Linear and as_counting(m)),
    "a replaced moment": lambda o: moments(o).update(exp_avg=torch.randn(300, 50)),
    "a moment's new data": lambda o: setattr(moments(o)["exp_avg"], "data", torch.randn(300, 50)),
    "a renamed moment": lambda o: rename(m := moments(o), last := [*m][-1], f"{last}'"),
    "a count in the moments": lambda o: moments(o).update(count=moments(o).get("count", 0) + 1),
    "a list in the moments": lambda o: moments(o).setdefault("history", []).append(1),
    "reordered parameters": lambda o: o["optimizer"].param_groups[0]["params"].reverse(),
    "a reloaded optimiser": lambda o: o["optimizer"].load_state_dict(
        deepcopy(o["optimizer"].state_dict())
    ),
    "a group's value": lambda o: o["optimizer"].param_groups[0].update(eps=torch.rand(1).item()),
    "a growing view": grown,
    "a new small tensor": lambda o: o["own"].values.update(flags=torch.randn(3)),
}


def check_after_each(names):
    torch.manual_seed(0)
    objects = trained() | {"heads": nn.ModuleDict({"first": nn.Linear(2, 2)})}
    snapshot = StepSnapshot(objects)
    for name in names:
        REARRANGEMENTS[name](objects)
        snapshot = StepSnapshot(objects, snapshot)
        assert snapshot.data == StepSnapshot(objects).data
    expected = {name: item.state_dict() for name, item in objects.items()}
    found, expected = flattening.flatten(saved(snapshot)), flattening.flatten(expected)
    assert found.structure == expected.structure
    assert all(map(torch.equal, found.tensors, expected.tensors))


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_a_snapshot_follows_a_rearranged_state(name):
    check_after_each([name, name])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(list(REARRANGEMENTS)), min_size=2, max_size=8))
def test_a_snapshot_is_the_same_with_and_without_the_previous_one(names):
    check_after_each(names)


def test_tables_whose_tensors_are_only_written_are_not_taken_apart_again():
    objects = trained()
    first = StepSnapshot(objects)
    objects["optimizer"].step()
    second = StepSnapshot(objects, first)
    for name in [("model", False), ("optimizer", True)]:
        assert second.parts[name].tensors is first.parts[name].tensors
        assert second.parts[name].in_place.views is first.parts[name].in_place.views
    assert second.data.in_place_checksum != first.data.in_place_checksum
