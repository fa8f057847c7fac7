"""The coordinator's connections to the keepers: who is there, with which rank, and who is lost."""

import asyncio
import hmac
import math
import resource
import secrets
import socket
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from hpcseq.backends import prepare_for_lost_node
from hpcseq.backends.protocol import BackendError, Task
from hpcseq.ipc import messages
from hpcseq.runs import files, unwritable
from hpcseq.runs.events import EventLog
from hpcseq.runs.records import Failure
from hpcseq.supervise.clock import TICK_S, AwakeClock
from hpcseq.supervise.coordinator.spares import RECENTLY_S, Spares

_HELLO_S = 30  # for a new connection to say who it is
_SPARE_FILES = 256  # that keeper 0 may open beside the connections


class WorkerGroup:
    """Admits the keepers, gives each a rank, sends them orders and collects their reports.

    A keeper knows only its id. Everything else in the coordinator goes by rank, and a node by its
    position among those that have ranks. Keepers without a rank are in `spares`.
    """

    def __init__(self, task: Task, patience_s: float, log: EventLog) -> None:
        self.nodes = task.nodes - task.spare_nodes
        self._node_ranks = task.task_count // task.nodes
        self.size = self.nodes * self._node_ranks
        self.clock = AwakeClock()
        self.spares = Spares(task, self.clock, log)
        self.patience_s = patience_s  # with a silent keeper
        self.keepers: dict[int, messages.Hello] = {}  # all that have connected, by rank
        self.lost: list[int] = []  # the ranks of those that are gone again, in order
        self.signals: list[str] = []  # that any keeper has received
        self.is_pruned = False  # whether any keeper has reported that
        self.save_s = 0.0  # how long rank 0's last checkpoint took
        self.on_died: Callable[[int], None] = lambda rank: None  # lost, and not by silence
        self.reached_at = "127.0.0.1"  # the address at which other nodes have reached this one
        self.master_address = self.reached_at
        self.on_used: Callable[[int, messages.Used], None] = lambda rank, used: None
        self.on_memory: Callable[[messages.MemoryReport], None] = lambda report: None
        self._task = task
        self._log = log
        self._rendezvous_file = task.run.rendezvous_file(task.submission, task.allocation.name)
        self._secret = secrets.token_hex(16)
        # By keeper id. Tasks are numbered node by node, as ranks must be, and the spares are last.
        self._rank_of = {keeper_id: keeper_id for keeper_id in range(self.size)}
        # When each was last heard, by its id. None is admitted twice, so a lost one stays out.
        self._met: dict[int, float] = {}
        self._links: dict[int, messages.Link[messages.Report]] = {}
        # Those of replaced nodes. They stay, to requeue the job should all the others be lost.
        self._retired: list[messages.Link[messages.Report]] = []
        self._heard_at: dict[int, float] = {}
        self._silent: set[int] = set()  # lost ranks whose connection nobody closed
        self._reports: list[tuple[int, messages.Report]] = []
        self._beats: dict[int, messages.Beat] = {}
        self._news = asyncio.Event()
        self._is_dismissed = False

    async def open(self) -> None:
        """Listen, and tell the keepers where, in a file that only the run's owner can read."""
        _allow_open_files(self._task.task_count + _SPARE_FILES)
        address = await asyncio.to_thread(self._task.allocation.address, self._task.nodes)
        self._loopback = address if address.startswith("127.") else None
        listener = self._bind()
        self._server = await asyncio.start_server(
            self._serve, sock=listener, limit=messages.MAX_LINE_BYTES, backlog=4096
        )
        self._ticker = asyncio.create_task(self._tick())
        port = listener.getsockname()[1]
        content = files.as_json(messages.Rendezvous(address, port, self._secret))
        await asyncio.to_thread(
            unwritable.retry, lambda: files.write(self._rendezvous_file, content, 0o600)
        )

    async def dismiss(self) -> None:
        """Tell the keepers to exit, and wait for them to disconnect."""
        self._log.add_message("order", messages.Dismiss())
        self._is_dismissed = True
        self.send(messages.Dismiss())
        self._send_to_idle(messages.Dismiss())
        await self.until(lambda: not self._links, self.patience_s)
        self._server.close()
        with suppress(OSError):
            await asyncio.to_thread(self._rendezvous_file.unlink)

    def start(self, attempt: int) -> None:
        """Tell each keeper which rank to start. Every attempt gets a new master port."""
        with self._bind() as probe:
            port = probe.getsockname()[1]
        pids_by_node = defaultdict(list)
        for keeper in self.keepers.values():
            pids_by_node[keeper.node].append(keeper.keeper_pid)
        hosts = list(self._known_hosts().values()) if self._task.spare_nodes else []
        for rank, link in self._links.items():
            keeper, node = self.keepers[rank], rank // self._node_ranks
            start = messages.Start(
                attempt=attempt,
                master_address=self.master_address,
                master_port=port,
                reached_at=self.reached_at,
                rank=rank,
                local_rank=keeper.local_index,
                node=node,
                nodes=self.nodes,
                world_size=self.size,
                node_keepers=[] if keeper.local_index else pids_by_node[keeper.node],
                hosts=hosts,
                # Not the first node: rank 0 imports what others do not, and no spare becomes it.
                reports_imports=node == self.nodes - 1 and self.spares.count() > 0,
            )
            link.send(start)
            if start.reports_imports:
                self.spares.stand_by(like=start)

    def whole_nodes(self) -> dict[int, str]:
        """Return the hosts whose keepers are all connected, by their positions."""
        return {
            position: host
            for position, host in self._known_hosts().items()
            if all(rank in self._links for rank in self._ranks_at(position))
        }

    def has_enough_with_spares(self) -> bool:
        """Return whether some spares are ready, and could make up for every missing node."""
        ready = len(self.spares.ready_hosts())
        return ready > 0 and len(self.whole_nodes()) + ready >= self.nodes

    async def hosts(self) -> list[str]:
        """Return the host at each position. May raise BackendError if some node never came."""
        known = self._known_hosts()
        if len(known) < self.nodes:  # a spare is known before it gets a position
            known = dict(enumerate(await asyncio.to_thread(self._task.allocation.hosts))) | known
        return [known[position] for position in range(self.nodes)]

    def replace(self, position: int, spare: str, stays_as_spare: bool = False) -> None:
        """Give a node's ranks to a spare, between attempts."""
        ranks, node = self._ranks_at(position), self.spares.take(spare)
        self._rank_of = {id_: rank for id_, rank in self._rank_of.items() if rank not in ranks}
        self.lost = [rank for rank in self.lost if rank not in ranks]
        self._silent.difference_update(ranks)
        if not stays_as_spare:
            prepare_for_lost_node()
        for local_index, rank in enumerate(ranks):
            if (link := self._links.get(rank)) and stays_as_spare:
                self.spares.admit(self.keepers[rank], link)
            elif link:
                self._retired.append(link)
            member = node.members[local_index]
            self._rank_of[member.hello.keeper_id] = rank
            self.keepers[rank], self._links[rank] = member.hello, member.link
            self._heard_at[rank] = member.heard_at
            if node.is_lost:
                self.drop(rank)

    def send(self, order: messages.KeeperOrder) -> None:
        """Send the same order to every keeper."""
        for link in self._links.values():
            link.send(order)

    def drop(self, rank: int) -> None:
        """Disconnect a rank's keeper, and count it as lost."""
        if link := self._links.pop(rank, None):
            link.close()
            self.lost.append(rank)
            if not self._is_dismissed:
                self._log.add("keeper_lost", rank=rank, silent=rank in self._silent)
                if rank not in self._silent:
                    self.on_died(rank)
            self.wake()

    def take_reports(self) -> tuple[list[tuple[int, messages.Report]], dict[int, messages.Beat]]:
        """Hand over what has come since the last call: the reports, and each rank's latest beat."""
        reports, beats = self._reports, self._beats
        self._reports, self._beats = [], {}
        return reports, beats

    def wake(self) -> None:
        """Wake whoever waits for news."""
        self._news.set()

    async def next_news(self) -> None:
        """Wait for a tick, a loss, or any report but a heartbeat."""
        await self._news.wait()
        self._news.clear()

    async def until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> None:
        """Wait for a condition, which is tried again at all news, or for the timeout."""
        gives_up_at = self.clock.now() + timeout_s
        while not condition() and self.clock.now() < gives_up_at:
            await self.next_news()

    async def explain_loss(self, rank: int) -> Failure:
        """Return the failure of a rank whose keeper was lost, or never connected.

        Silence does not tell which end is cut off. If all the other nodes are silent and so is the
        scheduler, it is this one.
        """
        allocation = self._task.allocation
        here = allocation.host()
        host: str | None = None
        if rank in self.lost:
            host = self.keepers[rank].host
            if rank not in self._silent:
                return Failure("node_lost", f"the keeper of rank {rank} died", rank, host)
            message = (
                f"the keeper of rank {rank} fell silent: its node or the network to it is down"
            )
        else:
            message = f"the keeper of rank {rank} never reached keeper 0"
            with suppress(BackendError):
                host = (await self.hosts())[rank // self._node_ranks]
        if host in (here, None):
            return Failure("node_lost", message, rank, host)
        elsewhere = {other for other, keeper in self.keepers.items() if keeper.host != here}
        is_alone = elsewhere <= self._silent and not self.spares.ready_hosts()
        if is_alone and not await asyncio.to_thread(allocation.is_in_reach):
            message = f"{here} lost touch with the other nodes and Slurm"
            return Failure("node_lost", message, rank=0, host=here)
        return Failure("node_lost", message, rank, host, peer=here)

    def _send_to_idle(self, order: messages.KeeperOrder) -> None:
        self.spares.send(order)
        for link in self._retired:
            link.send(order)

    def _ranks_at(self, position: int) -> range:
        return range(position * self._node_ranks, (position + 1) * self._node_ranks)

    def _known_hosts(self) -> dict[int, str]:
        """Return the hosts from which a keeper has come, by their positions and in that order."""
        return {rank // self._node_ranks: self.keepers[rank].host for rank in sorted(self.keepers)}

    def _bind(self) -> socket.socket:
        # On a real cluster a node may resolve its own name to loopback, so listen everywhere.
        if self._loopback:
            return socket.create_server((self._loopback, 0))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", 0))

    async def _tick(self) -> None:
        """Show the keepers that the coordinator lives, and drop those that have fallen silent."""
        while True:
            await asyncio.sleep(TICK_S)
            self.send(messages.Ping())
            self._send_to_idle(messages.Ping())
            self.spares.drop_silent(self.patience_s)
            now = self.clock.now()
            if self._task.spare_nodes and now - min(self._met.values(), default=now) > RECENTLY_S:
                prepare_for_lost_node()  # it may reboot before it counts as lost
            for rank in list(self._links):
                if now - self._heard_at[rank] > self.patience_s:
                    self._silent.add(rank)
                    self.drop(rank)
            self.wake()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one connection. One that does not know the secret is closed unanswered."""
        link: messages.Link[messages.Report] = messages.Link(reader, writer, messages.Report)
        with suppress(asyncio.TimeoutError, asyncio.CancelledError):
            hello = await asyncio.wait_for(link.receive(), _HELLO_S)
            if isinstance(hello, messages.Hello) and self._may_join(hello):
                self._admit(hello, link)
                await self._listen(hello.keeper_id, link)
        link.close()

    async def _listen(self, keeper_id: int, link: messages.Link[messages.Report]) -> None:
        """Take a keeper's reports until it is gone. It may get or lose a rank meanwhile."""
        while report := await link.receive():
            self._met[keeper_id] = self.clock.now()
            if (rank := self._rank_of.get(keeper_id)) is not None and rank in self._links:
                self._note(rank, report)
            elif self.spares.expects(keeper_id):
                self.spares.note(keeper_id, report)
        if keeper_id in self._rank_of:
            self.drop(self._rank_of[keeper_id])
        elif not self._is_dismissed:
            self.spares.drop(keeper_id, "lost a keeper")

    def _may_join(self, hello: messages.Hello) -> bool:
        knows_secret = hmac.compare_digest(hello.secret.encode(), self._secret.encode())
        is_expected = hello.keeper_id in self._rank_of or self.spares.expects(hello.keeper_id)
        return knows_secret and is_expected and hello.keeper_id not in self._met

    def _admit(self, hello: messages.Hello, link: messages.Link[messages.Report]) -> None:
        """Add a keeper to the group, or to the spares."""
        self._met[hello.keeper_id] = self.clock.now()
        if (rank := self._rank_of.get(hello.keeper_id)) is None:
            self.spares.admit(hello, link)
        else:
            self.keepers[rank], self._links[rank] = hello, link
            self._heard_at[rank] = self.clock.now()
        if hello.host != self._task.allocation.host():
            self.reached_at = link.own_address
        if len(self._met) == self._task.task_count:
            self._server.close()  # from now on no stranger can even take up a connection
        self._log.add_message("report", hello, rank=rank)
        self.wake()

    def _note(self, rank: int, report: messages.Report) -> None:
        self._heard_at[rank] = self.clock.now()
        if isinstance(report, messages.Beat):  # far too many to log, or to wake anyone for
            self._beats[rank] = report
            if rank == 0 and report.save_s:
                self.save_s = report.save_s
            return
        if isinstance(report, messages.MemoryReport):
            self.on_memory(report)
            return
        if isinstance(report, messages.Used):
            self.on_used(rank, report)
            return
        if isinstance(report, messages.Imported):
            self.spares.pass_on(rank % self._node_ranks, report)
            return
        if isinstance(report, messages.Started):
            self._beats.pop(rank, None)  # it is from before the rank existed
        elif isinstance(report, messages.Signalled):
            self.signals.append(report.signal)
        elif isinstance(report, messages.Pruned):
            self.is_pruned = True
        self._reports.append((rank, report))
        self._log.add_message("report", report, rank=rank)
        self.wake()


def _allow_open_files(count: int) -> None:
    """Raise the soft limit on open files. It is usually 1,024, and each connection is a file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
