"""Any batch has a digest, which follows its values."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from hpcseq.worker.digest import digest


@dataclass
class Node:
    label: int
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)


def tree(label):
    root = Node(0)
    root.children.append(Node(label, root))
    return root


BATCHES = {
    "tree": tree,
    "tokens": lambda n: {"ids": [[0, 1], [2, n]], "text": ("a", "b")},
    "array": lambda n: [np.full((2, 2), n).T, None],
    "bfloat16": lambda n: torch.full([9999], n, dtype=torch.bfloat16)[1:],
    "expanded": lambda n: torch.tensor([n]).expand(5000),
    "beside odd tensors": lambda n: [
        torch.eye(2).to_sparse(),
        torch.empty(0, 3),
        torch.empty(3, device="meta"),
        torch.tensor(1j).conj().imag,
        n,
    ],
}


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_a_digest_follows_the_values(batch):
    assert digest(batch(1)) == digest(batch(1)) != digest(batch(2))
