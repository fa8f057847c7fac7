"""The coordinator's end of its keepers' connections, and what they have reported."""

import asyncio
import hmac
import math
import resource
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress

from hpcseq.backends.protocol import Task
from hpcseq.ipc import messages
from hpcseq.runs import files, unwritable
from hpcseq.runs.records import CheckResult
from hpcseq.supervise.clock import TICK_S, AwakeClock

_HELLO_S = 30
_SPARE_FILES = 256


class WorkerGroup:
    def __init__(self, task: Task, patience_s: float) -> None:
        self.size = task.task_count
        self.clock = AwakeClock()
        self.keepers: dict[int, messages.Hello] = {}
        self.lost: list[int] = []
        self.silent: set[int] = set()  # of those, the ones whose connection nobody closed
        self.patience_s = patience_s
        self.save_s = 0.0  # how long rank 0's last checkpoint took
        self.signals: list[str] = []  # that the keepers have received
        # Of the current attempt:
        self.findings: dict[str, list[CheckResult]] = {}
        self.started: dict[int, messages.Started] = {}
        self.beats: dict[int, messages.Beat] = {}
        self.saved: set[int] = set()
        self.ended: dict[int, messages.Ended] = {}  # in order of arrival
        self.master_address = self.reached_at = "127.0.0.1"
        self._task = task
        self._secret = secrets.token_hex(16)
        self._rendezvous_file = task.run.rendezvous_file(task.submission, task.allocation.name)
        # By keeper id. Every keeper has a rank, and Slurm numbers its tasks node by node.
        self._rank_of = {keeper_id: keeper_id for keeper_id in range(task.task_count)}
        self._links: dict[int, messages.Link[messages.Report]] = {}
        self._heard_at: dict[int, float] = {}
        self._news = asyncio.Event()

    async def open(self) -> None:
        """Listen, and tell the keepers where, in a file that only the run's owner can read."""
        _allow_open_files(self.size + _SPARE_FILES)
        address = await asyncio.to_thread(self._task.allocation.address, self._task.nodes)
        self._loopback = address if address.startswith("127.") else None
        listener = self._bind()
        self._server = await asyncio.start_server(
            self._attend, sock=listener, limit=messages.MAX_LINE_BYTES, backlog=4096
        )
        self._ticker = asyncio.create_task(self._tick())
        rendezvous = files.as_json(
            messages.Rendezvous(address, listener.getsockname()[1], self._secret)
        )
        file = self._rendezvous_file
        await asyncio.to_thread(unwritable.retry, lambda: files.write(file, rendezvous, 0o600))

    async def dismiss(self) -> None:
        self.send(messages.Dismiss())
        await self.until(lambda: not self._links, self.patience_s)
        self._server.close()
        with suppress(OSError):
            await asyncio.to_thread(self._rendezvous_file.unlink)

    def start(self, attempt: int) -> None:
        self.findings, self.started, self.beats, self.ended = {}, {}, {}, {}
        self.saved = set()
        with self._bind() as probe:
            port = probe.getsockname()[1]
        for rank, link in self._links.items():
            keeper = self.keepers[rank]
            start = messages.Start(
                attempt=attempt,
                master_address=self.master_address,
                master_port=port,
                reached_at=self.reached_at,
                rank=rank,
                local_rank=keeper.local_index,
                node=keeper.node,
                nodes=self._task.nodes,
                world_size=self.size,
            )
            link.send(start)

    def send(self, order: messages.KeeperOrder) -> None:
        for link in self._links.values():
            link.send(order)

    def lose(self, rank: int) -> None:
        if link := self._links.pop(rank, None):
            link.close()
            self.lost.append(rank)
            self.beats.pop(rank, None)
            self.wake()

    @property
    def remaining(self) -> list[int]:
        """Ranks that may still be running."""
        return [rank for rank in self._links if rank not in self.ended]

    def wake(self) -> None:
        self._news.set()

    async def until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Wait for the condition, which is tried at every tick and at all news but beats."""
        deadline = self.clock.now() + timeout_s
        while not condition():
            if self.clock.now() >= deadline:
                return False
            await self._news.wait()
            self._news.clear()
        return True

    def _bind(self) -> socket.socket:
        # On a real cluster a node may resolve its own name to loopback, so listen everywhere.
        if self._loopback:
            return socket.create_server((self._loopback, 0))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", 0))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self.send(messages.Ping())
            now = self.clock.now()
            for rank in list(self._links):
                if now - self._heard_at[rank] > self.patience_s:
                    self.silent.add(rank)
                    self.lose(rank)
            self.wake()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link: messages.Link[messages.Report] = messages.Link(reader, writer, messages.Report)
        with suppress(asyncio.TimeoutError, asyncio.CancelledError):
            hello = await asyncio.wait_for(link.receive(), _HELLO_S)
            if isinstance(hello, messages.Hello) and self._admits(hello):
                rank = self._rank_of[hello.keeper_id]
                self.keepers[rank], self._links[rank] = hello, link
                if hello.host != self._task.allocation.host():
                    self.reached_at = link.own_address
                if len(self.keepers) == self.size:
                    self._server.close()  # from now on no stranger can even take up a connection
                report: messages.Report | None = hello
                while report and rank in self._links:
                    self._note(rank, report)
                    report = await link.receive()
                self.lose(rank)
        link.close()

    def _admits(self, hello: messages.Hello) -> bool:
        knows_secret = hmac.compare_digest(hello.secret.encode(), self._secret.encode())
        rank = self._rank_of.get(hello.keeper_id)
        return knows_secret and rank is not None and rank not in self.keepers

    def _note(self, rank: int, report: messages.Report) -> None:
        self._heard_at[rank] = self.clock.now()
        match report:
            case messages.Beat():
                if rank in self.started and rank not in self.ended:
                    self.beats[rank] = report
                if rank == 0 and report.save_s:
                    self.save_s = report.save_s
                return
            case messages.Checked() if report.findings:
                self.findings[self.keepers[rank].host] = report.findings
            case messages.Started():
                self.started[rank] = report
            case messages.Saved():
                self.saved.add(rank)
            case messages.Ended():
                self.ended[rank] = report
                self.beats.pop(rank, None)
            case messages.Signalled():
                self.signals.append(report.signal)
        self.wake()


def _allow_open_files(count: int) -> None:
    """The usual soft limit is 1,024, and each keeper's connection is a file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
