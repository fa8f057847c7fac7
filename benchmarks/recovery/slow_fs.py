"""A FUSE file system that passes a folder through at a set bandwidth and latency.

It stands for a file server as one node sees it:

- Reads share one bandwidth, and writes another.
- Every request takes the latency, except that writes are pipelined and a close is not waited for.
- The node caches names, attributes and what it has read, but not what it has written. So it reads a
  checkpoint as every node but the writer's would.

It speaks the kernel's protocol (linux/fuse.h) itself. bindfs has no latency, and libfuse 2 takes
128 kB at a time, which would cost much of a core. Nothing is synced to the disk below.
"""

import errno
import heapq
import os
import select
import stat
import struct
import threading
import time
from collections import Counter
from contextlib import suppress

REQUEST_BYTES = 1 << 20
CACHE_S = 30
WRITE_AHEAD_S = 0.02  # how far a writer may be ahead of the wire

_OPERATIONS = {
    1: "lookup", 2: "forget", 3: "getattr", 4: "setattr", 5: "readlink", 6: "symlink", 9: "mkdir",
    10: "unlink", 11: "rmdir", 12: "rename", 13: "link", 14: "open", 15: "read", 16: "write",
    17: "statfs", 18: "release", 20: "fsync", 26: "init", 27: "opendir", 28: "readdir",
    29: "releasedir", 30: "fsync", 35: "create", 36: "interrupt", 42: "batch_forget",
}  # fmt: skip
_UNANSWERED = ("forget", "batch_forget", "interrupt")
_UNDELAYED = ("write", "release", "releasedir")
_IN_HEADER, _OUT_HEADER = struct.Struct("<IIQQ16x"), struct.Struct("<IiQ")
_ASYNC_READ, _BIG_WRITES, _PARALLEL_DIROPS, _MAX_PAGES = 1, 1 << 5, 1 << 18, 1 << 22
_DIRECT_IO, _KEEP_CACHE = 1, 2
_SET_MODE, _SET_SIZE, _SET_MTIME = 1, 1 << 3, 1 << 5
_ROOT = 1


class Server:
    """Answers the kernel's requests on `device`. A method named after each returns its answer.

    `counters` is shared with the benchmark. The server adds to `read` and `written`, and makes the
    node forget what it has read when `epoch` changes.
    """

    def __init__(self, device, folder, bytes_per_s, latency_s, counters):
        self._device, self._counters = device, counters
        self._bytes_per_s, self._latency_s = bytes_per_s, latency_s
        self._nodes = {_ROOT: os.open(folder, os.O_PATH)}  # by inode number
        self._lookups = Counter()
        self._cached_in = {}  # the epoch in which each node was last opened
        self._listings = {}
        self._reads_end = self._writes_end = 0  # when the wire will be free
        self._not_before = 0  # for the answer to the current request
        self._answers = []

    def run(self):
        request = memoryview(bytearray(REQUEST_BYTES + 4096))
        while True:
            while self._answers and self._answers[0][0] <= time.monotonic():
                self._send(*heapq.heappop(self._answers)[1:])
            wait_s = max(0, self._answers[0][0] - time.monotonic()) if self._answers else None
            if select.select([self._device], [], [], wait_s)[0]:
                try:
                    self._take(request[: os.readv(self._device, [request])])
                except (BlockingIOError, FileNotFoundError):  # its process was killed
                    continue

    def _take(self, request):
        _, opcode, unique, node = _IN_HEADER.unpack_from(request)
        name, self._not_before = _OPERATIONS.get(opcode), time.monotonic()
        answer, error = None, errno.ENOSYS
        if name:
            try:
                answer, error = getattr(self, name)(node, request[_IN_HEADER.size :]), 0
            except OSError as failure:
                error = failure.errno
        if name not in _UNANSWERED:
            due = self._not_before + (0 if name in _UNDELAYED else self._latency_s)
            heapq.heappush(self._answers, (due, unique, error, answer or b""))

    def _send(self, unique, error, answer):
        answer = answer() if callable(answer) else answer
        header = _OUT_HEADER.pack(_OUT_HEADER.size + len(answer), -error, unique)
        with suppress(FileNotFoundError):  # its process was killed
            os.writev(self._device, [header, answer])

    def init(self, node, body):
        flags = _ASYNC_READ | _BIG_WRITES | _PARALLEL_DIROPS | _MAX_PAGES
        pages = REQUEST_BYTES // os.sysconf("SC_PAGE_SIZE")
        return struct.pack("<4I2H2IH34x", 7, 31, 1 << 30, flags, 64, 48, REQUEST_BYTES, 1, pages)

    def interrupt(self, node, body):
        """Do nothing, since every request is answered soon."""

    def statfs(self, node, body):
        of = os.statvfs(self._nodes[_ROOT])
        counts = of.f_blocks, of.f_bfree, of.f_bavail, of.f_files, of.f_ffree
        return struct.pack("<5Q3I28x", *counts, of.f_bsize, of.f_namemax, of.f_frsize)

    # Names

    def lookup(self, node, body):
        found = os.open(_names(body)[0], os.O_PATH | os.O_NOFOLLOW, dir_fd=self._nodes[node])
        status = os.fstat(found)
        if self._nodes.setdefault(status.st_ino, found) != found:
            os.close(found)
        self._lookups[status.st_ino] += 1
        return struct.pack("<4Q8x", status.st_ino, 0, CACHE_S, CACHE_S) + _attributes(status)

    def forget(self, node, body):
        self._lookups[node] -= struct.unpack_from("<Q", body)[0]
        if node != _ROOT and not self._lookups[node]:
            self._cached_in.pop(node, None)
            # The last close of a removed file frees it, which takes a while for a large one.
            threading.Thread(target=os.close, args=[self._nodes.pop(node)]).start()

    def batch_forget(self, node, body):
        for offset in range(8, len(body), 16):
            self.forget(struct.unpack_from("<Q", body, offset)[0], body[offset + 8 :])

    def mkdir(self, node, body):
        os.mkdir(_names(body[8:])[0], struct.unpack_from("<I", body)[0], dir_fd=self._nodes[node])
        return self.lookup(node, body[8:])

    def symlink(self, node, body):
        name, target = _names(body)
        os.symlink(target, name, dir_fd=self._nodes[node])
        return self.lookup(node, body)

    def readlink(self, node, body):
        return os.readlink(b"", dir_fd=self._nodes[node])

    def link(self, node, body):
        source = self._path(struct.unpack_from("<Q", body)[0])
        os.link(source, _names(body[8:])[0], dst_dir_fd=self._nodes[node])
        return self.lookup(node, body[8:])

    def unlink(self, node, body):
        os.unlink(_names(body)[0], dir_fd=self._nodes[node])

    def rmdir(self, node, body):
        os.rmdir(_names(body)[0], dir_fd=self._nodes[node])

    def rename(self, node, body):
        target = self._nodes[struct.unpack_from("<Q", body)[0]]
        os.rename(*_names(body[8:]), src_dir_fd=self._nodes[node], dst_dir_fd=target)

    def opendir(self, node, body):
        handle = os.open(self._path(node), os.O_RDONLY)
        with os.scandir(handle) as entries:
            self._listings[handle] = [(os.fsencode(each.name), each.inode()) for each in entries]
        return struct.pack("<Q8x", handle)

    def readdir(self, node, body):
        handle, offset, size = struct.unpack_from("<QQI", body)
        answer = b""
        for following, (name, inode) in enumerate(self._listings[handle][offset:], offset + 1):
            entry = struct.pack("<QQI4x", inode, following, len(name)) + name
            entry += bytes(-len(entry) % 8)
            if len(answer + entry) > size:
                break
            answer += entry
        return answer

    def releasedir(self, node, body):
        del self._listings[struct.unpack_from("<Q", body)[0]]
        self.release(node, body)

    # Attributes

    def getattr(self, node, body):
        return struct.pack("<Q8x", CACHE_S) + _attributes(os.fstat(self._nodes[node]))

    def setattr(self, node, body):
        valid, size, mtime, mtime_ns, mode = struct.unpack_from("<I12xQ16xQ12xI4xI", body)
        if valid & _SET_MODE:
            os.chmod(self._path(node), stat.S_IMODE(mode))  # noqa: PTH101
        if valid & _SET_SIZE:
            os.truncate(self._path(node), size)
        if valid & _SET_MTIME:
            os.utime(self._path(node), ns=(mtime * 10**9 + mtime_ns,) * 2)
        return self.getattr(node, body)

    # Contents

    def create(self, node, body):
        flags, mode = struct.unpack_from("<II", body)
        flags = os.O_CREAT | flags & (os.O_EXCL | os.O_TRUNC | os.O_ACCMODE)
        os.close(os.open(_names(body[16:])[0], flags, mode, dir_fd=self._nodes[node]))
        entry = self.lookup(node, body[16:])
        return entry + self.open(struct.unpack_from("<Q", entry)[0], body)

    def open(self, node, body):
        access = struct.unpack_from("<I", body)[0] & os.O_ACCMODE
        handle, epoch = os.open(self._path(node), access), self._counters.epoch
        if access != os.O_RDONLY:
            return struct.pack("<QI4x", handle, _DIRECT_IO)
        is_cached, self._cached_in[node] = self._cached_in.get(node) == epoch, epoch
        return struct.pack("<QI4x", handle, _KEEP_CACHE if is_cached else 0)

    def read(self, node, body):
        handle, offset, size = struct.unpack_from("<QQI", body)
        size = max(0, min(size, os.fstat(handle).st_size - offset))
        self._counters.read += size
        self._reads_end = max(self._reads_end, time.monotonic()) + size / self._bytes_per_s
        self._not_before = self._reads_end
        return lambda: os.pread(handle, size, offset)

    def write(self, node, body):
        handle, offset, size = struct.unpack_from("<QQI", body)
        self._counters.written += size
        self._writes_end = max(self._writes_end, time.monotonic()) + size / self._bytes_per_s
        self._not_before = self._writes_end - WRITE_AHEAD_S
        return struct.pack("<I4x", os.pwrite(handle, body[40:], offset))

    def fsync(self, node, body):
        self._not_before = max(self._not_before, self._writes_end)

    def release(self, node, body):
        os.close(struct.unpack_from("<Q", body)[0])

    def _path(self, node):
        return f"/proc/self/fd/{self._nodes[node]}"


def _names(body):
    return bytes(body).split(b"\0")[:-1]


def _attributes(status):
    times = [
        divmod(ns, 10**9) for ns in (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)
    ]
    seconds, nanoseconds = zip(*times, strict=True)
    sizes = status.st_ino, status.st_size, status.st_blocks
    rest = status.st_mode, status.st_nlink, status.st_uid, status.st_gid, 0, REQUEST_BYTES
    return struct.pack("<6Q9I4x", *sizes, *seconds, *nanoseconds, *rest)
