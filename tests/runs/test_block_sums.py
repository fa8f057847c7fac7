import os
from pathlib import Path

import pytest
import xxhash

from hpcseq.runs import block_sums
from hpcseq.runs.block_sums import BLOCK_BYTES, FileSums, HashingFile

CONTENT = os.urandom(2 * BLOCK_BYTES + 7)


def expected(content):
    blocks = (content[at : at + BLOCK_BYTES] for at in range(0, len(content), BLOCK_BYTES))
    return FileSums(len(content), [xxhash.xxh3_64_hexdigest(block) for block in blocks])


@pytest.mark.parametrize("size", [0, 1, BLOCK_BYTES - 1, BLOCK_BYTES, len(CONTENT)])
def test_writing_copying_and_reading_give_the_same_sums(tmp_path, size):
    content = CONTENT[:size]
    (tmp_path / "file").write_bytes(b"what was there before")
    with HashingFile(tmp_path / "file") as file:
        for at in range(0, size, 1_000_003):
            file.write(content[at : at + 1_000_003])
    assert file.sums == expected(content)
    assert block_sums.copy(tmp_path / "file", tmp_path / "copy") == file.sums
    assert block_sums.of_file(tmp_path / "copy") == file.sums
    assert (tmp_path / "copy").read_bytes() == content


def test_writers_share_a_file_in_any_order(tmp_path):
    with HashingFile(tmp_path / "file", first_block=1) as second:
        second.write(CONTENT[BLOCK_BYTES:])
    with HashingFile(tmp_path / "file", first_block=0) as first:
        first.write(CONTENT[:BLOCK_BYTES])
    assert (tmp_path / "file").read_bytes() == CONTENT
    assert first.sums + second.sums == expected(CONTENT)
    assert block_sums.of_file(tmp_path / "file", range(1, 3)) == second.sums


@pytest.mark.parametrize("size", [1, BLOCK_BYTES])
def test_a_full_disk_raises(size):
    with pytest.raises(OSError, match="No space"), HashingFile(Path("/dev/full")) as file:
        file.write(bytes(size))
