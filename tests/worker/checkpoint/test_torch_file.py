import io
import itertools
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

from hpcseq.runs.block_sums import BLOCK_BYTES
from hpcseq.worker import torch_internals
from hpcseq.worker.checkpoint import state, torch_file
from hpcseq.worker.checkpoint.host_memory import HostMemory
from hpcseq.worker.checkpoint.torch_file import FilePart, Pickled
from hpcseq.worker.checkpoint.zip_layout import Record, Span, ZipLayout, combine_crcs


def written(states, tmp_path):
    """Return the states as they are loaded, after they have changed since their copy."""
    part = torch_file.whole(Pickled.of(states))
    part.data = HostMemory().copy(part.data)
    for _, each in state.tensors_by_path(states):
        if not (each.is_meta or each.is_quantized):
            each.detach().zero_()
    part.write(path := tmp_path / "file.pt", [part.crcs()], lambda: None)
    assert zipfile.ZipFile(path).testzip() is None
    with torch.serialization.safe_globals([TwoTensor]):
        return state.read(path)


TENSORS = {
    "plain": lambda: torch.arange(6.0),
    "empty": lambda: torch.ones(0, 3),
    "scalar": lambda: torch.tensor(7),
    "bfloat16": lambda: torch.arange(5, dtype=torch.bfloat16),
    "uint16": lambda: torch.arange(5).to(torch.uint16),
    "parameter": lambda: torch.nn.Parameter(torch.ones(3)),
    "transposed": lambda: torch.arange(6.0).view(2, 3).T,
    "slice": lambda: torch.arange(60.0)[5:20:3],
    "slice with a gradient": lambda: torch.arange(60.0)[:3].requires_grad_(),
    "conjugate": lambda: torch.tensor([1 + 2j]).conj(),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "wrappers": lambda: [TwoTensor(torch.full([3], n), torch.ones(3)) for n in (1.0, 2.0)],
    "two types": lambda: [each := torch.ones(4), each.view(torch.int32)],
}


@pytest.mark.parametrize("make", TENSORS.values(), ids=TENSORS)
def test_a_file_loads_as_the_state_was_at_its_copy(tmp_path, make):
    assert repr(written({"it": make(), "n": 1}, tmp_path)) == repr({"it": make(), "n": 1})


def test_ties_and_views_stay_and_a_small_slice_leaves_its_storage_behind(tmp_path):
    flat, table = torch.arange(10.0), torch.arange(1000.0)
    loaded = written([flat[:6], flat[4:], table[3:5], table[3:5]], tmp_path)
    loaded[0][5] = loaded[2][0] = -1
    assert (loaded[1][1], loaded[3].tolist()) == (-1, [-1, 4])
    assert loaded[2].untyped_storage().nbytes() == 8


@given(st.lists(st.binary(max_size=200), min_size=1, max_size=4), st.lists(st.floats(0, 1)))
def test_parts_cut_anywhere_add_up_to_a_valid_zip(contents, cuts):
    records = [Record(f"a/{n}", len(each)) for n, each in enumerate(contents)]
    layout, parts = ZipLayout(records), []
    for edges in itertools.pairwise(int(at * layout.size) for at in sorted([0, *cuts, 1])):
        spans = layout.spans(range(*edges))
        data = [torch.tensor([*contents[n][a:b]], dtype=torch.uint8) for n, a, b in spans]
        parts.append(FilePart(records, range(*edges), data))
    crcs = [part.crcs() for part in parts]
    file = b"".join(each for part in parts for each in part.contents(crcs))
    archive = zipfile.ZipFile(io.BytesIO(file))
    assert [archive.read(name) for name, _ in records] == contents
    assert len(file) == layout.size


def test_a_file_of_over_4_gib_has_valid_offsets(tmp_path):
    layout = ZipLayout([Record("a/version", 1), Record("a/hole", 5 << 30), Record("a/last", 1)])
    crcs = [zlib.crc32(b"3"), 0, zlib.crc32(b"3")]
    with (tmp_path / "sparse.zip").open("wb") as file:
        for each in layout.contents(range(layout.size), crcs):
            if isinstance(each, Span) and each.record == 1:
                file.seek(each.stop, io.SEEK_CUR)
            else:
                file.write(b"3" if isinstance(each, Span) else each)
    assert zipfile.ZipFile(file.name).read("a/last") == b"3"
    assert torch._C.PyTorchFileReader(file.name).get_record("last") == b"3"


@pytest.mark.parametrize("size", [0, 1, 70_001, BLOCK_BYTES + 3])
def test_crcs_combine(size):
    second = b"x" * size
    assert combine_crcs(zlib.crc32(b"ab"), zlib.crc32(second), size) == zlib.crc32(b"ab" + second)


@pytest.mark.parametrize(
    ("size", "only_rank_0s", "lengths"),
    [
        (10.5, 0.1, [5, 5.5]),
        (12.1, 0.1, [3, 3, 3, 3.1]),
        (10.5, 6.2, [7, 2, 1.5]),
        (10.5, 10.4, [10.5, 0, 0]),
        (1.5, 0.1, [1.5, 0]),
        (2.5, 0.1, [1, 0, 0, 1, 0, 0, 0.5]),
    ],
)
def test_a_file_is_cut_at_blocks_into_even_parts(size, only_rank_0s, lengths):
    parts = torch_file.cut(int(size * BLOCK_BYTES), int(only_rank_0s * BLOCK_BYTES), len(lengths))
    assert [round(len(part) / BLOCK_BYTES, 1) for part in parts] == lengths
    assert all(part.start % BLOCK_BYTES == 0 for part in parts if part)


def test_what_the_program_saves_while_shards_are_written_keeps_its_crcs(tmp_path):
    with torch_internals.without_zip_crcs(), ThreadPoolExecutor() as other:
        other.submit(torch.save, torch.ones(3), tmp_path / "meanwhile.pt").result()
    torch.save(torch.ones(3), tmp_path / "later.pt")
    assert [zipfile.ZipFile(path).testzip() for path in tmp_path.iterdir()] == [None, None]
