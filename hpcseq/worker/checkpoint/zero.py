"""torch's ZeroRedundancyOptimizer, whose own `state_dict` needs all its state on one rank.

Each rank saves only its part, under the numbers that the parameters have in the whole.
"""

import sys
from typing import Any

import torch


def is_zero(item: Any) -> bool:
    # A program that has one has imported it, and no other should pay for that import.
    module = sys.modules.get("torch.distributed.optim")
    is_one = module is not None and isinstance(item, module.ZeroRedundancyOptimizer)
    return is_one and isinstance(getattr(item, "optim", None), torch.optim.Optimizer)


def local_state(zero: Any) -> dict[str, Any]:
    numbers = _numbers(zero)
    return {
        "state": {numbers[parameter]: each for parameter, each in zero.optim.state.items()},
        "param_groups": [_packed(group, group, numbers) for group in zero.param_groups],
    }


def load(zero: Any, saved: dict[str, Any]) -> None:
    """Take this rank's part of a state, which may hold other ranks' parts too."""
    numbers = _numbers(zero)
    pairs = zip(saved["param_groups"], zero.optim.param_groups, strict=True)
    groups = [_packed(settings, local, numbers) for settings, local in pairs]
    mine = [number for group in groups for number in group["params"] if number in saved["state"]]
    zero.optim.load_state_dict(
        {"state": {number: saved["state"][number] for number in mine}, "param_groups": groups}
    )
    for whole, local in zip(zero.param_groups, zero.optim.param_groups, strict=True):
        whole.update(local | {"params": whole["params"]})


def _numbers(zero: Any) -> dict[torch.Tensor, int]:
    parameters = (each for group in zero.param_groups for each in group["params"])
    return {parameter: number for number, parameter in enumerate(parameters)}


def _packed(settings: Any, group: Any, numbers: dict[torch.Tensor, int]) -> dict[str, Any]:
    return {**settings, "params": [numbers[each] for each in group["params"]]}
