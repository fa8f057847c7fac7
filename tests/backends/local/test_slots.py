import errno
import fcntl
import os
import tempfile

import pytest

from hpcseq.backends.local import slots
from hpcseq.errors import UsageError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"hpcseq-{os.getuid()}"


def test_a_folder_that_is_open_to_others_is_closed(folder):
    folder.mkdir()
    folder.chmod(0o777)
    assert slots.lock_folder() == folder
    assert folder.stat().st_mode & 0o777 == 0o700


def test_another_users_folder_is_refused(folder, monkeypatch):
    me = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: me)
    folder.with_name(f"hpcseq-{me}").mkdir()
    with pytest.raises(UsageError, match="another user's"):
        slots.lock_folder()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_locks_move_to_a_file_system_that_has_them(folder, monkeypatch, code):
    local, real_flock = folder.with_name("local"), fcntl.flock

    def flock(descriptor, operation):
        if os.path.samestat(os.fstat(descriptor), (folder / "trial").stat()):
            raise OSError(code, "no locks here")
        real_flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(slots, "_LOCAL_FOLDERS", [str(local)])
    with pytest.raises(UsageError, match=r"no locks here.*set TMPDIR"):
        slots.lock_folder()
    local.mkdir()
    assert slots.lock_folder() == local / folder.name
