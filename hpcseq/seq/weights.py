"""Writes a model's weights as safetensors, and reads and averages saved weights."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from hpcseq.runs.names import WEIGHTS


def dump(model: nn.Module) -> bytes:
    """Return the model's state dict as the bytes of a safetensors file."""
    # The tensors are copied, since safetensors refuses tied weights. There is no metadata, since
    # safetensors writes that in a varying order, and equal weights must give equal files.
    state = model.state_dict()
    return save({name: each.to("cpu", copy=True).contiguous() for name, each in state.items()})


def average(paths: Sequence[Path]) -> dict[str, Tensor]:
    """Return the mean of the weights in these files, which are published weights or checkpoints.

    Tensors that are not floating-point, such as counters and flags, come from the last file.
    """
    mean = _read(paths[-1])
    for count, path in enumerate(paths[:-1], 2):
        for name, each in _read(path).items():
            if each.is_floating_point():
                mean[name] = mean[name].lerp(each, 1 / count)
    return mean


def _read(path: Path) -> dict[str, Tensor]:
    if path.name == WEIGHTS:
        return load_file(path)
    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True)["model"])
