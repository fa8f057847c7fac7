"""Sampling one rank for as long as it runs."""

import asyncio
import math
import os
import resource
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from hpcseq.ipc import messages
from hpcseq.supervise.keeper.usage import memory
from hpcseq.supervise.keeper.usage.gpus import GpuReader
from hpcseq.supervise.keeper.usage.processes import CpuMeter, Descendants, Stat

_FIRST_PAUSE_S, _PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2, 10
# Shares of a core. Where a reading costs more, the pause after it is longer.
_SAMPLE_SHARE, _PSS_SHARE = 0.001, 0.001
_PSS_CREDIT_S = 0.1  # may be spent ahead of that share, so that a short run is read often
_PSS_STALE_S = 60  # a page that a fork copies on writing changes no RSS
_PSS_AFTER_FORK_S = 0.5  # reading it holds the mmap lock, which would slow a restart
_MAXRSS_PER_KB = 1 if sys.platform == "linux" else 1024
_CLIENTS = ("docker", "podman-remote")  # a daemon starts their containers, outside the rank's tree


class UsageSampler:
    """Create it as the rank starts, run `follow`, and call `finish` when the rank has exited."""

    def __init__(
        self,
        descendants: Descendants,
        fork_server_pid: Callable[[], int | None],
        node_ranks: int,
        gpus: GpuReader | None,
        report: Callable[[messages.Used], None],
        held_bytes: Callable[[], int] = lambda: 0,
    ) -> None:
        """`held_bytes` gives the size of a checkpoint in the keeper's memory, which counts too."""
        self._held_bytes = held_bytes
        self._descendants, self._fork_server_pid = descendants, fork_server_pid
        self._gpus, self._report = gpus, report
        self._began_at = time.monotonic()
        self._cpu, self._memory = CpuMeter(), memory.MemoryMeter(node_ranks)
        self._residents: Mapping[int, memory.Resident] = {}
        self._pss_due_at = -math.inf  # infinite while it is being read
        self._pss_from = self._began_at + (_PSS_AFTER_FORK_S if fork_server_pid() else 0)
        self._pss_read_at, self._pss_read_of = -math.inf, self._residents
        self._client_s = 0.0  # for how long one of `_CLIENTS` has run
        self._has_finished = False

    async def follow(self) -> None:
        """Report a sample about every two seconds, and more often at first."""
        if self._gpus and not self._has_finished:
            self._gpus.start()
        pause_s = _FIRST_PAUSE_S
        while sys.platform == "linux":
            await asyncio.sleep(pause_s)
            if self._has_finished:
                return
            began = time.thread_time()
            self._sample(pause_s)
            affordable_s = max(_PAUSE_S, (time.thread_time() - began) / _SAMPLE_SHARE)
            pause_s = min(1.3 * pause_s, affordable_s, _LONGEST_PAUSE_S)

    def finish(self, usage: resource.struct_rusage) -> None:
        """Report the last sample, given what `wait4` said of the rank's first process."""
        self._has_finished = True
        if self._gpus:
            self._gpus.stop()
        self._count_cpu(self._processes(), reaped_s=usage.ru_utime + usage.ru_stime)
        # `ru_maxrss` outlives an exec, so it is never below the size of the keeper that forked.
        is_own = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak_kb = self._memory.peak_at_exit(usage.ru_maxrss // _MAXRSS_PER_KB if is_own else 0)
        self._send(0, peak_kb)

    def _sample(self, seconds: float) -> None:
        stats = self._processes()
        self._count_cpu(stats)
        self._client_s += seconds * any(stat.name in _CLIENTS for stat in stats.values())
        self._residents = memory.read_resident(stats)
        peak_kb = self._memory.add(self._residents)
        self._send(self._memory.total, peak_kb)
        now = time.monotonic()
        is_stale = now - self._pss_read_at > _PSS_STALE_S or self._memory.has_changed(
            self._pss_read_of
        )
        if is_stale and now >= max(self._pss_from, self._pss_due_at) and self._memory.is_in_doubt:
            self._pss_read_at, self._pss_read_of = now, self._residents
            self._start_reading_pss()

    def _processes(self) -> dict[int, Stat]:
        """Return the rank's processes and the fork server. Both have left the keeper's session."""
        session = os.getsid(0)
        stats = self._descendants.read()
        return {pid: stat for pid, stat in stats.items() if stat.session != session}

    def _count_cpu(self, stats: Mapping[int, Stat], reaped_s: float = 0) -> None:
        server = self._fork_server_pid()
        self._cpu.add({pid: stat for pid, stat in stats.items() if pid != server}, reaped_s)

    def _start_reading_pss(self) -> None:
        """Read PSS in a daemon thread: a process that waits for NFS may hold its mmap lock."""
        loop, residents = asyncio.get_running_loop(), self._residents
        due_at = max(self._pss_due_at, time.monotonic() - _PSS_CREDIT_S / _PSS_SHARE)

        def read() -> None:
            shares = memory.read_proportional(residents)
            next_at = due_at + time.thread_time() / _PSS_SHARE
            with suppress(RuntimeError):  # the keeper is exiting
                loop.call_soon_threadsafe(self._take_pss, shares, next_at)

        with suppress(RuntimeError):  # the user is out of processes
            threading.Thread(target=read, name="pss", daemon=True).start()
            self._pss_due_at = math.inf

    def _take_pss(self, shares: Mapping[int, memory.Proportional], next_at: float) -> None:
        self._pss_due_at, before = next_at, self._memory.total
        self._memory.calibrate(shares)
        self._memory.add(self._residents)
        if not self._has_finished and self._memory.total > before * (1 + memory.TOLERANCE):
            self._send(self._memory.total, self._memory.total)

    def _send(self, mem_kb: int, peak_kb: int) -> None:
        seconds = time.monotonic() - self._began_at
        # What the ranks have mapped of the checkpoint is in their shared memory already.
        mapped_kb = max((each.shared for each in self._residents.values()), default=0)
        held_kb = max(0, (self._held_bytes() >> 10) - mapped_kb)
        mem_kb, peak_kb = mem_kb + held_kb, peak_kb + held_kb
        self._report(
            messages.Used(
                seconds=seconds,
                cpu_s=self._cpu.seconds,
                mem_mb=math.ceil(mem_kb / 1024),
                peak_mb=math.ceil(peak_kb / 1024),
                is_last=self._has_finished,
                is_hidden=self._client_s > seconds / 4,
                gpus=self._gpus.meter.use if self._gpus else None,
            )
        )
