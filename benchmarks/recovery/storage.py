"""Where a job keeps its checkpoints: on the local disk, or on a mount of `slow_fs`."""

import ctypes
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import slow_fs
from lifetime import detach

READ_AHEAD_KB = 15 * 1024
_CLONE_NEWNS, _MS_REC, _MS_PRIVATE, _MNT_DETACH = 0x20000, 1 << 14, 1 << 18, 2
_libc = ctypes.CDLL(None, use_errno=True)


class Counters(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("epoch", "read", "written")]


class Storage(NamedTuple):
    dir: Path
    server_dir: Path  # the same files, for the benchmark to watch at no cost
    counters: Counters
    server: psutil.Process | None = None

    def forget_reads(self):
        """Empty the node's cache of the slow file system. The local disk keeps its own."""
        self.counters.epoch += 1


def local(folder):
    (folder / "runs").mkdir()
    return Storage(folder / "runs", folder / "runs", Counters())


def allow_mounts():
    """Enter a mount namespace, so that no mount outlives the benchmark. Exits if it cannot."""
    if (
        not os.access("/dev/fuse", os.R_OK | os.W_OK)
        or _libc.unshare(_CLONE_NEWNS)
        or _libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    ):
        sys.exit("the slow file system needs root and FUSE; leave it out with --storage local")


@contextmanager
def slow(folder, mb_per_s, latency_ms):
    mount, exported = folder / "runs", folder / "exported"
    mount.mkdir()
    exported.mkdir()
    device = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    if _libc.mount(b"slow", bytes(mount), b"fuse", 0, options.encode()):
        raise OSError(ctypes.get_errno(), "cannot mount the slow file system")
    context = multiprocessing.get_context("fork")
    counters = context.RawValue(Counters)

    def serve():
        detach(signal.SIGKILL)
        slow_fs.Server(device, exported, mb_per_s * 1e6, latency_ms / 1e3, counters).run()

    server = context.Process(target=serve)
    server.start()
    os.close(device)
    try:
        # With FUSE's 128 kB, the latency would keep a mapped file far below the bandwidth.
        number = mount.stat().st_dev
        setting = Path(f"/sys/class/bdi/{os.major(number)}:{os.minor(number)}/read_ahead_kb")
        setting.write_text(str(READ_AHEAD_KB))
        yield Storage(mount, exported, counters, psutil.Process(server.pid))
    finally:
        server.kill()
        server.join()
        _libc.umount2(bytes(mount), _MNT_DETACH)
