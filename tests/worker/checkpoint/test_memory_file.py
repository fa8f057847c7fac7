import os
import threading

import pytest

from hpcseq.worker.checkpoint.memory_file import MemoryFile

MB = 1 << 20
CONTENT = os.urandom(MB + 1) * 35


def assert_holds_content(file):
    for start in range(0, len(CONTENT), 7 * MB):
        file.write(CONTENT[start : start + 7 * MB])
    with os.fdopen(file.seal(), "r+b", buffering=0) as sealed:
        file.close()
        assert os.pread(sealed.fileno(), 2 * len(CONTENT), 0) == CONTENT
        with pytest.raises(PermissionError):
            os.pwrite(sealed.fileno(), b"!", 0)


@pytest.mark.parametrize("expected_bytes", [0, 20 * MB + 1, len(CONTENT), 70 * MB])
def test_a_sealed_file_has_what_was_written_whatever_was_expected(expected_bytes):
    assert_holds_content(MemoryFile(expected_bytes))


def test_a_file_is_written_where_no_thread_can_start():
    before = threading.stack_size(1 << 60)
    try:
        assert_holds_content(MemoryFile(len(CONTENT)))
    finally:
        threading.stack_size(before)
