"""Which values count as diverged weights, and at which step."""

import math
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from hpcseq.worker import weight_watch
from hpcseq.worker.weight_watch import WeightWatch


@pytest.fixture(params=["cpu", "as on a gpu"])
def device(request, monkeypatch):
    if request.param != "cpu":
        monkeypatch.setattr(weight_watch, "_is_on_host", lambda _: False)


def holding(tensor, is_trained=True):
    return nn.ParameterList([nn.Parameter(tensor, is_trained)])


def verdict(watch):
    watch.observe(1)
    return watch.first_step(waits=True)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
)
@pytest.mark.parametrize("is_small", [False, True])
def test_one_bad_value_is_found(device, dtype, value, is_small):
    ones = torch.ones(62, 62, dtype=dtype) if is_small else torch.ones(70, 99, dtype=dtype).T
    model = holding(ones)
    watch = WeightWatch([model])
    assert verdict(watch) is None
    model[0].data[50, 60] = value
    assert verdict(watch) == 1


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: nn.Sequential(nn.Sequential(model), model),
        lambda model: torch.optim.SGD(model.parameters()),
        lambda model: SimpleNamespace(model=model, best=math.inf),
        lambda model: SimpleNamespace(weight=model.weight),
    ],
    ids=["module", "optimiser", "object with a module", "object with a parameter"],
)
def test_weights_are_found_wherever_they_are_held(wrap):
    model = nn.Linear(2, 2)
    watch = WeightWatch([wrap(model)])
    model.weight.data[0, 0] = math.nan
    assert verdict(watch) == 1


def grow(model):
    model[0].data = model[0].data.as_strided([4], [1])


def free_and_refill(model):
    model[0].untyped_storage().resize_(0)
    model[0].untyped_storage().resize_(16).fill_(0)


REARRANGEMENTS = {
    "new data": lambda model: setattr(model[0], "data", torch.ones(2)),
    "another dtype": lambda model: model.half(),
    "a replaced parameter": lambda model: model.__setitem__(0, nn.Parameter(torch.ones(2))),
    "swapped": lambda model: torch.utils.swap_tensors(model[0], nn.Parameter(torch.ones(2))),
    "a longer view": grow,
    "new memory": free_and_refill,
    "unfrozen": lambda model: model.requires_grad_(),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_a_small_parameter_is_followed(device, name):
    model = holding(torch.ones(4)[:2], is_trained=name != "unfrozen")
    watch = WeightWatch([model])
    assert verdict(watch) is None
    REARRANGEMENTS[name](model)
    assert verdict(watch) is None
    model[0].data[-1] = math.inf
    assert verdict(watch) == 1


def test_a_small_parameter_may_be_freed_later(device):
    model = holding(torch.ones(1000))
    with torch.inference_mode():
        watch = WeightWatch([model])
    assert verdict(watch) is None
    model[0].untyped_storage().resize_(0)
    assert verdict(watch) is None


def test_the_memory_of_a_large_parameter_is_not_held():
    flat = torch.ones(100_000)
    model, memory = holding(flat[:2]), StorageWeakRef(flat.untyped_storage())
    watch = WeightWatch([model])
    assert verdict(watch) is None
    model[0].data = flat = torch.ones(2)
    assert memory.expired()


def freed():
    model = holding(torch.ones(1000))
    model[0].untyped_storage().resize_(0)
    return model


HARMLESS = {
    "a mask": lambda: holding(torch.tensor([0, -math.inf])),
    "NaN from the start": lambda: nn.ParameterList([torch.tensor([math.nan]), torch.ones(1)]),
    "a norm that overflows": lambda: holding(torch.full([9], torch.finfo().min)),
    "a norm that overflows in fp16": lambda: holding(torch.full([9], 6e4).half()),
    "empty": lambda: holding(torch.ones(0)),
    "integers": lambda: holding(torch.ones(2, dtype=torch.int8), False),
    "float8": lambda: holding(torch.ones(2).to(torch.float8_e4m3fn)),
    "sparse": lambda: holding(torch.eye(2).to_sparse()),
    "quantised": lambda: holding(
        torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), False
    ),
    "meta": lambda: nn.Linear(2, 2, device="meta"),
    "lazy": lambda: nn.LazyLinear(2),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(2, 2))),
    "freed storage": freed,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", HARMLESS.values(), ids=HARMLESS)
def test_unusual_parameters_raise_no_alarm(device, make):
    assert verdict(WeightWatch([make()])) is None


def test_buffers_moments_and_frozen_masks_may_turn_infinite(device):
    model = nn.ModuleList([nn.BatchNorm1d(2), holding(torch.zeros(2), is_trained=False)])
    optimizer = torch.optim.SGD(model.parameters())
    watch = WeightWatch([model, optimizer])
    model[0].running_var.fill_(math.nan)
    optimizer.state[model[0].weight]["momentum_buffer"] = torch.full([2], math.inf)
    model[1][0].data[0] = -math.inf
    assert verdict(watch) is None
    model[1][0].data[0] = math.nan
    assert verdict(watch) == 1


def test_parameters_that_appear_later_are_watched_unless_they_are_masks(device):
    model = nn.LazyLinear(2)
    watch = WeightWatch([model])
    model(torch.ones(3))
    model.mask = nn.Parameter(torch.tensor([-math.inf]))
    assert verdict(watch) is None
    model.weight.data[0, 0] = math.inf
    assert verdict(watch) == 1


def test_a_frozen_parameter_that_appears_later_may_hold_any_bits(device):
    model = nn.Linear(2, 2)
    watch = WeightWatch([model])
    model.packed = nn.Parameter(torch.tensor([math.nan]), requires_grad=False)
    assert verdict(watch) is None


def test_a_gpu_is_not_waited_for_in_each_step_and_yet_the_step_is_exact(monkeypatch):
    now, model = [0], nn.Linear(2, 2)
    monkeypatch.setattr(weight_watch, "_is_on_host", lambda _: False)
    monkeypatch.setattr(weight_watch, "time", SimpleNamespace(monotonic=lambda: now[0]))
    watch, answers = WeightWatch([model]), []
    for step in range(1, 12):
        now[0] = step
        if step == 4:
            model.bias.data[0] = math.nan
        with torch.profiler.profile() as profile:
            watch.observe(step)
            answer = watch.first_step(waits=False)
        if any(event.name == "aten::item" for event in profile.events()):
            answers.append((step, answer))
    assert answers == [(1, None), (11, 4)]


def test_released_weights_can_be_freed():
    model = nn.Linear(2, 2)
    watch, weight = WeightWatch([model]), weakref.ref(model.weight)
    del model
    watch.release()
    assert weight() is None
