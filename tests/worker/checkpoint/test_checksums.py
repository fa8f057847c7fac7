"""What a checksum covers. A GPU's method is plain torch, so it runs on the CPU's tensors too."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcseq.worker.checkpoint import checksums
from hpcseq.worker.checkpoint.checksums import DeviceSums, HostHash

METHODS = pytest.mark.parametrize("method", [HostHash, DeviceSums])
SIZES = st.integers(1, 40_000) | st.integers(500_000, 600_000)


def random_bytes(count, size):
    generator = torch.Generator().manual_seed(0)
    return list(torch.randint(256, (count, size), dtype=torch.uint8, generator=generator))


@METHODS
@settings(deadline=None)
@given(st.integers(0, 9), SIZES, st.floats(0, 1) | st.sampled_from([0, 1]))
def test_a_checksum_covers_every_byte_of_a_view_and_no_other(method, start, size, share):
    memory = torch.zeros(start + size + 1, dtype=torch.uint8)
    view = memory[start:-1]
    checksum = method([view])
    before = checksum.compute(), checksums.digest(view)
    memory[:start] = memory[-1] = 1
    assert (checksum.compute(), checksums.digest(view.clone())) == before
    view[int(share * (size - 1))] = 128
    assert checksum.compute() != before[0]
    assert checksums.digest(view) != before[1]


@METHODS
@pytest.mark.parametrize("size", [4, 400_001, 600_000])
def test_a_checksum_covers_each_of_many_tensors_and_their_order(method, size):
    tensors = random_bytes(25, size)
    checksum = method(tensors)
    seen = {checksum.compute(), method(tensors[::-1]).compute()}
    for each in tensors:
        each[-1] += 1
        seen.add(checksum.compute())
    assert len(seen) == 27


def operations(call):
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    return [(each.name, each.input_shapes) for each in profile.events() if not each.cpu_parent]


def test_small_tensors_share_a_gpus_kernels_and_every_call_has_the_same():
    checksum = DeviceSums(random_bytes(3000, 4096) + random_bytes(2, 600_000))
    first = operations(checksum.compute)
    assert sum(name in ("aten::cat", "aten::sum") for name, _ in first) == 8
    assert operations(checksum.compute) == first
